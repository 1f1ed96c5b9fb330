"""Kill runs with SIGKILL at random moments, and check that each still ends as the unbroken run does.

    python -m benchmarks.random_kills --kills 50

Two kills in three come from outside, after a random share of the time that the unbroken run took. In the
third, rank 0 kills itself at a random file operation of a save. A kill counts only if it ended a live
process, and as "in a save" only if it left a checkpoint's hidden folder behind.
"""

import argparse
import itertools
import random
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests import tiny
from tests.ranks import Outcome, start_training, train
from tests.runtime import faults
from tests.runtime.outcomes import assert_same_run

LAYOUTS = [("auto", 1), ("fsdp", 2), ("zero3", 2), ("ddp", 2), ("zero2", 2)]
_KILLS_FOR_EACH_RUN = 5
# A save makes about 15, so the kill falls in one of the next two.
_FILE_OPERATIONS = 30


@dataclass
class Tally:
    kills: int = 0
    in_a_save: int = 0
    runs: int = 0


def kill_at_random(
    root: Path, flags: dict[str, Any], layouts: Sequence[tuple[str, int]], *, kills: int, seed: int
) -> Tally:
    rng, tally = random.Random(seed), Tally()
    flags = {**flags, "save_steps": 1}
    unbroken: dict[tuple[str, int], tuple[Outcome, float]] = {}
    for strategy, ranks in itertools.cycle(layouts):
        if tally.kills == kills:
            break
        options = {**flags, "strategy": strategy, "ranks": ranks}
        if (strategy, ranks) not in unbroken:
            job, started = start_training(root / f"unbroken-{strategy}", **options), time.monotonic()
            unbroken[strategy, ranks] = job.wait().succeeded(), time.monotonic() - started
        expected, seconds = unbroken[strategy, ranks]
        folder = root / f"run-{tally.runs}"
        for _ in range(min(_KILLS_FOR_EACH_RUN, kills - tally.kills)):
            leftovers = _unfinished_saves(folder)
            if tally.kills % 3 == 0:
                outcome = _kill_in_a_save(folder, options, rng)
            else:
                outcome = _kill_after(rng.uniform(0, seconds), folder, options)
            if -signal.SIGKILL not in outcome.codes:
                break
            tally.kills += 1
            tally.in_a_save += bool(_unfinished_saves(folder) - leftovers)
        else:
            outcome = train(folder, **options)
        assert_same_run(outcome, expected)
        tally.runs += 1
        print(
            f"{strategy} on {ranks} rank(s) ended as the unbroken run; {tally.kills} kills so far", flush=True
        )
    return tally


def _unfinished_saves(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_ctime_ns) for path in folder.glob(".checkpoint-*.partial")}


def _kill_in_a_save(folder: Path, options: dict[str, Any], rng: random.Random) -> Outcome:
    pattern = r"^(open|os.rename) \S*\.checkpoint-\d+\.partial"
    kill = faults.at_file_operation(pattern, faults.send("SIGKILL"), skip=rng.randrange(_FILE_OPERATIONS))
    return train(folder, **options, before=faults.on_rank(0, kill))


def _kill_after(seconds: float, folder: Path, options: dict[str, Any]) -> Outcome:
    job = start_training(folder, **options)
    job.processes[0].join(seconds)
    if job.processes[0].is_alive():
        job.kill()
    return job.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        flags = {
            "base_model": tiny.save_tiny_model(root / "model"),
            "dataset": tiny.write_jsonl(root / "train.jsonl", tiny.sums(23)),
            "eval_dataset": tiny.write_jsonl(root / "eval.jsonl", tiny.sums(5, seed=1)),
            "cache_dir": root / "cache",
            "dtype": "float32",
            "global_batch_size": 7,
            "per_device_batch_size": 2,
            "max_steps": 10,
            "learning_rate": 3e-3,
            "lora_dropout": 0.1,
            "neftune_noise_alpha": 5,
        }
        tally = kill_at_random(root, flags, LAYOUTS, kills=arguments.kills, seed=arguments.seed)
    print(
        f"{tally.kills} kills, {tally.in_a_save} of them in a save. All {tally.runs} runs ended with"
        " the unbroken run's adapter and metrics, bit for bit."
    )


if __name__ == "__main__":
    main()
