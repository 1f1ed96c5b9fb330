"""Looks at the first rows of each file to decide how it will be read, and checks the flags against that."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from qlora_dist.config.data import DataSettings, parse_sources
from qlora_dist.data.cache.entries import IN_MEMORY_FOLDER
from qlora_dist.data.pictures.album import Album
from qlora_dist.data.read.files import place, read_rows
from qlora_dist.data.read.nested import nested_advice
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.sources import Source, find_source
from qlora_dist.data.render.prompt_format import Formatter, Prompt
from qlora_dist.data.rows.accounts import refuse_media_columns
from qlora_dist.data.rows.conversation import holds_messages
from qlora_dist.data.rows.preferences import PreferenceFlags, Preferences
from qlora_dist.data.rows.shapes import PROMPT_COLUMNS, SHAPE_FIX, ColumnHints, Shape, detect_shape
from qlora_dist.data.rows.values import BadRow, column_key
from qlora_dist.data.rows.verdicts import REJECTED_COLUMNS, is_class_label, pairs_refusal
from qlora_dist.errors import InputError, UnfitFlag

_SAMPLE_ROWS = 32


@dataclass(frozen=True)
class FilePlan:
    """How the rows of one file are read."""

    shape: Shape
    style: str
    columns: tuple[str, ...]  # of the first rows
    label_is_class: bool  # see `is_class_label`
    ignore_columns: tuple[str, ...]
    preferences: Preferences | None = None

    @property
    def text_columns(self) -> list[str]:
        return text_columns(self.shape, self.preferences)


def text_columns(shape: Shape, preferences: Preferences | None) -> list[str]:
    """Those that may hold a picture's place, the prompt's first. Plain text and token ids have none."""
    if shape.kind in ("plain text", "token ids"):
        return []
    answers = (shape.answer, preferences.rejected if preferences else None)
    extra = ["input"] if shape.kind == "Alpaca" else []
    return list(dict.fromkeys([shape.main, *extra, *filter(None, answers), "history"]))


def picture_folder(data_file: Path, settings: DataSettings) -> Path:
    """Where a relative path starts. Rows that were given in memory have no file of the user's to lie beside."""
    if settings.image_folder is not None:
        return Path(settings.image_folder).expanduser().absolute()
    return Path.cwd() if data_file.parent.parent.name == IN_MEMORY_FOLDER else data_file.parent.absolute()


def read_options(
    settings: DataSettings,
    hints: ColumnHints,
    preferences: PreferenceFlags | None = None,
    *,
    needs_answer: bool = True,
) -> ReadOptions:
    """Returns how files are read. A table's header is the line whose names fill a shape."""

    def is_header(names: list[str]) -> bool:
        if preferences:
            return Preferences.find(names, preferences, hints) is not None
        return detect_shape(names, hints, needs_answer=needs_answer) is not None

    return ReadOptions(
        settings.encoding,
        settings.sample_by,
        is_header,
        rules=hints.rules,
        txt_format=settings.txt_format,
        tsv_quotes=settings.tsv_quotes,
        record_path=settings.record_path,
    )


