import pytest

from qlora_dist.errors import InputError
from tests.data.runs import TOOLS, Preparer, assistant, call, llama_like_tokenizer, result, trl_template, user

CHAT = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«a<|im_end|>»\n"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "a"},
        {"prompt": "q", "completion": "a<|im_end|>\n"},
        {"question": "q", "answer": "a", "system": None},
        {"prompt": [user("q")], "completion": [assistant("a")]},
        {"instruction": "q", "input": None, "output": "a", "text": "Made from q and a."},
        {"messages": [user([{"type": "text", "text": "q"}]), assistant("a", tool_calls=None)], "tools": None},
        {"messages": '[{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]'},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
    ],
)
def test_known_shapes_need_no_flags(prepare, row):
    assert prepare.marked([row]) == [CHAT]


def test_named_columns(prepare):
    rows = [{"Ask": "q", "Tell": "a"}]
    assert prepare.marked(rows, prompt_column="Ask", completion_column="tell") == [CHAT]
    assert prepare.marked(rows, dataset_text_field="Ask", ignore_columns="Tell") == ["«q<|im_end|>»"]


def test_context_only_turns(prepare):
    first, second = [user("q"), assistant("a", weight=0)], [user("r"), assistant("b")]
    for row in (
        {"messages": first + second},
        {"prompt": [user("q"), assistant("a"), user("r")], "completion": "b"},
    ):
        assert prepare.answers(prepare([row]).train[0]) == ["b<|im_end|>"]
    everything_else = prepare.marked([{"messages": first + second}], completion_only=False)[0]
    assert everything_else.startswith("«<|im_start|>user")
    assert "assistant\n»a<|im_end|>«\n" in everything_else


def test_the_system_prompt_flag_beats_the_data(prepare):
    rows = [{"messages": [{"role": "system", "content": "old"}, user("q"), assistant("a")]}]
    assert prepare.marked(rows, system_prompt="new") == ["<|im_start|>system\nnew<|im_end|>\n" + CHAT]


def test_tool_calls_in_every_spelling_give_one_text(prepare):
    as_text = {"function": {"name": "weather", "arguments": '{"lat": 1.50}'}}
    openai = [user("q"), {"role": "assistant", "tool_calls": [as_text]}, result(1, "rain"), assistant("a")]
    turns = {"human": "q", "function_call": '{"name": "weather", "arguments": {"lat": 1.50}}'}
    turns.update(observation="rain", gpt="a")
    sharegpt = [{"from": role, "value": text} for role, text in turns.items()]
    data = [
        prepare([row], chat_template=trl_template("qwen2_5"))
        for row in (
            {"messages": openai, "tools": TOOLS},
            {"conversations": sharegpt, "tools": [TOOLS[0]["function"]]},
        )
    ]
    assert data[0].fingerprint == data[1].fingerprint
    assert prepare.answers(data[0].train[0]) == [
        '<tool_call>\n{"name": "weather", "arguments": {"lat": 1.50}}\n</tool_call><|im_end|>',
        "a<|im_end|>",
    ]


def test_alpaca_forms(prepare):
    rows = [{"instruction": "q", "input": "i", "output": "a"}, {"instruction": "q", "output": "a"}]
    bodies = [
        "### Instruction:\nq\n\n### Input:\ni\n\n### Response:\n",
        "### Instruction:\nq\n\n### Response:\n",
    ]
    flags = {"prompt_template": "alpaca_no_preamble", "completion_only": False}
    assert prepare.marked(rows, **flags) == [f"«{body}a<|im_end|>»" for body in bodies]
    prepare.tokenizer.chat_template = None
    with_input, without = prepare.marked(rows)
    assert with_input.startswith("Below is an instruction that describes a task, paired with an input")
    assert without.endswith(f"completes the request.\n\n{bodies[1]}«a<|im_end|>»")


@pytest.mark.parametrize(
    ("template", "flags", "expected"),
    [
        ("Q: {query}\\nA: {response}", {}, "Q: {x}\nA: «{}<|im_end|>»"),
        ("{{{query}}} {response}<|im_end|>", {}, "{{x}} «{}<|im_end|>»"),
        ("{query} is: ", {"completion_column": "response"}, "{x} is: «{}<|im_end|>»"),
        ("{query}={response} END", {"completion_column": "response"}, "{x}=«{} END<|im_end|>»"),
        (
            "{prompt}={completion}",
            {"prompt_column": "query", "completion_column": "response"},
            "{x}=«{}<|im_end|>»",
        ),
        ("{query} Think. {response}", {"completion_only": False}, "«{x} Think. {}<|im_end|>»"),
    ],
)
def test_format_strings(prepare, template, flags, expected):
    assert prepare.marked([{"query": "{x}", "response": "{}"}], prompt_template=template, **flags) == [
        expected
    ]


def test_a_prompt_that_is_already_in_the_template_is_not_wrapped_again(prepare):
    rows = [{"prompt": CHAT.partition("«")[0], "completion": "a"}]
    assert prepare.marked(rows) == [CHAT.rstrip()]


