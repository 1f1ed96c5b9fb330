"""Reads any data file as a stream of rows, under the column names that the parsers know."""

import lzma
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import starmap
from pathlib import Path
from typing import TypeGuard

from qlora_dist.data.parse.columns import is_empty, is_image_column
from qlora_dist.data.parse.images import has_grounding_tags
from qlora_dist.data.parse.messages import canonical_role, is_message, is_openai_response_item
from qlora_dist.data.parse.preferences import (
    has_rated_completions,
    pair_best_and_worst,
    split_off_last_completion,
)
from qlora_dist.data.parse.quality import REJECTED_COLUMNS
from qlora_dist.data.parse.shapes import CONVERSATION_COLUMNS
from qlora_dist.data.parse.values import BadRow, Row, Values, as_json_objects
from qlora_dist.data.read.json_rows import (
    explode_nested_rows,
    read_json_lines,
    read_json_rows,
    squad_record_path,
)
from qlora_dist.data.read.streams import (
    COMPRESSIONS,
    IsHeader,
    ReadOptions,
    check_text_file_is_prose,
    read_text_rows,
)
from qlora_dist.data.read.tables import decode_class_labels, read_csv_rows, read_parquet_or_arrow
from qlora_dist.errors import InputError

# The keys of an entry that holds a prompt and its answer, as in the Cauldron, ms-swift and XTuner.
_TURN_PAIR_KEYS = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))
# What OpenAI's Responses API stores beside `input`, `output`, `instructions` and `tools`.
_RESPONSE_SETTINGS = """
    object status error incomplete_details store background truncation service_tier include user billing
    safety_identifier prompt_cache_key prompt_cache_retention top_logprobs max_tool_calls
    presence_penalty frequency_penalty
""".split()  # noqa: SIM905
_UNFINISHED_STATUSES = ("incomplete", "in_progress", "failed", "cancelled")
_RESPONSE_OBJECTS = {"text": {"format", "verbosity"}, "reasoning": {"effort", "summary", "generate_summary"}}


_SPEAKER_KEYS = ("role", "from", "speaker", "sender", "agent", "author")
_TEXT_KEYS = ("content", "value", "parts", "text", "utterance", "message", "msg")
_STANDARD_TEXT_KEYS = _TEXT_KEYS[:3]
_MOST_SPEAKERS = 3  # under a key that is not named like a speaker's
_MAX_SPEAKER_NAME_CHARS = 40

FILE_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".md": "text",
}


def file_format(path: Path) -> str | None:
    """Returns the format that a file's name stands for, if any."""
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return FILE_FORMATS.get(plain.suffix.lower())


def row_location(path: Path, number: int | str) -> str:
    """Returns a row's file and line, for a message."""
    return f"{path}, {_location_in_file(path, number)}"


