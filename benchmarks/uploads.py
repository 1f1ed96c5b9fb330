"""What --remote_dir costs training, with a checkpoint each minute and a real S3 server behind a slow link.

    python -m benchmarks.uploads --minutes 4

Training and its upload threads share one core, so all that they compute is lost to it. The server has the other.
All updates do the same work, and those during which no upload ran are the baseline.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from benchmarks.processes import write_examples
from tests.remote.s3 import s3_server

# A heartbeat or a log is smaller, so both kinds of update have those alike.
_UPLOAD_PIECE_BYTES = 2**15


@dataclass(frozen=True)
class Update:
    start: float
    end: float
    other_threads: float
    """The CPU seconds of all threads but the trainer's, so far."""


def train(flags: dict[str, object], environment: dict[str, str], core: int, minutes: float) -> list[Update]:
    os.sched_setaffinity(0, {core})
    os.environ.update(environment, OMP_NUM_THREADS="1")
    from transformers import TrainerCallback

    from qlora_dist import finetune

    updates: list[Update] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            self.start = time.time()

        def on_step_end(self, *given: object, **_: object) -> None:
            updates.append(Update(self.start, time.time(), time.process_time() - time.thread_time()))
            given[2].should_training_stop = time.time() - updates[0].start > 60 * minutes

    finetune(**flags, callbacks=[Clock()])
    return updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--base_model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument(
        "--lora_r", type=int, default=128, help="128 gives checkpoints as large as an 8B model's."
    )
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--megabytes_per_second", type=float, default=20)
    arguments = parser.parse_args()
    trainer_core, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    with (
        tempfile.TemporaryDirectory() as name,
        s3_server(Path(name)) as s3,
        get_context("spawn").Pool(1) as pool,
    ):
        pieces: list[tuple[float, int]] = []
        s3.relay.bytes_per_second = 1e6 * arguments.megabytes_per_second
        s3.relay.on_upload = lambda piece: pieces.append((time.time(), len(piece)))
        flags = {
            "base_model": arguments.base_model,
            "lora_r": arguments.lora_r,
            "dataset": str(write_examples(Path(name, "rows.jsonl"), 4096, 64)),
            "global_batch_size": 1,
            "dtype": "float32",
            "save_minutes": 1,
            "output_dir": f"{name}/run",
            "cache_dir": f"{name}/cache",
            "remote_dir": s3.new_url(),
        }
        # The last half minute lets the last timed checkpoint go up.
        _, *updates = pool.apply(train, (flags, s3.env, trainer_core, arguments.minutes + 0.6))
        size = sum(it.stat().st_size for it in next(Path(name, "run").glob("checkpoint-*")).iterdir())
    busy = [at for at, length in pieces if length >= _UPLOAD_PIECE_BYTES]
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for it in updates:
        seconds[any(it.start - 1 <= at <= it.end + 1 for at in busy)].append(it.end - it.start)
    quiet, whole = statistics.fmean(seconds[False]), updates[-1].end - updates[0].start
    lost = sum(seconds[True]) - quiet * len(seconds[True])
    saves = sum(after.start - before.end > 0.2 for before, after in itertools.pairwise(updates))
    print(f"{saves} checkpoints of {size / 1e6:.0f} MB in {whole:.0f} s.")
    print(f"{len(seconds[False])} updates with no upload took {quiet:.3f} s each,")
    print(f"and {len(seconds[True])} beside one {statistics.fmean(seconds[True]):.3f} s.")
    print(f"Uploading cost {lost / (60 * saves):.1%} of each minute by the clock,", end=" ")
    print(
        f"and its threads {(updates[-1].other_threads - updates[0].other_threads) / (60 * saves):.1%} of the core."
    )


if __name__ == "__main__":
    main()
