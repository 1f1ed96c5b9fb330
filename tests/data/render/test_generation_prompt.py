"""For every template that trl ships: an answer is learned after the prompt that inference gives."""

import datetime
import json
import re
from collections import Counter

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from qlora_dist.config.data import DATA_RULES_VERSION
from qlora_dist.data.parse.shapes import RowSchema
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.render.prompt_format import PromptFormat, PromptRenderer
from qlora_dist.data.render.template import trl_templates
from qlora_dist.data.render.tokens import SpanTokenizer
from qlora_dist.errors import InputError
from tests.data.runs import TOOLS, assistant, call, llama_like_tokenizer, result, user
from tests.sweeps import sweep

THOUGHT = "add them"
ANSWERS = [
    assistant("Five."),
    assistant(f"<think>\n{THOUGHT}\n</think>\n\nFive."),
    *(assistant("Five.", **{key: THOUGHT}) for key in ("reasoning_content", "reasoning", "thinking")),
]
HISTORY = [user("1 + 1?"), assistant("Two.", reasoning_content="count"), user("2 + 3?")]
ASK = [user("Rain?"), assistant("", tool_calls=[call(1, city="Oslo")], reasoning_content="look it up")]


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = llama_like_tokenizer()
    tokenizer.add_tokens(["<|user|>", "<|observation|>"], special_tokens=True)  # these end GLM's turns
    return SpanTokenizer(tokenizer)


def learned(
    template, vocabulary, variables, messages, tools=None, *, exact_context=False, rules=DATA_RULES_VERSION
):
    """Yields the text before each learned answer, the generation prompt for it, and the answer."""
    today = datetime.date.today().isoformat()
    prompt_format = PromptFormat(
        chat_template=template,
        date=today,
        chat_template_kwargs=variables,
        exact_context=exact_context,
        rules=rules,
    )
    formatter = PromptRenderer(prompt_format, vocabulary)
    row = {"messages": messages, "tools": tools}
    examples = formatter.render_examples(row, RowSchema("conversation", "messages"), "chat", None, Counter())
    spans = [(it.text, span) for it in examples for span in it.supervised]
    places = [index for index, it in enumerate(messages) if it["role"] == "assistant"]
    for (text, (start, end)), index in zip(spans, places, strict=True):
        # Older releases of transformers hand a template only the key that the client wrote.
        history = [
            {**it, "thinking": it["reasoning_content"], "reasoning": it["reasoning_content"]}
            if "reasoning_content" in it
            else it
            for it in messages[:index]
        ]
        (prompt,), _ = render_jinja_template(
            [formatter.chat.masker_for_row().template.adapt_messages(history)],
            tools,
            chat_template=template,
            add_generation_prompt=True,
            **vocabulary.named_tokens,
            **variables,
        )
        yield text[:start], prompt, text[start:end]


def is_thinking_off(template, vocabulary, variables):
    """Then reasoning is refused, with a flag that has it learned."""
    messages = [user("2 + 3?"), ANSWERS[2]]
    try:
        list(learned(template, vocabulary, variables, messages))
    except BadRow as refusal:
        advised = json.loads(re.search("--chat_template_kwargs '(.*)'", refusal.fix)[1])
        ((_, prompt, turn),) = learned(template, vocabulary, variables | advised, messages)
        assert THOUGHT in turn and not prompt.rstrip().endswith("</think>")
        return True
    return False


