"""Reads Excel workbooks, with each cell's value as its number format shows it."""

import datetime
import io
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError
from zipfile import BadZipFile, ZipFile

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, INLINE_STRING, VALUE_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS
from openpyxl.xml.functions import fromstring, iterparse

from qlora_dist.data.parse.values import BadRow, Row, Values, column_key
from qlora_dist.data.read.streams import ReadOptions, open_decompressed
from qlora_dist.data.read.tables import (
    HEADER_SEARCH_LINES,
    NO_HEADER_FIX,
    TableHeader,
    cells_to_row,
    check_header,
    find_header,
)
from qlora_dist.errors import InputError

# Excel shows these two by the reader's own locale, which the file does not tell.
_LOCALE_DATE_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DIGITS = r"[#0,]*[#0](?:\.[0#]+)?"
_NUMBER_FORMAT_TOKEN = re.compile(
    rf'"[^"]*"|\[[^\]]*\]|[\\_*].|general|am/pm|{_DIGITS}|y+|m+|d+|h+|s+|.', re.I
)

_DAMAGE_ERRORS = (BadZipFile, ParseError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_MAX_UNPACKED_BYTES = 256 << 20
_LOCAL_FORMAT_IDS = {*range(23, 37), *range(50, 164)}
_HELD_OUT_TITLES = {"test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev"}


def read_workbook(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields the rows of the sheet that is named, or else of each visible sheet with a known header."""
    with _translate_workbook_errors(path):
        for sheet, header in _select_sheets(path, options):
            for number, cells in sheet.rows():
                size = sum(len(str(cell).strip()) for cell in cells)
                place = f"sheet {sheet.title!r}, row {number}"
                if size and number > header.line:
                    values = cells_to_row(cells, header, f"{path}, {place}")
                    yield Row(
                        place,
                        values if options.has_legacy_rules else sheet.check_hidden_and_images(values, number),
                        size,
                    )
                elif number < header.line and header.is_full_row(cells) and not options.has_legacy_rules:
                    fix = f"Move or remove it. {NO_HEADER_FIX}"
                    yield Row(place, BadRow("This row stands above the header.", fix), 0)


def sheet_columns(path: Path, options: ReadOptions) -> dict[str, frozenset[str]]:
    """Returns the columns of each sheet that is read, by its title."""
    with _translate_workbook_errors(path):
        return {
            sheet.title: frozenset(header.column_positions) for sheet, header in _select_sheets(path, options)
        }


def format_sheets_flag(path: Path, titles: list[str]) -> str:
    """Returns the `--dataset` flag that reads these sheets, each as a source of its own."""
    sources = json.dumps([{"path": str(path), "name": title} for title in titles], ensure_ascii=False)
    return f"--dataset {shlex.quote(sources)}"


@contextmanager
def _translate_workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE_ERRORS as error:
        raise InputError(
            f"{path} is not a whole Excel workbook: {error}.", "Save it again as .xlsx, with no password."
        ) from None


class _WorksheetCellParser(WorkSheetParser):
    """Parses only the cells that a file stores. `load_workbook` makes an object for each cell of a merged range."""

    struck_strings: list[bool | None]

    def parse_cell(self, element: Element) -> dict[str, Any]:
        index = element.findtext(VALUE_TAG) if element.get("t") == "s" else None
        struck = self.struck_strings[int(index)] if index else _has_strikethrough(element.find(INLINE_STRING))
        has_formula = element.find(FORMULA_TAG) is not None
        return {**super().parse_cell(element), "has_formula": has_formula, "struck": struck}


@dataclass
class _SheetCells:
    """What a sheet stores, by the numbers of rows and columns."""

    filled: dict[int, dict[int, str | BadRow]] = field(default_factory=dict)
    merged_down_to: dict[tuple[int, int], int] = field(default_factory=dict)
    hidden_rows: set[int] = field(default_factory=set)


class _Worksheet:
    """One sheet of a workbook, parsed when it is first needed."""

    def __init__(
        self,
        reader: ExcelReader,
        struck_strings: list[bool | None],
        title: str,
        part: str,
        options: ReadOptions,
    ) -> None:
        self.title = title
        self.is_visible = reader.wb[title].sheet_state == "visible"
        self._reader = reader
        self._struck_strings = struck_strings
        self._part = part
        self._options = options
        # openpyxl reports this request as made wherever it is absent.
        self._calculated = b'fullCalcOnLoad="1"' not in reader.archive.read(reader.parser.workbook_part_name)

    def rows(self) -> Iterator[tuple[int, list[str | BadRow]]]:
        """Yields the rows that hold anything. A cell that is merged downwards belongs to each of them."""
        carried: dict[int, tuple[int, str | BadRow]] = {}
        for number, own in sorted(self._cells.filled.items()):
            for column, text in own.items():
                if (number, column) in self._cells.merged_down_to:
                    carried[column] = (self._cells.merged_down_to[number, column], text)
            texts = own | {column: text for column, (last_row, text) in carried.items() if number <= last_row}
            yield number, [texts.get(column, "") for column in range(1, max(texts) + 1)]

    @cached_property
    def header(self) -> TableHeader | None:
        top = dict(takewhile(lambda row: row[0] <= HEADER_SEARCH_LINES, self.rows()))
        width = max(map(len, top.values()), default=0)
        padded = [
            (number, ([str(it).strip() for it in top.get(number, ())] + [""] * width)[:width])
            for number in range(1, max(top, default=0) + 1)
        ]
        return find_header({"": padded}, self._options, f"The sheet {self.title!r}")

    @property
    def has_cells(self) -> bool:
        return bool(self._cells.filled)

    def check_hidden_and_images(self, values: Values | BadRow, number: int) -> Values | BadRow:
        """Returns a row's values, with an error if the row is hidden or an image lies on it."""
        if number in self._cells.hidden_rows:
            return BadRow("The row is hidden or filtered out.", "To learn it, unhide it or clear the filter.")
        if isinstance(values, BadRow) or number not in self._rows_with_images:
            return values
        column = next((name for name in values if column_key(name) == "image"), "image")
        image = BadRow(
            "An image lies on the row, and a workbook's images are not read.",
            "Save it as a file, and name that in a column `image`; or give --ignore_columns image.",
        )
        return values | {column: values.get(column) or image}

    @cached_property
    def _cells(self) -> _SheetCells:
        book, cells = self._reader.wb, _SheetCells()
        with self._reader.archive.open(self._part) as source:
            parser = _WorksheetCellParser(
                source,
                self._reader.shared_strings,
                data_only=True,
                epoch=book.epoch,
                date_formats=book._date_formats,
                timedelta_formats=book._timedelta_formats,
            )
            parser.struck_strings = self._struck_strings
            sheet = book[self.title]
            for number, stored in parser.parse():
                for it in stored:
                    notes = {name: it.pop(name) for name in ("has_formula", "struck")}
                    if text := self._cell_text(ReadOnlyCell(sheet, **it), **notes):
                        cells.filled.setdefault(number, {})[it["column"]] = text
                if parser.row_dimensions.pop(str(number), {}).get("hidden") in ("1", "true"):
                    cells.hidden_rows.add(number)
        for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
            cells.merged_down_to[merged.min_row, merged.min_col] = merged.max_row
        return cells

    @cached_property
    def _rows_with_images(self) -> set[int]:
        archive, listing = self._reader.archive, get_rels_path(self._part)
        parts = get_dependents(archive, listing) if listing in self._reader.valid_files else ()
        return {
            int(row) + 1
            for part in parts
            if part.Type.endswith("/drawing")
            for anchor in fromstring(archive.read(part.target))
            if anchor.find(".//{*}pic") is not None and (row := anchor.findtext("{*}from/{*}row"))
        }

    def _cell_text(self, cell: ReadOnlyCell, *, has_formula: bool, struck: bool | None) -> str | BadRow:
        """Returns a cell's text, or an error, which makes its row bad only if its column is used."""
        if cell.data_type == "e":
            return BadRow(f"The cell {cell.coordinate} shows the error {cell.value}.", "Correct it.")
        # Programs that write formulas store no value for them, or a 0 and a request to calculate.
        is_placeholder = cell.data_type == "n" and (
            cell.value is None or not (cell.value or self._calculated)
        )
        if is_placeholder and has_formula:
            return BadRow(
                f"The cell {cell.coordinate} has a formula, and the file has no value for it.",
                "Open the file in a spreadsheet program and save it; or store the cell as text, if it is that.",
            )
        if cell.value is None:
            return ""
        is_struck = cell.font.strike if struck is None else struck
        if is_struck and str(cell.value).strip() and not self._options.has_legacy_rules:
            return BadRow(
                f"The cell {cell.coordinate} has text that is struck through.",
                "Delete that text, or take the line away.",
            )
        # openpyxl calls these General, which would show an East Asian date as a count of days.
        is_local = cell.data_type == "n" and cell.value and cell.style_array.numFmtId in _LOCAL_FORMAT_IDS
        text = None if is_local else format_excel_cell(cell.value, cell.number_format)
        if text is None:
            return BadRow(
                f"The cell {cell.coordinate} has a number format that cannot be reproduced.",
                "Store it as text, or save the sheet as CSV UTF-8.",
            )
        return text


def _has_strikethrough(string: Element | None) -> bool | None:
    """Whether any words of a string are struck through. None if some have no font but their cell's."""
    found = set()
    for run in [] if string is None else [string, *string.iterfind("{*}r")]:
        if run.findtext("{*}t", "").strip():
            line = run.find("{*}rPr/{*}strike")
            is_struck = line is not None and line.get("val") not in ("0", "false")
            found.add(None if run.find("{*}rPr") is None else is_struck)
    return True if True in found else False if found == {False} else None


def _struck_strings(reader: ExcelReader) -> list[bool | None]:
    """Returns whether each shared string is struck through. openpyxl's own rich text loses words of some."""
    found = []
    if part := reader.package.find(SHARED_STRINGS):
        with reader.archive.open(part.PartName[1:]) as source:
            for _, element in iterparse(source):
                if element.tag.endswith("}si"):
                    found.append(_has_strikethrough(element))
                    element.clear()
    return found


def _open_sheets(path: Path, options: ReadOptions) -> list[_Worksheet]:
    file = io.BytesIO()
    with open_decompressed(path) as stream:
        while file.tell() <= _MAX_UNPACKED_BYTES and (block := stream.read(1 << 20)):
            file.write(block)
    if file.seek(0, io.SEEK_END) > _MAX_UNPACKED_BYTES or (
        sum(part.file_size for part in ZipFile(file).infolist()) > _MAX_UNPACKED_BYTES
    ):
        raise InputError(
            f"{path} is over the limit of {_MAX_UNPACKED_BYTES >> 20} MiB for an unpacked workbook.",
            "Save its sheets as CSV UTF-8.",
        )
    reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
    reader.read()
    parts = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
    struck = _struck_strings(reader)
    return [
        _Worksheet(reader, struck, sheet.title, parts[sheet.title], options) for sheet in reader.wb.worksheets
    ]


def _select_sheets(path: Path, options: ReadOptions) -> list[tuple[_Worksheet, TableHeader]]:
    """Chooses the sheets, and says at once all that is left out: a caller may stop after a few rows."""
    sheets = _open_sheets(path, options)
    titles = [sheet.title for sheet in sheets]
    if options.sheet not in (None, *titles):
        raise InputError(
            f"{path} has no sheet {options.sheet!r}; its sheets are {titles}.",
            f"Name one of them, like {format_sheets_flag(path, titles[:1])}.",
        )
    filled = [it for it in sheets if options.sheet in (None, it.title) and it.has_cells]
    visible = [(it, it.header) for it in filled if (options.sheet or it.is_visible) and it.header]
    tables = [(sheet, header) for sheet, header in visible if header.known]
    unknown = [(sheet, header) for sheet, header in visible if header.looks_like_header and not header.known]
    tables = tables or unknown[:1] or visible[:1]
    read = [sheet.title for sheet, _ in tables]
    held_out = [it for it in read if _HELD_OUT_TITLES.intersection(it.lower().replace("_", " ").split())]
    if len(read) > 1 and held_out:
        others = [it for it in read if it not in held_out] or read
        raise InputError(
            f"Among the sheets {read} of {path}, {held_out[0]!r} seems meant to be held out.",
            f"Name the sheets to train on: {format_sheets_flag(path, others)}."
            " --eval_dataset takes a sheet in the same way.",
        )
    if unknown and tables[0][1].known and not options.has_legacy_rules:
        sheet, header = unknown[0]
        raise InputError(
            f"The sheet {sheet.title!r} of {path} is a table, but its columns"
            f" {list(filter(None, header.names))[:30]} match no known shape.",
            f"To leave it out, name the others: {format_sheets_flag(path, read)}. To read it too, add it to that"
            " list, with its own prompt_column and completion_column.",
        )
    if left := [it.title for it in filled if it.title not in read]:
        options.note(f"{path}: The sheets {left} are hidden or hold no known table, and are left out.")
    for sheet, header in tables:
        check_header(header, f"{path}, sheet {sheet.title!r}, row {header.line}", options.note)
    return tables


def format_excel_cell(value: object, number_format: str) -> str | None:
    """Returns what the cell shows, or None for a format that is not understood, such as a fraction."""
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    sections: list[list[str]] = [[]]  # for positive numbers, negative ones and zero
    # openpyxl's copy of the accounting format lacks its semicolons.
    number_format = _LOCALE_DATE_FORMATS.get(number_format, number_format).replace(")_(", ");_(")
    for token in _NUMBER_FORMAT_TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if isinstance(value, int | float):
        index = 1 if value < 0 else 2 if value == 0 else 0
        index = index if index < len(sections) and "@" not in sections[index] else 0
        sign = "-" if value < 0 and not index else ""
        pieces = [sign, *_format_number(abs(value), sections[index])]
    else:
        pieces = _format_datetime(value, sections[0])
    return None if None in pieces else "".join(filter(None, pieces)).strip()


def _format_literal(token: str) -> str | None:
    if token.startswith('"'):
        return token.strip('"')
    if token.startswith("[$"):  # a currency's sign, then a locale
        return token[2:-1].partition("-")[0]
    if token.startswith("["):  # a colour; else a condition
        return "" if token[1:2].isalpha() else None
    if len(token) == 2 and token[0] in "\\_*":  # an escaped character, or padding
        return token[1] if token[0] == "\\" else ""
    return None if token.isascii() and token.isalnum() else token.replace("?", "")


def _format_number(value: float, tokens: list[str]) -> list[str | None]:
    # Excel keeps 15 digits, so 0.1 + 0.2 shows as 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}").scaleb(2 * tokens.count("%"))
    slots = [it for it in tokens if re.fullmatch(f"general|@|{_DIGITS}", it, re.I)]
    if len(slots) > 1 or {"/", ",", "."}.intersection(tokens):
        return [None]
    return [_format_digits(number, token) if token in slots else _format_literal(token) for token in tokens]


def _format_digits(number: Decimal, pattern: str) -> str:
    if pattern.lower() in ("general", "@"):
        return f"{number:f}"
    whole, _, decimals = pattern.partition(".")
    with localcontext(rounding=ROUND_HALF_UP):
        left, _, right = f"{number:{',' if ',' in whole else ''}.{len(decimals)}f}".partition(".")
    right = right.rstrip("0").ljust(decimals.count("0"), "0")
    return left.lstrip("0").zfill(whole.count("0")) + (f".{right}" if decimals else "")


def _format_datetime(value: object, tokens: list[str]) -> list[str | None]:
    """Formats a date, a time of day or a duration, as a piece of text for each token."""
    start = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta) and value.days >= 0:
        moment = start + value
    elif isinstance(value, datetime.date | datetime.time):
        moment = datetime.datetime.fromisoformat(
            f"{start.date()} {value}" if isinstance(value, datetime.time) else str(value)
        )
    else:
        return [None]
    codes = [token.lower() for token in tokens]
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in codes else moment.hour
    elapsed_hours = (moment - start) // datetime.timedelta(hours=1)
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second, "[h]": elapsed_hours}
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    pieces: list[str | None] = []
    for index, code in enumerate(codes):
        before, after = "".join(codes[:index]), "".join(codes[index + 1 :])
        if code in ("m", "mm") and (re.search(r"h\W*$", before) or re.match(r"\W*s", after)):
            pieces.append(f"{moment.minute:0{len(code)}}")
        elif code in names:
            pieces.append(moment.strftime(names[code]))
        elif code in numbers or code in ("dd", "mm", "hh", "ss"):
            pieces.append(str(numbers[code]) if code in numbers else f"{numbers[code[0]]:02}")
        else:
            pieces.append(None if re.fullmatch(r"\[(hh|m+|s+)\]", code) else _format_literal(tokens[index]))
    return pieces if any(code in names or code[0] in "dmhs" for code in codes) else [str(value)]
