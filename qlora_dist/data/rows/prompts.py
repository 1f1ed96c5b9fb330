"""A prompt from several columns (the inputs, the question, its options), and the answer that goes with it."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache

from qlora_dist.data.rows.ledger import Ledger, fields_of, take
from qlora_dist.data.rows.names import is_copied, is_empty, snake_case
from qlora_dist.data.rows.options import Options, option_columns, read_options
from qlora_dist.data.rows.shapes import OPTION_ANSWERS, Shape
from qlora_dist.data.rows.values import BadRow, as_text, json_text

_INPUT = re.compile(
    r"(?!answer|chosen|rejected|negative)(\w+_)?(context|passage|schema)s?|(context|passage|document|paragraph)(s|_text|_?\d)?"
    r"|input(_text)?|article|story|background|table|premises?|sentence1|create_(table_)?statements?"
)
_LABEL_LIST = re.compile(r"(\w+_)?(label|intent|tag|emotion|keyword|topic)s?|category|categories|class(es)?")
# What stands for the label where an inference data set's annotators did not agree.
_NO_LABEL = ("-", -1, "-1")


def is_input(column: str) -> bool:
    """Tells whether a column's name says that the question is about what it holds."""
    return bool(_INPUT.fullmatch(snake_case(column)))


def names_labels(column: str) -> bool:
    """Tells whether a list under this name is one answer of several labels, and no choice of answers."""
    return bool(_LABEL_LIST.fullmatch(snake_case(column)))


@lru_cache(maxsize=256)
def prompt_columns(columns: tuple[str, ...], shape: Shape) -> tuple[str, ...]:
    """Returns those of a row's `columns` that make up its prompt, in their order there."""
    named = [column for column in shape.listed if column in columns or column == shape.main] or [shape.main]
    if not shape.joins or shape.kind == "conversation":
        return tuple(named)
    others = [column for column in columns if column not in (*named, shape.answer)]
    if shape.kind == "Alpaca":  # It has a place of its own for one of these.
        others = [column for column in others if column != ("input" if "input" in columns else "context")]
    inputs = list(filter(is_input, others))
    after = [column for column in inputs if (shape.main, column) == ("instruction", "input")]
    options = [column for column in _option_columns(columns, shape) if column in others]
    return (*(column for column in inputs if column not in after), *named, *after, *options)


def around_question(
    ledger: Ledger, shape: Shape, asked: str, separator: str, placed: Collection[str] = ()
) -> tuple[str, str]:
    """Returns what the other columns put before and after the question.

    `asked` is the prompt's text so far, of which nothing is repeated. A format string has `placed` some itself.
    """
    columns = prompt_columns(tuple(ledger), shape)
    if len(columns) == 1:
        return "", ""
    options = find_options(ledger, shape)
    of_options = options.columns if options else ()
    texts = dict.fromkeys(columns, "")
    for column in columns:
        if column == shape.main or column in placed or column in of_options:
            continue
        if column not in shape.listed and not _fits_name(column, ledger[column]):
            continue
        text = cell_text(ledger, shape, column)
        if text.strip() and (column in shape.listed or not is_copied(text, asked)):
            texts[column] = text
    if options and (first := next((it for it in columns if it in of_options and it not in placed), None)):
        ledger.columns_read.update(of_options)
        texts[first] = options.lines if first != shape.main else ""
    pieces, at = list(texts.values()), columns.index(shape.main)
    return (
        "".join(text + separator for text in pieces[:at] if text),
        "".join(separator + text for text in pieces[at + 1 :] if text),
    )


def cell_text(ledger: Ledger, shape: Shape, column: str) -> str:
    """Reads one column of a prompt. Options are lettered, a list of texts is joined, and an object is JSON."""
    value, what = ledger.read(column), f"The column {column!r}"
    if not shape.joins:
        return as_text(value, what)
    if (options := find_options(ledger, shape)) and options.columns == (column,):
        if not isinstance(value, dict) or column != shape.main:
            return options.lines
        fields = fields_of(value, what)
        take(fields, "choices")
        stem = as_text(take(fields, "stem"), f"{what}'s stem")
        ledger.leave("question", fields, value)
        return f"{stem}\n\n{options.lines}"
    if column == shape.main or not isinstance(value, list | dict):
        return as_text(value, what)
    if isinstance(value, list) and is_input(column) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return json_text(value) if value else ""


