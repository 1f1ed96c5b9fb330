"""Excel workbooks: the tables of their visible sheets, with each cell as the text that it shows."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell

from qlora_dist.data.read.cell_text import cell_text
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.streams import open_bytes
from qlora_dist.data.read.tables import TOP_LINES, Header, check_header, find_header, name_cells
from qlora_dist.data.rows.values import BadRow, Row
from qlora_dist.errors import InputError

_MAX_UNPACKED_BYTES = 256 << 20  # openpyxl holds about ten times that
_LOCAL_FORMAT_IDS = {*range(23, 37), *range(50, 164)}
# In a cell's font, or in that of some of its words. A conditional format's follows the fonts.
_STRUCK = re.compile(rb'<strike(?: val="(?:1|true)")? ?/>')
_HELD_OUT_TITLES = {"test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev"}


def read_workbook(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields the rows of the sheet that is named, or else of each visible sheet with a known header."""
    try:
        sheets = _open(path, options)
        for sheet, header in _tables(path, sheets, options):
            for number, cells in islice(sheet.rows(), header.line, None):
                if size := sum(len(str(cell).strip()) for cell in cells):
                    place = f"sheet {sheet.title!r}, row {number}"
                    yield Row(place, name_cells(cells, header, f"{path}, {place}"), size)
    except (
        BadZipFile,
        ParseError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"{path} is not a whole Excel workbook: {error}.", "Save it again as .xlsx, with no password."
        ) from None


class _Sheet:
    """One sheet, opened twice: openpyxl gives either formulas or the values that were stored for them."""

    def __init__(
        self, title: str, formulas: openpyxl.Workbook, values: openpyxl.Workbook, *, calculated: bool
    ) -> None:
        self.title = title
        self.layout = formulas[title]
        self._values = values[title]
        self._values.reset_dimensions()  # some programs store wrong ones
        self._calculated = calculated

    def rows(self) -> Iterator[tuple[int, list[str | BadRow]]]:
        """A cell that is merged downwards belongs to each of its rows."""
        merged_down_to = {(it.min_row, it.min_col): it.max_row for it in self.layout.merged_cells.ranges}
        carried: dict[int, tuple[int, str | BadRow]] = {}
        for number, cells in enumerate(self._values.iter_rows(), 1):
            texts = [self._text(cell) if isinstance(cell, ReadOnlyCell) else "" for cell in cells]
            for column, text in enumerate(texts, 1):
                if (number, column) in merged_down_to:
                    carried[column] = (merged_down_to[number, column], text)
            for column, (last_row, text) in carried.items():
                if number <= last_row and any(texts):
                    texts += [""] * (column - len(texts))
                    texts[column - 1] = text
            yield number, texts

    def header(self, options: ReadOptions) -> Header | None:
        top = [(number, list(map(str, cells))) for number, cells in islice(self.rows(), TOP_LINES)]
        width = max((len(cells) for _, cells in top), default=0)
        padded = [
            (number, [it.strip() for it in cells] + [""] * (width - len(cells))) for number, cells in top
        ]
        return find_header({"": padded}, options.is_header)

    def _text(self, cell: ReadOnlyCell) -> str | BadRow:
        """A cell that cannot be read makes its row bad only if its column is used."""
        name = f"The cell {cell.coordinate}"
        if cell.data_type == "e":
            return BadRow(f"{name} shows the error {cell.value}.", "Correct it.")
        # Programs that write formulas store no value for them, or a 0 and a request to calculate.
        is_placeholder = cell.data_type == "n" and (
            cell.value is None or not (cell.value or self._calculated)
        )
        if is_placeholder and self.layout.cell(cell.row, cell.column).data_type == "f":
            return BadRow(
                f"{name} has a formula, and the file has no value for it.",
                "Open the file in a spreadsheet program and save it; or store the cell as text, if it is that.",
            )
        # openpyxl calls these General, which would show an East Asian date as a count of days.
        is_local = cell.data_type == "n" and cell.value and cell.style_array.numFmtId in _LOCAL_FORMAT_IDS
        text = None if is_local else cell_text(cell.value, cell.number_format)
        if text is None:
            return BadRow(
                f"{name} has a number format that cannot be reproduced.",
                "Store it as text, or save the sheet as CSV UTF-8.",
            )
        return text


def _open(path: Path, options: ReadOptions) -> list[_Sheet]:
    with open_bytes(path) as stream:
        file = io.BytesIO(stream.read(_MAX_UNPACKED_BYTES + 1))
    if file.seek(0, io.SEEK_END) > _MAX_UNPACKED_BYTES or (
        sum(part.file_size for part in ZipFile(file).infolist()) > _MAX_UNPACKED_BYTES
    ):
        raise InputError(
            f"{path} is over the limit of {_MAX_UNPACKED_BYTES >> 20} MiB for an unpacked workbook.",
            "Save its sheets as CSV UTF-8.",
        )
    archive = ZipFile(file)
    if any(name.startswith("xl/media/") for name in archive.namelist()):
        options.warn(f"{path} holds pictures, which the model will not see.")
    if any(_STRUCK.search(archive.read(name).partition(b"<dxfs")[0]) for name in archive.namelist()):
        options.warn(f"{path} has text that is struck through, and is read all the same.")
    # openpyxl reports this request as made wherever it is absent.
    calculated = b'fullCalcOnLoad="1"' not in archive.read("xl/workbook.xml")
    formulas = openpyxl.load_workbook(file, keep_links=False)
    values = openpyxl.load_workbook(file, keep_links=False, read_only=True, data_only=True)
    return [_Sheet(sheet.title, formulas, values, calculated=calculated) for sheet in formulas.worksheets]


def _tables(path: Path, sheets: list[_Sheet], options: ReadOptions) -> list[tuple[_Sheet, Header]]:
    """Chooses the sheets, and says at once all that is left out: a caller may stop after a few rows."""
    titles = [sheet.title for sheet in sheets]
    fix = f"Name each sheet to read, like --dataset '{{path: {path}, name: {titles[0]}}}'."
    if options.sheet not in (None, *titles):
        raise InputError(f"{path} has no sheet {options.sheet!r}; its sheets are {titles}.", fix)
    filled = [(it, it.header(options)) for it in sheets if options.sheet in (None, it.title)]
    visible = [
        (sheet, header)
        for sheet, header in filled
        if header and (options.sheet or sheet.layout.sheet_state == "visible")
    ]
    tables = [(sheet, header) for sheet, header in visible if header.known] or visible[:1]
    read = [sheet.title for sheet, _ in tables]
    if len(read) > 1 and any(
        _HELD_OUT_TITLES.intersection(it.lower().replace("_", " ").split()) for it in read
    ):
        raise InputError(f"Among the sheets {read} of {path}, one seems meant to be held out.", fix)
    if left := [
        it.title for it, _ in filled if it.title not in read and any(any(row) for _, row in it.rows())
    ]:
        options.warn(f"{path}: The sheets {left} are hidden or have no known header, and are left out. {fix}")
    for sheet, header in tables:
        place = f"{path}, sheet {sheet.title!r}"
        check_header(header, f"{place}, row {header.line}", options.warn)
        if hidden := sum(row.hidden for row in sheet.layout.row_dimensions.values()):
            options.warn(f"{place}: {hidden:,} rows are hidden or filtered out, and are read all the same.")
    return tables
