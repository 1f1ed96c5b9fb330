"""A failure on one rank ends the whole job with one message that names the rank, the host and the cause."""

import contextlib
import resource
import signal
import socket
import subprocess

import pytest

from qlora_dist.checkpoint.format import find_checkpoint_damage
from tests import reference as plain
from tests.ranks import start_training, train
from tests.runtime import faults
from tests.runtime.outcomes import assert_fails_with, checkpoints, contents
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

HOST = socket.gethostname()


def strike(rank, action):
    return faults.on_rank(rank, faults.in_update(2, action, micro_batch=1))


def test_an_error_is_printed_once_with_its_rank_and_stack(base, tmp_path):
    outcome = train(tmp_path, 3, **base, before=strike(1, faults.throw(ValueError("a loose cable"))))
    assert_fails_with(outcome, 1, f"rank 1 on {HOST} failed: ValueError: a loose cable", traceback=True)
    assert "a loose cable" in (tmp_path / "logs" / "rank-0.log").read_text()


def test_out_of_memory_says_which_settings_to_change(base, tmp_path):
    outcome = train(tmp_path, 2, **base, before=strike(1, faults.allocate_too_much()))
    assert_fails_with(outcome, 1, f"rank 1 on {HOST} ran out of memory", "--gradient_checkpointing true")


def test_data_that_one_node_lacks_is_bad_input_on_all(base, tmp_path):
    outcome = train(tmp_path, 2, **base, nodes=[[], ["--dataset", tmp_path / "absent.jsonl"]])
    assert_fails_with(outcome, 2, f"rank 1 on {HOST}: ", "absent.jsonl")


@pytest.mark.parametrize("rank", sweep([0, 1], usual=[0]))
def test_a_killed_rank_is_named(base, tmp_path, rank):
    outcome = train(tmp_path, 2, **base, before=strike(rank, faults.send("SIGKILL")))
    assert outcome.codes[rank] == -signal.SIGKILL
    assert_fails_with(outcome, 1, f"rank {rank} on {HOST}", "ended without a word")


@pytest.mark.parametrize("ranks", sweep([1, 2], usual=[1]))
def test_a_hung_rank_is_named_with_its_stack(base, tmp_path, ranks):
    hung = ranks - 1
    outcome = train(
        tmp_path,
        ranks,
        **base,
        before=strike(hung, faults.together(faults.shorten_deadline(), faults.hang())),
    )
    assert_fails_with(outcome, 1, f"rank {hung} on {HOST} is hung at:", "in hang\n", "--hang_minutes")
    assert outcome.console.count("is hung") == 1


@pytest.mark.exhaustive
def test_a_frozen_first_rank_is_named_though_it_holds_the_store(base, tmp_path):
    impatient = faults.assign("qlora_dist.distributed.watchdog", "_STORE_SECONDS", 1)
    freeze = faults.together(
        impatient, strike(0, faults.send("SIGSTOP")), strike(1, faults.shorten_deadline())
    )
    job = start_training(tmp_path, 2, **base, before=freeze)
    job.processes[1].join(240)
    job.kill()
    assert_fails_with(job.wait(), 1, f"rank 0 on {HOST} is hung: its process is frozen")


def test_a_second_job_is_refused_until_the_first_is_killed(base, tmp_path):
    first = start_training(tmp_path, **base, before=faults.in_update(5, faults.hang()))
    try:
        while not (tmp_path / "checkpoint-4").exists():
            first.processes[0].join(0.05)
            assert first.processes[0].is_alive()
        before = contents(tmp_path)
        impatient = faults.assign("qlora_dist.checkpoint.folder", "_LOCK_WAIT_SECONDS", 0)
        second = train(tmp_path, 2, **base, resume="never", before=impatient)
        assert_fails_with(second, 2, "Another job is writing to")
        assert contents(tmp_path) == before
    finally:
        first.kill()
        first.wait()
    assert "checkpoint-4, saved by" in train(tmp_path, **base).succeeded().console


@faults.deferred
def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_shard_that_one_rank_cannot_write_leaves_the_last_checkpoint_whole(base, tmp_path):
    flags = {**base, "lora_r": 0, "save_steps": 1, "save_total_limit": 1}
    outcome = train(tmp_path, 2, **flags, before=strike(1, limit_file_size(100_000)))
    assert_fails_with(outcome, 1, "Can't write", f"checkpoint-2: File too large (rank 1 on {HOST})")
    assert checkpoints(tmp_path) == [1]
    assert find_checkpoint_damage(tmp_path / "checkpoint-1") is None
    assert not list(tmp_path.glob(".*.partial"))


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@faults.deferred
def fill_disk(path):
    with contextlib.suppress(OSError):
        path.write_bytes(bytes(2**22))


def test_a_full_disk_is_one_clear_error_and_the_run_goes_on_once_there_is_room(base, small_disk):
    flags, ballast = {**base, "save_steps": 1, "save_total_limit": 1}, small_disk / "ballast"
    outcome = train(small_disk, **flags, before=faults.in_update(3, fill_disk(ballast)))
    assert_fails_with(outcome, 1, "checkpoint-3: No space left on device", "Free some space")
    assert checkpoints(small_disk) == [2]
    ballast.unlink()
    in_the_export = faults.at_file_operation(r"open .*final.partial/tokenizer_config", fill_disk(ballast))
    assert_fails_with(train(small_disk, **flags, before=in_the_export), 1, "the disk is full")
    ballast.unlink()
    finished = train(small_disk, **flags).succeeded()
    plain.train_plainly(flags).check(finished)
    # The report alone is larger than this disk.
    assert "There is no report" in finished.console and not list(small_disk.glob("*report*"))
