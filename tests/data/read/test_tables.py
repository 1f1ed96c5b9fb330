"""Tables of ordinary prose arrive as they were written, however they are saved."""

import csv
import io
import json
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qlora_dist.data.parse.shapes import ColumnHints, detect_schema
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.read.files import read_rows
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.errors import InputError

WORDS = [
    "text",
    "answer",
    "question",
    "messages",
    "prompt",
    "completion",
    "call",
    "or email",
    "né",
    "1,000",
    '5"',
]
JOINTS = [" ", ", ", ", ", "; ", " | ", ". ", "\n", "\n\n", "\t", ' "', '" ']
HEADERS = [("question", "answer"), ("id", "Prompt", "Completion"), ("text", "source"), ("text",)]
TITLES = [
    [],
    ["Support export"],
    ["Questions, text, and answers", ""],
    ["Exported; March", "Call, text, or email"],
]


def prose(joints):
    words = st.sampled_from(WORDS)
    rest = st.lists(st.tuples(st.sampled_from(joints), words).map("".join), min_size=1, max_size=5)
    return st.tuples(st.sampled_from(["{}", "{}", "{}.", '"{}"', '"{}," I said']), words, rest).map(
        lambda it: it[0].format(it[1] + "".join(it[2]))
    )


def delimited(delimiter, quoting=csv.QUOTE_MINIMAL):
    def save(path, rows, ending):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
        path.write_text(text.getvalue(), "utf-8" if ending == "\n" else "utf-8-sig", newline=ending)

    return save


def unquoted(path, rows, ending):
    path.write_text("".join("\t".join(row) + "\n" for row in rows), newline=ending)


def workbook(path, rows, ending):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


WAYS = {
    "comma.csv": delimited(","),
    "all_quoted.csv": delimited(",", csv.QUOTE_ALL),
    "semicolon.csv": delimited(";"),
    "bar.csv": delimited("|"),
    "tab.csv": delimited("\t"),
    "quoted.tsv": delimited("\t"),
    "unquoted.tsv": unquoted,
    "book.xlsx": workbook,
}


def read(path):
    """The rows, or None if they are refused; and the warnings."""
    said = []
    options = ReadOptions(
        None, "document", lambda it: bool(detect_schema(it, ColumnHints())), note=said.append
    )
    try:
        rows = [row.values for row in read_rows(path, options)]
    except InputError:
        return None, said
    return None if any(isinstance(row, BadRow) for row in rows) else rows, said


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.data(),
    st.sampled_from(HEADERS),
    st.sampled_from(TITLES),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_prose_arrives_as_written(way, data, header, title, ending, pads_title):
    cell = prose([it for it in JOINTS if way != "unquoted.tsv" or not {"\n", "\t"} & set(it)])
    rows = data.draw(st.lists(st.tuples(*[cell] * len(header)), min_size=1, max_size=5))
    above = [[line] + [""] * (len(header) - 1) * pads_title if line else [] for line in title]
    with tempfile.TemporaryDirectory() as folder:
        WAYS[way](Path(folder, way), [*above, header, *rows], ending)
        found, said = read(Path(folder, way))
    is_ambiguous = way == "unquoted.tsv" and any(it.startswith('"') for row in rows for it in row)
    # One column shows no delimiter, so the name's ending stands for it.
    is_ambiguous |= len(header) == 1 and way in ("semicolon.csv", "bar.csv", "tab.csv")
    if not (is_ambiguous and found is None):
        assert found == [dict(zip(header, row, strict=True)) for row in rows]
    if title and found:
        assert title[0][:8] in said[0]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(prose([*JOINTS, "\u2028", "\x85", "\r"]), min_size=1, max_size=4), st.booleans(), st.booleans()
)
def test_prose_in_json_lines_arrives_as_written(texts, escaped, windows):
    rows = [{"text": text} for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.jsonl")
        lines = "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows)
        path.write_text(lines, "utf-8-sig" if windows else "utf-8", newline="\r\n" if windows else "\n")
        assert read(path) == (rows, [])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.tsv",
            "question\tanswer\nHow?\tYou can call, text, or email us.\n",
            ["You can call, text, or email us."],
        ),
        (
            "a.tsv",
            "text\nYou can call, text, or email us.\nRed, green, blue\n",
            ["You can call, text, or email us.", "Red, green, blue"],
        ),
        ("a.tsv", 'question\tanswer\na\t"Stop," he said.\nb\t"Go"\n', ['"Stop," he said.', '"Go"']),
        ("a.csv", "Call, text, or email\nid,question,answer\n1,a,b\n", ["b"]),
        ("a.csv", "Exported,2024-01-02\nid,text\n1,b\n", ["b"]),
        ("a.csv", '"question", "answer"\n"a", "b, c"\n', ["b, c"]),
    ],
)
def test_the_first_known_header_wins(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert [list(row.values())[-1] for row in read(tmp_path / name)[0]] == expected


@pytest.mark.parametrize(
    "content",
    [
        "ask\treply\nHow?\tCall, text, or email\nAnd?\tRed, green, blue\n",
        'ask\treply\n"Two\nlines"\ta\nSMS\ttext\nJPG\timage\n',
        "ask\treply\nSMS\ttext\nJPG\timage\n",
    ],
)
def test_a_row_below_an_unknown_header_is_not_taken_for_one(prepare, content):
    with pytest.raises(InputError, match=r"columns \['ask', 'reply'\]"):
        prepare(prepare.write("a.tsv", content))


def test_a_comma_that_may_be_text_is_not_dropped(prepare):
    path = prepare.write("a.csv", "text\nDear Sir,\n")
    with pytest.raises(InputError, match="line 2: The row has 2 cells"):
        prepare(path)
    assert prepare.marked(path, rules=2) == ["«Dear Sir<|im_end|>»"]


def test_quotes_that_may_be_text_are_refused_with_both_readings(prepare):
    path = prepare.write("a.tsv", 'question\tanswer\nq\t"Go"\n')
    with pytest.raises(InputError, match=r"(?s)line 2: .*--tsv_quotes text.*--tsv_quotes csv"):
        prepare(path)
    for flags, answer in (
        ({"tsv_quotes": "text"}, '"Go"'),
        ({"tsv_quotes": "csv"}, "Go"),
        ({"rules": 2}, "Go"),
    ):
        assert prepare.marked(path, prompt_template="raw", **flags) == [f"q«{answer}<|im_end|>»"]


def test_text_in_a_column_with_no_name_is_accounted_for(prepare):
    refusal = prepare.refusal(prepare.write("a.csv", ",question,,answer\n0,a,Read this first.,b\n"))
    assert "--prompt_column 'column 3,question'" in refusal.fix


def test_a_second_header_is_not_learned(prepare):
    table = "question,answer,id\nq,a,1\n{}\nr,b,2\n"
    flags = {"prompt_template": "raw", "bad_rows": "drop"}
    repeated = prepare.write("repeated.csv", table.format("Question,Answer,No."))
    assert prepare.marked(repeated, **flags) == ["q«a<|im_end|>»", "r«b<|im_end|>»"]
    tagged = prepare.write("tagged.csv", "question,answer,task,source\nq,a,question,answer\n")
    assert prepare.marked(tagged, **flags) == ["q«a<|im_end|>»"]
    with pytest.raises(InputError, match="line 3: The row names the columns again, in another order"):
        prepare(prepare.write("swapped.csv", table.format("answer,question,id")), **flags)
