"""Detects a row's schema, or shape: which columns hold the prompt, the answer and any multiple-choice options."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from string import ascii_uppercase
from typing import Literal

from qlora_dist.config.flags import split_comma_list
from qlora_dist.data.parse.columns import canonical_name, is_empty, is_image_column, is_metadata_name
from qlora_dist.data.parse.values import BadRow, as_text, column_key, parse_json

SchemaKind = Literal["token ids", "conversation", "prompt and answer", "Alpaca", "plain text"]

MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
_OPTIONAL_BY_KIND: dict[SchemaKind, tuple[str, ...]] = {
    "token ids": ("labels", "attention_mask", *MASK_COLUMNS),
    "conversation": ("system", "tools", "functions"),
    "prompt and answer": ("system", "tools", "functions"),
    "Alpaca": ("input", "system"),
    "plain text": (),
}
PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "input")
# A question with options may have these names for itself and for its answer.
_OPTION_QUESTIONS = (*PROMPT_COLUMNS, "question_stem", "stem", "problem", "goal", "ctx", "sentence", "text")
OPTION_ANSWERS = (
    *("answer", "answerkey", "answer_key", "correct_answer", "correct_option", "answer_idx", "answer_index"),
    *("correct", "label", "gold", "target", "cop"),
)
# Texts to classify, and their labels. A label's name comes before its number.
_CLASSIFIED_TEXT_COLUMNS = (
    "hypothesis",
    "sentence2",
    "text",
    "sentence",
    "utterance",
    "review",
    "tweet",
    "message",
    "comment",
)
CLASS_LABEL_COLUMNS = (
    "label_text",
    "label_name",
    "gold_label",
    "label",
    "intent",
    "sentiment",
    "emotion",
    "class",
    "category",
)
_FALLBACK_COLUMN_PAIRS = (
    *(
        (question, answer)
        for question in ("question", "prompt")
        for answer in ("answer", "answers", "answerkey")
    ),
    *((text, label) for text in _CLASSIFIED_TEXT_COLUMNS for label in CLASS_LABEL_COLUMNS),
    # Beside a question, a `category` is more often its topic.
    *((question, label) for question in ("question", "query") for label in ("label", "intent")),
)

# As data sets for reinforcement learning name them. A short answer comes before a worked one.
_TASK_COLUMNS = (*PROMPT_COLUMNS, "problem")
_SHORT_ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth")
_SOLUTION_COLUMNS = (*_SHORT_ANSWER_COLUMNS, "solution", "target", "label")

SCHEMA_FIX = (
    "Name the columns with --prompt_column and --completion_column, or plain text with --dataset_text_field. "
    "docs/data.md lists the names that are known without flags."
)

_OPTION_LIST_NAME = re.compile(
    r"((answer|multiple|mc|possible)[_ ]?)?(choice|option|ending|candidate|alternative)(s|[_ ]?list)"
    r"|(candidate|possible|mc)[_ ]?(answers|labels)"
)
_OPTION_COLUMN_NAME = re.compile(r"(|option|opt|op|choice|ending|alternative|answer|ans|sol)[_ -]?([a-j]|\d)")
# Columns such as `a` and `b`, or `answer_1` and `answer_2`, are options only if the answer points to one.
_AMBIGUOUS_STEMS = ("answer", "ans", "sol")
_LETTERED_OPTION = re.compile(r"\s*\(?([A-Za-z]) ?[).:]\s*(.+)", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# As pandas writes a list or an array into a table's cell.
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]")
_OPTION_INDEX = re.compile(r"(-?\d{1,9})(\.0+)?")


@dataclass(frozen=True)
class RowSchema:
    """The columns that make a row an example, such as `prompt` and `completion`. Messages call it a shape."""

    kind: SchemaKind
    main: str  # the column of the ids, the messages, the prompt or the text
    answer: str | None = None
    listed: tuple[str, ...] = ()  # the prompt's columns, `main` among them, as `--prompt_column` orders them
    joins: bool = False  # whether inputs and options go into the prompt, which legacy rules leave out
    index_base: int | None = None  # the number of the first option, where answers are indices

    @property
    def has_prompt(self) -> bool:
        return self.kind not in ("plain text", "token ids")

    @property
    def columns(self) -> tuple[str, ...]:
        """The schema's columns under their usual names, optional ones included."""
        return (self.main, *([self.answer] if self.answer else []), *_OPTIONAL_BY_KIND[self.kind])


