"""Decides how each source is read, and refuses columns that the model would not see."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import cast

from qlora_dist.config.data import FILE_READING_FLAGS, DataSettings
from qlora_dist.config.flags import split_comma_list
from qlora_dist.data.advice import ColumnRoleGuesser, FlagSuggestion
from qlora_dist.data.file_plan import (
    COLUMN_FLAGS,
    AmbiguousColumnsError,
    FilePlan,
    build_read_options,
    check_flags_apply,
    image_base_folder,
    plan_file,
)
from qlora_dist.data.framing import TrainedRowFormat, same_source_first
from qlora_dist.data.parse.columns import (
    has_trainable_content,
    is_empty,
    is_quality_flag_name,
    is_reasoning_name,
)
from qlora_dist.data.parse.conversation import SYSTEM_COLUMNS
from qlora_dist.data.parse.images import insert_image_markers
from qlora_dist.data.parse.messages import ROLE_FIX, canonical_role
from qlora_dist.data.parse.preferences import PreferenceFlags
from qlora_dist.data.parse.shapes import ColumnHints
from qlora_dist.data.parse.unread import column_counts
from qlora_dist.data.parse.values import BadRow, Row, column_key
from qlora_dist.data.read.files import find_speakers
from qlora_dist.data.read.json_rows import candidate_record_paths
from qlora_dist.data.read.sources import DataSource, split_sheets
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.data.render.examples import RowChunk, RowTokenizer
from qlora_dist.errors import InputError, UnfitFlag

logger = logging.getLogger(__name__)

_NAMES_LISTED = 40
_MOST_SPEAKERS = 4
_ROWS_SURVEYED, _FIRST_ROWS, _MOST_ROWS_TRIED = 20_000, 16, 200
_KEYS_READ_HINTS = {
    "message": "Text is read from 'content', an answer's reasoning from 'reasoning_content', "
    "and 'weight': 0 keeps an answer from being learned. Another key needs a --chat_template that prints it.",
    "request": "A request's 'messages' and 'tools' are read.",
    "part": "A part's text is read from 'text'.",
    "call": "A call's arguments are read from 'arguments'.",
    "tool": "A tool's schema is read from 'parameters'.",
}

Rows = Iterable[tuple[Path, Row]]
Flags = Mapping[str, object]
TrialPlan = tuple[RowTokenizer, Mapping[Path, FilePlan], DataSettings]

_ROWS_LOOKED_AT = 64
_LARGE_SOURCE = 16 << 20  # bytes
_PER_FILE_FLAGS = {*FILE_READING_FLAGS, "bad_rows"}


@dataclass(frozen=True)
class FlagAdviser:
    """Words the refusals of one source."""

    source: DataSource
    settings: DataSettings
    hints: ColumnHints
    rows: Callable[[Flags], Rows]
    """Its rows, under further flags."""
    plan: Callable[[Flags], TrialPlan]
    """How it is read under further flags. Raises InputError if they don't fit it."""

    def fix_for(self, error: InputError) -> str:
        """The readings that work, for a file with no shape or a column's flag that doesn't fit it."""
        rows = _valid_row_values(_representative_rows(self.rows({})))
        own = (
            [FlagSuggestion(*it) for it in error.readings] if isinstance(error, AmbiguousColumnsError) else []
        )
        opening = error.opening if isinstance(error, AmbiguousColumnsError) else ""
        columns = ColumnRoleGuesser(rows, self.hints)
        if not own and columns.may_lack_header() and (lines := self._without_header(rows)):
            headed = (_with_condition("line 1 is the header", it) for it in columns.suggest_without_schema())
            return self._fix([*lines, *self._tried(headed)], "Its first line looks like a row.")
        lines = self._tried(own or columns.suggest_without_schema())
        if not own and (fix := self.suggest_roles(lines)):
            return fix
        if lines:
            if not own and all(
                "--ignore_columns" in it for it in lines
            ):  # What they leave out may be the rows.
                lines = [it for it in self._nested(rows[0]) if "--ignore_columns" not in it] + lines
            return self._fix([*lines, *_quality_filter_hints(columns.verdicts())], opening)
        if lines := self._nested(rows[0] if rows else {}):
            return self._fix(lines, "Its rows are nested.")
        return error.fix

    def suggest_roles(self, other_lines: Iterable[str] = ()) -> str | None:
        """The roles that work, for conversations whose speakers have other names. None if there are no such."""
        rows = _valid_row_values(_representative_rows(self.rows({})))
        names = [] if self.settings.roles else find_speakers(rows)
        if not names:
            return None
        opening = f"Its speakers are {names[:_NAMES_LISTED]}."
        unknown = [name for name in names if not canonical_role(name)]
        # Either one of them answers, or none does and a speaker of a known role is the assistant.
        answering = [""] if "assistant" in map(canonical_role, names) else unknown[::-1]
        has_system = self.settings.system_prompt is not None or not set(SYSTEM_COLUMNS).isdisjoint(
            map(column_key, chain(names, *rows))
        )
        readings = []
        for one in answering if len(unknown) <= _MOST_SPEAKERS else ():
            roles = [f"{name}:{'assistant' if name == one else 'user'}" for name in unknown]
            meaning = f"If the model should speak as {one!r}" if one else f"If {unknown} stand for the user"
            plain = FlagSuggestion(meaning, {"roles": roles if "," in "".join(roles) else ",".join(roles)})
            # A conversation may open with an answer only after a system prompt.
            system = {"system_prompt": f"You are the {one or 'assistant'}."}
            prompted = FlagSuggestion(f"{meaning}, after a system prompt", {**plain.flags, **system})
            needs_system = not has_system and not self._keeps_rows(plain) and self._keeps_rows(prompted)
            readings.append(prompted if needs_system else plain)
        if lines := self._tried(readings):
            return self._fix([*lines, *other_lines], opening)
        return None

    def _keeps_rows(self, reading: FlagSuggestion) -> bool:
        completed = self._completed(reading, [])
        return completed is not None and "bad_rows" not in completed.flags

    def _without_header(self, rows: list[dict[str, object]]) -> list[str]:
        """The readings of a table whose first line is an example."""
        names = [f"column {number + 1}" for number in range(max(map(len, rows)))]
        named = {"column_names": names}
        try:
            renamed = _valid_row_values(_representative_rows(self.rows(named)))
        except InputError:
            return []
        if self.settings.column_names or not any(names[0] in row for row in renamed):  # It is no table.
            return []
        readings = ColumnRoleGuesser(renamed, self.hints).suggest_without_schema()
        return self._tried(FlagSuggestion(it.meaning, {**named, **it.flags}) for it in readings)

    def _nested(self, row: dict[str, object]) -> list[str]:
        """The paths that lead to rows of a known shape or, if there is none, to rows that flags can name."""
        above = [self.settings.record_path] if self.settings.record_path else []
        paths = [{"record_path": ".".join([*above, *path])} for path in candidate_record_paths(row)]
        known = self._tried(FlagSuggestion(f"If they stand under {it['record_path']!r}", it) for it in paths)
        if whole := [line for line in known if "--ignore_columns" not in line]:
            return whole
        for path in paths:
            try:
                counts, plans, _ = self._trial(path)
                lost = [name for _, name, _ in _lost_column_counts(counts, plans)]
                # A `text` beside other things is more likely a part of a row than a document.
                readings = self._beside(plans[0], lost, path) if plans[0].shape.kind != "plain text" else []
            except InputError:
                readings = list(self._columns(path).suggest_without_schema())
            # An answer that stands outside the rows is more likely that of them all together.
            readings.sort(key=lambda it: it.flags.get("completion_column") in row)
            if lines := self._tried(FlagSuggestion(it.meaning, {**path, **it.flags}) for it in readings):
                return lines
        return []

    def _columns(self, flags: Flags) -> ColumnRoleGuesser:
        return ColumnRoleGuesser(_valid_row_values(_representative_rows(self.rows(flags))), self.hints)

    def _beside(self, plan: FilePlan, lost: Collection[str], flags: Flags) -> list[FlagSuggestion]:
        placed = self._columns(flags).beside(plan.shape, plan.style, lost, are_pairs=bool(plan.preferences))
        return [
            *placed,
            *[FlagSuggestion("If the answers can do without", {})] * (plan.shape.kind != "plain text"),
        ]

    def check_sample_for_lost_columns(self) -> None:
        """Does as `check_no_lost_columns`, by a row of each form."""
        counts, plans, _ = self._trial({})
        self.check_no_lost_columns(counts, plans, "sampled rows")

    def check_no_lost_columns(
        self, counts: Mapping[str, int], plans: list[FilePlan], unit: str = "rows"
    ) -> None:
        """Refuses the source if its rows, by their `counts`, hold what the model may need and would not see."""
        by_place: dict[str, dict[str, int]] = {}
        for place, name, rows in _lost_column_counts(counts, plans):
            by_place.setdefault(place, {})[name] = rows
        if not by_place:
            return
        what = " and ".join(
            f"{_describe_lost_columns(place, rows, counts['rows'])} {unit}"
            for place, rows in by_place.items()
        )
        plan, lost = plans[0], by_place.get("column", {})
        readings = self._beside(plan, lost, {})
        shown = {name for _, name, _ in _lost_column_counts(*self._trial({})[:2])}
        lines = self._tried(readings, [it for names in by_place.values() for it in names if it not in shown])
        if images := [name for _, name, _ in column_counts(counts, "pictures") if name in lost]:
            lines.append(f"If {images} name images that the model should see: put them in a column `image`")
        if (
            plan.shape.answer
            and not plan.preferences
            and (why := next(filter(is_reasoning_name, lost), None))
        ):
            lines.append(f"If {why!r} is reasoning, to be learned before the answer: rename it `reasoning`")
        lines += _quality_filter_hints(
            name for name in lost if column_key(name) == "label" or is_quality_flag_name(name)
        )
        lines += dict.fromkeys(filter(None, (_KEYS_READ_HINTS.get(place.split()[-1]) for place in by_place)))
        fix = self._fix(lines) if lines else "Move their text into the prompt or the answer, or remove them."
        raise InputError(f"{self.source.name}: The model would not see {what}.", fix)

    def _fix(self, lines: list[str], opening: str = "") -> str:
        where = ", as keys of this source" * bool(self.source.spec.flags)
        return "\n  ".join([f"{opening} Say how to read the rows{where}.".lstrip(), *lines])

    def _tried(self, readings: Iterable[FlagSuggestion], lost: Iterable[str] = ()) -> list[str]:
        working = filter(None, (self._completed(reading, list(lost)) for reading in readings))
        return list(dict.fromkeys(map(str, working)))

    def _completed(self, reading: FlagSuggestion, lost: list[str]) -> FlagSuggestion | None:
        """Returns the reading with what it must ignore or drop to be accepted. None if it reads no example.

        `lost` names what is lost only in rows that a trial does not convert.
        """
        flags = dict(reading.flags)
        try:
            counts, plans, names = self._trial(flags)
            left_out = [name for _, name, _ in _lost_column_counts(counts, plans)]
            left_out += [name for name in lost if name not in names or counts[f"unused:column:{name}"]]
            if left_out:  # The flag takes one list, so the advice gives the whole of it.
                flags["ignore_columns"] = list(
                    dict.fromkeys(chain(split_comma_list(self.settings.ignore_columns), left_out))
                )
                counts, plans, _ = self._trial(flags)
        except InputError:
            return None
        if (
            not counts["examples"]
            or any(_lost_column_counts(counts, plans))
            or counts["bad_rows"] > counts["examples"]
        ):
            return None
        if counts["bad_rows"] or counts["nothing_to_learn"] > counts["examples"]:
            return FlagSuggestion(
                f"{reading.meaning}, and bad rows are left out", flags | {"bad_rows": "drop"}
            )
        return FlagSuggestion(reading.meaning, flags)

    def _trial(self, flags: Mapping[str, object]) -> tuple[Counter[str], list[FilePlan], set[str]]:
        """Converts a row of each form, as the run would. Returns the counts, the plans and the names in those rows."""
        converter, files, settings = self.plan(flags)
        witnesses = _representative_rows(self.rows(flags))
        counts: Counter[str] = Counter()
        for path, group in groupby(witnesses, key=lambda it: it[0]):
            converted = converter(
                RowChunk(files[path], [row for _, row in group], image_base_folder(path, settings))
            )
            counts.update(converted.counts)
            counts["examples"] += len(converted.index)
        return (
            +counts,
            list(files.values()),
            {name for it in _valid_row_values(witnesses) for name, _ in _row_signature(it)},
        )


