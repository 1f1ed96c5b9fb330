"""The format in a store: the stored one opens, an index can lead nowhere else, and pruning spares what it must."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from qlora_dist.errors import InputError
from qlora_dist.remote.snapshots import Catalog, Snapshot, StoredFile, marker_for
from qlora_dist.remote.store import Store
from qlora_dist.runtime.launch import StopListener
from tests.checkpoint.test_migrate import FORMAT_1, FORMAT_2
from tests.ranks import train

# The first of its format: the run in format_2, killed after its third update. Never write it again.
STORED = Path(__file__).with_name("format_1")
JOB, NEXT_JOB = "000001-0000aaaa", "000002-0000bbbb"


@pytest.fixture
def store(tmp_path):
    return Store(f"file://{tmp_path}/run")


def put(store, job, number, step, *, lineage=JOB, result=None, is_whole=True, shared=None):
    name = f"{job}-{number:06d}"
    files = {f"checkpoint-{step}/weights": StoredFile(name, "0" * 64, 1), **(shared or {})}
    snapshot = Snapshot(
        name=name,
        lineage=lineage,
        launch_id="",
        step=step,
        checkpoint=f"checkpoint-{step}",
        result_digest=result,
        files=files,
    )
    store.write(snapshot.index_key, snapshot.index())
    for file in files:
        store.write(snapshot.key_of(file), b"x")
    if is_whole:
        store.write(snapshot.marker_key, marker_for(snapshot.index()))
    return snapshot


@pytest.mark.slow
def test_the_stored_remote_dir_resumes_as_its_own_release_ran_it(tmp_path):
    shutil.copytree(STORED, tmp_path / "store")
    files = {
        "base_model": FORMAT_1 / "model",
        "dataset": FORMAT_1 / "train.jsonl",
        "cache_dir": tmp_path / "cache",
    }
    ended = train(
        tmp_path / "run", config=FORMAT_2 / "settings.yaml", remote_dir=f"file://{tmp_path}/store", **files
    )
    assert "Fetching checkpoint-3" in ended.succeeded().console
    for name, expected in json.loads((FORMAT_2 / "unbroken.json").read_text()).items():
        assert ended.column(name) == pytest.approx(expected, abs=1e-4)


def test_pruning_spares_results_shared_files_other_lineages_and_a_users_files(store):
    other = put(store, "000000-00001111", 1, 9, lineage="000000-00001111")
    best = {"best/weights": StoredFile(f"{JOB}-000001", "1" * 64, 1)}
    old = put(store, JOB, 1, 1, shared=best)
    ended = put(store, JOB, 2, 2, result="a", shared=best)
    put(store, NEXT_JOB, 1, 3)
    newest = put(store, NEXT_JOB, 2, 4)
    put(store, NEXT_JOB, 3, 5, is_whole=False)
    store.write(notes := f"snapshots/{old.name}/checkpoint-1/notes.txt", b"mine")

    Catalog.read(store).prune(store, JOB, keep=1)
    kept = [newest, ended, other]
    assert Catalog.read(store) == Catalog(kept, [], [])
    expected = {key for it in kept for key in (it.index_key, it.marker_key, *map(it.key_of, it.files))}
    assert set(store.find("**")) == {notes, *expected}


def test_a_replaced_job_that_goes_on_writing_is_not_the_newest(store):
    successor = put(store, NEXT_JOB, 1, 3)
    put(store, JOB, 7, 8)
    assert Catalog.read(store).current[0] == successor


@pytest.mark.parametrize(
    ("name", "holder"), [("../outside", f"{JOB}-000001"), ("/absolute", f"{JOB}-000001"), ("a", "..")]
)
def test_an_index_that_leads_elsewhere_is_not_followed(store, name, holder):
    snapshot = dataclasses.replace(put(store, JOB, 1, 1), files={name: StoredFile(holder, "0" * 64, 1)})
    store.write(snapshot.index_key, snapshot.index())
    store.write(snapshot.marker_key, marker_for(snapshot.index()))
    assert Catalog.read(store) == Catalog([], [], [snapshot.name])


def test_a_newer_format_is_refused(store):
    store.write(put(store, JOB, 1, 1).index_key, b'{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        Catalog.read(store)


def test_a_time_limit_leaves_room_for_the_upload(tmp_path):
    listener = StopListener()
    listener.watch(tmp_path, 3600)
    assert listener.local_reason(after_saving=60) is None
    assert listener.local_reason(after_saving=3590) == "time_limit"