# Plain text comes last: many data sets carry a `text` column beside the columns it was made from.
_STANDARD_SCHEMAS = (
    RowSchema("token ids", "input_ids"),
    RowSchema("conversation", "messages"),
    RowSchema("conversation", "conversations"),
    RowSchema("conversation", "conversation"),
    RowSchema("prompt and answer", "prompt", "completion"),
    RowSchema("Alpaca", "instruction", "output"),
    RowSchema("prompt and answer", "question", "answer"),
    RowSchema("plain text", "text"),
)
# Dolly's and Vertex's.
_FALLBACK_SCHEMAS = (RowSchema("Alpaca", "instruction", "response"), RowSchema("conversation", "contents"))
_ALL_SCHEMAS = (*_STANDARD_SCHEMAS, *_FALLBACK_SCHEMAS)
SCHEMA_COLUMNS = frozenset(column for shape in _ALL_SCHEMAS for column in shape.columns)
CONVERSATION_COLUMNS = tuple(shape.main for shape in _ALL_SCHEMAS if shape.kind == "conversation")


@dataclass(frozen=True, kw_only=True)
class ColumnHints:
    """What the flags say about the columns."""

    prompt: tuple[str, ...] | str | None = None
    answer: str | None = None
    text: str | None = None
    index_base: int | None = None
    format_fields: tuple[str, ...] = ()
    format_ends_in_field: bool = False
    has_marker: bool = False
    ignored: frozenset[str] = frozenset()  # as `canonical_name`s
    has_legacy_rules: bool = False

    def listed_columns(self, present: Collection[str] = ()) -> tuple[str, ...]:
        """Returns the columns of `--prompt_column`. Commas part them, unless a column has just that name."""
        if isinstance(self.prompt, str) and column_key(self.prompt) not in present:
            return tuple(map(column_key, split_comma_list(self.prompt)))
        return tuple(map(column_key, [self.prompt] if isinstance(self.prompt, str) else self.prompt or ()))

    def question_column(self, present: Collection[str]) -> str | None:
        """Returns the column of `--prompt_column` that every row must have, and that a bare prompt fills."""
        listed = self.listed_columns(present)
        known = (name for name in (*CONVERSATION_COLUMNS, *_OPTION_QUESTIONS) if name in listed)
        texts = [
            name for name in listed if name not in option_columns(listed) and not is_image_column(name, "")
        ]
        return next(known, None) or next(reversed(texts or listed), None)

    def make_schema(self, kind: SchemaKind, main: str, answer: str | None = None) -> RowSchema:
        """Builds a schema whose prompt has the further columns that the flags and the rules give it."""
        if self.has_legacy_rules or kind in ("plain text", "token ids"):
            return RowSchema(kind, main, answer)
        listed = self.listed_columns([main])
        return RowSchema(kind, main, answer, listed if main in listed else (), True, self.index_base)


def detect_schema(
    columns: Iterable[str], hints: ColumnHints, *, needs_answer: bool = True
) -> RowSchema | None:
    """Returns the shape that the flags name, or else the first known one that the columns fill."""
    present = tuple(column_key(column) for column in columns if canonical_name(column) not in hints.ignored)
    found = _detect_base_schema(present, hints, needs_answer)
    return found and hints.make_schema(found.kind, found.main, found.answer)


