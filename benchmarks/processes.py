"""Start the product on CPU ranks, each a fresh process, and watch their private memory from outside."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.ranks import free_port

_SAMPLE_SECONDS = 0.05
_LEAST_FREE_BYTES = 2**29


def private_bytes(pid: int) -> int:
    """Resident memory that no file backs. The kernel can drop mapped weights and libraries, but not this."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


@dataclass
class Peaks:
    largest_rank: int = 0
    all_ranks: int = 0
    """At one moment."""
    largest_rank_loading: int = 0


def run_command(argv: Sequence[str], ranks: int = 1, is_loaded: Callable[[], bool] = lambda: True) -> Peaks:
    launcher = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "qlora_dist", *argv],
            stdout=sys.stderr,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
            | (launcher | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}),
        )
        for rank in range(ranks)
    ]
    peaks, loaded = Peaks(), False
    try:
        while running := [process for process in processes if process.poll() is None]:
            sizes = [private_bytes(process.pid) for process in running]
            peaks.largest_rank = max(peaks.largest_rank, *sizes)
            peaks.all_ranks = max(peaks.all_ranks, sum(sizes))
            if not (loaded := loaded or is_loaded()):
                peaks.largest_rank_loading = peaks.largest_rank
            if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
                raise MemoryError(f"The machine is out of memory, at {peaks}.")
            time.sleep(_SAMPLE_SECONDS)
    finally:
        for process in processes:
            process.kill()
    if failed := [process.returncode for process in processes if process.returncode]:
        raise subprocess.CalledProcessError(failed[0], argv)
    return peaks


def write_examples(path: Path, count: int, length: int, prompt: int = 0) -> Path:
    """Rows of exactly `length` token ids that share no prefix. All but the first `prompt` are supervised."""
    rows = [[3 + (row + 7 * position) % 256 for position in range(length)] for row in range(count)]
    labelled = (
        {"input_ids": row} | ({"labels": [-100] * prompt + row[prompt:]} if prompt else {}) for row in rows
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in labelled))
    return path
