"""A message's content as a list of parts, as OpenAI, Anthropic, Bedrock and Vertex write it."""

import re
from dataclasses import dataclass, field

from qlora_dist.data.rows.ledger import Fields, Ledger, fields_of, take
from qlora_dist.data.rows.names import media_refusal, snake_case
from qlora_dist.data.rows.tools import ID_KEYS, read_call
from qlora_dist.data.rows.values import BadRow, as_object, as_text, json_text
from qlora_dist.data.rows.verdicts import take_marks

_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "summary_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "reasoning_content", "reasoning_text"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response"), "result"),
    "cache_point": "setting",
}
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "document", "file")
_PAYLOAD_KEYS = {"source", "data", *_MEDIA_TYPES}


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)
    results: list[Fields] = field(default_factory=list)  # each is a tool's message


def read_content(value: object, role: str, what: str, ledger: Ledger) -> Content:
    """Sorts a message's content into text, reasoning, tool calls and tools' results."""
    if not isinstance(value, list | dict):
        return Content(as_text(value, f"{what}'s content"))
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and not (parts and all(map(is_result, parts))):
        return Content(_result_text(value, what, ledger))
    if role == "assistant" and isinstance(value, dict) and not (is_typed_part(value) or "parts" in value):
        return Content(json_text(value))
    return _read_parts(parts, what, ledger)


def is_typed_part(value: object) -> bool:
    """Tells a part from any other object, such as an answer that is to be learned as JSON."""
    if not isinstance(value, dict) or "type" not in value:
        return False
    if _kind(value) == "text":
        return not value.keys().isdisjoint(("text", "refusal"))
    return bool(_kind(value)) or _is_media(value)


def is_result(part: object) -> bool:
    """Tells whether a part holds a tool's result."""
    return _kind(part) == "result"


def _is_media(part: Fields) -> bool:
    return part["type"] in _MEDIA_TYPES and (len(part) == 1 or not _PAYLOAD_KEYS.isdisjoint(part))


def _kind(part: object) -> str | None:
    """Bedrock and Vertex give a part no `type`: its one main key says what it is."""
    if not isinstance(part, dict):
        return None
    if part.get("type") is not None:
        return _KINDS.get(snake_case(str(part["type"])))
    return next(filter(None, (_KINDS.get(snake_case(key)) for key in part if part[key] is not None)), None)


def _read_parts(parts: list[object], what: str, ledger: Ledger) -> Content:
    content = Content()
    for part in parts:
        part = as_object(part, f"A part of {what.lower()}")
        kind = _kind(part)
        fields = fields_of(part, what)
        spelled = take(fields, "type")
        for signature in ("signature", "thought_signature"):  # a provider's seal on reasoning
            fields.pop(signature, None)
        if kind is None:
            raise _not_text(what, spelled or next(iter(fields), None))
        if not take_marks(fields, what, ledger):
            raise BadRow(
                f"{what} marks one of its parts as not to be learned, and only whole messages can be.",
                "Put the mark on the message, or remove it.",
            )
        if kind in ("call", "result"):
            body = take(fields, *(key for key in fields if _KINDS.get(key) == kind))
            if body is None:  # the part is the call or the result itself
                body = {key: value for key, value in part.items() if snake_case(key) in fields}
                fields = {}
            body = as_object(body, f"A part of {what.lower()}")
            if kind == "call":
                content.calls.append(read_call(body, what, ledger))
            else:
                content.results.append(_result(body, what, ledger, bare_parts=spelled is None))
        elif kind == "setting":
            take(fields, "cache_point")
        elif (isinstance(fields.get("thought"), bool) and fields.pop("thought")) or kind == "reasoning":
            content.reasoning += _text(fields, what, ledger, nested=True)
        else:
            content.text += _text(fields, what, ledger, nested=False)
        ledger.leave("part", fields, part)
    return content


def _text(fields: Fields, what: str, ledger: Ledger, *, nested: bool) -> str:
    own_keys = [key for key, kind in _KINDS.items() if kind == ("reasoning" if nested else "text")]
    value = take(fields, "text", *own_keys, "value", "content", *(["summary"] if nested else []))
    if value is None and (left := [key for key in fields if not ledger.ignores(key)]):
        raise BadRow(f"{what} has a part with no 'text', only {left}.", "Put its text under 'text'.")
    if nested and isinstance(value, list | dict):
        inner = _read_parts(value if isinstance(value, list) else [value], what, ledger)
        return inner.reasoning + inner.text
    return as_text(value, what)


def _result(body: Fields, what: str, ledger: Ledger, *, bare_parts: bool) -> Fields:
    fields = fields_of(body, what)
    value = take(fields, "content", "response", "result", "output")
    if value is None and not fields.keys() <= {*ID_KEYS, "name", "is_error", "status", "cache_control"}:
        raise BadRow(f"{what} has a tool's result with no 'content', only {list(body)}.", "Rename its key.")
    if bare_parts and isinstance(value, list) and value and all(isinstance(it, dict) for it in value):
        text = "".join(_bedrock_result_text(part, what, ledger) for part in value)
    else:
        text = _result_text(value, what, ledger)
    known = {"tool_call_id": take(fields, *ID_KEYS), "name": take(fields, "name", "tool_name")}
    for key, usual in (("is_error", False), ("status", "success")):
        if fields.get(key) == usual:
            del fields[key]
    ledger.leave("part", fields, body)
    return {"role": "tool", "content": text, **{key: it for key, it in known.items() if it is not None}}


def _bedrock_result_text(part: Fields, what: str, ledger: Ledger) -> str:
    fields = fields_of(part, what)
    if "json" in fields:
        text = json_text(fields.pop("json"))
        ledger.leave("part", fields, part)
        return text
    is_part = "text" in fields or not fields.keys().isdisjoint(_MEDIA_TYPES)
    return _read_parts([part], what, ledger).text if is_part else json_text(part)


def _result_text(value: object, what: str, ledger: Ledger) -> str:
    """A tool may return any JSON, so a list is taken for parts only if it can be nothing else."""
    if isinstance(value, list) and value and all(isinstance(it, dict) and "type" in it for it in value):
        for part in value:
            if _is_media(part):
                raise _not_text(what, part["type"])
        if all(_kind(part) == "text" and isinstance(part.get("text"), str) for part in value):
            return _read_parts(value, what, ledger).text
    return json_text(value) if isinstance(value, list | dict) else as_text(value, f"{what}'s content")


def _not_text(what: str, kind: object) -> BadRow:
    if re.search("image|audio|video", str(kind)):
        return media_refusal(f"{what} has a part of type {kind!r}:", str(kind), "Or remove the part.")
    return BadRow(
        f"{what} has a part of type {kind!r}.", "Only text and pictures can be trained on; remove the part."
    )
