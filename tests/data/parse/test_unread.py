"""Each column and key of each row is read, or is harmless, or is refused until the user says what it is."""

import copy
import json

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from qlora_dist.config.data import DataSettings
from qlora_dist.config.flags import split_comma_list
from qlora_dist.data.framing import source_formats
from qlora_dist.data.generated_rows import read_prompts
from qlora_dist.data.parse.shapes import ColumnHints
from qlora_dist.data.summary import dataset_warnings
from qlora_dist.errors import InputError
from tests.data.parse.test_providers import PLAIN, QWEN, TWINS, with_tool
from tests.data.runs import advised, assistant, user
from tests.sweeps import sweep

PAIR = {"question": "q", "answer": "a"}
OTHER_SHAPES = [
    ({"text": "abc"}, {}),
    ({"input_ids": [5, 6, 7]}, {}),
    ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, {}),
    ({"prompt": [user("q")], "completion": [assistant("a")]}, {}),
    ({"instruction": "q", "input": "i", "output": "a"}, {"prompt_template": "alpaca"}),
    (PAIR, {"prompt_template": "raw"}),
    ({"question": {"stem": "q", "choices": [{"label": "A", "text": "x"}]}, "answerKey": "A"}, {}),
    ({"text": "abc", "label": "x"}, {}),
    (PAIR, {"prompt_template": "Q: {question} A: {answer}"}),
    ({**PLAIN, "chat_template_kwargs": {"enable_thinking": False}}, QWEN),
]
KNOWN_ROWS = [*OTHER_SHAPES, *((row, QWEN) for row, _ in TWINS.values()), (with_tool(), QWEN)]


def objects_in(value):
    """All the objects in a row, except for those inside the settings of a provider's request."""
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if key not in ("cache_control", "functionCallingConfig")]
    for item in value if isinstance(value, list) else ():
        yield from objects_in(item)


def said(data):
    return "\n".join(dataset_warnings(data.summary, for_training=False))


@pytest.mark.parametrize(("known", "flags"), sweep(KNOWN_ROWS, usual=KNOWN_ROWS[::8]))
@settings(
    max_examples=3,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    stem=st.text("abcXYZ_- é", min_size=1, max_size=6).map(str.strip),
    text=st.sampled_from(["secret{}y", "The secret {} is that the parcel was lost twice.", "秘密{}号"]),
    wrap=st.sampled_from([str, lambda text: [text], lambda text: {"deep": text}]),
    rows_before=st.sampled_from([1, 33]),
    bad_rows=st.sampled_from(["error", "drop"]),
)
def test_free_text_anywhere_is_in_the_tokens_or_is_refused_until_it_is_ignored(
    prepare, known, flags, stem, text, wrap, rows_before, bad_rows
):
    rows, secrets = [known] * rows_before, {}
    for index in range(len(list(objects_in(known)))):
        rows.append(copy.deepcopy(known))
        name = f"{stem}Zq{index}x"
        secrets[name] = text.format(index)
        list(objects_in(rows[-1]))[index][name] = wrap(secrets[name])
    ignored = []
    try:
        data = prepare(rows, bad_rows=bad_rows, **flags)
    except InputError as refusal:
        if not advised(refusal):  # A row is bad for its key, as where a call's arguments are missing.
            assert bad_rows == "error"
            assert any(name in refusal.cause for name in secrets)
            return
        leaving_out = advised(refusal)[-1]
        ignored = split_comma_list(leaving_out["ignore_columns"])
        data = prepare(rows, **{"bad_rows": bad_rows, **flags, **leaving_out})
    tokens = "".join(prepare.show(data.train)[rows_before:])
    listed = "".join(data.summary["sources"][0]["bad_row_list"])
    seen = {
        name for name, it in secrets.items() if it in tokens or json.dumps(it) in tokens or name in listed
    }
    assert seen.isdisjoint(ignored)
    assert seen.union(ignored) == secrets.keys()


def test_a_late_column_and_key_are_refused_again_when_the_cache_is_reused(prepare):
    late = {"messages": [user("q"), assistant("a", Mood="glum")], "Hint": "h"}
    rows = [PLAIN] * 1100 + [late]
    for _ in range(2):
        refusal = prepare.refusal(rows, bad_rows="drop")
        assert "would not see the columns ['Hint'], filled in 1 of 1,101 rows" in refusal.cause
        assert "the keys ['Mood'] of an assistant message" in refusal.cause
    assert advised(refusal) == [
        {"prompt_column": "Hint,messages", "ignore_columns": "Mood"},
        {"ignore_columns": "Hint,Mood"},
    ]