def read_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields the rows of a file in any of the formats, flat and under the columns that our shapes have."""
    if options.has_legacy_rules:
        yield from _read_raw_rows(path, options)
        return
    keys = options.record_path.split(".") if options.record_path else []
    for row in _read_raw_rows(path, options):
        if options.class_names:
            row = row._replace(values=decode_class_labels(row.values, options.class_names))
        for inner in explode_nested_rows(row, keys, _location_in_file(path, row.number)) if keys else (row,):
            yield from _normalized_rows(path, inner, options)


def _location_in_file(path: Path, number: int | str) -> str:
    if isinstance(number, str):
        return number
    return f"{'row' if file_format(path) in ('parquet', 'arrow') else 'line'} {number}"


def _normalized_rows(path: Path, row: Row, options: ReadOptions) -> Iterator[Row]:
    if isinstance(row.values, BadRow):
        yield row
    elif (keys := squad_record_path(row.values)) and not options.is_header(list(row.values)):
        for it in explode_nested_rows(row, keys, _location_in_file(path, row.number)):
            yield from _normalized_rows(path, it, options)
    else:
        try:
            values = _map_speakers_to_roles(row.values, options) if options.roles else row.values
            if options.reads_pairs and has_rated_completions(values) and not options.is_header(list(values)):
                values = pair_best_and_worst(values)
            yield Row(row.number, normalize_row_layout(values, options.is_header), row.size)
        except BadRow as bad:
            yield Row(row.number, bad, 0)


def _read_raw_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    if options.in_memory_rows is not None:
        yield from options.in_memory_rows
        return
    named = file_format(path)
    try:
        match (options.txt_format or named) if named == "text" else named:
            case "jsonl":
                yield from read_json_lines(path, options)
            case "json":
                yield from read_json_rows(path, options)
            case "csv":
                yield from read_csv_rows(path, options, ",;\t|")
            case "tsv":
                yield from read_csv_rows(path, options, "\t,;|")
            case "text":
                if not (options.txt_format or options.has_legacy_rules):
                    check_text_file_is_prose(path, options)
                yield from read_text_rows(path, options)
            case "workbook":
                from qlora_dist.data.read.workbook import read_workbook

                yield from read_workbook(path, options)
            case binary_format:
                yield from read_parquet_or_arrow(path, options, parquet=binary_format == "parquet")
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read: {error}.",
            "Check that it is whole, and that its name ends as its format does.",
        ) from None


def normalize_row_layout(values: Values, is_header: IsHeader) -> Values:
    """Converts a row of OpenAI's Responses API, SQuAD, ms-swift or the Cauldron to our columns. Others stay."""
    if isinstance(values.get("input"), list) or isinstance(values.get("output"), list):
        return _convert_openai_response(values, is_header)
    if isinstance(values.get("answers"), list) and "context" in values and "question" in values:
        return _convert_squad_row(values)
    if (
        "objects" in values
        and has_grounding_tags(values)
        and not any(starmap(is_image_column, values.items()))
    ):
        raise BadRow(
            "The row has placeholders that 'objects' fills, and no column of images that its boxes are on.",
            "Name the image in a column `images`, or write the names and boxes into the text.",
        )
    if values.get("rejected_images") and isinstance(values.get("messages"), list):
        return _with_rejected_answer(values)
    for column in ("texts", *CONVERSATION_COLUMNS):
        cell = values.get(column)
        if isinstance(cell, list) and cell and all(map(_turn_pair_keys, cell)):
            if column == "texts" and is_header(list(values)):
                continue
            messages = [message for entry in cell for message in _turn_pair_messages(entry)]
            return _rename_columns(values | {column: messages}, {"texts": "messages"})
    return values


def _convert_squad_row(values: Values) -> Values:
    """Converts one question of SQuAD's nested file to the form that the hub's copy has."""
    answers = [] if values.get("is_impossible") is True else values["answers"]
    if not all(isinstance(it, dict) and it.keys() >= {"text", "answer_start"} for it in answers):
        return values
    # An unanswerable question has no answers, which says all that these two do.
    row = {name: it for name, it in values.items() if name not in ("is_impossible", "plausible_answers")}
    return row | {"answers": {key: [it[key] for it in answers] for key in ("text", "answer_start")}}


def _with_rejected_answer(values: Values) -> Values:
    """Copies the chosen answer to the rejected side of an ms-swift pair that differs in its image alone."""
    if any(values.get(name) is not None for name in REJECTED_COLUMNS):
        return values
    _, answer = split_off_last_completion(as_json_objects(values["messages"], "messages"))
    return values | {"rejected_response": answer}


def _turn_pair_keys(entry: object) -> tuple[str, str] | None:
    if not isinstance(entry, dict) or "role" in entry or "from" in entry:
        return None
    return next(
        (keys for keys in _TURN_PAIR_KEYS if all(isinstance(entry.get(it), str) for it in keys)), None
    )


def _turn_pair_messages(entry: Values) -> list[Values]:
    keys = _turn_pair_keys(entry)
    assert keys
    # The Cauldron's `source` names the data set that it is from.
    rest = {name: it for name, it in entry.items() if name not in (*keys, "system", "source")}
    system = [{"role": "system", "content": entry["system"]}] if entry.get("system") else []
    return [
        *system,
        {"role": "user", "content": entry[keys[0]]},
        {**rest, "role": "assistant", "content": entry[keys[1]]},
    ]


def _convert_openai_response(values: Values, is_header: IsHeader) -> Values:
    asked, answered = values.get("input"), values.get("output")
    if not (_are_response_items(answered) or (_are_response_items(asked) and answered is None)):
        return values
    entries = [values, *(it for cell in (asked, answered) if _are_response_items(cell) for it in cell)]
    if states := [it["status"] for it in entries if it.get("status") in _UNFINISHED_STATUSES]:
        raise BadRow(f"The response is {states[0]}, so it is no whole answer.", "Remove the row.")
    if not is_empty(values.get("previous_response_id")):
        raise BadRow(
            "The response follows a `previous_response_id`, whose turns are not in the row.",
            "Put them at the start of `input`, and remove that key.",
        )
    row = {name: it for name, it in values.items() if not _is_response_setting(name, it)}
    row = _rename_columns(row, {"instructions": "system"})
    if isinstance(row.get("text"), dict):  # Or it would pass for plain text.
        row = _rename_columns(row, {"text": "text_format"})
    if asked is None or is_header(list(row)):
        return row
    if answered is not None:
        return _rename_columns(row, {"input": "prompt", "output": "completion"})
    # Beside a prompt that asks for it, another column may hold the answer.
    has_other_columns = not row.keys() <= {"input", "system", "tools", "model"}
    is_whole = asked[-1].get("role") in (None, "assistant") or not has_other_columns
    return _rename_columns(row, {"input": "messages"}) if is_whole else row


