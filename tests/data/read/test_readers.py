import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from qlora_dist.data.parse.values import MAX_ROW_CHARACTERS
from qlora_dist.errors import InputError
from tests.data.runs import TOOLS, assistant, call, trl_template, user

PAIRS = [
    ("Agent?", "007"),
    ("Café, thé; or\ttea?", "NA"),
    ('Two\nlines, "quoted"', "None"),
    ("Price {0}?", "1.50"),
    ("When?", "2024-01-02"),
]
EXPECTED = [f"{question}«{answer}<|im_end|>»" for question, answer in PAIRS]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("question", "answer"), rows=PAIRS, above=(), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([*above, header, *rows])
    return text.getvalue()


SAME_ROWS = {
    "clean.csv": table(),
    "bom.csv": "\ufeff" + table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "old_mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(delimiter=";"),
    "sep_line.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "all_quoted.csv": table(quoting=csv.QUOTE_ALL),
    "HEADER.CSV": table(header=("Question ", "ANSWER")),
    "empty_rows.csv": table(rows=[("", ""), *PAIRS[:2], (), *PAIRS[2:], ("", "")]),
    "title.csv": table(above=[("Export, March", ""), ("Text", ""), ("", "")], delimiter=";"),
    "index_column.csv": table(
        ("", "question", "answer", ""), [(n, *pair, "") for n, pair in enumerate(PAIRS)]
    ),
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "key_case.jsonl": JSONL.replace('"question"', '"Question"'),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "a.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_of_saving_gives_the_same_tokens(prepare, name):
    assert prepare.marked(prepare.write(name, SAME_ROWS[name]), prompt_template="raw") == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(prepare, encoding):
    path = prepare.write("export.csv", table().encode(encoding))
    with pytest.raises(InputError, match=r"(?s)export.csv, line \d.*--encoding"):
        prepare(path)
    assert prepare.marked(path, prompt_template="raw", encoding=encoding) == EXPECTED


@pytest.mark.parametrize(("line", "ending"), [(1, "\n"), (3, "\r"), (5000, "\n"), (5000, "\r\n")])
def test_an_undecodable_byte_is_refused_by_its_line(prepare, line, ending):
    text = f"plain{ending}" * (line - 1) + f"café{ending}end"
    with pytest.raises(InputError, match=f"line {line}: This is not UTF-8 text"):
        prepare(prepare.write("notes.txt", text.encode("cp1252")))


def test_utf_16_with_no_mark_is_not_learned_as_utf_8(prepare):
    with pytest.raises(InputError, match=r"(?s)NUL character.*--encoding utf-16-le"):
        prepare(prepare.write("notes.txt", "plain".encode("utf-16-le")))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_byte_order_mark_is_no_text_under_a_named_encoding(prepare, encoding):
    path = prepare.write("notes.txt", "\ufeffcafé".encode(encoding))
    assert prepare.marked(path, encoding=encoding) == ["«café<|im_end|>»"]


def test_parquet_and_arrow_give_the_fingerprint_of_the_text_file(prepare, tmp_path):
    columns = pa.Table.from_pylist(ROWS)
    pq.write_table(columns, tmp_path / "a.parquet")
    for name, writer in (("stream.arrow", pa.ipc.new_stream), ("file.arrow", pa.ipc.new_file)):
        with writer(tmp_path / name, columns.schema) as file:
            file.write(columns)
    fingerprints = {
        prepare(tmp_path / name).fingerprint for name in ("a.parquet", "stream.arrow", "file.arrow")
    }
    assert fingerprints == {prepare(ROWS).fingerprint}


@pytest.mark.parametrize("name", ["mixed.jsonl", "mixed.json"])
def test_json_values_become_their_own_text(prepare, name):
    typed = ["1.50", "7", "1e3", "12345678901234567890123", "true", '"x"']
    path = prepare.write(name, "".join(f'{{"prompt": "=", "completion": {it}}}\n' for it in typed))
    expected = [f"=«{it.strip(chr(34))}<|im_end|>»" for it in typed]
    assert prepare.marked(path, prompt_template="raw") == expected


def test_typed_columns_read_as_they_print(prepare, tmp_path):
    columns = {"question": [datetime.date(2024, 1, 2)], "answer": pa.array([0.1], pa.float32())}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert prepare.marked(tmp_path / "a.parquet", prompt_template="raw") == ["2024-01-02«0.1<|im_end|>»"]


def test_a_tool_call_gains_no_keys_from_other_rows(prepare, tmp_path):
    from datasets import Dataset

    rows = [
        {"messages": [user("?"), assistant("", tool_calls=[call(1, **arguments)])], "tools": TOOLS}
        for arguments in ({"city": "Oslo"}, {"zip": "0150"})
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    expected = prepare.marked(rows, chat_template=trl_template("qwen2_5"))
    assert '"arguments": {"zip": "0150"}}' in expected[1]
    for name in ("a.parquet", "saved"):
        assert prepare.marked(tmp_path / name, chat_template=trl_template("qwen2_5")) == expected


def test_a_long_json_array_is_read_across_its_blocks(prepare):
    texts = [f'{number} "\\é' * (number % 50 + 1) for number in range(900)] + ["x" * 200_000]
    path = prepare.write("long.json", json.dumps([{"text": text, "n": [1.5, None, True]} for text in texts]))
    assert prepare.marked(path) == [f"«{text}<|im_end|>»" for text in texts]


@pytest.mark.parametrize(
    ("sample_by", "expected"),
    [("document", ["a\nb\n\nc"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])],
)
def test_text_files(prepare, sample_by, expected):
    path = prepare.write("book.txt", "\ufeffa\r\nb\r\n\r\nc\r\n")
    assert prepare.marked(path, sample_by=sample_by) == [f"«{it}<|im_end|>»" for it in expected]


GOOD = '{"text": "a"}\n'
REFUSED = {
    "comma.csv": ("question,answer\na,b\nc, d,e\n", "line 3: The row has 3 cells"),
    "short.csv": ('question,answer\n"a\nb",c\nd\n', "line 4: The row has 1 cells"),
    "quote.csv": ('question,answer\n"a,b\nc,d\n', "line 2: The row cannot be split"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "line 1: The header .* names a column twice"),
    "joined.csv": ("question,answer\na,b\nquestion,answer\n", "line 3: The row repeats the header"),
    "unknown.csv": ("Title\nfoo;bar\na;b\n", r"(?s)columns \['foo', 'bar'\].*--prompt_column"),
    "header_only.csv": ("question,answer\n", "has no rows"),
    "broken.jsonl": (GOOD + '\n{"text": "b"\n', "line 3: The line is not valid JSON"),
    "broken.json": ('[\n{"text": "a"},\n{"text": oops}\n]', "line 3: This is not valid JSON.*oops"),
    "cut_off.json": ('[{"text": "a"},', "not valid JSON"),
    "key_twice.jsonl": ('{"text": "a", "text": "b"}\n', "line 1: The key 'text' appears twice"),
    "missing.jsonl": (GOOD + '{"txt": "b"}\n', "line 2: The column 'text' is missing"),
    "null.jsonl": ('{"prompt": "a", "completion": NaN}\n', "line 1: The column 'completion' is null"),
    "object.jsonl": ('{"prompt": {"b": 1}, "completion": "a"}\n', "line 1: .* is an object, not text"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}\n', "line 1: .*surrogate"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}\n", "line 1: .*nested more than 64"),
    "deeper.json": ("[" * 100_000, "line 1: .*nested more than 64"),
    "not.jsonl.gz": (GOOD, "cannot be read"),
    "not.parquet": (GOOD, "not a whole Parquet file"),
    "sheet.xlsx": ("PK", "not a whole Excel workbook"),
    "sheet.ods": ("PK", "(?s)not a data file of a known format.*as .xlsx"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_place_and_the_cause(prepare, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message) as refusal:
        prepare(prepare.write(name, content))
    assert name in refusal.value.cause


@pytest.mark.parametrize("name", ["huge.jsonl", "huge.json"])
def test_a_row_past_the_size_limit_is_refused_quickly(prepare, name):
    path = prepare.write(name, [{"text": "x" * (MAX_ROW_CHARACTERS + 1)}])
    started = time.process_time()
    with pytest.raises(InputError, match=r"line 1: .*over the limit"):
        prepare(path)
    assert time.process_time() - started < 3


def test_bad_rows_can_be_dropped_and_are_listed_on_every_start(prepare, caplog):
    content = GOOD + "oops\n" + '{"text": null}\n' + GOOD
    for name in ("first.jsonl", "moved.jsonl"):
        data = prepare(prepare.write(name, content), bad_rows="drop")
        assert (len(data.train), data.summary["bad_rows"]) == (2, 2)
        assert f"{name}, line 2: " in caplog.text
        assert f"{name}, line 3: " in caplog.text
