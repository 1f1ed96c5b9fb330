"""Rows inside other things, classes stored as numbers, and rows in a file named as text."""

import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from qlora_dist.config.data import DataSettings
from qlora_dist.data.file_plan import build_read_options
from qlora_dist.data.in_memory import save_in_memory_datasets
from qlora_dist.data.parse.shapes import ColumnHints
from qlora_dist.data.read.files import read_rows
from qlora_dist.errors import InputError

ROWS = [{"question": "q", "answer": "a"}, {"question": "r", "answer": "b"}]
EXPECTED = ["q«a<|im_end|>»", "r«b<|im_end|>»"]
RAW = {"prompt_template": "raw"}


def rows_of(path, **flags):
    options = build_read_options(DataSettings(dataset="-", **flags), ColumnHints())
    return list(read_rows(path, options))


def advised(refusal, flag):
    return [shlex.split(it)[0].rstrip(".,") for it in re.findall(rf"--{flag} (\S+)", refusal.value.fix)]


LAYOUTS = {
    "under a key": {"version": "1.1", "info": {"year": 2024}, "data": ROWS},
    "by id": {"21645374": ROWS[0], "b7": ROWS[1]},
    "by id, under a key": {"version": 2, "items": {"x": ROWS[0], "y": ROWS[1]}},
    "columns as lists": {"question": ["q", "r"], "answer": ["a", "b"]},
    "pandas' default": {"question": {"0": "q", "1": "r"}, "answer": {"0": "a", "1": "b"}},
    "pandas' split": {"columns": ["question", "answer"], "index": [0, 1], "data": [["q", "a"], ["r", "b"]]},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_one_object_gives_the_rows_in_it(prepare, name):
    assert prepare.marked(prepare.write("a.json", json.dumps(LAYOUTS[name])), **RAW) == EXPECTED


def test_one_object_that_is_a_row_stays_one(prepare, tmp_path):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    for row in (
        {"messages": turns, "images": ["a.png", "b.png"]},
        {"question": "q", "answer": [{"text": "a"}]},
    ):
        prepare.write("a.json", json.dumps(row))
        assert [it.values for it in rows_of(tmp_path / "a.json")] == [row]
    prepare.write("a.json", json.dumps({"conversations": [{"messages": turns}] * 2}))
    assert [it.values for it in rows_of(tmp_path / "a.json")] == [{"messages": turns}] * 2


def test_text_around_the_rows_stays_with_each(prepare, tmp_path):
    prepare.write("a.json", json.dumps({"definition": "Name the capital.", "instances": ROWS}))
    assert [it.values for it in rows_of(tmp_path / "a.json")] == [
        {"definition": "Name the capital.", **row} for row in ROWS
    ]
    prepare.write("a.json", json.dumps({"Why is it?": {"answer": "a"}, "7": {"id": 1, "answer": "b"}}))
    assert [it.values for it in rows_of(tmp_path / "a.json")] == [
        {"key": "Why is it?", "answer": "a"},
        {"row_id": "7", "id": 1, "answer": "b"},
    ]


def test_squads_file_gives_the_rows_of_the_hubs_copy(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "qlora_dist.data.read.json_rows.MAX_ROW_CHARACTERS", 100
    )  # The real one is past it too.
    found = [{"text": "Oslo", "answer_start": 0}]
    questions = [
        {"id": "1", "question": "Where?", "answers": found, "is_impossible": False},
        {"id": "2", "question": "When?", "answers": [], "plausible_answers": found, "is_impossible": True},
    ]
    article = {"title": "Norway", "paragraphs": [{"context": "Oslo is.", "qas": questions}]}
    prepare.write("a.json", json.dumps({"data": [article]}))
    prepare.write("a.jsonl", [article])
    around = {"title": "Norway", "context": "Oslo is."}
    for name in ("a.jsonl", "a.json"):
        rows = rows_of(tmp_path / name)
        assert [it.values for it in rows] == [
            {**around, "id": "1", "question": "Where?", "answers": {"text": ["Oslo"], "answer_start": [0]}},
            {**around, "id": "2", "question": "When?", "answers": {"text": [], "answer_start": []}},
        ]
    assert "Oslo is.\n\nWhere?" in prepare.marked(tmp_path / "a.json", bad_rows="drop")[0]
    assert rows[1].number == "data[0], paragraphs[0], qas[1]"


@pytest.mark.parametrize(
    ("name", "content", "paths"),
    [
        ("a.json", {"train": ROWS, "test": ROWS}, ["train", "test"]),
        ("a.json", {"data": [{"id": 1, "sections": [{"pairs": ROWS}]}]}, ["sections.pairs"]),
        ("a.jsonl", {"custom_id": "1", "body": {"pairs": ROWS}}, ["body.pairs"]),
    ],
)
def test_a_nested_file_is_told_the_path_that_reads_it(prepare, name, content, paths):
    path = prepare.write(name, json.dumps(content))
    with pytest.raises(InputError, match="rows are nested") as refusal:
        prepare(path)
    assert advised(refusal, "record_path") == paths
    assert prepare.marked(path, record_path=paths[0], **RAW) == EXPECTED


def test_nested_values_of_unknown_names_can_be_made_columns(prepare, tmp_path):
    pq.write_table(pa.Table.from_pylist([{"translation": {"en": "q", "fr": "a"}}]), tmp_path / "a.parquet")
    with pytest.raises(
        InputError, match="--record_path translation --prompt_column en --completion_column fr"
    ):
        prepare(tmp_path / "a.parquet")
    flags = {"prompt_column": "en", "completion_column": "fr", **RAW}
    assert prepare.marked(tmp_path / "a.parquet", record_path="translation", **flags) == EXPECTED[:1]
    with pytest.raises(InputError, match="names 'translations', and no object"):
        prepare(tmp_path / "a.parquet", record_path="translations", **flags)


def test_rows_that_are_lists_get_numbered_columns(prepare):
    path = prepare.write("a.json", json.dumps({"val": [["v", "w"]], "train": [["q", "a"], ["r", "b"]]}))
    with pytest.raises(InputError, match="--record_path train --prompt_column 'column 1'"):
        prepare(path)
    flags = {"prompt_column": "column 1", "completion_column": "column 2", **RAW}
    assert prepare.marked(path, record_path="train", **flags) == EXPECTED


def test_the_nested_reading_is_offered_beside_those_that_would_leave_it_out(prepare):
    row = {
        "story": "Oslo lies by a fjord in the south.",
        "headline": "On the capital",
        "pairs": [{"query": "Where is it?", "reply": "By a fjord."}],
    }
    with pytest.raises(InputError) as refusal:
        prepare([row])
    assert advised(refusal, "record_path")[0] == "pairs"


def test_a_dialogues_turns_are_not_offered_as_rows(prepare):
    with pytest.raises(InputError, match="--roles a:user,b:assistant") as refusal:
        prepare([{"id": 1, "turns": [{"speaker": "A", "text": "Hi"}, {"speaker": "B", "text": "Yes"}]}])
    assert not advised(refusal, "record_path")


NAMES = ["card_arrival", "lost_card"]
LABELLED = {"prompt_column": "ticket", "completion_column": "label", **RAW}
NAMED = ["q«lost_card<|im_end|>»", "r«card_arrival<|im_end|>»"]
CARD = """---
dataset_info:
  features:
  - {name: ticket, dtype: string}
  - name: label
    dtype: {class_label: {names: {'0': %s, '1': lost_card}}}
---
"""


def test_a_class_is_learned_by_its_name(prepare, tmp_path):
    rows = Dataset.from_dict({"ticket": ["q", "r"], "label": [1, 0]}).cast_column(
        "label", ClassLabel(names=NAMES)
    )
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    prepare.write("hub/train.csv", "ticket,label\nq,1\nr,0\n")
    prepare.write("hub/README.md", CARD % "card_arrival")
    in_memory = save_in_memory_datasets(rows, "dataset", str(tmp_path / "cache"))
    for dataset in (tmp_path / "a.parquet", tmp_path / "saved", tmp_path / "hub", in_memory):
        assert prepare.marked(dataset, **LABELLED) == NAMED
        assert prepare.marked(dataset, **LABELLED, rules=2) == ["q«1<|im_end|>»", "r«0<|im_end|>»"]
    prepare.write("hub/README.md", CARD % "renamed")
    assert "renamed" in prepare.marked(tmp_path / "hub", **LABELLED)[1]


def test_classes_inside_lists_and_objects_and_a_missing_one(tmp_path):
    label = ClassLabel(names=NAMES)
    features = Features(
        {"tags": List(label), "spans": List({"kind": label, "at": Value("int8")}), "class_label": label}
    )
    columns = {"tags": [[0, 1]], "spans": [[{"kind": 1, "at": 0}]], "class_label": [-1]}
    Dataset.from_dict(columns, features).to_parquet(tmp_path / "a.parquet")
    [row] = rows_of(tmp_path / "a.parquet")
    assert row.values == {"tags": NAMES, "spans": [{"kind": "lost_card", "at": 0}], "class_label": None}


@pytest.mark.parametrize(
    "content",
    [
        "".join(json.dumps(row) + "\n" for row in ROWS),
        json.dumps(ROWS, indent=2),
        "Question\tAnswer\nq\ta\nr\tb\n",
        "question;answer\nq;a\nr;b\n",
    ],
)
def test_rows_named_as_text_are_refused_with_both_readings(prepare, content):
    path = prepare.write("rows.txt", content)
    with pytest.raises(InputError, match="named as plain text") as refusal:
        prepare(path)
    as_rows, as_text = advised(refusal, "txt_format")
    assert prepare.marked(path, txt_format=as_rows, **RAW) == EXPECTED
    prose = [f"«{content.rstrip()}<|im_end|>»"]
    assert prepare.marked(path, txt_format=as_text) == prepare.marked(path, rules=2) == prose


@pytest.mark.parametrize("line", ["Go.\tVa !", "i feel fine;joy", "__label__food How long?", "{'text': 'a'}"])
def test_rows_with_no_header_are_not_prose_either(prepare, line):
    with pytest.raises(InputError, match="named as plain text"):
        prepare(prepare.write("rows.txt", f"{line}\n" * 6))


@pytest.mark.parametrize(
    "line", ["You can call, text, or email us.", "\tIndented.", "| question | 2 |", "[1] A note", "x = f(a);"]
)
def test_prose_stays_prose(prepare, line):
    assert len(prepare(prepare.write("a.txt", f"{line}\n" * 6)).train) == 1
