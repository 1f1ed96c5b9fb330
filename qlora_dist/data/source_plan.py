"""How each source is read: by the run's flags, by its own, or like the training source that it resembles."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import cast

from qlora_dist.config.data import FILE_FLAGS, DataSettings
from qlora_dist.data.file_plan import (
    COLUMN_FLAGS,
    FilePlan,
    UnclearColumns,
    check_flags_apply,
    plan_file,
    read_options,
)
from qlora_dist.data.pictures.rows import take_pictures
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.sources import Source, split_sheets
from qlora_dist.data.render.convert import Converter
from qlora_dist.data.rows.messages import ROLE_FIX
from qlora_dist.data.rows.preferences import PreferenceFlags
from qlora_dist.data.rows.values import BadRow, Row
from qlora_dist.data.source_formats import Trained, likeliest_first
from qlora_dist.data.unread import Adviser, Planned
from qlora_dist.errors import InputError, UnfitFlag

logger = logging.getLogger(__name__)

_ROWS_LOOKED_AT = 64
_LARGE_SOURCE = 16 << 20  # bytes
_OF_ONE_FILE = {*FILE_FLAGS, "bad_rows"}


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    """A source, with all that is needed to turn its rows into tokens."""

    source: Source
    flags: Mapping[str, object]  # those that take the place of the run's
    settings: DataSettings
    options: ReadOptions
    converter: Converter
    files: dict[Path, FilePlan]


@dataclass(frozen=True)
class SourcePlanner:
    """Plans the sources of a run with these settings."""

    settings: DataSettings
    make_converter: Callable[[DataSettings], Converter]

    def plan(self, source: Source, trained: Sequence[Trained] = ()) -> SourcePlan:
        """A source with no flags of its own takes those of the one among `trained` that has its shape."""
        own = source.spec.flags
        if own.keys() - _OF_ONE_FILE or not any(it.get("flags") for it in trained):
            return self._plan_or_advise(source, own)
        for entry in likeliest_first(trained, source.spec.path):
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
        unfit = [(plan, _unfit_flags(plan)) for plan in plans]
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

    def refuse_lost_early(self, plans: list[SourcePlan]) -> None:
        """Does as `refuse_lost` by the first rows of each large source, so that no one waits for its tokens."""
        for plan in plans if self.settings.rules >= 3 else ():
            if sum(path.stat().st_size for path in plan.source.files) > _LARGE_SOURCE:
                self._adviser(plan.source, plan.flags).refuse_lost_in_sample()

    def refuse_lost(self, plans: list[SourcePlan], counts: Sequence[Mapping[str, int]]) -> None:
        """Refuses a source whose rows hold free text that is neither in the tokens nor in `--ignore_columns`."""
        for plan, own in zip(plans, counts, strict=True) if self.settings.rules >= 3 else ():
            self._adviser(plan.source, plan.flags).refuse_lost(own, list(plan.files.values()))

    def advise_roles(self, plans: list[SourcePlan], error: InputError) -> None:
        """Gives the refusal of a message's role the `--roles` that read its source."""
        for plan in plans:
            if error.fix.startswith(ROLE_FIX) and any(str(path) in error.cause for path in plan.files):
                error.fix = self._adviser(plan.source, plan.flags).fix_for_speakers() or error.fix

    def _plan_or_advise(self, source: Source, flags: Mapping[str, object]) -> SourcePlan:
        try:
            return self._plan(source, flags)
        except UnclearColumns as error:
            raise InputError(error.cause, self._adviser(source, flags).fix_for(error)) from None

    def _adviser(self, source: Source, flags: Mapping[str, object]) -> Adviser:
        def rows(further: Mapping[str, object]) -> Iterator[tuple[Path, Row]]:
            return source.rows(self._reading({**flags, **further})[2])

        def plan(further: Mapping[str, object]) -> Planned:
            tried = self._plan(source, {**flags, **further})
            if error := next((it for name, it in _unfit_flags(tried).items() if name in COLUMN_FLAGS), None):
                raise error
            return tried.converter, tried.files, tried.settings

        settings, converter, _, _ = self._reading(flags)
        return Adviser(source, settings, converter.formatter.format.hints, rows, plan)

    def by_sheets(self, sources: list[Source]) -> list[Source]:
        """Returns the sources, with one for each sheet of a workbook whose sheets differ in their columns."""
        return [it for source in sources for it in split_sheets(source, self._reading(source.spec.flags)[2])]

    def _reading(
        self, flags: Mapping[str, object]
    ) -> tuple[DataSettings, Converter, ReadOptions, PreferenceFlags | None]:
        settings = self.settings.with_source_flags(flags)
        converter = self.make_converter(settings)
        preferences = None
        if converter.objective != "sft":
            named = (settings.chosen_column, settings.rejected_column, settings.label_column)
            preferences = PreferenceFlags(converter.objective, *named)
        options = read_options(settings, converter.formatter.format.hints, preferences)
        return settings, converter, options, preferences

    def _plan(self, source: Source, flags: Mapping[str, object]) -> SourcePlan:
        settings, converter, options, preferences = self._reading(flags)
        options = source.own_options(options)
        files = {path: plan_file(path, options, converter.formatter, preferences) for path in source.files}
        return SourcePlan(
            source=source, flags=flags, settings=settings, options=options, converter=converter, files=files
        )


def opens_with_pictures(plan: SourcePlan) -> bool:
    """Whether any of the source's first rows names a picture. None is opened."""
    named: list[object] = []

    def note(reference: object) -> str:
        named.append(reference)
        return ""

    ignored = plan.converter.formatter.format.hints.ignored
    for path, row in islice(plan.source.rows(plan.options), _ROWS_LOOKED_AT):
        if (texts := plan.files[path].text_columns) and not isinstance(row.values, BadRow):
            with suppress(BadRow):
                take_pictures(row.values, texts, ignored, note)
    return bool(named)


def trained_entries(training: list[SourcePlan]) -> list[Trained]:
    """Lists each shape with its style; where sources have flags of their own, also with their values."""
    varied = sorted({name for plan in training for name in plan.flags} - _OF_ONE_FILE)
    entries: list[Trained] = []
    for plan in training:
        flags = {name: getattr(plan.settings, name) for name in varied}
        origin = {"source": Path(plan.source.spec.path).name, "flags": flags} if flags else {}
        for file in plan.files.values():
            shape = {"kind": file.shape.kind, "main": file.shape.main, "answer": file.shape.answer}
            entry = cast(Trained, {**shape, "style": file.style, **origin})
            if entry not in entries:
                entries.append(entry)
    return entries


def _unfit_flags(plan: SourcePlan) -> dict[str, UnfitFlag]:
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
