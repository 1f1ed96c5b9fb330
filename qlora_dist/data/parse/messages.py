"""Normalises each provider's messages, content parts and tool calls to the form that chat templates take."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qlora_dist.data.parse.columns import (
    ColumnUsage,
    Fields,
    is_empty,
    is_ignorable_metadata,
    pop_first_field,
    snake_case,
    snake_case_fields,
    unsupported_media_error,
)
from qlora_dist.data.parse.quality import pop_loss_mask_flags
from qlora_dist.data.parse.values import (
    BadRow,
    as_json_object,
    as_json_objects,
    as_text,
    json_text,
    parse_json,
)

Message = dict[str, Any]

_TOOL_COLUMNS = ("tools", "functions", "toolconfig", "tool_config")
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "id")
_SCHEMA_KEYS = ("parameters", "input_schema", "parameters_json_schema")
_RESULT_METADATA_KEYS = {*_CALL_ID_KEYS, "name", "is_error", "status", "cache_control"}
_FUNCTION_KEYS = ("name", "description", "parameters")
_VERTEX_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")

_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "summary_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "reasoning_content", "reasoning_text"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response"), "result"),
    "cache_point": "setting",
}
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "document", "file")
_PAYLOAD_KEYS = {"source", "data", *_MEDIA_TYPES}

MAX_MESSAGES = 5000
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLE_FIX = "Use system, user, assistant or tool, or give each speaker one of them with --roles."
_ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "parts")
_CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is the call.
_ROLE_ALIASES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(
        ("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"
    ),
    "system": "system",
    "developer": "developer",
}
_TEXT_ROLES = _ROLE_ALIASES.keys() - _CALL_ROLES
# The entries of OpenAI's Responses format that have no role, each with the keys of which it needs one.
_RESPONSE_ITEM_KEYS = {
    "function_call": ("arguments",),
    "function_call_output": ("output",),
    "reasoning": ("summary", "content"),
}


class Turn(NamedTuple):
    """A normalised message, and whether it is supervised."""

    message: Message
    learn: bool  # it is an answer to supervise
    context_only: bool = False  # it is an answer with a mark against learning


@dataclass
class MessageContent:
    """A message's content, sorted by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)
    results: list[Fields] = field(default_factory=list)  # each is a tool's message


def text_turn(role: str, text: str) -> Turn:
    """Makes the turn of a message that is only text."""
    return Turn({"role": role, "content": text}, role == "assistant" and bool(text.strip()))


def canonical_role(name: str) -> str | None:
    """Returns the role that a speaker's name, in lower case, stands for with no flag."""
    return _ROLE_ALIASES.get(name)


def is_message(value: object) -> bool:
    """Tells a message from any other object, such as a person with a `role`."""
    if not isinstance(value, dict):
        return False
    fields = {snake_case(key): item for key, item in value.items()}
    if fields.keys() >= {"role", "content"}:
        return True  # and a misspelled role will be refused
    has_role = str(pop_first_field(fields, *_ROLE_KEYS)).strip().lower() in _ROLE_ALIASES
    return has_role and not fields.keys().isdisjoint((*CONTENT_KEYS, "text", "tool_calls", "function_call"))


def is_openai_response_item(value: object) -> bool:
    """Tells whether a value is a call, a result or reasoning in OpenAI's Responses format."""
    if not isinstance(value, dict) or "role" in value:
        return False
    kind = str(value.get("type"))
    is_built_in = kind.endswith(("_call", "_call_output"))  # such as a web search
    return not value.keys().isdisjoint(_RESPONSE_ITEM_KEYS.get(kind, ("call_id", "status") * is_built_in))


def read_messages(entries: Sequence[object], usage: ColumnUsage) -> list[Turn]:
    """Reads a list of messages. One that carries tools' results gives a turn for each."""
    _check_message_count(entries)
    turns: list[Turn] = []
    is_open = False  # whether the last turn is a piece of an answer, which the next piece continues
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, dict) and len(entry) == 2:  # nearly all are a role and a text
            role = entry.get("role") or entry.get("from")
            text = entry.get("content") or entry.get("value")
            if isinstance(text, str) and isinstance(role, str) and role in _TEXT_ROLES:
                _append_or_merge_turns(turns, [text_turn(_ROLE_ALIASES[role], text)], may_join=is_open)
                is_open = False
                continue
        what = f"Message {number}"
        expects_answer = bool(turns) and turns[-1].message["role"] in ("user", "tool")
        entry = as_json_object(entry, what)
        is_piece = is_openai_response_item(entry) or (entry.get("role") or entry.get("from")) == "tool_call"
        message = _response_item_to_message(entry, what) if is_openai_response_item(entry) else entry
        new = _read_message(message, what, usage, expects_answer=expects_answer)
        _append_or_merge_turns(turns, new, may_join=is_piece or is_open)
        is_open = entry.get("type") == "reasoning"
    _check_message_count(turns)
    return turns