@pytest.mark.parametrize("text", ["yes", "<s>yes", "<s>yes</s>", "<s><s>yes</s></s>", "yes</s>\n"])
def test_one_bos_and_one_eos_that_is_supervised_though_it_pads(tmp_path, text):
    prepare = Preparer(tmp_path, llama_like_tokenizer())
    start = "<s>" if "<s>" in text else "<s> "  # as the tokenizer does: no space after a spelled-out BOS
    assert prepare.marked([{"text": text}]) == [f"«{start}yes</s>»"]
    pair = {"prompt": "<s>no " if "<s>" in text else "no ", "completion": text}
    assert prepare.marked([{**pair, "completion": text.replace("<s>", "")}]) == [f"{start}no «yes</s>»"]


@pytest.mark.parametrize("prepend_scheme", ["first", "always"])
def test_markers_in_plain_text(tmp_path, prepend_scheme):
    prepare = Preparer(tmp_path, llama_like_tokenizer(prepend_scheme))
    closed = [{"text": "<s> [INST] a [/INST] yes</s> [INST] b [/INST] no"}]
    assert prepare.answers(prepare(closed, response_template="[/INST]").train[0]) == [" yes</s>", " no</s>"]
    assert prepare.marked(closed, response_template="[/INST]", completion_only=False) == [
        f"«{closed[0]['text']}</s>»"
    ]

    unclosed = [{"text": "Q: a\nA: yes\nQ: b\nA: no"}]
    data = prepare(unclosed, response_template="A:", instruction_template="\\nQ:")
    assert prepare.answers(data.train[0]) == [" yes", " no</s>"]
    with pytest.raises(InputError, match="--instruction_template"):
        prepare(unclosed, response_template="A:")


def test_ready_token_ids(prepare):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]},
    ]
    train = prepare(rows).train
    assert [it.input_ids.tolist() for it in train] == [[5, 6, 7]] * 3
    assert [it.labels.tolist() for it in train] == [[5, 6, 7], [-100, -100, 7], [-100, 6, 7]]
    assert train.supervised.tolist() == [2, 1, 2]


TEXT, PAIR = {"text": "abc"}, {"prompt": "q", "completion": "a"}


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"foo": "q", "bar": "a"}, {}, r"(?s)\['foo', 'bar'\].*--prompt_column foo --completion_column bar"),
        ({"foo": "q", "bar": "a"}, {"prompt_template": "{foo} {bar} Answer:"}, "no known shape"),
        (PAIR, {"completion_column": "nope"}, "--completion_column nope fits no file"),
        (PAIR, {"prompt_template": "{promt} {completion}"}, "names the column 'promt'"),
        (PAIR, {"prompt_template": "{completion} {prompt}"}, "a field after the answer"),
        (PAIR, {"response_template": "A:"}, "applies only to plain text"),
        (PAIR, {"chat_template": "{% for %}"}, "not valid Jinja"),
        (PAIR, {"chat_template": "missing.jinja"}, "neither Jinja text nor"),
        (TEXT, {"system_prompt": "Hi"}, "--system_prompt applies only"),
        (TEXT, {"completion_only": True}, "--response_template"),
        (TEXT, {"response_template": "A:"}, "occurs in none"),
        ({"prompt": "q", "completion": " "}, {}, "No example .* is left"),
        ({"input_ids": [5, 9999]}, {}, "line 1: The token id 9999 is outside"),
        ({"input_ids": [5, 6.5]}, {}, "whole numbers"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, {}, "shifted"),
        ({"input_ids": [5, 6]}, {"completion_only": True}, "no 'labels'"),
        ({"messages": [{"role": "wizard", "content": "q"}]}, {}, "unknown role 'wizard'"),
        ({"messages": [user("q"), {"role": "assistant", "text": "a"}]}, {}, "Message 2 has no 'content'"),
        ({"messages": [user([{"type": "image"}]), assistant("a")]}, {}, "part of type 'image'"),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, {}, "weight 0.5"),
        ({"messages": [user("q"), assistant("a")] * 2501}, {}, "limit of 5,000 messages"),
        ({"messages": [user("q"), assistant("a")], "tools": TOOLS}, {}, "would drop the tools"),
        ({"messages": [user("q"), assistant("", tool_calls=[call(1, a=1)])]}, {}, "would drop a tool call"),
    ],
)
def test_refusals(prepare, row, flags, message):
    with pytest.raises(InputError, match=message):
        prepare([row], **flags)


def test_the_summary_names_the_columns_that_are_read_and_those_that_are_not(prepare):
    [source] = prepare([{"id": 1, "context": "c", "question": "q", "answer": "a"}]).summary["sources"]
    assert source["unused_columns"] == ["id"]
    assert source["read_as"] == ["prompt and answer (context + question, answer), in the chat template"]


@pytest.mark.parametrize(
    ("flags", "columns"), [({}, "instruction + input"), ({"ignore_columns": "input"}, "instruction")]
)
def test_the_summary_names_alpacas_input_if_it_is_read(prepare, flags, columns):
    data = prepare([{"instruction": "Add.", "input": "2 and 3", "output": "5"}], **flags)
    [source] = data.summary["sources"]
    assert source["read_as"] == [f"Alpaca ({columns}, output), in the chat template"]
