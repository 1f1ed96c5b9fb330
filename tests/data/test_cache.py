import datetime
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from qlora_dist.data import tokenize
from qlora_dist.data.cache import find_or_build_cache
from qlora_dist.data.tokenize import map_in_workers
from qlora_dist.errors import ExplainedError, InputError
from tests.tiny import sums

ROWS = sums(5)


def entries(prepare):
    return [path for path in (prepare.folder / "cache").iterdir() if path.is_dir()]


def test_another_path_or_day_reuses_the_entry(prepare, monkeypatch):
    first = prepare(ROWS)
    monkeypatch.delattr(tokenize.TokenCacheBuilder, "write")
    second = prepare(prepare.write("copy.jsonl", ROWS), date=datetime.date(2040, 1, 1))
    assert (second.fingerprint, prepare.show(second.train)) == (first.fingerprint, prepare.show(first.train))


def test_an_edit_that_keeps_size_and_time_is_noticed(prepare):
    path = prepare.write("a.jsonl", [{"text": "old"}])
    before, stat = prepare(path), os.stat(path)  # noqa: PTH116
    prepare.write("a.jsonl", [{"text": "new"}])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = prepare(path)
    assert prepare.show(after.train) == ["«new<|im_end|>»"]
    assert after.fingerprint != before.fingerprint


def test_whatever_changes_the_tokens_changes_the_entry(prepare):
    template = prepare.write("t.jinja", prepare.tokenizer.chat_template + "{{ mark }}")
    variants = [
        {},
        {"completion_only": False},
        {"system_prompt": "s"},
        {"prompt_template": "raw"},
        {"max_length": 45, "overlong": "truncate"},
        {"max_length": 45, "overlong": "split"},
        {"eval_fraction": 0.2},
        {"chat_template": template, "chat_template_kwargs": {"mark": "1"}},
        {"chat_template": template, "chat_template_kwargs": {"mark": "2"}},
    ]
    fingerprints = {prepare(ROWS, **flags).fingerprint for flags in variants}
    prepare.write("t.jinja", prepare.tokenizer.chat_template + "{{ mark }}!")
    fingerprints.add(prepare(ROWS, **variants[-1]).fingerprint)
    prepare.tokenizer.add_tokens(["Add"])
    fingerprints.add(prepare(ROWS).fingerprint)
    assert len(fingerprints) == len(variants) + 2


def test_a_file_that_changes_while_it_is_read_is_not_cached(prepare, monkeypatch):
    write = tokenize.TokenCacheBuilder.write

    def edit_then_write(self, folder):
        prepare.write("rows.jsonl", sums(6))
        write(self, folder)

    monkeypatch.setattr(tokenize.TokenCacheBuilder, "write", edit_then_write)
    with pytest.raises(InputError, match="changed while it was being read"):
        prepare(ROWS)
    assert entries(prepare) == []


HOLDER = """
import pathlib, sys
from qlora_dist.data.cache import find_or_build_cache
def build(folder):
    (folder / "half").touch()
    print("building", flush=True)
    sys.stdin.read()
find_or_build_cache(pathlib.Path(sys.argv[1]), "key", build)
"""


@pytest.mark.parametrize(("killed", "expected"), [(True, "whole"), (False, "half")])
def test_a_waiter_takes_the_builders_entry_or_takes_over_when_it_is_killed(tmp_path, killed, expected):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        ThreadPoolExecutor() as threads,
        subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder,
    ):
        assert holder.stdout.readline() == b"building\n"
        waiter = threads.submit(
            find_or_build_cache, tmp_path, "key", lambda folder: (folder / "whole").touch()
        )
        with pytest.raises(TimeoutError):
            waiter.result(0.3)
        if killed:
            holder.kill()
    assert {path.name for path in waiter.result().iterdir()} == {expected, "checksums.json"}
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["key"]