def find_options(ledger: Ledger, shape: Shape) -> Options | None:
    """Returns a row's options: in columns beside its question, or within it as AI2's files have them."""
    if not shape.joins:
        return None
    if isinstance(question := ledger.get(shape.main), dict) and question.keys() >= {"stem", "choices"}:
        options = read_options({shape.main: question["choices"]}, (shape.main,))
    else:
        columns = _option_columns(tuple(ledger), shape)
        options = read_options(ledger, columns) if columns else None
    if options and options.rest:
        ledger.leave("option", {snake_case(key): it for key, it in options.rest.items()}, options.rest)
    return options


def read_answer(ledger: Ledger, shape: Shape, placed: Collection[str] = ()) -> object:
    """Reads the answer: an option's letter for its index, a span's text, or else the cell as it is."""
    value = ledger.read(shape.answer or "")
    if not shape.joins or value is None:
        return value
    if options := find_options(ledger, shape):
        if len(options.columns) > 1 and not set(placed).isdisjoint(options.columns):
            return value  # The format string labels them in its own way.
        answer = options.answer(value, shape.index_base, are_named=options.columns[0] in shape.listed)
        _read_other_spellings(ledger, options, options.index_of(str(answer).strip(), None))
        return answer
    if shape.main in ("hypothesis", "sentence2") and value in _NO_LABEL:
        return ""
    if isinstance(value, list) and names_labels(shape.answer or ""):
        return json_text(value)
    if isinstance(value, str) or (spans := _accepted_answers(value, ledger, shape)) is None:
        return value
    if not spans:
        raise BadRow(
            f"The column {shape.answer!r} holds no answer, as for a question that its passage can't answer.",
            "Write there what the model should say to such a question.",
        )
    return spans[0]


def _fits_name(column: str, value: object) -> bool:
    """A `paragraph` may be its number, and `options` a request's settings. Those are left to be accounted for."""
    if is_input(column):
        return column == "input" or not isinstance(value, int)
    return isinstance(value, str | None)


def _option_columns(columns: Iterable[str], shape: Shape) -> tuple[str, ...]:
    return option_columns(tuple(column for column in columns if column not in (shape.main, shape.answer)))


def _read_other_spellings(ledger: Ledger, options: Options, index: int | None) -> None:
    """Many data sets give the answer twice, such as by its letter and by its index."""
    for column in OPTION_ANSWERS if index is not None else ():
        with suppress(BadRow):
            text = as_text(ledger.get(column), "").strip()
            if text and any(options.index_of(text, base) == index for base in (None, 0, 1)):
                ledger.read(column)


def _accepted_answers(value: object, ledger: Ledger, shape: Shape) -> list[object] | None:
    """The texts of SQuAD's `answers`, any of which is right. None for an answer of another kind."""
    is_plural = shape.answer == "answers"
    if isinstance(value, dict) and _is_span(value, is_plural=is_plural):
        return text if isinstance(text := value["text"], list) else [text]
    if not isinstance(value, list) or not (value or is_plural):
        return None
    if all(isinstance(item, dict) and _is_span(item, is_plural=is_plural) for item in value):
        return [item["text"] for item in value]
    if not all(isinstance(item, str) for item in value):
        return None
    # With no passage, several texts may as well be one answer's parts.
    if len(set(value)) > 1 and not (is_plural and any(map(is_input, ledger))):
        raise BadRow(
            f"The column {shape.answer!r} is a list of {len(value)} texts, not text.",
            "If any of them is right, keep one. If the answer is all of them, join them in one string.",
        )
    return value


def _is_span(value: dict[str, object], *, is_plural: bool) -> bool:
    others = {key for key, item in value.items() if key != "text" and not is_empty(item)}
    is_located = "answer_start" in value or is_plural
    return "text" in value and is_located and others <= {"answer_start", "answer_end", "start", "end"}
