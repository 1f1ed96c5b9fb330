import datetime
import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qlora_dist.config.data import DataSettings
from qlora_dist.data.generated_rows import read_prompts
from qlora_dist.data.parse.shapes import RowSchema
from qlora_dist.data.render.prompt_format import PromptFormat, PromptRenderer
from qlora_dist.data.render.tokens import SpanTokenizer
from qlora_dist.errors import InputError
from tests.data.runs import TRL_TEMPLATES, Preparer, assistant, llama_like_tokenizer, trl_template, user

# Pieces that merge across a boundary, or look like the template's own text.
PIECES = [
    "\n",
    "\n\n",
    " ",
    "is",
    "assistant\n",
    "<|im_start|>",
    "<|im_end|>",
    "<|endoftext|>",
    "{0}",
    "é",
    "🙂",
]
# SmolLM2 has no token for some bytes of control and unassigned characters; a test below covers those.
CHARACTERS = st.characters(exclude_categories=["Cs", "Cc", "Cn", "Co"], max_codepoint=0x2FFFF)
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(CHARACTERS, max_size=6), max_size=6).map("".join)
ANSWERS = TEXTS.filter(lambda text: text.strip() and not text.rstrip().endswith("<|im_end|>"))
SEEDED = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.fixture(scope="module")
def smol(smol_tokenizer):
    return PromptRenderer(PromptFormat.default(smol_tokenizer), SpanTokenizer(smol_tokenizer))


@SEEDED
@given(turns=st.lists(st.tuples(TEXTS, ANSWERS), min_size=1, max_size=3))
def test_supervised_tokens_decode_to_the_answers_for_any_text(smol_tokenizer, smol, turns):
    messages = [message for question, answer in turns for message in (user(question), assistant(answer))]
    (marked,) = smol.render_examples(
        {"messages": messages}, RowSchema("conversation", "messages"), "chat", None, Counter()
    )
    ids, mask, _ = smol.vocabulary.encode([marked])
    assert smol_tokenizer.decode(ids[mask].tolist()) == "".join(f"{answer}<|im_end|>" for _, answer in turns)
    assert smol_tokenizer.decode(ids.tolist()) == smol_tokenizer.apply_chat_template(messages, tokenize=False)
    # The only special tokens are the template's: a pair for each message and for its system prompt.
    assert [token for token in ids.tolist() if token < 3] == [1, 2] * (len(messages) + 1)
    prompt = smol.encode_prompt(messages)
    assert ids[: len(prompt)].tolist() == prompt
    assert smol_tokenizer.decode(ids[len(prompt) :].tolist()) == f"{turns[-1][1]}<|im_end|>\n"


@SEEDED
@given(prompt=TEXTS, answer=ANSWERS, style=st.sampled_from(["raw", "alpaca", "Q: {prompt} A: {completion}"]))
def test_supervised_tokens_decode_to_the_answer_without_a_chat_template(
    smol_tokenizer, smol, prompt, answer, style
):
    shape = RowSchema("prompt and answer", "prompt", "completion")
    (marked,) = smol.render_examples({"prompt": prompt, "completion": answer}, shape, style, None, Counter())
    ids, mask, _ = smol.vocabulary.encode([marked])
    assert smol_tokenizer.decode(ids[mask].tolist()) == f"{answer}<|im_end|>"


def test_ordinary_conversations_get_the_tokens_that_transformers_gives(tmp_path, smol_tokenizer):
    messages = [user("What is 2 + 2?"), assistant("It is 4."), user("Say: It is 4."), assistant("It is 4.")]
    example = Preparer(tmp_path, smol_tokenizer)([{"messages": messages}]).train[0]
    assert example.input_ids.tolist() == smol_tokenizer.apply_chat_template(messages)["input_ids"]


def test_characters_that_the_tokenizer_drops_are_reported(tmp_path, smol_tokenizer, caplog):
    Preparer(tmp_path, smol_tokenizer)([{"text": "a\x04b"}, {"text": "é\t中文 🙂\u00a0ﬁ"}])
    assert "drops or does not know: 1." in caplog.text


def test_no_token_spans_the_boundary(tmp_path, smol_tokenizer):
    rows = [{"prompt": "The capital is Par", "completion": "is"}]
    for tokenizer in (smol_tokenizer, llama_like_tokenizer()):
        assert len(tokenizer.tokenize(" Paris")) == 1
        prepare = Preparer(tmp_path, tokenizer)
        assert prepare.answers(prepare(rows, prompt_template="raw").train[0]) == ["is" + tokenizer.eos_token]


def test_where_a_cut_would_add_a_space_the_spanning_token_is_supervised(tmp_path):
    prepare = Preparer(tmp_path, llama_like_tokenizer("always"))
    assert prepare.marked([{"prompt": "The capital is Par", "completion": "is"}]) == [
        "<s> The capital is« Paris</s>»"
    ]


