"""Looks at the first rows of each file to decide how it will be read, and checks the flags against that."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median

from qlora_dist.config.data import DataSettings, is_null_string, parse_roles
from qlora_dist.config.flags import split_comma_list
from qlora_dist.data.cache import IN_MEMORY_FOLDER
from qlora_dist.data.parse.columns import (
    ColumnUsage,
    is_empty,
    is_image_column,
    is_significant_name,
    may_be_numeric_input,
)
from qlora_dist.data.parse.conversation import find_options, prompt_columns, row_has_messages
from qlora_dist.data.parse.preferences import PreferenceColumns, PreferenceFlags
from qlora_dist.data.parse.quality import (
    REJECTED_COLUMNS,
    is_class_label,
    label_determines_answer,
    preference_data_error,
)
from qlora_dist.data.parse.shapes import (
    CLASS_LABEL_COLUMNS,
    PROMPT_COLUMNS,
    SCHEMA_FIX,
    ColumnHints,
    MultipleChoiceOptions,
    RowSchema,
    detect_prompt_schema,
    detect_schema,
    infer_index_bases,
)
from qlora_dist.data.parse.values import BadRow, Row, by_column_key, column_key
from qlora_dist.data.read.files import read_rows, row_location
from qlora_dist.data.read.json_rows import suggest_record_path
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.data.render.prompt_format import PromptRenderer
from qlora_dist.errors import InputError, UnfitFlag

_SAMPLE_ROWS = 32
_ROWS_SEARCHED = 20_000  # for an answer that shows how options are numbered
_LONGEST_MESSAGE = 280  # characters; longer texts with a `category` may as well be a corpus with topics
_MOST_GRADES = 10
COLUMN_FLAGS = ("prompt_column", "completion_column", "dataset_text_field")


class AmbiguousColumnsError(InputError):
    """The error of a file that only flags can make sense of. `FlagAdviser` replaces its fix with tried flags."""

    def __init__(
        self,
        cause: str,
        fix: str,
        opening: str = "",
        suggestions: Sequence[tuple[str, Mapping[str, object]]] = (),
    ) -> None:
        super().__init__(cause, fix)
        self.opening = opening
        self.suggestions = suggestions


@dataclass(frozen=True)
class FilePlan:
    """How the rows of one file are read."""

    shape: RowSchema
    style: str
    columns: tuple[str, ...]  # of the first rows, and those that `--prompt_column` names in later ones
    label_is_class: bool  # see `is_class_label`
    preferences: PreferenceColumns | None = None
    ignorable_columns: tuple[str, ...] = ()  # by the first rows, nothing is lost with these
    first_numbers: tuple[tuple[str, str], ...] = ()  # the first row's numeric columns, to see which vary

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        return prompt_columns(tuple(map(column_key, self.columns)), self.shape)

    @property
    def text_columns(self) -> list[str]:
        return text_columns(self.shape, self.preferences, self.columns)


def text_columns(
    shape: RowSchema, preferences: PreferenceColumns | None, columns: Iterable[str]
) -> list[str]:
    """Returns the columns that may hold an image's place, the prompt's first. Plain text and ids have none."""
    if not shape.has_prompt:
        return []
    answers = (shape.answer, preferences.rejected if preferences else None)
    extra = ["input"] if shape.kind == "Alpaca" else []
    in_prompt = prompt_columns(tuple(map(column_key, columns)), shape)
    extra += [it for it in in_prompt if not is_image_column(it, "a.png")]
    return list(dict.fromkeys([shape.main, *extra, *filter(None, answers), "history"]))


def image_base_folder(data_file: Path, settings: DataSettings) -> Path:
    """Returns where a relative image path starts. For rows given in memory, that is the working directory."""
    if settings.image_folder is not None:
        return Path(settings.image_folder).expanduser().absolute()
    return Path.cwd() if data_file.parent.parent.name == IN_MEMORY_FOLDER else data_file.parent.absolute()


def build_read_options(
    settings: DataSettings,
    hints: ColumnHints,
    preferences: PreferenceFlags | None = None,
    *,
    needs_answer: bool = True,
) -> ReadOptions:
    """Returns how files are read. A table's header is the line whose names fill a shape."""

    def is_header(names: list[str]) -> bool:
        if preferences:
            return PreferenceColumns.detect(names, preferences, hints) is not None
        if detect_schema(names, hints, needs_answer=needs_answer):
            return True
        task = None if needs_answer else detect_prompt_schema(names, hints)
        # OpenAI's responses have an `input` too, and are still to be converted.
        return bool(task and task.main != "input")

    return ReadOptions(
        settings.encoding,
        settings.sample_by,
        is_header,
        has_legacy_rules=hints.has_legacy_rules,
        txt_format=settings.txt_format,
        tsv_quotes=settings.tsv_quotes,
        column_names=tuple(split_comma_list(settings.column_names)),
        record_path=settings.record_path,
        roles=parse_roles(settings.roles),
        reads_pairs=preferences is not None,
    )


