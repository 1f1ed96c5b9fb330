import fnmatch
import json
import shutil
from collections import Counter

import pytest

from qlora_dist.config.data import DataSettings
from qlora_dist.errors import InputError


def texts(prefix, count):
    return [{"text": f"{prefix}{number}"} for number in range(count)]


def names(prepare, store):
    return [text.strip("«»").removesuffix("<|im_end|>") for text in prepare.show(store)]


def test_a_folder_holds_out_its_test_files_and_a_glob_takes_what_it_matches(prepare, tmp_path):
    for name, prefix in (("train-0.jsonl", "a"), ("train-1.jsonl", "b"), ("my_test.jsonl", "t")):
        prepare.write(f"set/{name}", texts(prefix, 1))
    prepare.write("set/README.md", "About the data")
    data = prepare(tmp_path / "set")
    assert (names(prepare, data.train), names(prepare, data.eval)) == (["a0", "b0"], ["t0"])
    assert names(prepare, prepare(tmp_path / "set/*.jsonl").train) == ["t0", "a0", "b0"]
    assert prepare({"path": str(tmp_path / "set"), "split": "test"}).eval is None
    assert prepare(tmp_path / "set", eval_fraction=0).eval is None

    prepare.write("set/extra.jsonl", texts("x", 1))
    with pytest.raises(InputError, match=r"unclear whether .*extra\.jsonl"):
        prepare(tmp_path / "set")


def test_no_data_file_is_skipped_by_its_name_and_each_skipped_file_is_named(prepare, tmp_path, caplog):
    caplog.set_level("INFO", "qlora_dist")
    data_files = ["_more", "changelog", "faq", "license_questions", "notices", "readme_answers/all", "state"]
    for name in data_files:
        prepare.write(f"set/{name}.json", texts(name, 1))
    skipped = ["README.md", "notices.txt", ".old.jsonl", "faq.xlsx", "faq.docx", "blood_test.jsonl"]
    for name in skipped:
        prepare.write(f"set/{name}", texts("skipped", 1))
    data = prepare(tmp_path / "set", eval_fraction=0)
    assert names(prepare, data.train) == [f"{name}0" for name in data_files]
    assert all(repr(name) in caplog.text for name in skipped)


def test_among_text_files_only_a_plain_readme_or_licence_is_a_note(prepare, tmp_path, caplog):
    caplog.set_level("INFO", "qlora_dist")
    for name in ("LICENSE.txt", "README.md", "guide.md", "license-plates.txt", "notices.txt"):
        prepare.write(f"set/{name}", name)
    assert names(prepare, prepare(tmp_path / "set").train) == [
        "guide.md",
        "license-plates.txt",
        "notices.txt",
    ]
    assert "['LICENSE.txt', 'README.md']" in caplog.text


@pytest.mark.parametrize(("read", "other"), [("chats.jsonl", "faq.xlsx"), ("guide.txt", "manual.pdf")])
def test_data_that_a_folder_would_leave_out_is_refused(prepare, tmp_path, read, other):
    prepare.write(f"set/{read}", texts("a", 1) if read.endswith("l") else "a0")
    prepare.write(f"set/{other}", "unread")
    with pytest.raises(InputError, match=f"{other} looks like data") as refusal:
        prepare(tmp_path / "set")
    named = json.loads(refusal.value.fix.split("'")[1])
    for data in (prepare(named), prepare(tmp_path / "set", rules=2)):
        assert names(prepare, data.train) == ["a0"]


def test_a_run_inside_the_folder_is_not_data(prepare, tmp_path):
    for name in ("faq.jsonl", "output/qlora_dist.json", "output/checkpoint-2/metrics.jsonl"):
        prepare.write(f"set/{name}", texts(name[:3], 1))
    assert names(prepare, prepare(tmp_path / "set").train) == ["faq0"]


