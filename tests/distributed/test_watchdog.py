"""The deadline and the store, with threads for ranks. test_failure.py has real hangs."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from qlora_dist.distributed import rendezvous, watchdog
from qlora_dist.errors import ExplainedError


def test_the_deadline_runs_only_where_progress_is_expected(monkeypatch):
    exits = []
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(watchdog.os, "_exit", exits.append)
    dog = watchdog.Watchdog(None, 0, 1, deadline=0.01)
    with dog.running(["here"]):
        time.sleep(0.3)
        assert not exits
        with dog.expecting_progress():
            end = time.monotonic() + 60
            while not exits and time.monotonic() < end:
                time.sleep(0.01)
    assert set(exits) == {1}


def test_the_files_in_which_a_rank_waits_exist():
    ours = [name for name in watchdog._COLLECTIVE_CODE if name.startswith("qlora_dist/")]
    assert ours and all((Path(watchdog.__file__).parents[2] / name).is_file() for name in ours)


def test_a_meeting_place_that_is_taken_is_explained(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": taken.getsockname()[1],
            "RANK": 0,
            "WORLD_SIZE": 2,
        }
        for name, value in place.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(ExplainedError, match=r"can't meet at 127\.0\.0\.1:"):
            rendezvous.open_rendezvous_store(0, 2)


def test_restarted_ranks_meet_in_an_empty_corner_of_the_old_store(monkeypatch):
    kept = dist.TCPStore("127.0.0.1", 0, is_master=True)
    monkeypatch.setattr(dist, "rendezvous", lambda _, timeout: iter([(kept.clone(),)]))
    for attempt in (b"first", b"second"):
        with ThreadPoolExecutor(3) as pool:
            stores = list(pool.map(rendezvous.open_rendezvous_store, range(3), [3] * 3))
        assert not stores[1].check(["failure"])
        stores[2].set("failure", attempt)
        assert [store.get("failure") for store in stores] == [attempt] * 3