def _is_response_setting(name: str, value: object) -> bool:
    """Whether a key is a setting of the Responses API. With words in it, it is a column of the user's own."""
    if name in _RESPONSE_OBJECTS and isinstance(value, dict):
        # A schema under `format` is what the answer was written to.
        return value.keys() <= _RESPONSE_OBJECTS[name] and value.get("format") in (None, {"type": "text"})
    is_prose = isinstance(value, str) and len(value.split()) > 1
    return value is None or name == "output_text" or (name in _RESPONSE_SETTINGS and not is_prose)


def _are_response_items(cell: object) -> TypeGuard[list[Values]]:
    return (
        isinstance(cell, list)
        and bool(cell)
        and all(is_message(it) or is_openai_response_item(it) for it in cell)
    )


def _rename_columns(values: Values, names: dict[str, str]) -> Values:
    if not values.keys().isdisjoint(names.values()):
        return values
    return {names.get(name, name): it for name, it in values.items()}


def _map_speakers_to_roles(values: Values, options: ReadOptions) -> Values:
    """Returns a row with its speakers' turns as messages. If it has no shape, they become its `messages`."""
    row, roles = {}, options.roles
    has_shape = options.is_header([name for name in values if name != "text"])
    needs_name = not has_shape and values.keys().isdisjoint(CONVERSATION_COLUMNS)
    for name, cell in values.items():
        if _is_turn_list(cell) and (key := _find_speaker_key(cell, roles)):
            messages = [_speaker_turn_to_message(turn, key, roles) for turn in cell]
            row["messages" if needs_name else name] = messages
            needs_name = False
        else:
            row[name] = cell
    return row


def find_speakers(rows: Iterable[Values]) -> list[str]:
    """Returns who speaks in the first column of turns with a speaker of no known role, in order of appearance."""
    columns: dict[str, list[Values]] = {}
    for row in rows:
        for name, cell in row.items():
            if _is_turn_list(cell):
                columns.setdefault(name, []).extend(cell)
    for turns in columns.values():
        said = {key: _count_speakers(turns, key) for key in turns[0] if key not in _TEXT_KEYS}
        named = [said[key] for key in _SPEAKER_KEYS if said.get(key)]
        few = [
            it for it in said.values() if 1 < len(it) <= _MOST_SPEAKERS and it.total() == len(turns) > len(it)
        ]
        if (names := next(iter(named + few), None)) and not all(map(canonical_role, names)):
            return list(names)
    return []


def _is_turn_list(cell: object) -> TypeGuard[list[Values]]:
    if not isinstance(cell, list) or not all(isinstance(it, dict) for it in cell):
        return False
    return any(key in turn for turn in cell for key in _TEXT_KEYS)


def _speaker_name(value: object) -> str:
    return str(value).strip().lower() if isinstance(value, str | int) else ""


def _count_speakers(turns: list[Values], key: str) -> Counter[str]:
    names = (_speaker_name(turn.get(key)) for turn in turns)
    return Counter(name for name in names if 0 < len(name) <= _MAX_SPEAKER_NAME_CHARS)


def _find_speaker_key(turns: list[Values], roles: Mapping[str, str]) -> str | None:
    """Returns the key that says who speaks: the usual one or, if there is none, one with only mapped names."""
    if key := next((key for key in _SPEAKER_KEYS if key in turns[0]), None):
        return key if any(_speaker_name(turn.get(key)) in roles for turn in turns) else None
    for key in turns[0]:
        names = {_speaker_name(turn.get(key)) for turn in turns}
        if (
            key not in _TEXT_KEYS
            and names & roles.keys()
            and all(it in roles or canonical_role(it) for it in names)
        ):
            return key
    return None


def _speaker_turn_to_message(turn: Values, key: str, roles: Mapping[str, str]) -> Values:
    if key not in turn:
        return turn
    message = {name: it for name, it in turn.items() if name != key}
    text = next((name for name in _TEXT_KEYS if name in message), None)
    if text and text not in _STANDARD_TEXT_KEYS:
        message["content"] = message.pop(text)
    return {"role": roles.get(_speaker_name(turn[key]), turn[key]), **message}