def _lost_column_counts(counts: Mapping[str, int], plans: list[FilePlan]) -> Iterator[tuple[str, str, int]]:
    varying = [(it, name, counts[f"unread:{it}:{name}"]) for it, name, _ in column_counts(counts, "varies")]
    for place, name, rows in (*column_counts(counts, "lost"), *varying):
        if place != "column" or not all(column_key(name) in plan.ignorable_columns for plan in plans):
            yield place, name, rows


def _with_condition(condition: str, reading: FlagSuggestion) -> FlagSuggestion:
    return FlagSuggestion(f"If {condition}, and {reading.meaning.removeprefix('If ')}", reading.flags)


def _quality_filter_hints(verdicts: Iterable[str]) -> list[str]:
    return [
        f"To learn only the answers that {name!r} marks as good: rename it `desirable` if 1 or true is good, "
        "`undesirable` if that is bad, or give the bad rows a column `train` that is false"
        for name in verdicts
    ]


def _describe_lost_columns(place: str, rows_with: Mapping[str, int], rows: int) -> str:
    names = sorted(rows_with, key=lambda name: -rows_with[name])[:_NAMES_LISTED]
    more = f" and {len(rows_with) - len(names):,} more" if len(rows_with) > len(names) else ""
    what = f"the keys {names}{more} of {'an' if place[0] in 'ao' else 'a'} {place}"
    share = "up to " * (len(set(rows_with.values())) > 1) + f"{rows_with[names[0]]:,} of {rows:,}"
    return f"{f'the columns {names}{more}' if place == 'column' else what}, filled in {share}"


