"""Looks for a row's real values in its rendered text, since a template may drop or rewrite any of them."""

import json
from collections.abc import Iterator, Mapping

from qlora_dist.data.pictures.keys import MARK, MARK_OPENING
from qlora_dist.data.render.chat.reasoning import OPEN_TAG, split_inline, without_spaces
from qlora_dist.data.render.chat.template import Tools
from qlora_dist.data.render.chat.turns import Span, unprovable
from qlora_dist.data.rows.messages import Message
from qlora_dist.data.rows.values import BadRow, as_text

_ROLE_TEXTS = {"user": "a user's message", "tool": "a tool's result", "assistant": "an earlier answer"}
_SYSTEM_TEXT = "the system prompt"
MESSAGE_TEXTS = (*_ROLE_TEXTS.values(), _SYSTEM_TEXT)
# In a JSON schema, the keys under these are the author's names. All other keys are the schema's own words.
_NAMED_CHILDREN = ("properties", "$defs", "definitions")


def check_answer(message: Message, turn: str, index: int) -> None:
    """Refuses a rendered turn that lacks any of the message's text, tool names or arguments."""
    answer = split_inline(message["content"])[1]
    if not _holds(turn, answer):
        if answer.lstrip().startswith(OPEN_TAG):
            raise BadRow(f"Message {index + 1} opens <think> and never closes it.", "Complete the answer.")
        raise unprovable(index, "the template changes its text")
    for function in (call["function"] for call in message.get("tool_calls", ())):
        for value in (function["name"], *_keys_and_values(function["arguments"])):
            if not _holds(turn, value):
                raise BadRow(
                    f"The chat template would drop or change {value[:60]!r} "
                    f"in a tool call of message {index + 1}.",
                    "Give a template that renders all of it, with --chat_template, or choose another model.",
                )


def missing_context(
    text: str, turns: Mapping[int, Span], messages: list[Message], learn: list[bool], tools: Tools
) -> set[str]:
    """Names the kinds of context that `text` lacks in whole or in part, such as "a tool's result"."""
    missing = set()
    position = 0
    stops = iter([*(start for start, _ in turns.values()), len(text)])
    stop = next(stops)
    for index, message in enumerate(messages):
        what = _ROLE_TEXTS.get(message["role"], _SYSTEM_TEXT)
        if index in turns:
            start, position = turns[index]
            stop = next(stops)
            if not learn[index] and not _holds(text[start:position], split_inline(message["content"])[1]):
                missing.add(what)
            continue
        # Looking between the answers first keeps a long conversation linear. A few templates move a message.
        content = message["content"].strip()
        if MARK_OPENING in content:
            missing |= {what for piece in MARK.split(content)[::2] if not _holds(text, piece.strip())}
        elif (found := text.find(content, position, stop)) >= 0:
            position = found + len(content)
        elif what not in missing and not (_holds(text[position:stop], content) or _holds(text, content)):
            missing.add(what)
    for key, value in _definition_values(tools or [], "tools"):
        if value not in text and (what := f"a tool's {key!r}") not in missing and not _holds(text, value):
            missing.add(what)
    return missing


def _holds(text: str, value: str) -> bool:
    """Allows for what is only spelling: whitespace, and the escapes of JSON and of Python."""
    if value in text:
        return True
    spellings = [json.dumps(value, ensure_ascii=False)[1:-1], json.dumps(value)[1:-1], repr(value)[1:-1]]
    spellings.append(spellings[0].replace('\\"', '"').replace("'", "\\'"))
    if any(spelling in text for spelling in spellings):
        return True
    text = without_spaces(text)
    return any(without_spaces(spelling) in text for spelling in (value, *spellings))


def _keys_and_values(value: object) -> Iterator[str]:
    """As text. True, false and null are left out, since each template spells them in its own way."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _keys_and_values(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield as_text(value, "")


def _definition_values(value: object, key: str) -> Iterator[tuple[str, str]]:
    """What the author of a tool wrote, each text with the key that it stands under."""
    if isinstance(value, list):
        for item in value:
            yield from _definition_values(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if key in _NAMED_CHILDREN:
                yield key, name
                yield from _definition_values(item, "parameters")
            elif name != "type":  # templates translate types into other languages
                yield from _definition_values(item, name)
    else:
        yield from ((key, text) for text in _keys_and_values(value))