def plan_file(
    path: Path, options: ReadOptions, formatter: Formatter, preferences: PreferenceFlags | None = None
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
    ignored = tuple(formatter.format.ignore_columns)
    columns = list(dict.fromkeys(name for values in readable for name in values))
    if preferences and readable:
        return _plan_preferences(path, options, readable, columns, formatter, preferences)
    shapes = Counter(shape for values in readable if (shape := detect_shape(values, hints)))
    if not shapes:
        if isinstance(bad := rows[0].values, BadRow):
            raise InputError(f"{place(path, rows[0].number)}: {bad.cause}", bad.fix)
        if not set(keys := list(map(column_key, columns))).isdisjoint(REJECTED_COLUMNS):
            prompt = next((name for name in keys if name in PROMPT_COLUMNS), None)
            bad = pairs_refusal(keys, "no column is the one answer to learn", prompt)
            raise InputError(f"{path}: {bad.cause}", bad.fix)
        without = f" without {list(ignored)}, which --ignore_columns names" if ignored else ""
        raise InputError(
            f"{path} has the columns {_shortened(columns)}, which match no known shape{without}.",
            nested_advice(readable[0], options, SHAPE_FIX),
        )
    shape = shapes.most_common(1)[0][0]
    sample = [{column_key(name): value for name, value in values.items()} for values in readable]
    style = formatter.choose_style(shape, sample)
    return FilePlan(shape, style, tuple(columns), is_class_label(sample, shape.answer), ignored)


def _plan_preferences(
    path: Path,
    options: ReadOptions,
    rows: list[dict[str, object]],
    columns: list[str],
    formatter: Formatter,
    flags: PreferenceFlags,
) -> FilePlan:
    hints = formatter.format.hints
    found = Counter(filter(None, (Preferences.find(row, flags, hints) for row in rows)))
    if not found:
        named = {
            "prompt": hints.prompt,
            "chosen": flags.chosen,
            "rejected": flags.rejected,
            "label": flags.label,
        }
        for role, name in named.items():
            if name and column_key(name) not in map(column_key, columns):
                raise UnfitFlag(
                    f"{role}_column",
                    f"{name} fits no column of {path}: {_shortened(columns)}.",
                    "Correct it.",
                )
        raise InputError(
            f"{path} has the columns {_shortened(columns)}, which {flags.objective} can't train on.",
            nested_advice(rows[0], options, flags.fix),
        )
    preferences = found.most_common(1)[0][0]
    sample = []
    for row in rows:
        with suppress(BadRow):  # It is refused when it is read, by its line.
            sample += [
                {column_key(name): it for name, it in side.row.items()} for side in preferences.split(row)
            ]
    style = formatter.choose_style(preferences.shape, sample)
    is_one_text = preferences.prompt is None and not any(
        holds_messages(it, preferences.shape) for it in sample
    )
    if is_one_text and formatter.format.prompt_template == "auto":
        style = "raw"  # Where two whole texts part is no end of a turn.
    ignored = tuple(formatter.format.ignore_columns)
    return FilePlan(preferences.shape, style, tuple(columns), False, ignored, preferences)


def check_flags_apply(settings: DataSettings, plans: dict[Path, FilePlan]) -> None:
    """Refuses a flag that no file would obey."""
    shapes = {plan.shape for plan in plans.values()}
    styles = {plan.style for plan in plans.values() if plan.shape.kind not in ("plain text", "token ids")}
    has_text = any(shape.kind == "plain text" for shape in shapes)
    columns = list(dict.fromkeys(it for plan in plans.values() for it in plan.columns))
    preferences = [plan.preferences for plan in plans.values() if plan.preferences]
    for flag, named in (
        ("chosen_column", {it.answer for it in preferences}),
        ("rejected_column", {it.rejected for it in preferences}),
        ("label_column", {it.label for it in preferences}),
        ("prompt_column", {shape.main for shape in shapes if shape.answer}),
        ("completion_column", {shape.answer for shape in shapes}),
        ("dataset_text_field", {shape.main for shape in shapes if shape.kind == "plain text"}),
    ):
        if (name := getattr(settings, flag)) is not None and column_key(name) not in named:
            raise UnfitFlag(
                flag,
                f"{name} fits no file; the columns are {_shortened(columns)}.",
                "Correct the name. A prompt's column needs an answer's column beside it.",
            )
    kinds = " and ".join(sorted({shape.kind for shape in shapes}))
    for flag, applies, needs in (
        ("response_template", has_text, "plain text"),
        ("system_prompt", bool(styles), "prompts or conversations"),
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
            raise UnfitFlag(flag, f"applies only to {needs}; this data is: {kinds}.", "Leave the flag out.")
    if has_text and settings.completion_only and settings.response_template is None:
        raise UnfitFlag(
            "completion_only",
            "is true, but nothing says where the answers are in plain text.",
            "Give the marker after which an answer starts, such as --response_template '[/INST]'.",
        )


class ReadPrompt(NamedTuple):
    prompt: Prompt
    """Fit for `PromptFormat.encode_prompt`."""
    row: dict[str, object]


def read_prompts(
    settings: DataSettings, hints: ColumnHints, album: Album | None = None
) -> Iterator[ReadPrompt]:
    """The rows of `--dataset`, with or without answers. Their pictures go into `album`."""
    sources: list[Source] = [find_source(spec) for spec in parse_sources(settings.dataset, "dataset")]
    options = read_options(settings, hints, needs_answer=False)
    for source in sources:
        for path, row in source.rows(options):
            if isinstance(row.values, BadRow):
                raise InputError(f"{place(path, row.number)}: {row.values.cause}", row.values.fix)
            pair = Preferences.find(row.values, PreferenceFlags("dpo"), hints)
            if (shape := pair.shape if pair else detect_shape(row.values, hints, needs_answer=False)) is None:
                raise InputError(
                    f"{place(path, row.number)}: None of the columns {_shortened(list(row.values))} "
                    "is a prompt.",
                    nested_advice(row.values, options, SHAPE_FIX),
                )
            try:
                marked = row.values
                if album and (texts := text_columns(shape, pair)):
                    marked = album.take(marked, texts, hints.ignored, picture_folder(path, settings))
                refuse_media_columns(marked, shape, hints)
            except BadRow as bad:
                raise InputError(f"{place(path, row.number)}: {bad.cause}", bad.fix) from None
            yield ReadPrompt(marked, row.values)


def _shortened(columns: list[str]) -> list[str]:
    return [name if len(name) <= 40 else name[:37] + "..." for name in columns[:30]]
