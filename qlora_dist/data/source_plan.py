"""Decides how each source is read, and refuses columns that the model would not see."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple, cast

from qlora_dist.config.data import FILE_READING_FLAGS, DataSettings
from qlora_dist.config.flags import split_comma_list
from qlora_dist.data.advice import ColumnRoleGuesser, FlagSuggestion
from qlora_dist.data.file_plan import (
    COLUMN_FLAGS,
    AmbiguousColumnsError,
    FilePlan,
    build_read_options,
    image_base_folder,
    inapplicable_flags,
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
from qlora_dist.data.parse.values import BadRow, Row, Values, column_key
from qlora_dist.data.read.files import find_speakers
from qlora_dist.data.read.json_rows import candidate_record_paths
from qlora_dist.data.read.sources import DataSource, split_sheets
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.data.render.examples import RowChunk, RowTokenizer
from qlora_dist.data.render.prompt_format import PromptRenderer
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

Flags = Mapping[str, object]

_ROWS_LOOKED_AT = 64
_LARGE_SOURCE = 16 << 20  # bytes
_PER_FILE_FLAGS = {*FILE_READING_FLAGS, "bad_rows"}


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    """A source, with all that is needed to turn its rows into tokens."""

    source: DataSource
    flags: Flags  # those that take the place of the run's
    settings: DataSettings
    options: ReadOptions
    converter: RowTokenizer
    files: dict[Path, FilePlan]

    @property
    def formatter(self) -> PromptRenderer:
        return self.converter.formatter

    @property
    def hints(self) -> ColumnHints:
        return self.formatter.format.hints

    def rows(self) -> Iterator[tuple[Path, Row]]:
        return self.source.rows(self.options)

    def chunk(self, path: Path, rows: list[Row]) -> RowChunk:
        return RowChunk(self.files[path], rows, image_base_folder(path, self.settings))

    def inapplicable_flags(self) -> dict[str, UnfitFlag]:
        """Returns the error of each flag that none of the source's files would obey."""
        return inapplicable_flags(self.settings, self.files.values())


