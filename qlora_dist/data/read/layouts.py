"""Rows as other tools lay them out, under the columns that our shapes have."""

from collections.abc import Callable
from itertools import starmap
from typing import Any, TypeGuard

from qlora_dist.data.pictures.boxes import has_placeholders
from qlora_dist.data.rows.messages import is_item, is_message
from qlora_dist.data.rows.names import is_empty, is_picture
from qlora_dist.data.rows.preferences import cut_before_last_answer
from qlora_dist.data.rows.shapes import CONVERSATION_COLUMNS
from qlora_dist.data.rows.values import BadRow, as_objects
from qlora_dist.data.rows.verdicts import REJECTED_COLUMNS

Values = dict[str, Any]

# The keys of an entry that holds a prompt and its answer, as in the Cauldron, ms-swift and XTuner.
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))
# What OpenAI's Responses API stores beside `input`, `output`, `instructions` and `tools`.
_RESPONSE_SETTINGS = """
    object status error incomplete_details store background truncation service_tier include user billing
    safety_identifier prompt_cache_key prompt_cache_retention top_logprobs max_tool_calls
    presence_penalty frequency_penalty
""".split()  # noqa: SIM905
_UNFINISHED = ("incomplete", "in_progress", "failed", "cancelled")
_RESPONSE_OBJECTS = {"text": {"format", "verbosity"}, "reasoning": {"effort", "summary", "generate_summary"}}


def standard_row(values: Values, is_header: Callable[[list[str]], bool]) -> Values:
    """Returns a row in a layout that we know under our columns, and any other as it is."""
    if isinstance(values.get("input"), list) or isinstance(values.get("output"), list):
        return _from_responses(values, is_header)
    if isinstance(values.get("answers"), list) and "context" in values and "question" in values:
        return _from_squad(values)
    if "objects" in values and has_placeholders(values) and not any(starmap(is_picture, values.items())):
        raise BadRow(
            "The row has placeholders that 'objects' fills, and no column of images that its boxes are on.",
            "Name the image in a column `images`, or write the names and boxes into the text.",
        )
    if values.get("rejected_images") and isinstance(values.get("messages"), list):
        return _with_rejected_answer(values)
    for column in ("texts", *CONVERSATION_COLUMNS):
        cell = values.get(column)
        if isinstance(cell, list) and cell and all(map(_exchange_keys, cell)):
            if column == "texts" and is_header(list(values)):
                continue
            messages = [message for entry in cell for message in _exchange_messages(entry)]
            return _renamed(values | {column: messages}, {"texts": "messages"})
    return values


def _from_squad(values: Values) -> Values:
    """One question of the nested file, as the hub's copy has it."""
    answers = [] if values.get("is_impossible") is True else values["answers"]
    if not all(isinstance(it, dict) and it.keys() >= {"text", "answer_start"} for it in answers):
        return values
    # An unanswerable question has no answers, which says all that these two do.
    row = {name: it for name, it in values.items() if name not in ("is_impossible", "plausible_answers")}
    return row | {"answers": {key: [it[key] for it in answers] for key in ("text", "answer_start")}}


def _with_rejected_answer(values: Values) -> Values:
    """In ms-swift a pair may differ in its image alone."""
    if any(values.get(name) is not None for name in REJECTED_COLUMNS):
        return values
    return values | {
        "rejected_response": cut_before_last_answer(as_objects(values["messages"], "messages"))[1]
    }


def _exchange_keys(entry: object) -> tuple[str, str] | None:
    if not isinstance(entry, dict) or "role" in entry or "from" in entry:
        return None
    return next((keys for keys in _EXCHANGES if all(isinstance(entry.get(it), str) for it in keys)), None)


def _exchange_messages(entry: Values) -> list[Values]:
    keys = _exchange_keys(entry)
    assert keys
    # The Cauldron's `source` names the data set that it is from.
    rest = {name: it for name, it in entry.items() if name not in (*keys, "system", "source")}
    system = [{"role": "system", "content": entry["system"]}] if entry.get("system") else []
    return [
        *system,
        {"role": "user", "content": entry[keys[0]]},
        {**rest, "role": "assistant", "content": entry[keys[1]]},
    ]


def _from_responses(values: Values, is_header: Callable[[list[str]], bool]) -> Values:
    asked, answered = values.get("input"), values.get("output")
    if not (_are_items(answered) or (_are_items(asked) and answered is None)):
        return values
    entries = [values, *(it for cell in (asked, answered) if _are_items(cell) for it in cell)]
    if states := [it["status"] for it in entries if it.get("status") in _UNFINISHED]:
        raise BadRow(f"The response is {states[0]}, so it is no whole answer.", "Remove the row.")
    if not is_empty(values.get("previous_response_id")):
        raise BadRow(
            "The response follows a `previous_response_id`, whose turns are not in the row.",
            "Put them at the start of `input`, and remove that key.",
        )
    row = {name: it for name, it in values.items() if not _is_response_setting(name, it)}
    row = _renamed(row, {"instructions": "system"})
    if isinstance(row.get("text"), dict):  # Or it would pass for plain text.
        row = _renamed(row, {"text": "text_format"})
    if asked is None or is_header(list(row)):
        return row
    if answered is not None:
        return _renamed(row, {"input": "prompt", "output": "completion"})
    # Beside a prompt that asks for it, another column may hold the answer.
    is_whole = asked[-1].get("role") in (None, "assistant") or row.keys() <= {
        "input",
        "system",
        "tools",
        "model",
    }
    return _renamed(row, {"input": "messages"}) if is_whole else row


def _is_response_setting(name: str, value: object) -> bool:
    """With words in it, such a key is a column of the user's own."""
    if name in _RESPONSE_OBJECTS and isinstance(value, dict):
        # A schema under `format` is what the answer was written to.
        return value.keys() <= _RESPONSE_OBJECTS[name] and value.get("format") in (None, {"type": "text"})
    is_prose = isinstance(value, str) and len(value.split()) > 1
    return value is None or name == "output_text" or (name in _RESPONSE_SETTINGS and not is_prose)


def _are_items(cell: object) -> TypeGuard[list[Values]]:
    return isinstance(cell, list) and bool(cell) and all(is_message(it) or is_item(it) for it in cell)


def _renamed(values: Values, names: dict[str, str]) -> Values:
    if not values.keys().isdisjoint(names.values()):
        return values
    return {names.get(name, name): it for name, it in values.items()}
