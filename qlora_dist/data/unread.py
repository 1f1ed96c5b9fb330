"""Refusals of columns and keys that the model would not see. Each flag that one suggests is first tried on the rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

from qlora_dist.config.data import DataSettings
from qlora_dist.config.fields import as_names
from qlora_dist.data.file_plan import FilePlan, UnclearColumns, picture_folder
from qlora_dist.data.read.nested import record_paths
from qlora_dist.data.read.sources import Source
from qlora_dist.data.read.speakers import find_speakers
from qlora_dist.data.readings import Columns, Reading
from qlora_dist.data.render.convert import Chunk, Converter
from qlora_dist.data.rows.accounts import named_counts
from qlora_dist.data.rows.conversation import SYSTEM_COLUMNS
from qlora_dist.data.rows.messages import known_role
from qlora_dist.data.rows.names import is_empty, is_judgement, matters, names_reasoning
from qlora_dist.data.rows.shapes import ColumnHints
from qlora_dist.data.rows.values import BadRow, Row, column_key
from qlora_dist.errors import InputError

_NAMES_LISTED = 40
_MOST_SPEAKERS = 4
_ROWS_SURVEYED, _FIRST_ROWS, _MOST_ROWS_TRIED = 20_000, 16, 200
_KEYS_READ = {
    "message": "Text is read from 'content', an answer's reasoning from 'reasoning_content', "
    "and 'weight': 0 keeps an answer from being learned. Another key needs a --chat_template that prints it.",
    "request": "A request's 'messages' and 'tools' are read.",
    "part": "A part's text is read from 'text'.",
    "call": "A call's arguments are read from 'arguments'.",
    "tool": "A tool's schema is read from 'parameters'.",
}

Rows = Iterable[tuple[Path, Row]]
Flags = Mapping[str, object]
Planned = tuple[Converter, Mapping[Path, FilePlan], DataSettings]


@dataclass(frozen=True)
class Adviser:
    """Words the refusals of one source."""

    source: Source
    settings: DataSettings
    hints: ColumnHints
    rows: Callable[[Flags], Rows]
    """Its rows, under further flags."""
    plan: Callable[[Flags], Planned]
    """How it is read under further flags. Raises InputError if they don't fit it."""

    def fix_for(self, error: InputError) -> str:
        """The readings that work, for a file with no shape or a column's flag that doesn't fit it."""
        rows = _values(_witnesses(self.rows({})))
        own = [Reading(*it) for it in error.readings] if isinstance(error, UnclearColumns) else []
        opening = error.opening if isinstance(error, UnclearColumns) else ""
        columns = Columns(rows, self.hints)
        if not own and columns.may_lack_header() and (lines := self._without_header(rows)):
            headed = (_supposing("line 1 is the header", it) for it in columns.without_shape())
            return self._fix([*lines, *self._tried(headed)], "Its first line looks like a row.")
        lines = self._tried(own or columns.without_shape())
        if not own and (fix := self.fix_for_speakers(lines)):
            return fix
        if lines:
            if not own and all(
                "--ignore_columns" in it for it in lines
            ):  # What they leave out may be the rows.
                lines = [it for it in self._nested(rows[0]) if "--ignore_columns" not in it] + lines
            return self._fix([*lines, *_dropping(columns.verdicts())], opening)
        if lines := self._nested(rows[0] if rows else {}):
            return self._fix(lines, "Its rows are nested.")
        return error.fix

    def fix_for_speakers(self, other_lines: Iterable[str] = ()) -> str | None:
        """The roles that work, for conversations whose speakers have other names. None if there are no such."""
        rows = _values(_witnesses(self.rows({})))
        names = [] if self.settings.roles else find_speakers(rows)
        if not names:
            return None
        opening = f"Its speakers are {names[:_NAMES_LISTED]}."
        unknown = [name for name in names if not known_role(name)]
        # Either one of them answers, or none does and a speaker of a known role is the assistant.
        answering = [""] if "assistant" in map(known_role, names) else unknown[::-1]
        has_system = self.settings.system_prompt is not None or not set(SYSTEM_COLUMNS).isdisjoint(
            map(column_key, chain(names, *rows))
        )
        readings = []
        for one in answering if len(unknown) <= _MOST_SPEAKERS else ():
            roles = [f"{name}:{'assistant' if name == one else 'user'}" for name in unknown]
            meaning = f"If the model should speak as {one!r}" if one else f"If {unknown} stand for the user"
            plain = Reading(meaning, {"roles": roles if "," in "".join(roles) else ",".join(roles)})
            # A conversation may open with an answer only after a system prompt.
            system = {"system_prompt": f"You are the {one or 'assistant'}."}
            prompted = Reading(f"{meaning}, after a system prompt", {**plain.flags, **system})
            needs_system = not has_system and not self._keeps_rows(plain) and self._keeps_rows(prompted)
            readings.append(prompted if needs_system else plain)
        if lines := self._tried(readings):
            return self._fix([*lines, *other_lines], opening)
        return None

    def _keeps_rows(self, reading: Reading) -> bool:
        completed = self._completed(reading, [])
        return completed is not None and "bad_rows" not in completed.flags

    def _without_header(self, rows: list[dict[str, object]]) -> list[str]:
        """The readings of a table whose first line is an example."""
        names = [f"column {number + 1}" for number in range(max(map(len, rows)))]
        named = {"column_names": names}
        try:
            renamed = _values(_witnesses(self.rows(named)))
        except InputError:
            return []
        if self.settings.column_names or not any(names[0] in row for row in renamed):  # It is no table.
            return []
        readings = Columns(renamed, self.hints).without_shape()
        return self._tried(Reading(it.meaning, {**named, **it.flags}) for it in readings)

    def _nested(self, row: dict[str, object]) -> list[str]:
        """The paths that lead to rows of a known shape or, if there is none, to rows that flags can name."""
        above = [self.settings.record_path] if self.settings.record_path else []
        paths = [{"record_path": ".".join([*above, *path])} for path in record_paths(row)]
        known = self._tried(Reading(f"If they stand under {it['record_path']!r}", it) for it in paths)
        if whole := [line for line in known if "--ignore_columns" not in line]:
            return whole
        for path in paths:
            try:
                counts, plans, _ = self._trial(path)
                lost = [name for _, name, _ in _lost(counts, plans)]
                # A `text` beside other things is more likely a part of a row than a document.
                readings = self._beside(plans[0], lost, path) if plans[0].shape.kind != "plain text" else []
            except InputError:
                readings = list(self._columns(path).without_shape())
            # An answer that stands outside the rows is more likely that of them all together.
            readings.sort(key=lambda it: it.flags.get("completion_column") in row)
            if lines := self._tried(Reading(it.meaning, {**path, **it.flags}) for it in readings):
                return lines
        return []

    def _columns(self, flags: Flags) -> Columns:
        return Columns(_values(_witnesses(self.rows(flags))), self.hints)

    def _beside(self, plan: FilePlan, lost: Collection[str], flags: Flags) -> list[Reading]:
        placed = self._columns(flags).beside(plan.shape, plan.style, lost, are_pairs=bool(plan.preferences))
        return [*placed, *[Reading("If the answers can do without", {})] * (plan.shape.kind != "plain text")]

    def refuse_lost_in_sample(self) -> None:
        """Does as `refuse_lost`, by a row of each form."""
        counts, plans, _ = self._trial({})
        self.refuse_lost(counts, plans, "sampled rows")

    def refuse_lost(self, counts: Mapping[str, int], plans: list[FilePlan], unit: str = "rows") -> None:
        """Refuses the source if its rows, by their `counts`, hold what the model may need and would not see."""
        by_place: dict[str, dict[str, int]] = {}
        for place, name, rows in _lost(counts, plans):
            by_place.setdefault(place, {})[name] = rows
        if not by_place:
            return
        what = " and ".join(
            f"{_described(place, rows, counts['rows'])} {unit}" for place, rows in by_place.items()
        )
        plan, lost = plans[0], by_place.get("column", {})
        readings = self._beside(plan, lost, {})
        shown = {name for _, name, _ in _lost(*self._trial({})[:2])}
        lines = self._tried(readings, [it for names in by_place.values() for it in names if it not in shown])
        if pictures := [name for _, name, _ in named_counts(counts, "pictures") if name in lost]:
            lines.append(
                f"If {pictures} name pictures that the model should see: put them in a column `image`"
            )
        if plan.shape.answer and not plan.preferences and (why := next(filter(names_reasoning, lost), None)):
            lines.append(f"If {why!r} is reasoning, to be learned before the answer: rename it `reasoning`")
        lines += _dropping(name for name in lost if column_key(name) == "label" or is_judgement(name))
        lines += dict.fromkeys(filter(None, (_KEYS_READ.get(place.split()[-1]) for place in by_place)))
        fix = self._fix(lines) if lines else "Move their text into the prompt or the answer, or remove them."
        raise InputError(f"{self.source.name}: The model would not see {what}.", fix)

    def _fix(self, lines: list[str], opening: str = "") -> str:
        where = ", as keys of this source" * bool(self.source.spec.flags)
        return "\n  ".join([f"{opening} Say how to read the rows{where}.".lstrip(), *lines])

    def _tried(self, readings: Iterable[Reading], lost: Iterable[str] = ()) -> list[str]:
        working = filter(None, (self._completed(reading, list(lost)) for reading in readings))
        return list(dict.fromkeys(map(str, working)))

    def _completed(self, reading: Reading, lost: list[str]) -> Reading | None:
        """Returns the reading with what it must ignore or drop to be accepted. None if it reads no example.

        `lost` names what is lost only in rows that a trial does not convert.
        """
        flags = dict(reading.flags)
        try:
            counts, plans, names = self._trial(flags)
            left_out = [name for _, name, _ in _lost(counts, plans)]
            left_out += [name for name in lost if name not in names or counts[f"unused:column:{name}"]]
            if left_out:  # The flag takes one list, so the advice gives the whole of it.
                flags["ignore_columns"] = list(
                    dict.fromkeys(chain(as_names(self.settings.ignore_columns), left_out))
                )
                counts, plans, _ = self._trial(flags)
        except InputError:
            return None
        if not counts["examples"] or any(_lost(counts, plans)) or counts["bad_rows"] > counts["examples"]:
            return None
        if counts["bad_rows"] or counts["nothing_to_learn"] > counts["examples"]:
            return Reading(f"{reading.meaning}, and bad rows are left out", flags | {"bad_rows": "drop"})
        return Reading(reading.meaning, flags)

    def _trial(self, flags: Mapping[str, object]) -> tuple[Counter[str], list[FilePlan], set[str]]:
        """Converts a row of each form, as the run would. Returns the counts, the plans and the names in those rows."""
        converter, files, settings = self.plan(flags)
        witnesses = _witnesses(self.rows(flags))
        counts: Counter[str] = Counter()
        for path, group in groupby(witnesses, key=lambda it: it[0]):
            converted = converter(
                Chunk(files[path], [row for _, row in group], picture_folder(path, settings))
            )
            counts.update(converted.counts)
            counts["examples"] += len(converted.index)
        return +counts, list(files.values()), {name for it in _values(witnesses) for name, _ in _form(it)}


