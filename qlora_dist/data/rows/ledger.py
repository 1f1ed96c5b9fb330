"""Keeps track of what the readers take from a row, so that whatever they leave can be reported."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from qlora_dist.data.rows.names import is_empty, is_harmless, is_short, matters, refuse_media, snake_case
from qlora_dist.data.rows.values import BadRow, column_key

Fields = dict[str, object]


class UnreadKey(NamedTuple):
    place: str  # such as "user message", "part", "tool call" or "tool"
    name: str


class Ledger(dict[str, object]):
    """A row's values by their `column_key`, with the columns that were read and the keys that were not."""

    def __init__(
        self, row: Mapping[str, object], ignored: Collection[str] = (), hidden: UnreadKey | None = None
    ) -> None:
        """`ignored` holds `bare_name`s. `hidden` leaves out one more key, in one place only."""
        super().__init__({column_key(name): value for name, value in row.items()})
        if len(self) < len(row):
            raise BadRow(
                f"Some of the columns {list(row)} differ only in letter case or spaces.",
                "Rename one of them.",
            )
        self.row = row
        self.ignored = ignored
        self.columns_read: set[str] = set()
        self.unread_keys: dict[UnreadKey, bool] = {}  # with whether the chat template is given the key
        self.lost_keys: set[UnreadKey] = set()  # those of them that must not be left out unasked
        self.has_empty_prompt = False
        self._hidden = hidden
        for name in [name for name in self if self.ignores(name)] if ignored else ():
            del self[name]

    @classmethod
    def of(cls, row: Mapping[str, object]) -> "Ledger":
        """Returns the row's ledger, which is the row itself if it is one."""
        return row if isinstance(row, cls) else cls(row)

    def read(self, column: str) -> object:
        """Returns a column's value, for a reader that gives it to the model."""
        self.columns_read.add(column)
        return self.get(column)

    def find(self, columns: tuple[str, ...]) -> str | None:
        """Returns the first of `columns` that is filled and has not been read as something else."""
        for column in columns:
            if column in self and column not in self.columns_read and not is_empty(self[column]):
                return column
        return None

    def is_all_read(self) -> bool:
        """Tells whether the readers took every column and key, as they do of most rows."""
        return len(self) == len(self.row) and not self.unread_keys and self.columns_read.issuperset(self)

    def ignores(self, name: str) -> bool:
        """Tells whether `--ignore_columns` names a column or key."""
        return bool(self.ignored) and bare_name(name) in self.ignored

    def leave(
        self, place: str, rest: Fields, entry: Mapping[str, object], *, passed_on: bool = False
    ) -> Fields:
        """Notes the keys that a reader left of `entry`. Returns those not ignored, spelled as in `entry`."""
        if not rest:
            return rest
        kept = {}
        for name, value in entry.items():
            key = UnreadKey(place, str(name))
            if snake_case(name) not in rest or self.ignores(key.name) or key == self._hidden:
                continue
            kept[key.name] = value
            if place.endswith(("message", "part")):
                refuse_media(key.name, value, f"{place}'s key")
            if not is_empty(value) and not is_harmless(key.name, value):
                self.unread_keys[key] = passed_on
                # A template that doesn't print a speaker's name leaves it out at inference too.
                is_speaker = key.name == "name" and place.endswith("message") and is_short(value, 3)
                if matters(key.name, value) and not is_speaker:
                    self.lost_keys.add(key)
        return kept


def bare_name(name: str) -> str:
    """Returns a name without what varies between spellings of it."""
    return snake_case(name).replace("_", "")


def fields_of(entry: Mapping[str, object], what: str) -> Fields:
    """Copies an object for a reader to take keys from: in snake case, and without nulls."""
    fields = {snake_case(key): value for key, value in entry.items() if value is not None}
    if len(fields) < len(entry) and len(fields) < sum(value is not None for value in entry.values()):
        raise BadRow(f"{what} spells one key in two ways, among {list(entry)}.", "Keep one of them.")
    return fields


def take(fields: Fields, *names: str) -> object:
    """Removes and returns the first of `names` that is filled, or else the first that is there."""
    present = [name for name in names if name in fields]
    if len(present) > 1:
        present.sort(key=lambda name: is_empty(fields[name]))
    return fields.pop(present[0]) if present else None
