"""Finds the header among the first rows of a table, and names the cells below it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from qlora_dist.data.rows.values import BadRow, column_key
from qlora_dist.errors import InputError

TOP_LINES = 60  # the header is in the first half, and the rest shows whether rows fit it
_LONGEST_NAME = 200  # characters; a longer cell is not compared with the header's names
NO_HEADER_FIX = "If the table has no header, name its columns with --column_names."
Record = tuple[int, list[str]]  # the number of a row's first line, and its cells


@dataclass(frozen=True, kw_only=True)
class Header:
    """A row that may be the header, when the lines are split at one delimiter."""

    line: int  # 0 if --column_names stands in for it
    names: list[str]  # one for each cell; empty where the column has none
    delimiter: str
    spaced: bool  # a space follows a delimiter, as in a sentence
    known: bool  # it names the columns of a shape
    known_by_one_name: bool  # a word such as "text" is enough, which a title or a cell may well hold
    fits: bool  # most rows below have its number of cells
    above: list[Record]  # the rows before it that are not empty
    gaps: int  # the number of empty ones

    @property
    def width(self) -> int:
        """The number of names."""
        return sum(map(bool, self.names))

    @property
    def heads_table(self) -> bool:
        """Whether it and the rows below it look like a table, whatever its names are."""
        return self.fits and self.width > 1 and all(map(_could_be_name, self.names))

    def fills_row(self, cells: Sequence[object]) -> bool:
        """Whether cells that stand above it are too many for a title."""
        return self.width > 1 and sum(map(bool, cells)) >= max(self.width, 3)

    @cached_property
    def positions(self) -> dict[str, int]:
        """Each column's place in a row, by its `column_key`."""
        return {column_key(name): index for index, name in enumerate(self.names) if name}


def find_header(
    readings: Mapping[str, list[Record]], is_header: Callable[[list[str]], bool], lines: Sequence[str] = ()
) -> Header | None:
    """Returns the first row that is a known header, or else the row that looks most like an unknown one.

    `readings` has the top of the table as each possible delimiter splits it, the likeliest first.
    `lines` is its text, if it has any.
    """
    rows = [row for item in readings.items() for row in _candidates(*item, is_header, lines)]
    # A line with no delimiter in it is the same under each, and stands for the likeliest.
    rows = [row for row in rows if len(row.names) > 1 or row.delimiter == next(iter(readings))]
    rows.sort(key=lambda row: (row.line, -row.width, -len(row.names)))
    tables = [row for row in rows if row.heads_table]
    known = [row for row in rows if row.known and not any(_is_inside(row, table) for table in tables)]
    # A lone word or a sentence may be a title, so it gives way to a header that can be nothing else.
    certain = [it for it in known if it.width > 1 and not it.spaced and (it.fits or not it.known_by_one_name)]
    known.sort(key=lambda row: row.spaced and row.known_by_one_name)
    several = sorted((row for row in tables or rows if row.width > 1), key=lambda row: row.spaced)
    return next(iter(certain or known or several or rows), None)


def given_header(
    readings: Mapping[str, list[Record]],
    names: Sequence[str],
    is_header: Callable[[list[str]], bool],
    place: str,
) -> Header | None:
    """Returns `--column_names` as the header above line 1, with the delimiter that gives as many cells."""
    filled = {it: [cells for _, cells in rows if "".join(cells).strip()] for it, rows in readings.items()}
    fitting = {it: sum(fits_header(cells, names) for cells in rows) for it, rows in filled.items()}
    # One name fits under any delimiter that the file doesn't use.
    delimiter = max(fitting, key=fitting.__getitem__) if len(names) > 1 else next(iter(fitting))
    if not filled[delimiter]:
        return None
    first = [cell.strip() for cell in filled[delimiter][0]]
    if len(set(map(column_key, names))) < len(names):
        raise InputError(f"--column_names {list(names)} names a column twice.", "Rename one.")
    if not fitting[delimiter]:
        raise InputError(
            f"{place}: The first row has {len(first)} cells, and --column_names names {len(names)}.",
            "Give a name for each column.",
        )
    if is_header(first) and all(len(cell.split()) < 3 and _could_be_name(cell) for cell in first):
        raise InputError(
            f"{place} has the header {first}, which --column_names would make an example.",
            "Leave the flag out, or give it only to the source that has no header.",
        )
    return Header(
        line=0,
        names=list(names),
        delimiter=delimiter,
        spaced=False,
        known=is_header(list(names)),
        known_by_one_name=False,
        fits=True,
        above=[],
        gaps=0,
    )