@pytest.mark.parametrize("turns", [2, 30])
def test_a_template_that_rewrites_earlier_turns(prepare, caplog, turns):
    messages = [
        it for n in range(turns) for it in (user(f"a{n}"), assistant(f"<think>\nhm\n</think>\n\na{n}"))
    ]
    data = prepare([{"messages": messages}], chat_template=trl_template("qwen3"), exact_context=False)
    earlier = [f"a{n}<|im_end|>" for n in range(turns - 1)]
    assert prepare.answers(data.train[0]) == [*earlier, messages[-1]["content"] + "<|im_end|>"]
    assert f"reasoning of an earlier answer: {turns - 1} time(s)." in caplog.text


def test_what_the_prompt_prefills_is_not_supervised(prepare):
    flags = {"chat_template": trl_template("qwen3"), "chat_template_kwargs": {"enable_thinking": False}}
    data = prepare([{"messages": [user("q"), assistant("a"), user("r"), assistant("b")]}], **flags)
    assert [prepare.answers(it) for it in data.train] == [["a<|im_end|>"], ["b<|im_end|>"]]


def test_the_template_that_the_refusal_suggests_works(prepare):
    prepare.tokenizer.chat_template = None
    rows = [{"messages": [user("assistant: q"), assistant("a"), assistant("b")]}]
    with pytest.raises(InputError, match="the model has none") as refusal:
        prepare(rows)
    data = prepare(
        rows, chat_template=re.search("'(.*)'", refusal.value.fix.rpartition("--chat_template")[2])[1]
    )
    assert prepare.answers(data.train[0]) == [" a<|im_end|>", " b<|im_end|>"]


def test_a_template_with_no_end_of_turn(prepare, caplog):
    caplog.set_level("INFO", "qlora_dist")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    turn = [user("q"), assistant("a")]
    assert prepare.marked([{"messages": turn}], chat_template=template) == [
        "user: q\nassistant:« a<|im_end|>»"
    ]
    assert "<|im_end|> is added" in caplog.text
    with pytest.raises(InputError, match="no end-of-turn token"):
        prepare([{"messages": turn * 2}], chat_template=template)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "{% if m.role != 'system' %}{{ m.content }}{% endif %}",
            r"would drop the text of message 1 \(system\)",
        ),
        ("{{ m.content | replace('cat', 'dog') }}", "the template changes its text"),
        ("{{ m.content }}{{ m.content | length }}", "cannot be located for certain"),
    ],
)
def test_a_template_that_loses_or_changes_text_is_refused(prepare, body, message):
    template = "{% for m in messages %}" + body + "{{ eos_token }}{% endfor %}"
    messages = [{"role": "system", "content": "s"}, *[user("q"), assistant("cat")] * 2]
    with pytest.raises(InputError, match=message):
        prepare([{"messages": messages}], chat_template=template)


def test_a_template_is_told_the_start_date_also_when_generating(prepare):
    rows = [{"prompt": "q", "completion": "a"}]
    data = prepare(rows, chat_template=trl_template("llama3_2"))
    assert "Today Date: 03 Feb 2031" in prepare.show(data.train)[0]
    assert data.prompt_format.chat_template == (TRL_TEMPLATES / "llama3_2.jinja").read_text()
    assert "03 Feb 2031" in prepare.tokenizer.decode(data.prompt_format.encode_prompt(prepare.tokenizer, "q"))
    later = prepare(rows, chat_template=trl_template("llama3_2"), date=datetime.date(2031, 2, 4))
    assert "Today Date: 04 Feb 2031" in prepare.show(later.train)[0]


@pytest.mark.parametrize(
    ("row", "bare", "flags"),
    [
        ({"question": "q", "answer": "a"}, "q", {"system_prompt": "s"}),
        ({"question": "q", "answer": "a"}, "q", {"prompt_template": "raw"}),
        ({"instruction": "q", "input": "", "output": "a"}, "q", {"prompt_template": "alpaca"}),
        ({"query": "q", "response": "a"}, "q", {"prompt_template": "Q: {query} A: {response}"}),
        ({"query": "q", "response": "a"}, {"query": "q"}, {"prompt_template": "Q: {query} A: {response}"}),
        ({"messages": [user("q"), assistant("a")]}, "q", {}),
        ({"messages": [user("q"), assistant("a")]}, [user("q")], {}),
        ({"text": "Q: q A: a"}, "Q: q A:", {"response_template": "A:"}),
    ],
)
def test_generation_gets_the_tokens_that_precede_the_answer(prepare, row, bare, flags):
    data = prepare([row], **flags)
    ids, labels = data.train[0]
    stored = PromptFormat.from_json(json.loads(json.dumps(data.prompt_format.to_json())))
    for prompt in (row, bare):
        assert stored.encode_prompt(prepare.tokenizer, prompt) == ids[: (labels != -100).argmax()].tolist()
    assert stored.stop_token_ids == [labels[labels != -100][-1]]


def test_prompts_are_read_from_rows_without_answers(prepare):
    path = prepare.write("ask.csv", "My questions\nid;Question\n1;007\n")
    prompt_format = PromptFormat.default(prepare.tokenizer)
    [(prompt, _)] = read_prompts(DataSettings(dataset=path), prompt_format.hints)
    assert prompt_format.encode_prompt(prepare.tokenizer, prompt) == prompt_format.encode_prompt(
        prepare.tokenizer, "007"
    )
