import datetime
import json
import re
import tracemalloc
import zipfile

import openpyxl
import PIL.Image
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.drawing.image import Image
from openpyxl.styles import Font
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from qlora_dist.data.read import workbook
from qlora_dist.data.read.workbook import format_excel_cell
from qlora_dist.errors import InputError

HEADER = ["question", "answer"]
MOMENT = datetime.datetime(2024, 1, 2, 15, 4, 5)


def book(**sheets):
    made = openpyxl.Workbook()
    made.remove(made.active)
    for title, rows in sheets.items():
        sheet = made.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return made


def saved(prepare, made, *edits):
    """`edits` are replacements in the XML, for what only other programs write."""
    path = prepare.folder / "book.xlsx"
    made.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    for old, new in edits:
        assert any(old in content for content in parts.values())
        parts = {name: content.replace(old, new) for name, content in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return str(path)


def pairs(prepare, dataset, **flags):
    texts = prepare.marked(dataset, prompt_template="raw", **flags)
    return [tuple(text.removesuffix("<|im_end|>»").split("«")) for text in texts]


def test_cells_arrive_as_they_show(prepare):
    shown = {
        "007": "007",
        7: "7",
        0.1 + 0.2: "0.3",
        True: "TRUE",
        MOMENT.date(): "2024-01-02",
        "a_x000D_\nb": "a\nb",
    }
    rows = [
        [],
        [None, "Support, March"],
        [],
        [None, *HEADER],
        *([None, "q", it] for it in shown),
        [],
        [None, "q", 0.15],
    ]
    made = book(FAQ=rows)
    made["FAQ"].cell(len(rows), 3).number_format = "0%"
    assert pairs(prepare, saved(prepare, made)) == [("q", it) for it in (*shown.values(), "15%")]


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (1e-5, "General", "0.00001"),
        (12.0, "General", "12"),
        (-3, "@", "-3"),
        (150, "00000", "00150"),
        (1.5, "0.00", "1.50"),
        (2.5, "0", "3"),
        (0.5, "0.0#", "0.5"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
        (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
        (5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$5.00"),
        (3, '0 "days"', "3 days"),
        (MOMENT, "mm-dd-yy", "2024-01-02"),
        (MOMENT, "dd/mm/yyyy;@", "02/01/2024"),
        (MOMENT, "[$-409]mmmm\\ d\\,\\ yyyy", "January 2, 2024"),
        (MOMENT, "YYYY-MM-DD HH:MM:SS", "2024-01-02 15:04:05"),
        (MOMENT.time(), "h:mm AM/PM", "3:04 PM"),
        (datetime.timedelta(hours=30, minutes=5), "[h]:mm:ss", "30:05:00"),
        (0.5, "# ?/?", None),
        (12345, "0.00E+00", None),
        (12345, "#,##0,", None),
        (5551234, "[<=9999999]###-####;(###) ###-####", None),
    ],
)
def test_number_formats(value, number_format, expected):
    assert format_excel_cell(value, number_format) == expected


@pytest.mark.parametrize(
    ("value", "edits", "message"),
    [
        ("#N/A", [], "shows the error #N/A"),
        (MOMENT.date(), [(b'<xf numFmtId="164"', b'<xf numFmtId="31"')], "has a number format that cannot"),
        ("=1+1", [], "has a formula, and the file has no value"),
        ("=1+1", [(b"<v></v>", b"<v>0</v>")], "has a formula, and the file has no value"),
    ],
)
def test_a_cell_with_no_value_is_refused_where_its_column_is_used(prepare, value, edits, message):
    path = saved(prepare, book(FAQ=[[*HEADER, "id"], ["a", "b", value], ["c", value]]), *edits)
    with pytest.raises(InputError, match=f"book.xlsx, sheet 'FAQ', row 3: The cell B3 {message}"):
        prepare(path)
    assert pairs(prepare, path, bad_rows="drop") == [("a", "b")]


def test_a_formula_gives_its_stored_value_whatever_size_the_sheet_claims(prepare):
    edits = [(b"<v></v>", b"<v>0</v>"), (b' fullCalcOnLoad="1"', b""), (b'ref="A1:B2"', b'ref="A1"')]
    assert pairs(prepare, saved(prepare, book(FAQ=[HEADER, ["a", "=1-1"]]), *edits)) == [("a", "0")]


def test_a_merged_cell_belongs_to_each_of_its_rows(prepare):
    made = book(FAQ=[HEADER, ["a", "same"], ["b"], ["c", "other"]])
    made["FAQ"].merge_cells("B2:B3")
    assert pairs(prepare, saved(prepare, made)) == [("a", "same"), ("b", "same"), ("c", "other")]


def test_a_huge_merged_range_costs_no_more_than_its_filled_cells(prepare):
    made = book(FAQ=[HEADER, ["a", "b"]])
    made["FAQ"].merge_cells("C1:D2")
    pairs(prepare, saved(prepare, book(FAQ=[HEADER, ["c", "d"]])))  # So that no import is measured.
    path = saved(prepare, made, (b'mergeCell ref="C1:D2"', b'mergeCell ref="C1:D1048576"'))
    tracemalloc.start()
    try:
        assert pairs(prepare, path) == [("a", "b")]
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_hidden_row_is_bad(prepare):
    made = book(FAQ=[HEADER, *[["old", "wrong"]] * 40, ["a", "b"]])
    for number in range(2, 42):
        made["FAQ"].row_dimensions[number].hidden = True
    path = saved(prepare, made)
    with pytest.raises(InputError, match="row 2: The row is hidden"):
        prepare(path)
    assert pairs(prepare, path, bad_rows="drop") == [("a", "b")]
    assert len(prepare(path, rules=2).train) == 41


def test_an_image_on_a_row_is_refused_and_a_logo_above_the_header_is_not(prepare):
    made = book(FAQ=[["Our FAQ"], HEADER, ["a", "b"], ["What is this?", "c"]])
    PIL.Image.new("L", (4, 4)).save(prepare.folder / "a.png")
    for cell in ("C1", "C4"):
        made["FAQ"].add_image(Image(prepare.folder / "a.png"), cell)
    path = saved(prepare, made)
    with pytest.raises(InputError, match=r"(?s)row 4: .*--ignore_columns"):
        prepare(path)
    assert len(pairs(prepare, path, ignore_columns="image")) == len(pairs(prepare, path, rules=2)) == 2


def test_sheets_of_different_shapes_are_each_read_in_their_own(prepare):
    made = book(
        FAQ=[HEADER, ["a", "b"]],
        Tasks=[["instruction", "input", "output"], ["c", "d", "e"]],
        Prose=[["text"], ["f"]],
    )
    path = saved(prepare, made)
    assert pairs(prepare, path) == [("a", "b"), ("c\n\nd", "e"), ("", "f")]
    assert len(prepare(path, bad_rows="drop", rules=2).train) == 1
    with pytest.raises(InputError, match="have different columns"):
        prepare({"path": path, "limit": 2})


def test_a_table_with_an_unknown_header_is_not_left_out_unasked(prepare):
    path = saved(prepare, book(FAQ=[HEADER, ["a", "b"]], Deutsch=[["Frage", "Antwort"], ["c", "d"]]))
    with pytest.raises(InputError, match=r"'Deutsch' .* is a table") as refusal:
        prepare(path)
    sources = json.loads(re.search(r"--dataset '(.*)'", refusal.value.fix)[1])
    assert pairs(prepare, sources) == pairs(prepare, path, rules=2) == [("a", "b")]


def test_every_sheet_is_read_or_named(prepare, caplog):
    caplog.set_level("INFO", "qlora_dist")
    made = book(
        Notes=[["Ask the team first."]],
        March=[HEADER, ["a", "b"]],
        Empty=[],
        April=[HEADER[::-1], ["d", "c"]],
        Old=[HEADER, ["e", "f"]],
    )
    made["Old"].sheet_state = "hidden"
    path = saved(prepare, made)
    assert pairs(prepare, path) == [("a", "b"), ("c", "d")]
    assert caplog.text.count("The sheets ['Notes', 'Old'] are") == 1
    for name, expected in (("Old", ("e", "f")), ("April", ("c", "d"))):
        assert pairs(prepare, {"path": path, "name": name}) == [expected]
    with pytest.raises(InputError, match="has no sheet 'May'"):
        prepare({"path": path, "name": "May"})


def test_a_sheet_for_testing_is_not_trained_on_unasked(prepare):
    with pytest.raises(InputError, match="meant to be held out"):
        prepare(saved(prepare, book(Train=[HEADER, ["a", "b"]], Test=[HEADER, ["c", "d"]])))


def test_a_workbook_past_the_limit_is_refused(prepare, monkeypatch):
    monkeypatch.setattr(workbook, "_MAX_UNPACKED_BYTES", 1 << 15)
    with pytest.raises(InputError, match="over the limit"):
        prepare(saved(prepare, book(FAQ=[HEADER, ["a" * 30_000, "b"]])))


@pytest.mark.parametrize(("struck", "cell"), [("cell", "A3"), ("word", "B3")])
def test_struck_text_makes_a_bad_row(prepare, struck, cell):
    def price(strike):
        return CellRichText(TextBlock(InlineFont(strike=strike), "10"), " 12")

    made = book(FAQ=[HEADER, ["q", price(False)], ["r", price(struck == "word")]])
    made["FAQ"]["A3"].font = Font(strike=struck == "cell")
    path = saved(prepare, made)
    with pytest.raises(InputError, match=f"row 3: The cell {cell} has text that is struck through"):
        prepare(path)
    assert pairs(prepare, path, bad_rows="drop") == [("q", "10 12")]
    assert pairs(prepare, path, rules=2) == [("q", "10 12"), ("r", "10 12")]


def test_a_shared_string_keeps_all_its_runs_and_shows_its_struck_ones(prepare):
    """As Excel stores text. openpyxl writes each string into its cell."""
    path = saved(
        prepare,
        book(FAQ=[HEADER, ["q", "first"], ["r", "second"]]),
        *[
            (b't="inlineStr"><is><t>%b</t></is>' % text, b't="s"><v>%d</v>' % index)
            for index, text in enumerate((b"first", b"second"))
        ],
    )
    strings = "".join(
        f"<si><t>10</t><r><rPr>{font}</rPr><t>0</t></r></si>" for font in ('<strike val="0"/>', "<strike/>")
    )
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["xl/sharedStrings.xml"] = f'<sst xmlns="{SHEET_MAIN_NS}">{strings}</sst>'
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].decode().replace("</Types>", listed)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    assert pairs(prepare, path, bad_rows="drop") == [("q", "100")]