def check_header(header: Header, place: str, note: Callable[[str], None]) -> None:
    """Refuses a name that is given twice, and says what stands above the header."""
    if len(header.positions) < header.width:
        raise InputError(
            f"{place}: The header {header.names} names a column twice.", f"Rename one. {NO_HEADER_FIX}"
        )
    texts = [" ".join(filter(None, cells))[:60] for _, cells in header.above]
    if titles := [text for text in texts if not text.startswith("sep=")]:
        note(f"{place} is the header. What stands above it is left out: {titles}.")


def name_cells(cells: Sequence[str | BadRow], header: Header, place: str) -> dict[str, object] | BadRow:
    """Returns a row's values. Text in a column with no name is kept, under the column's number."""
    values: dict[str, object] = dict(zip(header.names, cells, strict=False))
    if "" in values or len(cells) != len(header.names):
        values = {}
        for index, (name, cell) in enumerate(zip_longest(header.names, cells, fillvalue="")):
            is_index = index == 0 and str(cell).isdigit()  # as pandas and R write one
            if name or (str(cell).strip() and not is_index):
                values.setdefault(name or f"column {index + 1}", cell)
    named_again = {
        key: index
        for index, cell in enumerate(cells)
        if isinstance(cell, str) and len(cell) <= _LONGEST_NAME
        if (key := column_key(cell).lstrip("\ufeff")) in header.positions
    }
    if len(named_again) < max(2, len(header.positions) // 2 + 1):
        return values
    if named_again.items() <= header.positions.items():
        return BadRow("The row repeats the header.", "Remove it.")
    # Dropping this row would leave those below it in the wrong columns.
    raise InputError(
        f"{place}: The row names the columns again, in another order.",
        "Save each table as a file of its own.",
    )


def fits_header(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a row has a cell for each name, and no text after the last of them."""
    width = len(names)
    while not names[width - 1]:
        width -= 1
    return len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip())


def _candidates(
    delimiter: str, records: list[Record], is_header: Callable[[list[str]], bool], lines: Sequence[str]
) -> list[Header]:
    filled = [(line, cells) for line, cells in records if "".join(cells).strip(',;|\t "\n')]
    candidates = []
    for index, (line, cells) in enumerate(filled):
        if line > TOP_LINES // 2:
            break
        names = [cell.strip() for cell in cells]
        given = [name for name in names if name]
        below = [fits_header(row, names) for _, row in filled[index + 1 :]]
        candidates.append(
            Header(
                line=line,
                names=names,
                delimiter=delimiter,
                spaced=len(given) > 1 and delimiter not in ("", "\t") and f"{delimiter} " in lines[line - 1],
                known=is_header(given),
                known_by_one_name=any(is_header([name]) for name in given),
                fits=2 * sum(below) > len(below),
                above=filled[:index],
                gaps=sum(number < line for number, _ in records) - index,
            )
        )
    return candidates


def _could_be_name(cell: str) -> bool:
    """False for the cells of a preamble, such as `Exported:` and `2024-01-02`."""
    return not cell or (any(map(str.isalpha, cell)) and not cell.endswith(":"))


def _is_inside(row: Header, table: Header) -> bool:
    """Whether `row` belongs to a table that begins above it, and only happens to hold a column's name."""
    if table.line >= row.line or (table.spaced and not row.spaced):
        return False
    if table.delimiter != row.delimiter:
        return row.spaced or not row.fits or row.known_by_one_name
    return table.known or (row.known_by_one_name and row.gaps == table.gaps)