@dataclass(frozen=True)
class SourcePlanner:
    """Plans the sources of a run with these settings."""

    settings: DataSettings
    make_converter: Callable[[DataSettings], RowTokenizer]

    def plan(self, source: DataSource, trained: Sequence[TrainedRowFormat] = ()) -> SourcePlan:
        """Plans a source. With no flags of its own, it takes those of the one among `trained` that has its shape."""
        own = source.spec.flags
        if own.keys() - _PER_FILE_FLAGS or not any(it.get("flags") for it in trained):
            return self._plan_or_advise(source, own)
        for entry in same_source_first(trained, source.spec.path):
            with suppress(InputError):
                plan = self.plan_with_flags(source, {**entry["flags"], **own})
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
        unfit = [(plan, plan.inapplicable_flags()) for plan in plans]
        for plan, errors in unfit:
            for flag, error in errors.items():
                is_own = flag in plan.source.spec.flags
                fits_another = any(flag not in its for other, its in unfit if flag not in other.flags)
                # Where completion_only is unfit it is not idle: prompts would be learned against the user's word.
                if is_own or (flag not in plan.flags and (flag == "completion_only" or not fits_another)):
                    if flag in COLUMN_FLAGS and plan.converter.kind.imitates:
                        error.fix = FlagAdviser(self, plan).suggest_columns(error)
                    if is_own:
                        raise InputError(f"In the source {plan.source.name}: {error.cause}", error.fix)
                    raise error

    def check_large_sources_early(self, plans: list[SourcePlan]) -> None:
        """Runs `check_no_lost_columns` on each large source's first rows, so that no one waits for its tokens."""
        for plan in () if self.settings.has_legacy_rules else plans:
            if sum(path.stat().st_size for path in plan.source.files) > _LARGE_SOURCE:
                FlagAdviser(self, plan).check_no_lost_columns()

    def check_no_lost_columns(self, plans: list[SourcePlan], counts: Sequence[Mapping[str, int]]) -> None:
        """Refuses a source whose rows hold free text that is neither in the tokens nor in `--ignore_columns`."""
        for plan, own in () if self.settings.has_legacy_rules else zip(plans, counts, strict=True):
            FlagAdviser(self, plan).check_no_lost_columns(own)

    def advise_roles(self, plans: list[SourcePlan], error: InputError) -> None:
        """Adds the `--roles` that would read its source to the error of an unknown role."""
        for plan in plans:
            if error.fix.startswith(ROLE_FIX) and any(str(path) in error.cause for path in plan.files):
                error.fix = FlagAdviser(self, plan).suggest_roles() or error.fix

    def _plan_or_advise(self, source: DataSource, flags: Flags) -> SourcePlan:
        try:
            return self.plan_with_flags(source, flags)
        except AmbiguousColumnsError as error:
            raise InputError(
                error.cause, FlagAdviser(self, self.plan_without_files(source, flags)).suggest_columns(error)
            ) from None

    def split_by_sheet(self, sources: list[DataSource]) -> list[DataSource]:
        """Returns the sources, with one for each sheet of a workbook whose sheets differ in their columns."""
        plans = (self.plan_without_files(source, source.spec.flags) for source in sources)
        return [it for plan in plans for it in split_sheets(plan.source, plan.options)]

    def plan_with_flags(self, source: DataSource, flags: Flags) -> SourcePlan:
        """Plans a source with `flags` in place of the run's."""
        plan = self.plan_without_files(source, flags)
        preferences = _preference_flags(plan.settings, plan.converter)
        for path in source.files:
            plan.files[path] = plan_file(
                path, plan.options, plan.formatter, preferences, needs_answer=plan.converter.needs_answer
            )
        return plan

    def plan_without_files(self, source: DataSource, flags: Flags) -> SourcePlan:
        """Returns a plan that has no files yet. It can read rows that have no known schema."""
        settings = self.settings.with_source_flags(flags)
        converter = self.make_converter(settings)
        hints, preferences = converter.formatter.format.hints, _preference_flags(settings, converter)
        options = source.apply_to_options(
            build_read_options(settings, hints, preferences, needs_answer=converter.needs_answer)
        )
        return SourcePlan(
            source=source, flags=flags, settings=settings, options=options, converter=converter, files={}
        )


def _preference_flags(settings: DataSettings, converter: RowTokenizer) -> PreferenceFlags | None:
    named = (settings.chosen_column, settings.rejected_column, settings.label_column)
    return PreferenceFlags(*named, kind=converter.kind) if converter.kind.compares_answers else None


def uses_chat_template(plan: SourcePlan) -> bool:
    return any(file.style == "chat" for file in plan.files.values())


def first_rows_have_images(plan: SourcePlan) -> bool:
    """Whether any of the source's first rows names an image. None is opened."""
    named: list[object] = []

    def record_image(reference: object) -> str:
        named.append(reference)
        return ""

    for path, row in islice(plan.rows(), _ROWS_LOOKED_AT):
        if texts := plan.files[path].text_columns:
            with suppress(BadRow):
                insert_image_markers(row.checked_values(), texts, plan.hints.ignored, record_image)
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


class _DryRunResult(NamedTuple):
    file: FilePlan  # of the source's first file
    counts: Counter[str]
    lost: list[str]  # the columns and keys that the model may need, and would not see
    keys: set[str]  # all that the sampled rows have, at any depth


