"""Messages in each provider's spelling, brought to the one that chat templates read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from qlora_dist.data.rows.ledger import Fields, Ledger, fields_of, take
from qlora_dist.data.rows.names import is_empty, snake_case
from qlora_dist.data.rows.parts import Content, is_result, read_content
from qlora_dist.data.rows.tools import read_call
from qlora_dist.data.rows.values import BadRow, as_object, as_objects, parse_json
from qlora_dist.data.rows.verdicts import take_marks

Message = dict[str, Any]

MAX_MESSAGES = 5000
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLE_FIX = "Use system, user, assistant or tool, or give each speaker one of them with --roles."
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts")
_CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is the call.
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(
        ("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"
    ),
    "system": "system",
    "developer": "developer",
}
# The entries of OpenAI's Responses format that have no role, each with the keys of which it needs one.
_ITEMS = {
    "function_call": ("arguments",),
    "function_call_output": ("output",),
    "reasoning": ("summary", "content"),
}


class Turn(NamedTuple):
    message: Message
    learn: bool  # it is an answer to supervise
    context_only: bool = False  # it is an answer with a mark against learning


def plain_turn(role: str, text: str) -> Turn:
    """Makes the turn of a message that is only text."""
    return Turn({"role": role, "content": text}, role == "assistant" and bool(text.strip()))


def known_role(name: str) -> str | None:
    """Returns the role that a speaker's name, in lower case, stands for with no flag."""
    return _ROLES.get(name)


def is_message(value: object) -> bool:
    """Tells a message from any other object, such as a person with a `role`."""
    if not isinstance(value, dict):
        return False
    fields = {snake_case(key): item for key, item in value.items()}
    if fields.keys() >= {"role", "content"}:
        return True  # and a misspelled role will be refused
    has_role = str(take(fields, *_ROLE_KEYS)).strip().lower() in _ROLES
    return has_role and not fields.keys().isdisjoint((*_CONTENT_KEYS, "text", "tool_calls", "function_call"))


def is_item(value: object) -> bool:
    """Tells whether a value is a call, a result or reasoning in OpenAI's Responses format."""
    if not isinstance(value, dict) or "role" in value:
        return False
    kind = str(value.get("type"))
    is_built_in = kind.endswith(("_call", "_call_output"))  # such as a web search
    return not value.keys().isdisjoint(_ITEMS.get(kind, ("call_id", "status") * is_built_in))


def read_messages(entries: Sequence[object], ledger: Ledger) -> list[Turn]:
    """Reads a list of messages. One that carries tools' results gives a turn for each."""
    _check_count(entries)
    turns: list[Turn] = []
    is_open = False  # whether the last turn is a piece of an answer, which the next piece continues
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, dict) and len(entry) == 2:  # nearly all are a role and a text
            role = entry.get("role") or entry.get("from")
            text = entry.get("content") or entry.get("value")
            if isinstance(text, str) and isinstance(role, str) and role in _ROLES and role not in _CALL_ROLES:
                _append(turns, [plain_turn(_ROLES[role], text)], may_join=is_open)
                is_open = False
                continue
        what = f"Message {number}"
        is_asked = bool(turns) and turns[-1].message["role"] in ("user", "tool")
        entry = as_object(entry, what)
        is_piece = is_item(entry) or (entry.get("role") or entry.get("from")) == "tool_call"
        message = _from_item(entry, what) if is_item(entry) else entry
        _append(turns, _read_message(message, what, ledger, is_asked=is_asked), may_join=is_piece or is_open)
        is_open = entry.get("type") == "reasoning"
    _check_count(turns)
    return turns


def _from_item(item: Fields, what: str) -> Fields:
    """Returns an item of the Responses format as a message."""
    rest = {key: it for key, it in item.items() if key not in ("type", "id")}
    state = {"status": rest.pop("status", None)}
    match item["type"]:
        case "function_call":
            return {"role": "assistant", "tool_calls": [rest], **state}
        case "function_call_output":
            result = {"content": rest.pop("output", None), "tool_call_id": rest.pop("call_id", None)}
            return {"role": "tool", **result, **rest, **state}
        case "reasoning":
            rest.pop("encrypted_content", None)
            summary, whole = rest.pop("summary", None), rest.pop("content", None)
            parts = whole or summary or []
            if isinstance(parts, list):  # Each part is a paragraph.
                parts = [it for part in parts for it in ({"type": "text", "text": "\n\n"}, part)][1:]
            return {"role": "assistant", "content": [{"type": "reasoning", "text": parts}], **rest, **state}
    raise BadRow(
        f"{what} is a {item['type']!r}, which no chat template can show.",
        "Write it as a function_call and its function_call_output.",
    )