@pytest.mark.parametrize("name", sweep(list(trl_templates()), usual=sorted(trl_templates())[::5]))
def test_an_answer_follows_the_generation_prompt_with_its_reasoning(name, vocabulary):
    template = trl_templates()[name].read_text()
    switches = [switch for switch in ("enable_thinking", "thinking") if switch in template][:1]
    for variables in [{}, *({switch: value} for switch in switches for value in (False, True))]:
        # A run of an earlier release learns reasoning also while thinking is off.
        rules = 2 if is_thinking_off(template, vocabulary, variables) else DATA_RULES_VERSION
        for answer in ANSWERS[:3] if variables else ANSWERS:
            ((before, prompt, turn),) = learned(
                template, vocabulary, variables, [user("2 + 3?"), answer], rules=rules
            )
            assert before == prompt
            assert turn.count("Five.") == 1
            assert turn.partition("Five.")[0].count(THOUGHT) == (answer != ANSWERS[0])
            if prompt.rstrip().endswith("<think>"):
                assert rules == DATA_RULES_VERSION
                assert turn.count("</think>") == 1 and "<think>" not in turn
        if variables and name.endswith("_training"):
            continue  # the longer conversations take most of the time, and its original has them

        *_, (before, prompt, turn) = learned(
            template, vocabulary, variables, [*HISTORY, ANSWERS[1], user("?")], rules=rules
        )
        assert before == prompt and THOUGHT in turn

        for messages, tools, words in (
            ([*HISTORY, ANSWERS[2]], None, ["count", THOUGHT]),
            ([*ASK, result(1, "rain"), assistant("Wet.")], TOOLS, ["look it up", "Wet."]),
        ):
            try:
                answers = list(
                    learned(template, vocabulary, variables, messages, tools, exact_context=True, rules=rules)
                )
            except BadRow as refusal:
                assert tools and refusal.cause.startswith("The chat template ")  # it has no place for tools
                continue
            for (before, prompt, turn), word in zip(answers, words, strict=True):
                assert before == prompt and word in turn


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        ("deepseek_r1_distill", ANSWERS[1], "<think>\n«add them\n</think>\n\nFive.<"),
        ("deepseek_r1_distill", ANSWERS[3], "<think>\n«add them\n</think>\n\nFive.<"),
        (
            "deepseek_r1_distill",
            assistant("add them\n</think>\n\nFive."),
            "<think>\n«add them\n</think>\n\nFive.<",
        ),
        ("deepseek_r1_distill", ANSWERS[0], "<think>\n«\n</think>\n\nFive.<"),
        ("deepseek_r1_distill_v2", assistant("<think>5</think>5"), "«<think>5</think>5<"),
        ("gptoss", ANSWERS[1], "«<|channel|>analysis<|message|>add them<|end|>"),
        ("qwen3_8", ANSWERS[1], "<think>\n«add them\n</think>\n\nFive.<|im_end|>»"),
        (
            "qwen3",
            {**ANSWERS[1], "reasoning_content": ""},
            "«<think>\nadd them\n</think>\n\nFive.<|im_end|>»",
        ),
    ],
)
def test_reasoning_takes_the_form_that_the_model_writes(prepare, template, answer, expected):
    (text,) = prepare.marked([{"messages": [user("2 + 3?"), answer]}], chat_template=template)
    assert expected in text


def test_reasoning_with_no_place_of_its_own_is_reported(prepare, caplog):
    rows = [{"messages": [user("2 + 3?"), ANSWERS[2]]}]
    prepare(rows, chat_template="qwen3")
    assert "reason" not in caplog.text.replace(str(prepare.folder), "")
    prepare(rows)
    assert "the chat template has no place for it: 1." in caplog.text


@pytest.mark.parametrize("template", ["qwen3", "gemma4_v5", "glm4moe"])
def test_reasoning_is_refused_while_the_prompt_turns_thinking_off(prepare, template):
    row = {"messages": [user("2 + 3?"), ANSWERS[1]]}
    off = {"chat_template": template, "chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(InputError, match=r"line 1: .* prompt turns thinking off"):
        prepare([row], **off)
    assert THOUGHT in prepare.marked([{**row, "chat_template_kwargs": {"enable_thinking": True}}], **off)[0]


def test_reasoning_that_was_cut_off_is_refused_where_the_prompt_opens_it(prepare):
    with pytest.raises(InputError, match="Message 2 opens <think> and never closes it"):
        prepare([{"messages": [user("q"), assistant("<think>\nso")]}], chat_template="deepseek_r1_distill")


def test_plain_text_opens_as_the_tokenizer_opens_it(prepare):
    prepare.tokenizer = tokenizer = llama_like_tokenizer()
    texts = ["The capital", " is Paris", "\nyes"]
    for example, text in zip(prepare([{"text": it} for it in texts]).train, texts, strict=True):
        assert example.input_ids.tolist() == tokenizer(text + "</s>")["input_ids"]