DAMAGES = {
    "zeroed tail": lambda content: content[:-12] + bytes(12),
    "cut": lambda content: content[:-4],
    "emptied": lambda content: b"",
    "flipped bit": lambda content: content[:20] + bytes([content[20] ^ 1]) + content[21:],
    "longer": lambda content: content + b"x",
    "missing": None,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_file_is_said_and_repaired_and_nothing_else_is_touched(prepare, caplog, damage):
    prepare(ROWS, eval_fraction=0.2)
    (entry,) = entries(prepare)
    (entry / "notes.txt").write_text("mine")
    whole = {path: path.read_bytes() for path in entry.iterdir()}
    assert len(whole) == 7
    for path in whole.keys() - {entry / "notes.txt"}:
        inodes = {other: other.stat().st_ino for other in whole if other != path}
        path.unlink()
        if DAMAGES[damage]:
            path.write_bytes(DAMAGES[damage](whole[path]))
        caplog.clear()
        prepare(ROWS, eval_fraction=0.2)
        assert f"is damaged ({path.name}), and is rebuilt" in caplog.text
        assert {it: it.read_bytes() for it in entry.iterdir()} == whole
        assert {other: other.stat().st_ino for other in inodes} == inodes


def test_the_files_of_another_entry_are_not_trusted(tmp_path):
    find_or_build_cache(tmp_path, "one", lambda folder: (folder / "ids").write_text("1")).rename(
        tmp_path / "two"
    )
    assert (
        find_or_build_cache(tmp_path, "two", lambda it: (it / "ids").write_text("2")) / "ids"
    ).read_text() == "2"


REPAIRER = """
import os, pathlib, sys, types
from qlora_dist.data import cache as entries
root, node = pathlib.Path(sys.argv[1]), sys.argv[2]
# As on a shared disk that locks only within a node.
os.uname = lambda: types.SimpleNamespace(nodename=node)
lock = entries.FileLock
entries.FileLock = lambda path: lock(f"{path}.{node}")
def build(folder):
    (folder / "ids").write_text("whole")
    print("built")
print("ready", flush=True)
sys.stdin.read()
print((entries.find_or_build_cache(root, "key", build) / "ids").read_text())
"""


@pytest.mark.slow
def test_ranks_on_two_nodes_repair_one_entry_at_once(tmp_path):
    (find_or_build_cache(tmp_path, "key", lambda it: (it / "ids").write_text("whole")) / "ids").write_text(
        "who"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", REPAIRER, tmp_path, node], **pipes) for node in "aabb"]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 4
    for rank in ranks:
        rank.stdin.close()
    printed = []
    for rank in ranks:
        with rank:
            printed.append(rank.stdout.read().split())
    assert [words[-1] for words in printed] == ["whole"] * 4
    assert sum("built" in words for words in printed) in (1, 2)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["key"]


def test_an_unwritable_cache_is_explained(prepare):
    with pytest.raises(InputError, match="--cache_dir"):
        prepare(ROWS, cache_dir=prepare.write("a_file", ""))


@pytest.mark.slow
def test_workers_give_what_one_process_gives(prepare, tmp_path, monkeypatch):
    rows = sums(300)
    rows[123] = {"prompt": "no answer"}
    alone = prepare(rows, bad_rows="drop", eval_fraction=0.1)
    monkeypatch.setattr(tokenize, "worker_count", lambda size: 2)
    monkeypatch.setattr(tokenize, "_CHUNK_ROWS", 17)
    shared = prepare(rows, bad_rows="drop", eval_fraction=0.1, cache_dir=str(tmp_path / "other"))
    assert (shared.fingerprint, shared.summary) == (alone.fingerprint, alone.summary)
    assert prepare.show(shared.train) == prepare.show(alone.train)


@pytest.mark.slow
def test_a_killed_worker_is_explained():
    with pytest.raises(ExplainedError, match="worker ended"):
        list(map_in_workers(signal.raise_signal, [signal.SIGKILL], 2))


UNGUARDED_SCRIPT = """
import sys
from qlora_dist.data.tokenize import map_in_workers
results = map_in_workers(abs, range(-9, 0), 2)
print(next(results), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_workers_do_not_run_the_users_script_and_end_when_it_is_killed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"9\n"
        assert len(psutil.Process(parent.pid).children()) >= 2
        parent.kill()
        assert parent.stdout.read() == b""  # the pipe closes once every worker has ended