class FlagAdviser:
    """Writes the fixes for a source that is refused. Each flag that it suggests is first tried on the rows."""

    def __init__(self, planner: SourcePlanner, plan: SourcePlan) -> None:
        self._planner = planner
        self._plan = plan

    def suggest_columns(self, error: InputError) -> str:
        """Returns the fix for a file with no known schema, or for a column's flag that doesn't fit it."""
        rows = self._sample_values({})
        own, opening = [], ""
        if isinstance(error, AmbiguousColumnsError):
            own, opening = [FlagSuggestion(*it) for it in error.suggestions], error.opening
        guesser = ColumnRoleGuesser(rows, self._plan.hints)
        if not own and guesser.may_lack_header() and (lines := self._suggest_column_names(rows)):
            headed = (
                FlagSuggestion(f"If line 1 is the header, and {it.meaning.removeprefix('If ')}", it.flags)
                for it in guesser.suggest_without_schema()
            )
            return self._format_fix(
                [*lines, *self._working_suggestions(headed)], "Its first line looks like a row."
            )
        lines = self._working_suggestions(own or guesser.suggest_without_schema())
        if not own and (fix := self.suggest_roles(lines)):
            return fix
        if lines:
            # What they leave out may be the rows.
            if not own and all("--ignore_columns" in it for it in lines):
                lines = [
                    it for it in self._suggest_record_paths(rows[0]) if "--ignore_columns" not in it
                ] + lines
            return self._format_fix([*lines, *_quality_filter_hints(guesser.quality_flag_columns())], opening)
        if lines := self._suggest_record_paths(rows[0] if rows else {}):
            return self._format_fix(lines, "Its rows are nested.")
        return error.fix

    def suggest_roles(self, other_lines: Iterable[str] = ()) -> str | None:
        """Returns the fix with `--roles` for conversations whose speakers have other names, if there are any."""
        rows, settings = self._sample_values({}), self._plan.settings
        names = [] if settings.roles else find_speakers(rows)
        if not names:
            return None
        unknown = [name for name in names if not canonical_role(name)]
        # Either one of them answers, or none does and a speaker of a known role is the assistant.
        answering = [""] if "assistant" in map(canonical_role, names) else unknown[::-1]
        keys = map(column_key, chain(names, *rows))
        has_system = settings.system_prompt is not None or not set(SYSTEM_COLUMNS).isdisjoint(keys)
        suggestions = []
        for one in answering if len(unknown) <= _MOST_SPEAKERS else ():
            roles = [f"{name}:{'assistant' if name == one else 'user'}" for name in unknown]
            meaning = f"If the model should speak as {one!r}" if one else f"If {unknown} stand for the user"
            plain = FlagSuggestion(meaning, {"roles": roles if "," in "".join(roles) else ",".join(roles)})
            # A conversation may open with an answer only after a system prompt.
            system = {"system_prompt": f"You are the {one or 'assistant'}."}
            prompted = FlagSuggestion(f"{meaning}, after a system prompt", {**plain.flags, **system})
            needs_system = not has_system and not self._keeps_rows(plain) and self._keeps_rows(prompted)
            suggestions.append(prompted if needs_system else plain)
        if lines := self._working_suggestions(suggestions):
            return self._format_fix([*lines, *other_lines], f"Its speakers are {names[:_NAMES_LISTED]}.")
        return None

    def check_no_lost_columns(self, counts: Mapping[str, int] | None = None) -> None:
        """Refuses a source whose rows hold what the model may need and would not see.

        `counts` are those of all its rows. Without them, a sample is tokenised.
        """
        unit = "sampled rows" if counts is None else "rows"
        counts = self._dry_run({}).counts if counts is None else counts
        by_place: dict[str, dict[str, int]] = {}
        for place, name, rows in _lost_column_counts(counts, self._plan):
            by_place.setdefault(place, {})[name] = rows
        if not by_place:
            return
        plan, lost = next(iter(self._plan.files.values())), by_place.get("column", {})
        sampled = self._dry_run({}).lost
        unsampled = [it for names in by_place.values() for it in names if it not in sampled]
        lines = self._working_suggestions(self._suggest_for_unread(plan, lost, {}), unsampled)
        if images := [name for _, name, _ in column_counts(counts, "pictures") if name in lost]:
            lines.append(f"If {images} name images that the model should see: put them in a column `image`")
        reasoning = next(filter(is_reasoning_name, lost), None)
        if reasoning and plan.shape.answer and not plan.preferences:
            lines.append(
                f"If {reasoning!r} is reasoning, to be learned before the answer: rename it `reasoning`"
            )
        lines += _quality_filter_hints(
            it for it in lost if column_key(it) == "label" or is_quality_flag_name(it)
        )
        lines += dict.fromkeys(filter(None, (_KEYS_READ_HINTS.get(place.split()[-1]) for place in by_place)))
        what = " and ".join(
            f"{_describe_lost_columns(*it, counts['rows'])} {unit}" for it in by_place.items()
        )
        raise InputError(
            f"{self._plan.source.name}: The model would not see {what}.",
            self._format_fix(lines)
            if lines
            else "Move their text into the prompt or the answer, or remove them.",
        )

    def _suggest_column_names(self, rows: list[Values]) -> list[str]:
        """Returns the ways to read a table whose first line is an example."""
        names = [f"column {number + 1}" for number in range(max(map(len, rows)))]
        named = {"column_names": names}
        try:
            renamed = self._sample_values(named)
        except InputError:
            return []
        if self._plan.settings.column_names or not any(names[0] in row for row in renamed):  # It is no table.
            return []
        suggestions = ColumnRoleGuesser(renamed, self._plan.hints).suggest_without_schema()
        return self._working_suggestions(it.with_flags(named) for it in suggestions)

    def _suggest_record_paths(self, row: Values) -> list[str]:
        """Returns the paths to nested rows of a known schema or, if there is none, to rows that flags can name."""
        above = [self._plan.settings.record_path] if self._plan.settings.record_path else []
        paths = [{"record_path": ".".join([*above, *path])} for path in candidate_record_paths(row)]
        known = self._working_suggestions(
            FlagSuggestion(f"If they stand under {it['record_path']!r}", it) for it in paths
        )
        if whole := [line for line in known if "--ignore_columns" not in line]:
            return whole
        for path in paths:
            try:
                tried = self._dry_run(path)
                # A `text` beside other things is more likely a part of a row than a document.
                is_text = tried.file.shape.kind == "plain text"
                suggestions = [] if is_text else self._suggest_for_unread(tried.file, tried.lost, path)
            except InputError:
                suggestions = list(
                    ColumnRoleGuesser(self._sample_values(path), self._plan.hints).suggest_without_schema()
                )
            # An answer that stands outside the rows is more likely that of them all together.
            suggestions.sort(key=lambda it: it.flags.get("completion_column") in row)
            if lines := self._working_suggestions(it.with_flags(path) for it in suggestions):
                return lines
        return []

    def _suggest_for_unread(
        self, plan: FilePlan, lost: Collection[str], flags: Flags
    ) -> list[FlagSuggestion]:
        guesser = ColumnRoleGuesser(self._sample_values(flags), self._plan.hints)
        placed = list(
            guesser.suggest_for_unread(plan.shape, plan.style, lost, are_pairs=bool(plan.preferences))
        )
        if plan.shape.kind != "plain text":
            placed.append(FlagSuggestion("If the answers can do without", {}))
        return placed

    def _format_fix(self, lines: list[str], opening: str = "") -> str:
        where = ", as keys of this source" * bool(self._plan.source.spec.flags)
        return "\n  ".join([f"{opening} Say how to read the rows{where}.".lstrip(), *lines])

    def _working_suggestions(
        self, suggestions: Iterable[FlagSuggestion], lost: Sequence[str] = ()
    ) -> list[str]:
        """Tries each suggestion, and returns a line for each that works."""
        working = filter(None, (self._try_suggestion(it, lost) for it in suggestions))
        return list(dict.fromkeys(map(str, working)))

    def _keeps_rows(self, suggestion: FlagSuggestion) -> bool:
        completed = self._try_suggestion(suggestion)
        return completed is not None and "bad_rows" not in completed.flags

    def _try_suggestion(self, suggestion: FlagSuggestion, lost: Sequence[str] = ()) -> FlagSuggestion | None:
        """Returns a suggestion with what it must ignore or drop to be accepted. None if it reads no example.

        `lost` names what is lost only in rows outside the sample.
        """
        meaning, flags = suggestion.meaning, dict(suggestion.flags)
        try:
            tried = self._dry_run(flags)
            unused = [it for it in lost if it not in tried.keys or tried.counts[f"unused:column:{it}"]]
            if tried.lost or unused:  # The flag takes one list, so the advice gives the whole of it.
                ignored = split_comma_list(self._plan.settings.ignore_columns)
                flags["ignore_columns"] = list(dict.fromkeys([*ignored, *tried.lost, *unused]))
                tried = self._dry_run(flags)
        except InputError:
            return None
        counts = tried.counts
        if tried.lost or not counts["examples"] or counts["bad_rows"] > counts["examples"]:
            return None
        if counts["bad_rows"] or counts["nothing_to_learn"] > counts["examples"]:
            return FlagSuggestion(f"{meaning}, and bad rows are left out", flags | {"bad_rows": "drop"})
        return FlagSuggestion(meaning, flags)

    def _dry_run(self, flags: Flags) -> _DryRunResult:
        """Tokenises a sample under further flags, as the run would. Raises InputError if they don't fit."""
        plan = self._planner.plan_with_flags(self._plan.source, {**self._plan.flags, **flags})
        for flag, error in plan.inapplicable_flags().items():
            if flag in COLUMN_FLAGS:
                raise error
        sample = _representative_rows(plan)
        counts: Counter[str] = Counter()
        for path, group in groupby(sample, key=lambda it: it[0]):
            chunk = plan.converter(plan.chunk(path, [row for _, row in group]))
            counts.update(chunk.counts)
            counts["examples"] += len(chunk.index)
        lost = [name for _, name, _ in _lost_column_counts(+counts, plan)]
        keys = {name for _, row in sample for name, _ in _row_signature(row.values)}
        return _DryRunResult(next(iter(plan.files.values())), +counts, lost, keys)

    def _sample_values(self, flags: Flags) -> list[Values]:
        """Returns the readable rows of a sample, under further flags."""
        plan = self._planner.plan_without_files(self._plan.source, {**self._plan.flags, **flags})
        return [row.values for _, row in _representative_rows(plan) if not isinstance(row.values, BadRow)]