def test_ignored_columns_and_keys_are_left_out_without_a_warning(prepare):
    row = with_tool({"name": "weather", "arguments": {"city": "Oslo"}, "retries": 3})
    row["messages"][-1] |= {"reasoning_content": "Hmm.", "mood": "glum"}
    row |= {"Hint": "h", "system": "s", "images": ["a.png"], "name": "a row's", "content": "c"}
    names = "hint,system,images,name,content,retries,mood,reasoning_content"
    data = prepare([row], ignore_columns=names, **QWEN)
    assert said(data) == ""
    assert data.fingerprint == prepare([with_tool()], **QWEN).fingerprint
    asked = data.prompt_format.encode_prompt(prepare.tokenizer, row)
    assert asked == data.train[-1].input_ids.tolist()[: len(asked)]


def test_the_advice_keeps_what_is_ignored_already(prepare):
    refusal = prepare.refusal([{**PAIR, "image": "cat.jpg", "hint": "h"}], ignore_columns="image")
    assert refusal.fix.endswith("--ignore_columns image,hint")
    with pytest.raises(InputError, match=r"no known shape without \['answer'\]"):
        prepare([PAIR], ignore_columns="answer")


def test_a_source_ignores_columns_of_its_own(prepare):
    first, second = (prepare.write(name, [{**PAIR, "hint": "h"}]) for name in ("a.jsonl", "b.jsonl"))
    sources = [{"path": first, "ignore_columns": "hint,note"}, {"path": second}]
    assert prepare.refusal(sources).cause.startswith(f"{second}: The model would not see")
    sources[1]["prompt_column"] = ["hint", "question"]
    assert [it.ignore_columns for it in source_formats(prepare(sources).prompt_format)] == [
        ["hint", "note"],
        [],
    ]


@pytest.mark.parametrize(
    "row",
    [
        {**PAIR, "id": 7, "prompt_id": "x", "source": "forum", "createdAt": "2031-02-03", "Unnamed: 0": 1},
        {**PAIR, "category": "sums", "metadata": {"batch": 3}, "note": "", "images": [], "image": None},
        {"instruction": "q", "output": "a", "text": "### Instruction: q ### Response: a"},
        {"text": "Q: What is the capital of Norway?", "query": "What is the capital of Norway?"},
        {"text": "abc", "url": "https://example.org/a", "lang": "en"},
        {**PLAIN, "prompt": "q", "system": "Be brief.", "parallel_tool_calls": False},
        {**PLAIN, "max_tokens": 64, "top_p": 0.9, "generationConfig": {"temperature": 0}},
        {**PAIR, "source": {"name": "forum", "url": "https://example.org/a", "page": 3}},
        {"input_ids": [5, 6], "text": "ab"},
        {
            **PAIR,
            "votes": 12,
            "verified": True,
            "seen": "2031-02-03 10:00",
            "ticket": "T-1042",
            "type": "Algebra",
        },
        {**PAIR, "ref": "1b4e28ba-2fa1-11d2-883f-0016d3cca427", "answer_id": "x7", "reviewed_by": "Kari N."},
        {"question": "q", "answer": "6 * 12 = 72", "final_answer": 72},
        {
            "text": "abc",
            "id": "x",
            "dump": "CC-2031",
            "language_score": 0.9,
            "token_count": 3,
            "seen": "2031-02-03",
        },
    ],
)
def test_what_loses_nothing_needs_no_flag(prepare, row):
    assert said(prepare([row])) == ""


@pytest.mark.parametrize(
    ("row", "flags", "name"),
    [
        ({**PAIR, "source": "Where is the station?"}, {}, "source"),
        ({**PAIR, "source": ["A passage that the answer draws on."]}, {}, "source"),
        ({**PAIR, "source": [{"text": "A passage that the answer draws on."}]}, {}, "source"),
        ({**PAIR, "source": "https://example.org says that it is shut"}, {}, "source"),
        ({**PAIR, "src": "a=1\nb=2\nc=a+b\nprint(c)"}, {}, "src"),
        ({"messages": [user("q"), assistant("a", reasoning=["One.", "Two."])]}, QWEN, "reasoning"),
        ({"messages": [user("q"), assistant([{"text": "a", "thought": "Hmm."}])]}, QWEN, "thought"),
        ({**PAIR, "signature": "add(a, b)"}, {}, "signature"),
        ({**PAIR, "task": "Translate into French"}, {}, "task"),
        ({**PAIR, "weight": 2.5}, {}, "weight"),
        ({**PAIR, "verified": False}, {}, "verified"),
        ({**PAIR, "is_toxic": 1}, {}, "is_toxic"),
        ({"messages": [user("q"), assistant("a", finish_reason="length")]}, {}, "finish_reason"),
        ({**PAIR, "title": "Lost parcel"}, {}, "title"),
        ({**PAIR, "metadata": {"note": "word " * 30}}, {}, "metadata"),
        ({"text": "abc", "stars": 4}, {}, "stars"),
        ({"text": "abc", "body": "More."}, {"dataset_text_field": "text"}, "body"),
        ({"text": "abc", "intent": "greet", "category": "talk"}, {}, "category"),
        ({**PAIR, "context": "c"}, {"prompt_template": "{question} {answer}"}, "context"),
        ({"prompt": "<|im_start|>user\nq", "completion": "a", "context": "c"}, {}, "context"),
        (with_tool({"name": "weather", "arguments": "{}", "why": "To know."}), QWEN, "why"),
        ({**PAIR, "image_id": 17}, {}, "image_id"),
        ({**PAIR, "history": "Smoked until 2020."}, {}, "history"),
        ({**PAIR, "reasoning": "on"}, {}, "reasoning"),
        ({**PAIR, "history": [["p", "b"]]}, {"prompt_template": "raw"}, "history"),
        ({**PAIR, "chat_template_kwargs": {"a": 1}}, {"prompt_template": "raw"}, "chat_template_kwargs"),
        ({**PAIR, "system": "s", "system_prompt": "another"}, {}, "system_prompt"),
        ({**PLAIN, "system": "another"}, {}, "system"),
        ({"text": "abc", "topic": "sport"}, {}, "topic"),
        ({"text": "abc", "image_url": "https://example.org/a.png"}, {}, "image_url"),
        (
            {"instruction": "q", "input": "i", "output": "a"},
            {"prompt_template": "{instruction} {output}"},
            "input",
        ),
        ({"messages": [{**user("q"), "train": True}, assistant("a")]}, {}, "train"),
    ],
)
def test_a_known_name_that_is_not_read_is_refused_with_flags_that_work(prepare, row, flags, name):
    refusal = prepare.refusal([row], **flags)
    assert f"['{name}']" in refusal.cause
    assert advised(refusal)
    for reading in advised(refusal):
        assert (~prepare([row], **flags | reading).train.continues).sum() == 1