def detect_prompt_schema(columns: Iterable[str], hints: ColumnHints) -> RowSchema | None:
    """Returns the shape of a row that needs only a prompt, with the column of its answer if it has one."""
    present = [column_key(column) for column in columns if canonical_name(column) not in hints.ignored]
    answered = detect_schema(present, hints)
    task = hints.question_column(present) or next((it for it in _TASK_COLUMNS if it in present), None)
    solution = hints.answer or next((it for it in _SOLUTION_COLUMNS[:-1] if it in present), None)
    if answered and answered.kind == "conversation" and solution and (task is None or hints.answer):
        return hints.make_schema("prompt and answer", answered.main, column_key(solution))
    if answered and (answered.answer or hints.text or hints.has_marker or task in (None, answered.main)):
        return answered
    if task not in present:
        return None
    if task in CONVERSATION_COLUMNS:
        return hints.make_schema("conversation", task)
    if answered and answered.kind != "plain text" and not hints.prompt and task != "prompt":
        return answered
    others = [it for it in _SOLUTION_COLUMNS if it in present and it not in hints.listed_columns(present)]
    is_alpaca = task == "instruction" and not (others or hints.answer) and len(hints.listed_columns()) < 2
    answer = column_key(hints.answer or next(iter(others), "output" if is_alpaca else "completion"))
    return hints.make_schema("Alpaca" if is_alpaca else "prompt and answer", task, answer)


def checked_answer(row: Mapping[str, object], shape: RowSchema, hints: ColumnHints) -> str | None:
    """Returns the answer that a row holds for a checker, where its shape would give a worked one or none."""
    cells = {column_key(name): it for name, it in row.items() if canonical_name(name) not in hints.ignored}
    if shape.answer and shape.main in CONVERSATION_COLUMNS:
        found = [cells.get(shape.answer)]
    elif hints.answer or shape.answer in _SHORT_ANSWER_COLUMNS:
        return None
    else:
        found = [cells.get(name) for name in _SHORT_ANSWER_COLUMNS if name not in (shape.main, *shape.listed)]
        if isinstance(verl := cells.get("reward_model"), dict):
            found.append(verl.get("ground_truth"))
    return next((as_text(it, "The answer") for it in found if not is_empty(it)), None)


@lru_cache(maxsize=256)
def _detect_base_schema(present: tuple[str, ...], hints: ColumnHints, needs_answer: bool) -> RowSchema | None:
    text = (hints.text and column_key(hints.text)) or ("text" if hints.has_marker else None)
    if text in present:
        return RowSchema("plain text", text)
    known = [shape for shape in _STANDARD_SCHEMAS if shape.main in present]
    whole = [shape for shape in known if shape.answer is None or shape.answer in present or not needs_answer]
    if named := _schema_from_flags(present, hints, known, whole, needs_answer):
        return named
    fallbacks = [it for it in _FALLBACK_SCHEMAS if it.main in present and (it.answer or it.main) in present]
    if hints.has_legacy_rules:
        return next(iter(whole + fallbacks), None)
    further = [
        RowSchema("prompt and answer", *pair)
        for pair in _fallback_column_pairs(present)
        if pair[0] in present
    ]
    shapes = [
        *(shape for shape in whole if shape.kind != "plain text"),
        *fallbacks,
        *(shape for shape in further if shape.answer in present),
        *(further if option_columns(present) and not needs_answer else ()),
        *whole,
        *(() if needs_answer else further),
    ]
    return next(iter(shapes), None)


def _schema_from_flags(
    present: tuple[str, ...],
    hints: ColumnHints,
    known: list[RowSchema],
    whole: list[RowSchema],
    needs_answer: bool,
) -> RowSchema | None:
    """Returns the schema that the flags give. Where they name one side, the columns' names give the other."""
    prompt, answer = hints.question_column(present), hints.answer and column_key(hints.answer)
    if fields := hints.format_fields:
        ends_in_answer = hints.format_ends_in_field and len(fields) > 1
        if not answer and ends_in_answer and not any(shape.answer for shape in whole):
            answer = fields[-1]
        if answer and not prompt and not any(shape.answer for shape in known):
            prompt = next((field for field in fields if field in present and field != answer), None)
    if not (prompt or answer):
        return None
    if (
        not answer
        and prompt in CONVERSATION_COLUMNS
        and prompt in present
        and len(hints.listed_columns()) > 1
    ):
        return RowSchema("conversation", prompt)
    prompt = prompt or next((shape.main for shape in known if shape.answer), None)
    answer = answer or next((shape.answer for shape in _STANDARD_SCHEMAS if shape.answer in present), None)
    if not hints.has_legacy_rules:
        pairs = _fallback_column_pairs(present)
        unknown = [name for name in present if name != answer and not is_metadata_name(name)]
        prompts = [main for main, _ in pairs if main in present and main != answer]
        prompt = prompt or next(iter(prompts or (unknown if len(unknown) == 1 else ())), None)
        answers = ("response", *(its for _, its in pairs))
        answer = answer or next(
            (it for it in answers if it in present and it not in hints.listed_columns()), None
        )
    if prompt in present and prompt != answer and (answer in present or not needs_answer):
        alpaca_answers = ("output",) if hints.has_legacy_rules else ("output", "response")
        is_alpaca = prompt == "instruction" and answer in alpaca_answers and len(hints.listed_columns()) < 2
        return RowSchema("Alpaca" if is_alpaca else "prompt and answer", prompt, answer)
    return None


