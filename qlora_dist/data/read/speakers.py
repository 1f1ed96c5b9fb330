"""Conversations whose speakers have names of their own, and the roles that `--roles` gives them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeGuard

from qlora_dist.data.rows.messages import known_role
from qlora_dist.data.rows.shapes import CONVERSATION_COLUMNS

Values = dict[str, Any]

_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "agent", "author")
_TEXT_KEYS = ("content", "value", "parts", "text", "utterance", "message", "msg")
_READ_KEYS = _TEXT_KEYS[:3]
_MOST_SPEAKERS = 3  # under a key that is not named like a speaker's
_LONGEST_NAME = 40  # characters


def with_roles(values: Values, roles: Mapping[str, str], is_header: Callable[[list[str]], bool]) -> Values:
    """Returns a row with its speakers' turns as messages. If it has no shape, they become its `messages`."""
    row = {}
    has_shape = is_header([name for name in values if name != "text"])
    needs_name = not has_shape and values.keys().isdisjoint(CONVERSATION_COLUMNS)
    for name, cell in values.items():
        if _are_turns(cell) and (key := _key_of(cell, roles)):
            row["messages" if needs_name else name] = [_message(turn, key, roles) for turn in cell]
            needs_name = False
        else:
            row[name] = cell
    return row


def find_speakers(rows: Iterable[Values]) -> list[str]:
    """Returns who speaks in the first column of turns with a speaker of no known role, in order of appearance."""
    columns: dict[str, list[Values]] = {}
    for row in rows:
        for name, cell in row.items():
            if _are_turns(cell):
                columns.setdefault(name, []).extend(cell)
    for turns in columns.values():
        said = {key: _names(turns, key) for key in turns[0] if key not in _TEXT_KEYS}
        named = [said[key] for key in _SPEAKER_KEYS if said.get(key)]
        few = [
            it for it in said.values() if 1 < len(it) <= _MOST_SPEAKERS and it.total() == len(turns) > len(it)
        ]
        if (names := next(iter(named + few), None)) and not all(map(known_role, names)):
            return list(names)
    return []


def _are_turns(cell: object) -> TypeGuard[list[Values]]:
    if not isinstance(cell, list) or not all(isinstance(it, dict) for it in cell):
        return False
    return any(key in turn for turn in cell for key in _TEXT_KEYS)


def _name(value: object) -> str:
    return str(value).strip().lower() if isinstance(value, str | int) else ""


def _names(turns: list[Values], key: str) -> Counter[str]:
    names = (_name(turn.get(key)) for turn in turns)
    return Counter(name for name in names if 0 < len(name) <= _LONGEST_NAME)


def _key_of(turns: list[Values], roles: Mapping[str, str]) -> str | None:
    """The key that says who speaks: the usual one or, if there is none, one that has only mapped names."""
    if key := next((key for key in _SPEAKER_KEYS if key in turns[0]), None):
        return key if any(_name(turn.get(key)) in roles for turn in turns) else None
    for key in turns[0]:
        names = {_name(turn.get(key)) for turn in turns}
        if (
            key not in _TEXT_KEYS
            and names & roles.keys()
            and all(it in roles or known_role(it) for it in names)
        ):
            return key
    return None


def _message(turn: Values, key: str, roles: Mapping[str, str]) -> Values:
    if key not in turn:
        return turn
    message = {name: it for name, it in turn.items() if name != key}
    text = next((name for name in _TEXT_KEYS if name in message), None)
    if text and text not in _READ_KEYS:
        message["content"] = message.pop(text)
    return {"role": roles.get(_name(turn[key]), turn[key]), **message}