def _lost(counts: Mapping[str, int], plans: list[FilePlan]) -> Iterator[tuple[str, str, int]]:
    varying = [(it, name, counts[f"unread:{it}:{name}"]) for it, name, _ in named_counts(counts, "varies")]
    for place, name, rows in (*named_counts(counts, "lost"), *varying):
        if place != "column" or not all(column_key(name) in plan.idle_columns for plan in plans):
            yield place, name, rows


def _supposing(condition: str, reading: Reading) -> Reading:
    return Reading(f"If {condition}, and {reading.meaning.removeprefix('If ')}", reading.flags)


def _dropping(verdicts: Iterable[str]) -> list[str]:
    return [
        f"To learn only the answers that {name!r} marks as good: rename it `desirable` if 1 or true is good, "
        "`undesirable` if that is bad, or give the bad rows a column `train` that is false"
        for name in verdicts
    ]


def _described(place: str, rows_with: Mapping[str, int], rows: int) -> str:
    names = sorted(rows_with, key=lambda name: -rows_with[name])[:_NAMES_LISTED]
    more = f" and {len(rows_with) - len(names):,} more" if len(rows_with) > len(names) else ""
    what = f"the keys {names}{more} of {'an' if place[0] in 'ao' else 'a'} {place}"
    share = "up to " * (len(set(rows_with.values())) > 1) + f"{rows_with[names[0]]:,} of {rows:,}"
    return f"{f'the columns {names}{more}' if place == 'column' else what}, filled in {share}"


def _witnesses(rows: Rows) -> list[tuple[Path, Row]]:
    """The first rows, and each later one that has a key, or a kind of value under it, that none before it had."""
    seen: set[object] = set()
    found = []
    for number, (path, row) in enumerate(islice(rows, _ROWS_SURVEYED)):
        form = {path, None} if isinstance(row.values, BadRow) else {path, *_form(row.values)}
        if number < _FIRST_ROWS or not form <= seen:
            seen |= form
            found.append((path, row))
    return found[:_MOST_ROWS_TRIED]


def _form(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for name, item in value.items():
            is_text = isinstance(item, str) and matters(name, item)
            yield name, (type(item), is_empty(item), is_text)
            yield from _form(item)
    elif isinstance(value, list):
        yield from (pair for item in value if isinstance(item, dict | list) for pair in _form(item))


def _values(rows: Rows) -> list[dict[str, object]]:
    return [row.values for _, row in rows if not isinstance(row.values, BadRow)]