def _fallback_column_pairs(present: tuple[str, ...]) -> list[tuple[str, str]]:
    """Returns further names that a prompt and its answer may have, the likeliest first."""
    questions = _OPTION_QUESTIONS if option_columns(present) else ()
    return [*product(questions, OPTION_ANSWERS), *_FALLBACK_COLUMN_PAIRS]


@dataclass(frozen=True)
class MultipleChoiceOptions:
    """The options of one multiple-choice question."""

    texts: tuple[str, ...]  # an empty one keeps its letter, and is not shown
    labels: tuple[str, ...] = ()  # the row's own, which its answer goes by
    columns: tuple[str, ...] = ()
    are_numbers: bool = False
    rest: Mapping[str, object] = field(default_factory=dict)  # the options' other keys, which stay unread

    @property
    def lettered_text(self) -> str:
        """The options as the prompt shows them, lettered and one to a line."""
        return "\n".join(f"{_option_letter(index)}. {text}" for index, text in enumerate(self.texts) if text)

    @property
    def letters(self) -> list[str]:
        """The letters of the options that are shown."""
        return [_option_letter(index) for index, text in enumerate(self.texts) if text]

    def resolve_answer(self, value: object, index_base: int | None, *, are_named: bool) -> object:
        """Returns the answer to learn. An index or a label becomes the option's letter; text stays as typed."""
        if isinstance(value, list) and value and all(map(_is_scalar, value)):
            answers = (self.resolve_answer(item, index_base, are_named=are_named) for item in value)
            return ", ".join(as_text(answer, "The answer") for answer in answers)
        if not _is_scalar(value) or is_empty(value):
            return value
        text = as_text(value, "The answer").strip()
        is_spelled_out = (
            text not in self.labels and not _is_option_index(text, index_base) and text in self.texts
        )
        if not is_spelled_out and (index := self.index_of(text, index_base)) is not None:
            return _option_letter(index)
        if self._has_ambiguous_names() and not are_named:
            raise BadRow(
                f"The columns {list(self.columns)} may be options, but the answer is no letter or index of one.",
                "If they are, list them in --prompt_column after the question's column. If not, place them with"
                " --prompt_template, or name them in --ignore_columns.",
            )
        if not is_spelled_out and (_OPTION_INDEX.fullmatch(text) or re.fullmatch("[A-Za-z]", text)):
            raise BadRow(
                f"The answer {text!r} is none of the row's {len(self.texts)} options.", "Correct it."
            )
        return value

    def index_of(self, answer: str, index_base: int | None) -> int | None:
        """Returns the place of the option that an answer names by its label, index, text or letter."""
        letters = [_option_letter(index) for index in range(len(self.texts))]
        if answer in self.labels:
            index = self.labels.index(answer)
        elif _is_option_index(answer, index_base):
            index = int(float(answer)) - (index_base or 0)
        elif answer in self.texts:
            index = self.texts.index(answer)
        else:
            index = letters.index(answer.upper()) if answer.upper() in letters else -1
        return index if 0 <= index < len(self.texts) and self.texts[index] else None

    def _has_ambiguous_names(self) -> bool:
        stem = (found := _OPTION_COLUMN_NAME.fullmatch(self.columns[0])) and found[1]
        return stem in _AMBIGUOUS_STEMS or (stem == "" and len(self.columns) < 4)