def _lost_column_counts(counts: Mapping[str, int], plan: SourcePlan) -> Iterator[tuple[str, str, int]]:
    """Yields the place, the name and the number of rows of each column or key that the source is refused for."""
    varying = [(it, name, counts[f"unread:{it}:{name}"]) for it, name, _ in column_counts(counts, "varies")]
    for place, name, rows in (*column_counts(counts, "lost"), *varying):
        if place != "column" or not all(
            column_key(name) in it.ignorable_columns for it in plan.files.values()
        ):
            yield place, name, rows


def _quality_filter_hints(columns: Iterable[str]) -> list[str]:
    return [
        f"To learn only the answers that {name!r} marks as good: rename it `desirable` if 1 or true is good, "
        "`undesirable` if that is bad, or give the bad rows a column `train` that is false"
        for name in columns
    ]


def _describe_lost_columns(place: str, rows_with: Mapping[str, int], rows: int) -> str:
    names = sorted(rows_with, key=lambda name: -rows_with[name])[:_NAMES_LISTED]
    more = f" and {len(rows_with) - len(names):,} more" if len(rows_with) > len(names) else ""
    what = f"the keys {names}{more} of {'an' if place[0] in 'ao' else 'a'} {place}"
    share = "up to " * (len(set(rows_with.values())) > 1) + f"{rows_with[names[0]]:,} of {rows:,}"
    return f"{f'the columns {names}{more}' if place == 'column' else what}, filled in {share}"


def _representative_rows(plan: SourcePlan) -> list[tuple[Path, Row]]:
    """Returns the first rows, and each later one with a key, or a kind of value, that none before it had."""
    seen: set[object] = set()
    found = []
    for number, (path, row) in enumerate(islice(plan.rows(), _ROWS_SURVEYED)):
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