def _representative_rows(rows: Rows) -> list[tuple[Path, Row]]:
    """The first rows, and each later one that has a key, or a kind of value under it, that none before it had."""
    seen: set[object] = set()
    found = []
    for number, (path, row) in enumerate(islice(rows, _ROWS_SURVEYED)):
        form = {path, None} if isinstance(row.values, BadRow) else {path, *_row_signature(row.values)}
        if number < _FIRST_ROWS or not form <= seen:
            seen |= form
            found.append((path, row))
    return found[:_MOST_ROWS_TRIED]


def _row_signature(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for name, item in value.items():
            is_text = isinstance(item, str) and has_trainable_content(name, item)
            yield name, (type(item), is_empty(item), is_text)
            yield from _row_signature(item)
    elif isinstance(value, list):
        yield from (pair for item in value if isinstance(item, dict | list) for pair in _row_signature(item))


def _valid_row_values(rows: Rows) -> list[dict[str, object]]:
    return [row.values for _, row in rows if not isinstance(row.values, BadRow)]


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    """A source, with all that is needed to turn its rows into tokens."""

    source: DataSource
    flags: Mapping[str, object]  # those that take the place of the run's
    settings: DataSettings
    options: ReadOptions
    converter: RowTokenizer
    files: dict[Path, FilePlan]


@dataclass(frozen=True)
class SourcePlanner:
    """Plans the sources of a run with these settings."""

    settings: DataSettings
    make_converter: Callable[[DataSettings], RowTokenizer]

    def plan(self, source: DataSource, trained: Sequence[TrainedRowFormat] = ()) -> SourcePlan:
        """A source with no flags of its own takes those of the one among `trained` that has its shape."""
        own = source.spec.flags
        if own.keys() - _PER_FILE_FLAGS or not any(it.get("flags") for it in trained):
            return self._plan_or_advise(source, own)
        for entry in same_source_first(trained, source.spec.path):
            with suppress(InputError):
                plan = self._plan(source, {**entry["flags"], **own})
                shapes = [file.shape for file in plan.files.values()]
                if any((it.main, it.answer) == (entry["main"], entry["answer"]) for it in shapes):
                    logger.info(
                        f"{source.name} is read as {entry['source']} is in training: {entry['flags']}."
                    )
                    return plan
        logger.info(f"{source.name} has the columns of no training source, so their own flags do not apply.")
        return self._plan_or_advise(source, own)

    def check_flags(self, plans: list[SourcePlan]) -> None:
        """Refuses a source's flag that it would not obey, and a run's flag that none of the others would."""
        unfit = [(plan, _inapplicable_flags(plan)) for plan in plans]
        for plan, errors in unfit:
            for flag, error in errors.items():
                is_own = flag in plan.source.spec.flags
                fits_another = any(flag not in its for other, its in unfit if flag not in other.flags)
                # Where completion_only is unfit it is not idle: prompts would be learned against the user's word.
                if is_own or (flag not in plan.flags and (flag == "completion_only" or not fits_another)):
                    if flag in COLUMN_FLAGS and plan.converter.objective == "sft":
                        error.fix = self._adviser(plan.source, plan.flags).fix_for(error)
                    if is_own:
                        raise InputError(f"In the source {plan.source.name}: {error.cause}", error.fix)
                    raise error

    def check_large_sources_early(self, plans: list[SourcePlan]) -> None:
        """Runs `check_no_lost_columns` on each large source's first rows, so that no one waits for its tokens."""
        for plan in () if self.settings.has_legacy_rules else plans:
            if sum(path.stat().st_size for path in plan.source.files) > _LARGE_SOURCE:
                self._adviser(plan.source, plan.flags).check_sample_for_lost_columns()

    def check_no_lost_columns(self, plans: list[SourcePlan], counts: Sequence[Mapping[str, int]]) -> None:
        """Refuses a source whose rows hold free text that is neither in the tokens nor in `--ignore_columns`."""
        for plan, own in () if self.settings.has_legacy_rules else zip(plans, counts, strict=True):
            self._adviser(plan.source, plan.flags).check_no_lost_columns(own, list(plan.files.values()))

    def advise_roles(self, plans: list[SourcePlan], error: InputError) -> None:
        """Gives the refusal of a message's role the `--roles` that read its source."""
        for plan in plans:
            if error.fix.startswith(ROLE_FIX) and any(str(path) in error.cause for path in plan.files):
                error.fix = self._adviser(plan.source, plan.flags).suggest_roles() or error.fix

    def _plan_or_advise(self, source: DataSource, flags: Mapping[str, object]) -> SourcePlan:
        try:
            return self._plan(source, flags)
        except AmbiguousColumnsError as error:
            raise InputError(error.cause, self._adviser(source, flags).fix_for(error)) from None

    def _adviser(self, source: DataSource, flags: Mapping[str, object]) -> FlagAdviser:
        def rows(further: Mapping[str, object]) -> Iterator[tuple[Path, Row]]:
            return source.rows(self._reading({**flags, **further})[2])

        def plan(further: Mapping[str, object]) -> TrialPlan:
            tried = self._plan(source, {**flags, **further})
            if error := next(
                (it for name, it in _inapplicable_flags(tried).items() if name in COLUMN_FLAGS), None
            ):
                raise error
            return tried.converter, tried.files, tried.settings

        settings, converter, _, _ = self._reading(flags)
        return FlagAdviser(source, settings, converter.formatter.format.hints, rows, plan)

    def split_by_sheet(self, sources: list[DataSource]) -> list[DataSource]:
        """Returns the sources, with one for each sheet of a workbook whose sheets differ in their columns."""
        return [it for source in sources for it in split_sheets(source, self._reading(source.spec.flags)[2])]

    def _reading(
        self, flags: Mapping[str, object]
    ) -> tuple[DataSettings, RowTokenizer, ReadOptions, PreferenceFlags | None]:
        settings = self.settings.with_source_flags(flags)
        converter = self.make_converter(settings)
        preferences = None
        if converter.objective != "sft":
            named = (settings.chosen_column, settings.rejected_column, settings.label_column)
            preferences = PreferenceFlags(converter.objective, *named)
        options = build_read_options(settings, converter.formatter.format.hints, preferences)
        return settings, converter, options, preferences

    def _plan(self, source: DataSource, flags: Mapping[str, object]) -> SourcePlan:
        settings, converter, options, preferences = self._reading(flags)
        options = source.apply_to_options(options)
        files = {path: plan_file(path, options, converter.formatter, preferences) for path in source.files}
        return SourcePlan(
            source=source, flags=flags, settings=settings, options=options, converter=converter, files=files
        )


def first_rows_have_images(plan: SourcePlan) -> bool:
    """Whether any of the source's first rows names an image. None is opened."""
    named: list[object] = []

    def note(reference: object) -> str:
        named.append(reference)
        return ""

    ignored = plan.converter.formatter.format.hints.ignored
    for path, row in islice(plan.source.rows(plan.options), _ROWS_LOOKED_AT):
        if (texts := plan.files[path].text_columns) and not isinstance(row.values, BadRow):
            with suppress(BadRow):
                insert_image_markers(row.values, texts, ignored, note)
    return bool(named)


def trained_source_formats(training: list[SourcePlan]) -> list[TrainedRowFormat]:
    """Lists each shape with its style; where sources have flags of their own, also with their values."""
    varied = sorted({name for plan in training for name in plan.flags} - _PER_FILE_FLAGS)
    entries: list[TrainedRowFormat] = []
    for plan in training:
        flags = {name: getattr(plan.settings, name) for name in varied}
        origin = {"source": Path(plan.source.spec.path).name, "flags": flags} if flags else {}
        for file in plan.files.values():
            shape = {"kind": file.shape.kind, "main": file.shape.main, "answer": file.shape.answer}
            entry = cast(TrainedRowFormat, {**shape, "style": file.style, **origin})
            if entry not in entries:
                entries.append(entry)
    return entries


def _inapplicable_flags(plan: SourcePlan) -> dict[str, UnfitFlag]:
    errors: dict[str, UnfitFlag] = {}
    while True:
        unset = [*errors, "instruction_template"] if "response_template" in errors else errors
        settings = dataclasses.replace(plan.settings, **{it: getattr(DataSettings, it) for it in unset})
        try:
            check_flags_apply(settings, plan.files)
        except UnfitFlag as error:
            if errors.setdefault(error.flag, error) is error:
                continue
        return errors