def _response_item_to_message(item: Fields, what: str) -> Fields:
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


def _append_or_merge_turns(turns: list[Turn], new: list[Turn], *, may_join: bool) -> None:
    """Appends turns, and merges an answer whose reasoning, text and calls are entries of their own."""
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


def _check_message_count(messages: Sequence[object]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise BadRow(
            f"The row is over the limit of {MAX_MESSAGES:,} messages.", "Split it into several rows."
        )


def _read_message(entry: Fields, what: str, usage: ColumnUsage, *, expects_answer: bool) -> list[Turn]:
    fields = snake_case_fields(entry, what)
    spelled = str(pop_first_field(fields, *_ROLE_KEYS) or "").strip().lower()
    if not is_empty(parts := fields.get("parts")):
        # Vertex takes a lone part for a list and a string for a text part. It also lets the user's role be
        # left out, but where an answer is due, text with no role may as well be that answer.
        listed = parts if isinstance(parts, list) else [parts]
        fields["parts"] = listed = [{"text": it} if isinstance(it, str) else it for it in listed]
        if not spelled and (not expects_answer or "result" in map(_content_part_kind, listed)):
            spelled = "user"
    if spelled not in _ROLE_ALIASES:
        cause = f"has the unknown role {spelled!r}" if spelled else "has no 'role' or 'from'"
        raise BadRow(f"{what} {cause}.", ROLE_FIX)
    role = _ROLE_ALIASES[spelled]
    value = pop_first_field(fields, *CONTENT_KEYS)
    if fields.get("type") == "message":
        del fields["type"]
    if fields.get("status") == "completed":
        del fields["status"]
    # Some data sets spell each message both ways.
    if fields.get("value") == value and _ROLE_ALIASES.get(str(fields.get("from"))) == role:
        fields = {key: item for key, item in fields.items() if key not in ("from", "value")}
    if role == "assistant" and is_empty(value) and isinstance(fields.get("refusal"), str):
        value = fields.pop("refusal")

    calls = as_json_objects(pop_first_field(fields, "tool_calls"), "tool_calls")
    if function_call := pop_first_field(fields, "function_call"):
        calls.append(as_json_object(function_call, f"{what}'s function_call"))
    if spelled in _CALL_ROLES:
        parsed = parse_json(value, what) if isinstance(value, str) else value
        calls += as_json_objects(parsed if isinstance(parsed, list) else [parsed], spelled)
        value = None
    if value is None and not calls and not any(snake_case(key) in CONTENT_KEYS for key in entry):
        raise BadRow(f"{what} has no 'content' or 'value', only {list(entry)}.", "Give it its text.")
    if role == "user" and value in (None, []):
        raise BadRow(f"{what} is the user's, and its content is null or an empty list.", "Give it its text.")

    content = read_content(value, role, what, usage)
    content.calls += [read_tool_call(call, what, usage) for call in calls]
    if (content.calls or content.reasoning) and role != "assistant":
        raise BadRow(f"{what} has tool calls or reasoning, but is not the assistant's.", "Correct its role.")
    results = [Turn(result, learn=False) for result in content.results]
    if results and (content.calls or content.reasoning):
        raise BadRow(f"{what} holds both an answer and a tool's result.", "Give each a message of its own.")

    allowed = pop_loss_mask_flags(fields, what, usage, is_answer=role == "assistant")
    message = _build_message(role, content, fields, usage)
    rest = usage.mark_unread(f"{role} message", fields, entry, passed_on=True)
    taken = (*message, *REASONING_KEYS)
    message |= {key.lower(): item for key, item in rest.items() if key.lower() not in taken}
    if results and not content.text:
        return results
    if role != "assistant":
        usage.has_empty_prompt |= role == "user" and not content.text
        return [*results, Turn(message, learn=False)]
    says_something = content.text.strip() or content.calls or any(map(message.get, REASONING_KEYS))
    return [*results, Turn(message, allowed and bool(says_something), context_only=not allowed)]


def _build_message(role: str, content: MessageContent, fields: Fields, usage: ColumnUsage) -> Message:
    """Builds the message, and takes from `fields` the keys that every message of its role may have."""
    message: Message = {"role": role, "content": content.text}
    if role == "tool":
        message |= {key: fields.pop(key) for key in ("name", "tool_call_id") if key in fields}
    elif role == "assistant":
        keys = [key for key in REASONING_KEYS if isinstance(fields.get(key), str) and not usage.ignores(key)]
        message |= {key: fields.pop(key) for key in keys}
        if content.reasoning and not any(message[key] == content.reasoning for key in keys):
            message["reasoning_content"] = message.get("reasoning_content", "") + content.reasoning
        if content.calls:
            message["tool_calls"] = content.calls
    return message


def read_content(value: object, role: str, what: str, usage: ColumnUsage) -> MessageContent:
    """Sorts a message's content into text, reasoning, tool calls and tools' results."""
    if not isinstance(value, list | dict):
        return MessageContent(as_text(value, f"{what}'s content"))
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and not (parts and all(_content_part_kind(it) == "result" for it in parts)):
        return MessageContent(_tool_result_text(value, what, usage))
    if role == "assistant" and isinstance(value, dict) and not (is_content_part(value) or "parts" in value):
        return MessageContent(json_text(value))
    return _read_content_parts(parts, what, usage)


def is_content_part(value: object) -> bool:
    """Tells a part from any other object, such as an answer that is to be learned as JSON."""
    if not isinstance(value, dict) or "type" not in value:
        return False
    if _content_part_kind(value) == "text":
        return not value.keys().isdisjoint(("text", "refusal"))
    return bool(_content_part_kind(value)) or _is_media_part(value)


def _is_media_part(part: Fields) -> bool:
    return part["type"] in _MEDIA_TYPES and (len(part) == 1 or not _PAYLOAD_KEYS.isdisjoint(part))


def _content_part_kind(part: object) -> str | None:
    """Returns a part's kind, by its `type` or, as Bedrock and Vertex give none, by its main key."""
    if not isinstance(part, dict):
        return None
    if part.get("type") is not None:
        return _PART_KINDS.get(snake_case(str(part["type"])))
    kinds = (_PART_KINDS.get(snake_case(key)) for key in part if part[key] is not None)
    return next(filter(None, kinds), None)


def _read_content_parts(parts: list[object], what: str, usage: ColumnUsage) -> MessageContent:
    content = MessageContent()
    for part in parts:
        part = as_json_object(part, f"A part of {what.lower()}")
        kind = _content_part_kind(part)
        fields = snake_case_fields(part, what)
        spelled = pop_first_field(fields, "type")
        for signature in ("signature", "thought_signature"):  # a provider's seal on reasoning
            fields.pop(signature, None)
        if kind is None:
            raise _unsupported_part_error(what, spelled or next(iter(fields), None))
        if not pop_loss_mask_flags(fields, what, usage):
            raise BadRow(
                f"{what} marks one of its parts as not to be learned, and only whole messages can be.",
                "Put the mark on the message, or remove it.",
            )
        if kind in ("call", "result"):
            body = pop_first_field(fields, *(key for key in fields if _PART_KINDS.get(key) == kind))
            if body is None:  # the part is the call or the result itself
                body = {key: value for key, value in part.items() if snake_case(key) in fields}
                fields = {}
            body = as_json_object(body, f"A part of {what.lower()}")
            if kind == "call":
                content.calls.append(read_tool_call(body, what, usage))
            else:
                content.results.append(_tool_result_message(body, what, usage, bare_parts=spelled is None))
        elif kind == "setting":
            pop_first_field(fields, "cache_point")
        elif (isinstance(fields.get("thought"), bool) and fields.pop("thought")) or kind == "reasoning":
            content.reasoning += _content_part_text(fields, what, usage, nested=True)
        else:
            content.text += _content_part_text(fields, what, usage, nested=False)
        usage.mark_unread("part", fields, part)
    return content


def _content_part_text(fields: Fields, what: str, usage: ColumnUsage, *, nested: bool) -> str:
    own_keys = [key for key, kind in _PART_KINDS.items() if kind == ("reasoning" if nested else "text")]
    value = pop_first_field(fields, "text", *own_keys, "value", "content", *(["summary"] if nested else []))
    if value is None and (left := [key for key in fields if not usage.ignores(key)]):
        raise BadRow(f"{what} has a part with no 'text', only {left}.", "Put its text under 'text'.")
    if nested and isinstance(value, list | dict):
        inner = _read_content_parts(value if isinstance(value, list) else [value], what, usage)
        return inner.reasoning + inner.text
    return as_text(value, what)


def _tool_result_message(body: Fields, what: str, usage: ColumnUsage, *, bare_parts: bool) -> Fields:
    fields = snake_case_fields(body, what)
    value = pop_first_field(fields, "content", "response", "result", "output")
    if value is None and not fields.keys() <= _RESULT_METADATA_KEYS:
        raise BadRow(f"{what} has a tool's result with no 'content', only {list(body)}.", "Rename its key.")
    if bare_parts and isinstance(value, list) and value and all(isinstance(it, dict) for it in value):
        text = "".join(_bedrock_result_text(part, what, usage) for part in value)
    else:
        text = _tool_result_text(value, what, usage)
    known = {
        "tool_call_id": pop_first_field(fields, *_CALL_ID_KEYS),
        "name": pop_first_field(fields, "name", "tool_name"),
    }
    for key, usual in (("is_error", False), ("status", "success")):
        if fields.get(key) == usual:
            del fields[key]
    usage.mark_unread("part", fields, body)
    return {"role": "tool", "content": text, **{key: it for key, it in known.items() if it is not None}}


def _bedrock_result_text(part: Fields, what: str, usage: ColumnUsage) -> str:
    fields = snake_case_fields(part, what)
    if "json" in fields:
        text = json_text(fields.pop("json"))
        usage.mark_unread("part", fields, part)
        return text
    is_part = "text" in fields or not fields.keys().isdisjoint(_MEDIA_TYPES)
    return _read_content_parts([part], what, usage).text if is_part else json_text(part)


def _tool_result_text(value: object, what: str, usage: ColumnUsage) -> str:
    """Returns a tool's result as text. It may be any JSON, so a list is parts only if it can be nothing else."""
    if isinstance(value, list) and value and all(isinstance(it, dict) and "type" in it for it in value):
        for part in value:
            if _is_media_part(part):
                raise _unsupported_part_error(what, part["type"])
        if all(_content_part_kind(part) == "text" and isinstance(part.get("text"), str) for part in value):
            return _read_content_parts(value, what, usage).text
    return json_text(value) if isinstance(value, list | dict) else as_text(value, f"{what}'s content")


def _unsupported_part_error(what: str, kind: object) -> BadRow:
    if re.search("image|audio|video", str(kind)):
        return unsupported_media_error(
            f"{what} has a part of type {kind!r}:", str(kind), "Or remove the part."
        )
    return BadRow(
        f"{what} has a part of type {kind!r}.", "Only text and images can be trained on; remove the part."
    )


def read_tool_call(call: Fields, what: str, usage: ColumnUsage) -> Fields:
    """Returns a tool call with its name, and its arguments as an object, under `function`."""
    outer = inner = snake_case_fields(call, f"{what}'s tool call")
    function = call
    if nested := pop_first_field(outer, "function"):
        function = as_json_object(nested, f"{what}'s tool call")
        inner = snake_case_fields(function, f"{what}'s tool call")
    name = pop_first_field(inner, "name", "tool_name")
    if not isinstance(name, str):
        raise BadRow(f"{what} has a tool call with no name.", "Give it a 'name' and 'arguments'.")
    arguments = pop_first_field(inner, "arguments", "parameters", "args", "input")
    identity = pop_first_field(outer, *_CALL_ID_KEYS)
    pop_first_field(outer, "type")
    if outer.get("status") == "completed":
        del outer["status"]
    left = usage.mark_unread("tool call", outer, call)
    if inner is not outer:
        left = {**left, **usage.mark_unread("tool call", inner, function)}
    # Beside arguments that are written out as empty, only an object can be the real ones.
    left = left if arguments is None else {key: it for key, it in left.items() if isinstance(it, dict)}
    arguments = _decode_tool_arguments(arguments, f"{what}'s 'arguments'")
    suspects = [
        key for key, value in left.items() if not is_empty(value) and not is_ignorable_metadata(key, value)
    ]
    if suspects and not arguments:
        raise BadRow(
            f"{what} has a tool call with no arguments, and the unknown keys {suspects}.",
            "Put its arguments under 'arguments'. If it has none, name those keys in --ignore_columns.",
        )
    head = {} if identity is None else {"id": identity}
    return {**head, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(usage: ColumnUsage) -> list[Fields] | None:
    """Returns the tools that a row offers, each under `function`, where templates look for it."""
    tools = []
    for column in _TOOL_COLUMNS:
        if column not in usage or column in usage.columns_read:
            continue
        listed = usage[column]
        if column.endswith("config") and not is_empty(listed):
            config = as_json_object(listed, repr(column))
            fields = snake_case_fields(config, repr(column))
            listed = pop_first_field(fields, "tools")  # Bedrock's holds the tools; Vertex's, only settings
            usage.mark_unread("tool", fields, config)
        usage.read(column)
        for tool in as_json_objects(listed, column):
            tools += _tool_definitions(tool, usage)
    return tools or None


def _decode_tool_arguments(arguments: object, what: str) -> Fields:
    # OpenAI stores the arguments as JSON text, and exports often encode that text once more.
    while isinstance(arguments, str) and arguments.lstrip().startswith('"'):
        arguments = parse_json(arguments, what)
    return as_json_object(arguments or {}, what)


def _tool_definitions(tool: Fields, usage: ColumnUsage) -> list[Fields]:
    if isinstance(function := tool.get("function"), dict):
        kept = _drop_ignored_tool_keys(tool, ("type", "function"), usage)
        return [{**kept, "function": _function_definition(function, usage)}]
    fields = snake_case_fields(tool, "A tool")
    if (declared := pop_first_field(fields, "function_declarations")) is not None:
        functions = [
            _to_openai_function(it, usage) for it in as_json_objects(declared, "functionDeclarations")
        ]
        functions = [{key: _lowercase_schema_types(value) for key, value in it.items()} for it in functions]
        usage.mark_unread("tool", fields, tool)
    elif (specification := pop_first_field(fields, "tool_spec")) is not None:
        functions = [_to_openai_function(as_json_object(specification, "A 'toolSpec'"), usage)]
        usage.mark_unread("tool", fields, tool)
    elif "type" not in tool and "function" not in fields:
        functions = [_function_definition(tool, usage)]
    elif tool.get("type") in ("function", "custom") and "name" in fields:
        functions = [_to_openai_function({key: value for key, value in tool.items() if key != "type"}, usage)]
    else:  # built into the model, such as a code interpreter
        return [_drop_ignored_tool_keys(tool, ("type", *_FUNCTION_KEYS), usage)]
    return [{"type": "function", "function": function} for function in functions]


def _function_definition(function: Fields, usage: ColumnUsage) -> Fields:
    """Normalises a function's definition. One in OpenAI's form keeps its order and nulls, which templates print."""
    if function.get("parameters") is None and any(
        snake_case(key) in _SCHEMA_KEYS and value is not None for key, value in function.items()
    ):
        return _to_openai_function(function, usage)
    return _drop_ignored_tool_keys(function, _FUNCTION_KEYS, usage)


def _to_openai_function(function: Fields, usage: ColumnUsage) -> Fields:
    fields = snake_case_fields(function, "A tool")
    schema = pop_first_field(fields, *_SCHEMA_KEYS)
    if isinstance(schema, dict) and list(schema) == ["json"]:  # Bedrock's wrapper
        schema = schema["json"]
    if isinstance(schema, str):
        schema = as_json_object(schema or {}, "A tool's schema")
    pop_first_field(fields, "cache_control")
    known = {
        "name": pop_first_field(fields, "name"),
        "description": pop_first_field(fields, "description"),
        "parameters": schema,
    }
    rest = usage.mark_unread("tool", fields, function, passed_on=True)
    return {**{key: value for key, value in known.items() if value is not None}, **rest}


def _drop_ignored_tool_keys(entry: Fields, known: tuple[str, ...], usage: ColumnUsage) -> Fields:
    rest = {snake_case(key): value for key, value in entry.items() if key not in known}
    if not rest:
        return entry
    kept = usage.mark_unread("tool", rest, entry, passed_on=True)
    return {key: value for key, value in entry.items() if key in known or key in kept}


def _lowercase_schema_types(schema: object) -> object:
    """Lowers the types of a JSON schema, which Vertex writes in capitals."""
    if isinstance(schema, list):
        return [_lowercase_schema_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _VERTEX_TYPES else _lowercase_schema_types(value)
        for key, value in schema.items()
    }