def _append(turns: list[Turn], new: list[Turn], *, may_join: bool) -> None:
    """Some formats give an answer's reasoning, its text and each of its calls an entry of their own."""
    if not (may_join and turns and turns[-1].message["role"] == new[0].message["role"] == "assistant"):
        turns += new
        return
    first, second = turns[-1], new[0]
    joined = dict(first.message)
    for key, value in second.message.items():
        if key in ("content", "tool_calls", *REASONING_KEYS) and joined.get(key):
            value = joined[key] + ("\n\n" + value if value and isinstance(value, str) else value)
        joined[key] = value
    # A mark on any piece holds for the whole answer.
    context_only = first.context_only or second.context_only
    turns[-1] = Turn(joined, (first.learn or second.learn) and not context_only, context_only)


def _check_count(messages: Sequence[object]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise BadRow(
            f"The row is over the limit of {MAX_MESSAGES:,} messages.", "Split it into several rows."
        )


def _read_message(entry: Fields, what: str, ledger: Ledger, *, is_asked: bool) -> list[Turn]:
    fields = fields_of(entry, what)
    spelled = str(take(fields, *_ROLE_KEYS) or "").strip().lower()
    if not is_empty(parts := fields.get("parts")):
        # Vertex takes a lone part for a list and a string for a text part. It also lets the user's role be
        # left out, but where an answer is due, text with no role may as well be that answer.
        listed = parts if isinstance(parts, list) else [parts]
        fields["parts"] = listed = [{"text": it} if isinstance(it, str) else it for it in listed]
        if not spelled and (not is_asked or any(map(is_result, listed))):
            spelled = "user"
    if spelled not in _ROLES:
        cause = f"has the unknown role {spelled!r}" if spelled else "has no 'role' or 'from'"
        raise BadRow(f"{what} {cause}.", ROLE_FIX)
    role = _ROLES[spelled]
    value = take(fields, *_CONTENT_KEYS)
    if fields.get("type") == "message":
        del fields["type"]
    if fields.get("status") == "completed":
        del fields["status"]
    # Some data sets spell each message both ways.
    if fields.get("value") == value and _ROLES.get(str(fields.get("from"))) == role:
        fields = {key: item for key, item in fields.items() if key not in ("from", "value")}
    if role == "assistant" and is_empty(value) and isinstance(fields.get("refusal"), str):
        value = fields.pop("refusal")

    calls = as_objects(take(fields, "tool_calls"), "tool_calls")
    if function_call := take(fields, "function_call"):
        calls.append(as_object(function_call, f"{what}'s function_call"))
    if spelled in _CALL_ROLES:
        parsed = parse_json(value, what) if isinstance(value, str) else value
        calls += as_objects(parsed if isinstance(parsed, list) else [parsed], spelled)
        value = None
    if value is None and not calls and not any(snake_case(key) in _CONTENT_KEYS for key in entry):
        raise BadRow(f"{what} has no 'content' or 'value', only {list(entry)}.", "Give it its text.")
    if role == "user" and value in (None, []):
        raise BadRow(f"{what} is the user's, and its content is null or an empty list.", "Give it its text.")

    content = read_content(value, role, what, ledger)
    content.calls += [read_call(call, what, ledger) for call in calls]
    if (content.calls or content.reasoning) and role != "assistant":
        raise BadRow(f"{what} has tool calls or reasoning, but is not the assistant's.", "Correct its role.")
    results = [Turn(result, learn=False) for result in content.results]
    if results and (content.calls or content.reasoning):
        raise BadRow(f"{what} holds both an answer and a tool's result.", "Give each a message of its own.")

    allowed = take_marks(fields, what, ledger, is_answer=role == "assistant")
    message = _message(role, content, fields, ledger)
    rest = ledger.leave(f"{role} message", fields, entry, passed_on=True)
    taken = (*message, *REASONING_KEYS)
    message |= {key.lower(): item for key, item in rest.items() if key.lower() not in taken}
    if results and not content.text:
        return results
    if role != "assistant":
        ledger.has_empty_prompt |= role == "user" and not content.text
        return [*results, Turn(message, learn=False)]
    says_something = content.text.strip() or content.calls or any(map(message.get, REASONING_KEYS))
    return [*results, Turn(message, allowed and bool(says_something), context_only=not allowed)]


def _message(role: str, content: Content, fields: Fields, ledger: Ledger) -> Message:
    """Builds the message, and takes from `fields` the keys that every message of its role may have."""
    message: Message = {"role": role, "content": content.text}
    if role == "tool":
        message |= {key: fields.pop(key) for key in ("name", "tool_call_id") if key in fields}
    elif role == "assistant":
        keys = [key for key in REASONING_KEYS if isinstance(fields.get(key), str) and not ledger.ignores(key)]
        message |= {key: fields.pop(key) for key in keys}
        if content.reasoning and not any(message[key] == content.reasoning for key in keys):
            message["reasoning_content"] = message.get("reasoning_content", "") + content.reasoning
        if content.calls:
            message["tool_calls"] = content.calls
    return message
