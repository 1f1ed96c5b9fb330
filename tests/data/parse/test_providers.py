"""Each provider's format gives the tokens of its twin in OpenAI's, in training and in generation."""

import json

import pytest

from qlora_dist.config.data import DataSettings
from qlora_dist.data.generated_rows import read_prompts
from qlora_dist.data.read.files import normalize_row_layout
from qlora_dist.errors import InputError
from tests.data.runs import PARAMETERS, TOOLS, assistant, call, result, trl_template, user

QWEN = {"chat_template": trl_template("qwen3")}
OSLO = {"city": "Oslo"}
SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = {"messages": [SYSTEM, user("q"), assistant("a")]}
THOUGHTFUL = {"messages": [user("q"), assistant("a", reasoning_content="Think it over.")]}
TWO_TURNS = {"messages": [user("q"), assistant("a"), user("r"), assistant("b")]}
DESCRIBED = {"name": "weather", "description": "Now."}


def with_tool(called=None, returned="rain", tools=TOOLS):
    """A conversation in which the assistant asks for Oslo's weather."""
    asking = assistant("", tool_calls=[called or call(1, **OSLO)])
    return {"messages": [user("q"), asking, result(1, returned), assistant("a")], "tools": tools}


def text(words):
    return [{"text": words}]


def thinking(*parts):
    return {"messages": [user("q"), assistant([*parts, {"type": "text", "text": "a"}])]}


