"""Conversations in OpenAI's and ShareGPT's spellings, brought to the one that chat templates read."""

import json
from dataclasses import dataclass
from typing import Any

from qlora_dist.data.rows.shapes import Shape
from qlora_dist.data.rows.values import BadRow, as_text, parse_json

Message = dict[str, Any]

MAX_MESSAGES = 5000
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}


@dataclass
class Conversation:
    messages: list[Message]
    learn: list[bool]  # for each message: is it an answer to supervise?
    context_only: list[int]  # the answers with weight 0, which stay unsupervised even when prompts are not
    tools: list[dict[str, Any]] | None


def holds_messages(values: dict[str, object], shape: Shape) -> bool:
    if shape.kind == "conversation":
        return True
    return shape.kind == "prompt and answer" and any(
        isinstance(cell := values.get(column), list) and cell and isinstance(cell[0], dict)
        for column in (shape.main, shape.answer or "")
    )


def read_conversation(values: dict[str, object], shape: Shape, system_prompt: str | None) -> Conversation:
    if shape.kind == "conversation":
        turns = _turns(_list(values.get(shape.main), shape.main))
    else:
        prompt, answer = values.get(shape.main), values.get(shape.answer or "")
        if shape.kind == "Alpaca" and (extra := as_text(values.get("input"), "The column 'input'")).strip():
            prompt = f"{as_text(prompt, f'The column {shape.main!r}')}\n\n{extra}"
        turns = [(message, False) for message, _ in _side(prompt, "user", shape.main)]
        if answer is not None:
            turns += _side(answer, "assistant", shape.answer or "")

    has_system = bool(turns) and turns[0][0]["role"] == "system"
    system = system_prompt
    if system is None and not has_system:
        system = as_text(values.get("system"), "The column 'system'") or None
    if system is not None:
        turns = [({"role": "system", "content": system}, False), *turns[has_system:]]
    if not turns:
        raise BadRow(f"The column {shape.main!r} holds no messages.", "Fill it or remove the row.")
    messages = [message for message, _ in turns]
    context_only = [
        n for n, it in enumerate(messages) if it.pop("weight", 1) == 0 and it["role"] == "assistant"
    ]
    return Conversation(messages, [learn for _, learn in turns], context_only, _tools(values))


def _side(value: object, role: str, column: str) -> list[tuple[Message, bool]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return _turns(value)
    text = as_text(value, f"The column {column!r}")
    return [({"role": role, "content": text}, role == "assistant" and bool(text.strip()))]


def _list(value: object, what: str) -> list[Any]:
    """A list of objects, also when a table holds it as JSON text."""
    if isinstance(value, str):
        value = parse_json(value, f"{what!r}") if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list):
        raise BadRow(f"{what!r} is not a list.", "Write it as a list of objects.")
    return [_object(item, f"An entry of {what!r}") for item in value]


def _object(value: object, what: str) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, what)
    if not isinstance(value, dict):
        raise BadRow(f"{what} is not an object.", "Write it as a JSON object, with named fields.")
    return value


def _turns(entries: list[object]) -> list[tuple[Message, bool]]:
    if len(entries) > MAX_MESSAGES:
        raise BadRow(
            f"The row is over the limit of {MAX_MESSAGES:,} messages.", "Split it into several rows."
        )
    return [_turn(_object(entry, f"Message {n}"), f"Message {n}") for n, entry in enumerate(entries, 1)]


def _turn(entry: dict[str, object], what: str) -> tuple[Message, bool]:
    fields: Message = {key.lower(): value for key, value in entry.items() if value is not None}
    spelled = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    if spelled not in _ROLES:
        cause = f"has the unknown role {spelled!r}" if spelled else "has no 'role' or 'from'"
        raise BadRow(f"{what} {cause}.", "Use system, user, assistant or tool.")
    role = _ROLES[spelled]
    content = fields.pop("content", fields.pop("value", None))
    weight = fields.get("weight", 1)
    if weight not in (0, 1):
        raise BadRow(f"{what} has the weight {weight!r}.", "Use the number 0 for context only, or 1.")

    calls = _list(fields.pop("tool_calls", None), "tool_calls")
    if "function_call" in fields:
        calls.append(_object(fields.pop("function_call"), f"{what}'s function_call"))
    if spelled == "function_call":
        parsed = parse_json(content, what) if isinstance(content, str) else content
        calls, content = _list(parsed if isinstance(parsed, list) else [parsed], "function_call"), None
    if calls:
        if role != "assistant":
            raise BadRow(f"{what} has tool calls, but is not the assistant's.", "Correct its role.")
        fields["tool_calls"] = [_call(call, what) for call in calls]
    elif content is None and not any(key.lower() in ("content", "value") for key in entry):
        raise BadRow(f"{what} has no 'content' or 'value', only {list(entry)}.", "Give it its text.")

    text = _content(content, role, what)
    says_something = bool(text.strip() or calls or any(fields.get(key) for key in REASONING_KEYS))
    return {"role": role, "content": text, **fields}, role == "assistant" and weight == 1 and says_something


def _content(content: object, role: str, what: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if other := next((part["type"] for part in content if part["type"] != "text"), None):
            raise BadRow(
                f"{what} has a part of type {other!r}.", "Only text can be trained on; remove the part."
            )
        return "".join(as_text(part.get("text"), what) for part in content)
    if role == "tool" and isinstance(content, dict | list):
        return _json_text(content)
    return as_text(content, f"{what}'s content")


def _json_text(value: object) -> str:
    """Like json.dumps, but numbers keep their spelling."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json_text(key)}: {_json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    return (
        as_text(value, "") if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
    )


def _call(call: dict[str, object], what: str) -> dict[str, Any]:
    function = _object(call.get("function") or call, f"{what}'s tool call")
    if not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has a tool call with no name.", "Give it a 'name' and 'arguments'.")
    # OpenAI stores the arguments as JSON text, which most templates would quote a second time.
    arguments = _object(
        function.get("arguments") or function.get("parameters") or {}, f"{what}'s 'arguments'"
    )
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(values: dict[str, object]) -> list[dict[str, Any]] | None:
    tools = [tool for column in ("tools", "functions") for tool in _list(values.get(column), column)]
    # Many templates look only under "function", and would print a bare definition as an empty one.
    return [
        tool if "type" in tool or "function" in tool else {"type": "function", "function": tool}
        for tool in tools
    ] or None
