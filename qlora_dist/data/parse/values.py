"""A row's values, kept as their author typed them."""

import datetime
import decimal
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from qlora_dist.errors import InputError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
JSON_FIX = "Correct it. JSON has double quotes, no comments, and no comma after the last entry."

Values = dict[str, Any]  # a row's, by column


class BadRow(InputError):
    """The error of one row that cannot be used. `--bad_rows drop` drops such a row."""

    def with_location(self, location: str) -> InputError:
        """Returns the error that refuses the run, with the row's file and line in front."""
        return InputError(f"{location}: {self.cause}", self.fix)


class Row(NamedTuple):
    """One record of a data file, or the error that reading it gave."""

    number: int | str  # of its first line in a text file, else of the row, from 1; or its sheet and row
    values: Values | BadRow
    size: int  # roughly, in characters

    def checked_values(self) -> Values:
        """Returns the values, or raises the error."""
        if isinstance(self.values, BadRow):
            raise self.values
        return self.values


class VerbatimFloat(float):
    """A JSON number that Python would print in another way, such as 1.50 or 1e3."""

    text: str


def column_key(name: str) -> str:
    """Returns the name by which a column is known, whatever its letter case."""
    return name.strip().lower()


def by_column_key(row: Mapping[str, object]) -> dict[str, object]:
    return {column_key(name): value for name, value in row.items()}


def as_text(value: object, what: str) -> str:
    """Returns a single value as text, spelled as in the file. Null is empty."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, BadRow):  # a spreadsheet's cell that shows no text
        raise value
    if isinstance(value, VerbatimFloat):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__} value"
    raise BadRow(f"{what} is {kind}, not text.", "Store the text that the model should see, as one string.")


def json_text(value: object) -> str:
    """Serialises a value as json.dumps does, but numbers keep their spelling."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{json_text(str(key))}: {json_text(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(json_text, value)) + "]"
    return (
        as_text(value, "") if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
    )


def as_json_object(value: object, what: str) -> dict[str, object]:
    """Returns an object, also when a table holds it as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, what)
    if not isinstance(value, dict):
        raise BadRow(f"{what} is not an object.", "Write it as a JSON object, with named fields.")
    return value


def as_json_objects(value: object, name: str) -> list[dict[str, object]]:
    """Returns a list of objects, also when a table holds it as JSON text. Null is an empty list."""
    if isinstance(value, str):
        value = parse_json(value, repr(name)) if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list):
        raise BadRow(f"{name!r} is not a list.", "Write it as a list of objects.")
    return [it if isinstance(it, dict) else as_json_object(it, f"An entry of {name!r}") for it in value]


def row_too_large_error() -> BadRow:
    return BadRow(
        f"The row is over the limit of {MAX_ROW_CHARACTERS:,} characters.", "Split it into several rows."
    )


def row_too_deep_error() -> BadRow:
    return BadRow(f"The row is nested more than {MAX_NESTING} levels deep.", "Flatten it.")


def check_nesting(value: object) -> None:
    """Refuses a value whose lists and objects are nested more than `MAX_NESTING` levels deep."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise row_too_deep_error()


def _parse_json_float(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    written = VerbatimFloat(value)
    written.text = text
    return written


def _parse_json_constant(text: str) -> float | None:
    # Python writes a table's missing value as NaN.
    return None if text == "NaN" else _parse_json_float(text)


def _dict_with_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRow(f"The key {key!r} appears twice in one object.", "Keep one of them.")
            seen.add(key)
    return values


JSON_DECODER = json.JSONDecoder(
    parse_float=_parse_json_float,
    parse_constant=_parse_json_constant,
    object_pairs_hook=_dict_with_unique_keys,
)


def describe_json_error(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'its end'}"


def parse_json(text: str, what: str) -> Any:
    """Parses JSON text, and keeps the spelling of its numbers. `what` names the text in a `BadRow`."""
    try:
        value = JSON_DECODER.decode(text)
    except RecursionError:
        raise row_too_deep_error() from None
    except ValueError as error:
        detail = describe_json_error(error) if isinstance(error, json.JSONDecodeError) else error
        raise BadRow(f"{what} is not valid JSON: {detail}.", JSON_FIX) from None
    if text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(value)
    return value


def map_leaves(value: object, change: Callable[[object], object]) -> Any:
    """A copy of nested lists and dicts, with each key and each other value changed."""
    if isinstance(value, dict):
        return {change(key): map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    return change(value)


def leaves(value: object) -> Iterator[object]:
    """Yields the values within nested lists and dicts."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value