def plan_file(
    path: Path,
    options: ReadOptions,
    formatter: PromptRenderer,
    preferences: PreferenceFlags | None = None,
    *,
    needs_answer: bool = True,
) -> FilePlan:
    """Decides a file's shape and style from its first rows."""
    every_row = read_rows(path, options)
    rows = list(islice(every_row, _SAMPLE_ROWS))
    readable = [row.values for row in rows if not isinstance(row.values, BadRow)]
    # A workbook's filter may hide all of the first ones.
    later = (row.values for row in every_row if not isinstance(row.values, BadRow))
    readable = readable or list(islice(later, _SAMPLE_ROWS))
    if not rows:
        raise InputError(f"{path} has no rows.", "Fill it, or leave it out.")
    hints = formatter.format.hints
    columns = list(dict.fromkeys(name for values in readable for name in values))
    columns += find_late_prompt_columns(read_rows(path, options), columns, hints)
    if not needs_answer and PreferenceColumns.detect(columns, PreferenceFlags(), hints):
        preferences = PreferenceFlags()  # A pair's prompt may stand inside its answers.
    if preferences and readable:
        return _plan_preference_file(path, options, readable, columns, formatter, preferences)
    detect = detect_schema if needs_answer else detect_prompt_schema
    shapes = Counter(shape for values in readable if (shape := detect(values, hints)))
    if not shapes:
        if isinstance(bad := rows[0].values, BadRow):
            raise bad.with_location(row_location(path, rows[0].number))
        if not set(keys := list(map(column_key, columns))).isdisjoint(REJECTED_COLUMNS):
            prompt = next((name for name in keys if name in PROMPT_COLUMNS), None)
            bad = preference_data_error(keys, "no column is the one answer to learn", prompt)
            raise AmbiguousColumnsError(
                f"{path}: {bad.cause}", bad.fix, "To learn from both, run dpo or kto."
            )
        ignored = formatter.format.ignore_columns
        without = f" without {ignored}, which --ignore_columns names" if ignored else ""
        raise AmbiguousColumnsError(
            f"{path} has the columns {abbreviate_columns(columns)}, which match no known shape{without}."
            + "".join(f" None is called {name!r}." for name in _missing_flag_columns(hints, columns)),
            suggest_record_path(readable[0], options, SCHEMA_FIX),
        )
    shape = shapes.most_common(1)[0][0]
    sample = list(map(by_column_key, readable))
    if shape.joins and all(is_empty(row.get(shape.answer or shape.main)) for row in sample):
        # Files that hold several tasks keep an empty column for the other tasks' answers.
        other = detect_schema([it for it in columns if column_key(it) != shape.answer], hints)
        shape = other if other and other.answer and other.main == shape.main else shape
    if _may_be_corpus(shape, sample, hints):
        # Its `category` is then unread, and refused with both readings.
        shape = RowSchema("plain text", shape.main)
    if shape.index_base is None and any(_options_with_answers(rows, shape, hints)):
        answered = _options_with_answers(islice(read_rows(path, options), _ROWS_SEARCHED), shape, hints)
        shape = dataclasses.replace(shape, index_base=_require_index_base(path, shape, answered))
    style = formatter.choose_style(shape, sample)
    is_class = is_class_label(sample, shape.answer) or (shape.joins and shape.answer in CLASS_LABEL_COLUMNS)
    ignorable = [
        it
        for it in sample[0]
        if _is_row_counter([row.get(it) for row in sample], shape) and not is_significant_name(it)
    ]
    ignorable += ["label"] * (is_class and label_determines_answer(sample, shape.answer))
    return FilePlan(
        shape, style, tuple(columns), is_class, None, tuple(ignorable), _numeric_columns(readable[0])
    )