OUTPUT_TEXT = {"type": "output_text", "text": "a", "annotations": [], "logprobs": []}
VERTEX_SCHEMA = {"type": "OBJECT", "properties": {"city": {"type": "STRING", "description": "A city."}}}
TWINS = {
    "Vertex": (
        {
            "systemInstruction": {"role": "system", "parts": text("Be brief.")},
            "contents": [{"role": "user", "parts": text("q")}, {"role": "model", "parts": text("a")}],
        },
        PLAIN,
    ),
    "Vertex's tools": (
        {
            "contents": [
                {"role": "user", "parts": text("q")},
                {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": OSLO}}]},
                {"parts": [{"functionResponse": {"name": "weather", "response": {"sky": "rain"}}}]},
                {"role": "model", "parts": text("a")},
            ],
            "tools": [{"functionDeclarations": [{**DESCRIBED, "parameters": VERTEX_SCHEMA}]}],
            "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
        },
        with_tool(returned='{"sky": "rain"}'),
    ),
    "Vertex's short forms": (
        {
            "contents": [
                {"parts": "q"},
                {"role": "model", "parts": {"text": "a"}},
                {"parts": ["r"]},
                assistant("b"),
            ]
        },
        TWO_TURNS,
    ),
    "Vertex's thoughts": (thinking({"text": "Think it over.", "thought": True}), THOUGHTFUL),
    "Bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": text("Be brief."),
            "messages": [user(text("q")), assistant(text("a"))],
        },
        PLAIN,
    ),
    "Bedrock's tools": (
        {
            "toolConfig": {"tools": [{"toolSpec": {"inputSchema": {"json": PARAMETERS}, **DESCRIBED}}]},
            "messages": [
                user(text("q")),
                assistant([{"toolUse": {"toolUseId": "t1", "name": "weather", "input": OSLO}}]),
                user([{"toolResult": {"toolUseId": "t1", "content": [{"json": OSLO}], "status": "success"}}]),
                assistant(text("a")),
            ],
        },
        with_tool(returned='{"city": "Oslo"}'),
    ),
    "Bedrock's reasoning": (
        thinking({"reasoningContent": {"reasoningText": {"text": "Think it over.", "signature": "x"}}}),
        THOUGHTFUL,
    ),
    "Anthropic's system blocks": (
        {
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            "messages": PLAIN["messages"][1:],
        },
        PLAIN,
    ),
    "Anthropic's tools": (
        {
            "tools": [{**DESCRIBED, "input_schema": PARAMETERS}],
            "messages": [
                user("q"),
                assistant([{"type": "tool_use", "id": "t1", "name": "weather", "input": OSLO}]),
                user([{"type": "tool_result", "tool_use_id": "t1", "content": "rain", "is_error": False}]),
                assistant("a"),
            ],
        },
        with_tool(),
    ),
    "Anthropic's result beside text": (
        {
            "messages": [
                user("q"),
                assistant([{"type": "tool_use", "id": "t1", "name": "weather", "input": OSLO}]),
                user(
                    [
                        {"type": "tool_result", "content": [{"type": "text", "text": "rain"}]},
                        {"type": "text", "text": "r"},
                    ]
                ),
                assistant("a"),
            ]
        },
        {"messages": [*with_tool()["messages"][:3], user("r"), assistant("a")]},
    ),
    "ms-swift's tools": (
        {
            "tools": json.dumps(TOOLS),
            "messages": [
                user("q"),
                assistant("Wait."),
                *[{"role": "tool_call", "content": json.dumps({"name": "weather", "arguments": OSLO})}] * 2,
                *[{"role": "tool_response", "content": "rain"}] * 2,
                assistant("a"),
            ],
        },
        {
            "tools": TOOLS,
            "messages": [
                user("q"),
                assistant("Wait.", tool_calls=[call(1, **OSLO), call(2, **OSLO)]),
                *[result(number, "rain") for number in (1, 2)],
                assistant("a"),
            ],
        },
    ),
    "ms-swift's exchanges": (
        {"conversation": [{"human": "q", "assistant": "a"}, {"human": "r", "assistant": "b"}]},
        TWO_TURNS,
    ),
    "the Cauldron's exchanges": (
        {"texts": [{"user": "q", "assistant": "a", "source": "AI2D"}, {"user": "r", "assistant": "b"}]},
        TWO_TURNS,
    ),
    "a logged response": (
        {
            "id": "resp_1",
            "object": "response",
            "status": "completed",
            "instructions": "Be brief.",
            "input": "q",
            "output": [
                {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"},
                {"type": "message", "id": "msg_1", "status": "completed", **assistant([OUTPUT_TEXT])},
            ],
            "store": True,
            "previous_response_id": None,
        },
        PLAIN,
    ),
    "a response's reasoning": (
        {
            "input": [user([{"type": "input_text", "text": "q"}])],
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Think it over."}]},
                assistant([OUTPUT_TEXT]),
            ],
        },
        THOUGHTFUL,
    ),
    "a response's tools": (
        {
            "input": [
                user("q"),
                {
                    "type": "function_call",
                    "id": "fc_1",
                    "call_id": "t1",
                    "name": "weather",
                    "arguments": json.dumps(OSLO),
                },
                {"type": "function_call_output", "call_id": "t1", "output": "rain"},
                assistant("a"),
            ],
            "tools": [{"type": "function", **TOOLS[0]["function"]}],
        },
        with_tool(),
    ),
    "a thinking part": (
        thinking({"type": "thinking", "thinking": "Think it over.", "signature": "x"}),
        THOUGHTFUL,
    ),
    "a reasoning part": (thinking({"type": "reasoning", "text": "Think it over."}), THOUGHTFUL),
    "nested thinking": (
        thinking({"type": "thinking", "thinking": [{"type": "text", "text": "Think it over."}]}),
        THOUGHTFUL,
    ),
    "a flat tool": (with_tool(tools=[{"type": "function", **TOOLS[0]["function"]}]), with_tool()),
    "input_schema under function": (
        with_tool(tools=[{"type": "function", "function": {**DESCRIBED, "input_schema": PARAMETERS}}]),
        with_tool(),
    ),
    "args": (with_tool({"name": "weather", "args": OSLO, "id": "t1", "type": "tool_call"}), with_tool()),
    "arguments encoded twice": (
        with_tool({"function": {"name": "weather", "arguments": json.dumps(json.dumps(OSLO))}}),
        with_tool(),
    ),
    "an empty list as a result": (with_tool(returned=[]), with_tool(returned="[]")),
    "a result with a type": (
        with_tool(returned=[{"type": "hotel"}]),
        with_tool(returned='[{"type": "hotel"}]'),
    ),
    "a result that is an image's record": (
        with_tool(returned=[{"type": "image", "title": "Oslo"}]),
        with_tool(returned='[{"type": "image", "title": "Oslo"}]'),
    ),
    "text under value": (
        {"messages": [SYSTEM, user([{"type": "text", "value": "q"}]), assistant("a")]},
        PLAIN,
    ),
    "a refusal": ({"messages": [SYSTEM, user("q"), assistant(None, refusal="a")]}, PLAIN),
    "a refusal part": (
        {"messages": [SYSTEM, user("q"), assistant([{"type": "refusal", "refusal": "a"}])]},
        PLAIN,
    ),
    "Dolly": (
        {"instruction": "q", "context": "c", "response": "a", "category": "closed_qa"},
        {"messages": [user("q\n\nc"), assistant("a")]},
    ),
    "an object as the answer": (
        {"prompt": "q", "completion": {"name": "Åse", "role": "cook"}},
        {"messages": [user("q"), assistant('{"name": "Åse", "role": "cook"}')]},
    ),
    "an object with a message's keys": (
        {"prompt": "q", "completion": {"from": "Oslo", "value": 3}},
        {"messages": [user("q"), assistant('{"from": "Oslo", "value": 3}')]},
    ),
    "objects as the answer": (
        {"instruction": "q", "output": [OSLO]},
        {"messages": [user("q"), assistant('[{"city": "Oslo"}]')]},
    ),
    "an object as a message's answer": (
        {"messages": [user("q"), assistant(OSLO)]},
        {"messages": [user("q"), assistant('{"city": "Oslo"}')]},
    ),
    "messages in a table's cells": (
        {"prompt": json.dumps([SYSTEM, user("q")]), "completion": json.dumps([assistant("a")], indent=1)},
        PLAIN,
    ),
    "transcripts as text": (
        {"prompt": json.dumps(PLAIN["messages"]), "completion": json.dumps([user("r")])},
        {"messages": [user(json.dumps(PLAIN["messages"])), assistant('[{"role": "user", "content": "r"}]')]},
    ),
    "records as text": (
        {"prompt": '[{"name": "Kari", "role": "user"}]', "completion": "a"},
        {"messages": [user('[{"name": "Kari", "role": "user"}]'), assistant("a")]},
    ),
    "a request as the prompt": (
        {
            "prompt": {"messages": with_tool()["messages"][:-1], "tools": TOOLS, "parallel_tool_calls": True},
            "completion": [assistant("a")],
        },
        {"prompt": with_tool()["messages"][:-1], "completion": [assistant("a")], "tools": TOOLS},
    ),
    "system_prompt": ({"system_prompt": "Be brief.", "question": "q", "answer": "a"}, PLAIN),
    "reasoning": ({"question": "q", "reasoning": "Think it over.", "answer": "a"}, THOUGHTFUL),
    "history in pairs": ({"instruction": "r", "output": "b", "history": [["q", "a"]]}, TWO_TURNS),
    "history in a table": ({"instruction": "r", "output": "b", "history": '[["q", "a"]]'}, TWO_TURNS),
    "history in messages": (
        {"prompt": "r", "completion": "b", "history": TWO_TURNS["messages"][:2]},
        TWO_TURNS,
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_format_gives_the_tokens_of_its_twin(prepare, name):
    row, twin = TWINS[name]
    expected = prepare([twin], **QWEN)
    data = prepare([row], **QWEN)
    assert prepare.show(data.train) == prepare.show(expected.train)
    assert data.fingerprint == expected.fingerprint
    assert data.summary["sources"][0]["unread"] == []

    settings = DataSettings(dataset=prepare.write("prompts.jsonl", [row, twin]))
    asked, twin_asked = (
        data.prompt_format.encode_prompt(prepare.tokenizer, prompt)
        for prompt, _ in read_prompts(settings, data.prompt_format.hints)
    )
    assert asked == twin_asked
    assert asked == data.train[-1].input_ids.tolist()[: len(asked)]


def test_a_responses_settings_are_left_out_but_not_the_schema_of_its_answer():
    row = {"prompt": "q", "completion": [assistant("a")]}
    logged = {"input": "q", "output": row["completion"], "reasoning": {"effort": "low"}}
    assert normalize_row_layout(logged | {"text": {"format": {"type": "text"}}}, lambda _: False) == row
    schema = {"format": {"type": "json_schema", "schema": PARAMETERS}}
    assert normalize_row_layout(logged | {"text": schema}, lambda _: False) == row | {"text_format": schema}


def test_known_columns_are_read_without_a_chat_template(prepare):
    prepare.tokenizer.chat_template = None
    row = {"system_prompt": "s", "instruction": "q", "context": "c", "response": {"n": 1}}
    twin = {"system": "s", "instruction": "q", "input": "c", "output": '{"n": 1}'}
    assert prepare([row]).fingerprint == prepare([twin]).fingerprint


def test_a_column_that_a_format_string_places_is_read_as_nothing_else(prepare):
    row = {"system_prompt": "s", "context": "c", "label": False, "instruction": "q", "output": "a"}
    template = "{context} {system_prompt} {label} {prompt} {completion}"
    assert prepare.marked([row], prompt_template=template) == ["c s false q «a<|im_end|>»"]


def test_a_row_sets_the_variables_of_its_template(prepare):
    template = "{{ tone }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    rows = [{**PLAIN, "chat_template_kwargs": {"tone": tone}} for tone in ("dry", "warm")]
    data = prepare(rows, chat_template=template)
    assert [it.partition("system")[0] for it in prepare.show(data.train)] == ["dry", "warm"]
    assert data.summary["sources"][0]["unused_columns"] == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (with_tool({"name": "weather", "params": OSLO}), r"no arguments, and the unknown keys \['params'\]"),
        (
            {"messages": [user([{"type": "text", "body": "q"}]), assistant("a")]},
            r"no 'text', only \['body'\]",
        ),
        ({"input": "q", "output": [assistant("a", type="message", status="incomplete")]}, "no whole answer"),
        ({"input": "q", "output": [assistant("a")], "previous_response_id": "resp_1"}, "not in the row"),
        (
            {"input": [user("q"), {"type": "web_search_call", "status": "completed"}]},
            "no chat template can show",
        ),
        (
            {"messages": [user("<ref-object>?"), assistant("<bbox>")], "objects": {"ref": ["a"]}},
            "placeholders",
        ),
        ({"messages": [user(None), assistant("a")]}, "content is null"),
        ({"messages": [user([]), assistant("a")]}, "content is null or an empty list"),
        (
            {"messages": [user([{"type": "tool_result", "data": 1}]), assistant("a")]},
            "result with no 'content'",
        ),
        ({"question": "q", "answer": ["one way", "another"]}, "is a list of 2 texts, not text"),
        ({"prompt": "q", "completion": [{"type": "text", "text": "a"}]}, "holds a message's parts"),
        ({"prompt": "q", "completion": [{"role": "asistant", "content": "a"}]}, "unknown role 'asistant'"),
        ({"prompt": [user("q")], "completion": [{"speaker": "bot", "content": "a"}]}, "no 'role'"),
        ({"prompt": repr([user("q")]), "completion": repr([assistant("a")])}, "'prompt' is not valid JSON"),
        ({"contents": [*with_tool()["messages"][:3], {"parts": text("a")}]}, "Message 4 has no 'role'"),
        ({"messages": [user("q"), assistant("a"), assistant("b")]}, "Messages 2 and 3 are answers in a row"),
    ],
)
def test_what_cannot_be_read_is_a_bad_row(prepare, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        prepare([row], **QWEN)