@pytest.mark.parametrize(
    "spell", [int, str, lambda n: n / 2, lambda n: n > 34, lambda n: [n], lambda n: {"years": n}]
)
def test_a_number_that_varies_beside_a_prompt_is_refused_until_it_is_placed(prepare, spell):
    rows = [{**PAIR, "age": spell(34 if n < 40 else 71)} for n in range(41)]
    shown, left_out = advised(prepare.refusal(rows))
    assert f"user\n{json.dumps(spell(71)).strip(chr(34))}\n\nq<" in prepare.marked(rows, **shown)[-1]
    assert prepare.marked(rows, **left_out) == prepare.marked(rows, rules=2)


def test_numbers_that_count_or_measure_rows_or_are_in_the_prompt_need_no_flag(prepare):
    rows = [
        {"question": f"I am {30 + n}.", "answer": "a", "nr": n, "age": 30 + n, "votes": n * n, "run": 7}
        for n in range(4)
    ]
    assert len(prepare(rows).train) == 4


def test_a_key_is_read_if_the_template_prints_it(prepare):
    template = (
        "{% for m in messages %}{{ m.name if m.role == 'user' else m.role }}: "
        "{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    rows = [{"messages": [{**user("q"), "name": "Kari"}, assistant("a", name="Ola")]}]
    data = prepare(rows, chat_template=template)
    assert prepare.show(data.train)[0].startswith("Kari: q")
    assert data.summary["sources"][0]["unread"] == [{"place": "assistant message", "name": "name", "rows": 1}]


@pytest.mark.parametrize(
    "row",
    [
        {**PAIR, "image": "cat.jpg"},
        {**PAIR, "audio_path": "a.wav"},
        {**PAIR, "scan": "data:image/png;base64,AAAA"},
        {"image": {"path": "cat.jpg"}, "text": "A cat."},
        {**PLAIN, "images": ["cat.jpg"]},
        {**PLAIN, "videos": ["cat.mp4"]},
        {"messages": [{**user("q"), "images": ["AAAA"]}, assistant("a")]},
        {
            "contents": [
                {"role": "user", "parts": [{"fileData": {"fileUri": "gs://b/cat.jpg"}}]},
                assistant("a"),
            ]
        },
        {"messages": [user([{"image": {"format": "png"}}, {"text": "q"}]), assistant("a")]},
        with_tool(returned=[{"type": "image", "source": {"data": "AAAA"}}]),
    ],
)
def test_media_is_refused(prepare, row):
    with pytest.raises(InputError, match=r"line 1: .*(holds an? (image|sound|video)|has a part of type)"):
        prepare([row], **QWEN)


def test_a_prompt_with_media_is_refused(prepare):
    asked = DataSettings(dataset=prepare.write("prompts.jsonl", [{"question": "q", "image": "cat.jpg"}]))
    with pytest.raises(InputError, match="line 1: The column 'image' holds an image"):
        list(read_prompts(asked, ColumnHints()))
    assert len(list(read_prompts(asked, ColumnHints(ignored=frozenset({"image"}))))) == 1


def test_a_key_that_held_the_only_answer_is_named_in_the_refusal(prepare):
    with pytest.raises(InputError, match=r"No example .* \['reply'\] are not read"):
        prepare([{"messages": [user("q"), assistant("", reply="a")]}])