def _numeric_columns(row: Mapping[str, object]) -> tuple[tuple[str, str], ...]:
    return tuple((name, str(value)) for name, value in row.items() if may_be_numeric_input(name, value))


def _is_row_counter(values: list[object], shape: RowSchema) -> bool:
    """Whether a column numbers the rows. Beside plain text, any whole numbers that never repeat are no labels."""
    if shape.answer:
        counted = [str(number) for number in range(len(values) + 1)]
        return len(values) > 2 and list(map(str, values)) in (counted[:-1], counted[1:])
    is_whole = all(str(value).isdecimal() for value in values)
    return is_whole and len(values) == len(set(values)) > _MOST_GRADES


def find_late_prompt_columns(rows: Iterator[Row], columns: Collection[str], hints: ColumnHints) -> list[str]:
    """Finds the columns of a `--prompt_column` list that the first rows leave out."""
    keys = set(map(column_key, columns))
    wanted = set(listed := hints.listed_columns(keys)) - keys
    found: list[str] = []
    while wanted and len(listed) > 1 and (row := next(rows, None)):
        found += [
            it for it in ({} if isinstance(row.values, BadRow) else row.values) if column_key(it) in wanted
        ]
        wanted.difference_update(map(column_key, found))
    return found


def _missing_flag_columns(hints: ColumnHints, columns: Collection[str]) -> list[str]:
    keys = set(map(column_key, columns))
    return [
        it
        for it in (*hints.listed_columns(keys), hints.answer, hints.text)
        if it and column_key(it) not in keys
    ]


def _may_be_corpus(shape: RowSchema, sample: list[dict[str, object]], hints: ColumnHints) -> bool:
    """Whether `text` and `category` may be documents with their topics, and not texts to classify."""
    has_flags = hints.prompt or hints.answer or hints.format_fields
    if has_flags or (shape.main, shape.answer) != ("text", "category"):
        return False
    is_long = median(len(str(row.get("text"))) for row in sample) > _LONGEST_MESSAGE
    return is_long or any("url" in row for row in sample)


def _options_with_answers(
    rows: Iterable[Row], shape: RowSchema, hints: ColumnHints
) -> Iterator[tuple[MultipleChoiceOptions, object]]:
    for row in rows:
        with suppress(BadRow):  # It is refused when it is read, by its line.
            usage = ColumnUsage(row.checked_values(), hints.ignored)
            if options := find_options(usage, shape):
                yield options, usage.get(shape.answer or "")


def _require_index_base(
    path: Path, shape: RowSchema, answered: Iterable[tuple[MultipleChoiceOptions, object]]
) -> int | None:
    if len(bases := infer_index_bases(answered)) == 1:
        return bases.pop()
    raise AmbiguousColumnsError(
        f"{path}: The numbers in {shape.answer!r} don't show whether the first option is 0 or 1.",
        "Give --option_index_base 0 or 1, or write each answer as its option's letter.",
        suggestions=[(f"If {base} is the first option", {"option_index_base": base}) for base in (0, 1)],
    )