@lru_cache(maxsize=256)
def option_columns(columns: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the column that lists the options, or else the columns that hold one each, in their order."""
    if listing := next(filter(_OPTION_LIST_NAME.fullmatch, columns), None):
        return (listing,)
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for found in filter(None, map(_OPTION_COLUMN_NAME.fullmatch, columns)):
        if found[1] or found[2].isalpha():
            families[found[1]][found[2]] = found[0]
    for family in families.values():
        marks = "".join(sorted(family))
        if len(marks) > 1 and any(run.startswith(marks) for run in ("abcdefghij", "0123456789", "123456789")):
            return tuple(family[mark] for mark in marks)
    return ()


def read_choice_options(row: Mapping[str, object], columns: tuple[str, ...]) -> MultipleChoiceOptions | None:
    """Returns the options in `columns`. None if they hold something else, such as options already in one text."""
    cells = [row.get(column) for column in columns]
    lists = _option_lists(cells[0], columns[0]) if len(cells) == 1 else {"text": cells}
    items, labels = lists.pop("text", []), lists.pop("label", [])
    if not all(item is None or _is_scalar(item) for item in (*items, *labels)):
        return None
    texts = [as_text(item, "An option").strip() for item in items]
    while texts and not texts[-1]:
        texts.pop()
    own = [found for found in map(_LETTERED_OPTION.fullmatch, texts) if found]
    if len(texts) > 1 and [found[1].upper() for found in own] == list(ascii_uppercase[: len(texts)]):
        texts = [found[2] for found in own]
    are_numbers = not any(isinstance(item, str) for item in items)
    if not texts:
        return None
    return MultipleChoiceOptions(tuple(texts), tuple(map(str, labels)), columns, are_numbers, lists)


def infer_index_bases(answered: Iterable[tuple[MultipleChoiceOptions, object]]) -> set[int | None]:
    """Returns the numberings that fit a file's answers: from 0, from 1, or None for answers as typed."""
    bases: set[int | None] = {None, 0, 1}
    is_typed_alike, numbered_from = True, ""
    for options, value in answered:
        for item in value if isinstance(value, list) else [value]:
            if not _is_scalar(item) or not (text := as_text(item, "The answer").strip()):
                continue
            if text in options.labels or not _OPTION_INDEX.fullmatch(text):
                return {None}
            # A row that fits no reading is refused when it is read, by its line.
            bases = {base for base in bases if options.index_of(text, base) is not None} or bases
            is_typed_alike &= isinstance(item, str) != options.are_numbers
            numbered_from = options.columns[0][-1]
        if len(bases) == 1:
            return bases
    if None in bases and is_typed_alike:
        return {None}
    return {int(numbered_from)} if bases == {0, 1} and numbered_from.isdigit() else bases


def _option_lists(cell: object, column: str) -> dict[str, list[object]]:
    """Returns the options' `text`, `label` and any other keys, each with a value for every option."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        cell = _parse_options_text(cell, column)
    if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
        keys = {key for item in cell for key, value in item.items() if not is_empty(value)}
        cell = {key: [item.get(key) for item in cell] for key in keys}
    if not isinstance(cell, dict):
        return {"text": cell} if isinstance(cell, list) else {}
    if all(isinstance(item, list) for item in cell.values()):
        return dict(cell)
    if all(len(key) == 1 or key.isdigit() for key in cell):
        labels = sorted(cell, key=lambda key: (len(key), key))
        return {"text": [cell[label] for label in labels], "label": [*labels]}
    return {}


def _parse_options_text(text: str, column: str) -> object:
    with suppress(BadRow):
        return parse_json(text, repr(column))
    with suppress(ValueError, SyntaxError):
        if _PRINTED_LIST.fullmatch(text):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    return text


def _is_option_index(answer: str, index_base: int | None) -> bool:
    return index_base is not None and bool(_OPTION_INDEX.fullmatch(answer))


def _is_scalar(value: object) -> bool:
    return value is not None and not isinstance(value, list | dict | bytes)


def _option_letter(index: int) -> str:
    """Returns an option's letter: A to Z, then AA, as a spreadsheet names its columns."""
    return (_option_letter(index // 26 - 1) if index >= 26 else "") + ascii_uppercase[index % 26]