def test_save_to_disk_folders(prepare, tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {"train": Dataset.from_list(texts("a", 4)), "test": Dataset.from_list(texts("t", 1))}
    DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    for data in (
        prepare(tmp_path / "saved"),
        prepare(tmp_path / "saved/train", eval_dataset=str(tmp_path / "saved/test")),
    ):
        assert (names(prepare, data.train), names(prepare, data.eval)) == (["a0", "a1", "a2", "a3"], ["t0"])


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/learn-*}
  - {split: test, path: main/exam/**}
- config_name: other
  data_files: other/*.csv
---
"""


def test_a_hub_name_fetches_only_its_subset_and_keeps_values_as_typed(prepare, tmp_path, monkeypatch):
    prepare.write("hub/README.md", CARD)
    prepare.write("hub/main/learn-0.csv", "text\n007\n1.50\nNA\n")
    prepare.write("hub/main/exam/0.csv", "text\n008\n")
    prepare.write("hub/other/big.csv", "text\nunwanted\n")
    snapshot = tmp_path / "snapshot"

    def snapshot_download(repository, repo_type, allow_patterns):
        if (repository, repo_type) != ("someone/codes", "dataset"):
            raise FileNotFoundError(repository)
        for path in (tmp_path / "hub").rglob("*.*"):
            name = str(path.relative_to(tmp_path / "hub"))
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    data = prepare({"path": "someone/codes", "name": "main", "split": "train[:2]"})
    assert (names(prepare, data.train), names(prepare, data.eval)) == (["007", "1.50"], ["008"])
    assert not (snapshot / "other").exists()
    data = prepare({"path": "someone/codes", "data_files": ["other/*.csv", "main/exam/0.csv"]})
    assert (names(prepare, data.train), data.eval) == (["unwanted", "008"], None)
    for place in ("someone/codes", str(tmp_path / "hub")):
        for pattern in ("typo.csv", "../hub/other/big.csv"):
            with pytest.raises(InputError, match="no data file that matches"):
                prepare({"path": place, "data_files": ["other/big.csv", pattern]})
    with pytest.raises(InputError, match=r"subsets \['main', 'other'\]"):
        prepare("someone/codes")
    with pytest.raises(InputError, match="the hub did not give"):
        prepare("someone/typo")
    with pytest.raises(InputError, match="No file or folder matches"):
        prepare("someone/typo.jsonl")


@pytest.mark.parametrize(
    ("split", "expected"),
    [("train[:2]", [0, 1]), ("train[8:]", [8, 9]), ("train[-1:]", [9]), ("train[20%:40%]", [2, 3])],
)
def test_slices(prepare, split, expected):
    data = prepare({"path": prepare.write("a.jsonl", texts("", 10)), "split": split})
    assert names(prepare, data.train) == [str(number) for number in expected]


def test_a_mix_follows_weights_and_limits(prepare):
    paths = {prefix: prepare.write(f"{prefix}.jsonl", texts(prefix, 10)) for prefix in "abc"}
    mix = [
        {"path": paths["a"], "weight": 2.5},
        {"path": paths["b"], "limit": 3},
        {"path": paths["c"], "weight": 0.4},
    ]
    data = prepare(mix)
    seen = Counter(names(prepare, data.train))
    assert sorted(count for name, count in seen.items() if name[0] == "a") == [2] * 5 + [3] * 5
    assert [name for name in seen if name[0] == "b"] == ["b0", "b1", "b2"]
    assert [count for name, count in seen.items() if name[0] == "c"] == [1] * 4
    assert data.summary["duplicates"] == 0


def test_a_held_out_row_is_neither_repeated_nor_split_into_training(prepare):
    path = prepare.write("a.jsonl", [{"text": letter * 7} for letter in "abcdefghij"])
    data = prepare({"path": path, "weight": 3}, eval_fraction=0.2, max_length=4)
    trained, held = ({name[0] for name in names(prepare, store)} for store in (data.train, data.eval))
    assert (len(trained), len(held), len(trained | held)) == (8, 2, 10)
    assert (len(data.train), len(data.eval)) == (8 * 2 * 3, 2 * 2)
    assert held == {name[0] for name in names(prepare, prepare(path, eval_fraction=0.2).eval)}


def test_duplicates_overlap_and_nothing_held_out_are_reported(prepare, caplog):
    rows = texts("a", 3) + texts("a", 1)
    assert prepare(rows).summary["duplicates"] == 1
    assert "Nothing is held out" in caplog.text
    prepare(rows, eval_dataset=prepare.write("held.jsonl", texts("a", 2) + texts("b", 1)))
    assert "2 of 3 held-out examples have a prompt that is also in the training data" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": {"path": "a", "wieght": 2}}, "wieght"),
        ({"dataset": {"path": "a", "weight": 0}}, "`weight` is 0"),
        ({"dataset": {"path": "a", "limit": 1.5}}, "`limit` is 1.5"),
        ({"dataset": []}, "empty list"),
        ({"eval_dataset": "b", "eval_fraction": 0.1}, "both given"),
        ({"encoding": "klingon"}, "no text encoding"),
        ({"prompt_template": "alpacca"}, "no known name"),
        ({"prompt_template": "{a} }"}, "not a valid format string"),
        ({"instruction_template": "[INST]"}, "--response_template"),
    ],
)
def test_bad_settings_are_refused_when_made(flags, message):
    with pytest.raises(InputError, match=message):
        DataSettings(**{"dataset": "a", **flags})