def _plan_preference_file(
    path: Path,
    options: ReadOptions,
    rows: list[dict[str, object]],
    columns: list[str],
    formatter: PromptRenderer,
    flags: PreferenceFlags,
) -> FilePlan:
    hints = formatter.format.hints
    found = Counter(filter(None, (PreferenceColumns.detect(row, flags, hints) for row in rows)))
    if not found:
        named = {
            "prompt": hints.question_column(list(map(column_key, columns))),
            "chosen": flags.chosen,
            "rejected": flags.rejected,
            "label": flags.label,
        }
        for role, name in named.items():
            if name and column_key(name) not in map(column_key, columns):
                raise UnfitFlag(
                    f"{role}_column",
                    f"{name} fits no column of {path}: {abbreviate_columns(columns)}.",
                    "Correct it.",
                )
        raise InputError(
            f"{path} has the columns {abbreviate_columns(columns)}, which {flags.kind.name} can't train on.",
            suggest_record_path(rows[0], options, flags.expected_columns_hint),
        )
    preferences = found.most_common(1)[0][0]
    sample = []
    for row in rows:
        with suppress(BadRow):  # It is refused when it is read, by its line.
            sample += [by_column_key(side.row) for side in preferences.split_sides(row)]
    style = formatter.choose_style(preferences.shape, sample)
    is_one_text = preferences.prompt is None and not any(
        row_has_messages(it, preferences.shape) for it in sample
    )
    if is_one_text and formatter.format.prompt_template == "auto":
        style = "raw"  # Where two whole texts part is no end of a turn.
    return FilePlan(
        preferences.shape, style, tuple(columns), False, preferences, (), _numeric_columns(rows[0])
    )


def inapplicable_flags(settings: DataSettings, plans: Collection[FilePlan]) -> dict[str, UnfitFlag]:
    """Returns the error of each flag that none of these files would obey."""
    errors: dict[str, UnfitFlag] = {}

    def add_error(flag: str, cause: str, fix: str) -> None:
        errors.setdefault(flag, UnfitFlag(flag, cause, fix))

    shapes = {plan.shape for plan in plans}
    preferences = [plan.preferences for plan in plans if plan.preferences]
    prompted = [shape for shape in shapes if shape.answer or shape.listed]
    texts = {shape.main for shape in shapes if shape.kind == "plain text"}
    columns = list(dict.fromkeys(it for plan in plans for it in plan.columns))
    keys, shown = set(map(column_key, columns)), abbreviate_columns(columns)
    for flag, used in (
        ("chosen_column", {it.answer for it in preferences}),
        ("rejected_column", {it.rejected for it in preferences}),
        ("label_column", {it.label for it in preferences}),
        ("prompt_column", {it for shape in prompted for it in (shape.main, *shape.listed)}),
        ("completion_column", {shape.answer for shape in shapes}),
        ("dataset_text_field", texts),
    ):
        given = getattr(settings, flag) or []
        is_one = isinstance(given, str) and (flag != "prompt_column" or column_key(given) in keys)
        for name in [str(given)] if is_one else split_comma_list(given):
            if column_key(name) not in keys:
                add_error(flag, f"{name} fits no file; the columns are {shown}.", "Correct the name.")
            elif column_key(name) not in used:
                add_error(
                    flag,
                    f"{name} names a column, but which of {shown} go with it is not known.",
                    "Name the prompt and its answers, each by its flag, and leave out the flags of other shapes.",
                )

    styles = {plan.style for plan in plans if plan.shape.has_prompt}
    kinds = " and ".join(sorted({shape.kind for shape in shapes}))
    for flag, applies, needs in (
        ("response_template", bool(texts), "plain text"),
        ("system_prompt", bool(styles) or is_null_string(settings.system_prompt), "prompts or conversations"),
        ("drop_system_message", bool(styles), "prompts or conversations"),
        ("chat_template_kwargs", "chat" in styles, "data that goes through the chat template"),
        ("input_separator", "chat" in styles, "data that goes through the chat template"),
        ("exact_context", "chat" in styles, "data that goes through the chat template"),
        (
            "prompt_template",
            settings.prompt_template in {"auto", *styles},
            "prompts and answers that are strings",
        ),
    ):
        if getattr(settings, flag) and not applies:
            add_error(flag, f"applies only to {needs}; this data is: {kinds}.", "Leave the flag out.")
    if texts and settings.completion_only and settings.response_template is None:
        add_error(
            "completion_only",
            "is true, but nothing says where the answers are in plain text.",
            "Give the marker after which an answer starts, such as --response_template '[/INST]'.",
        )
    return errors


def abbreviate_columns(columns: list[str]) -> list[str]:
    return [name if len(name) <= 40 else name[:37] + "..." for name in columns[:30]]
