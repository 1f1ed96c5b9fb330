"""Kill runs with SIGKILL at random moments, and check that each still ends as the unbroken run does.

    python -m benchmarks.random_kills --kills 1000

Each run has one objective, and a disk that either lasts or vanishes.
- On a lasting disk it keeps its layout, has dropout on, and must end bit for bit as the unbroken run.
- A vanishing disk is wiped after each kill. The run has a --remote_dir on a real S3 server, takes another layout
  at each start, and must give the losses of the unbroken run in one process within 1e-5.

A kill comes after a random time, to all ranks or to one; at a random file operation of a save; or in the middle of
a random request to the store. It counts only if it ended a live process. No start may hang, or go on from less
than the newest checkpoint that was whole at the kill.
"""

import argparse
import collections
import functools
import itertools
import random
import re
import shutil
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests import tiny
from tests.ranks import Job, Outcome, as_argv
from tests.remote import runs as remote_runs
from tests.remote.s3 import S3Server, s3_server
from tests.rl.conftest import completions, named, questions
from tests.runtime import faults
from tests.runtime.outcomes import assert_same_run, checkpoints

Layout = tuple[str, int]
Flags = Mapping[str, Any]

LAYOUTS: list[Layout] = [
    ("auto", 1),
    *((name, 2) for name in ("ddp", "fsdp", "fsdp1", "hsdp", "zero1", "zero2", "zero3")),
]
_ROWS = {
    "sft": tiny.sums,
    "dpo": tiny.pairs,
    "kto": tiny.labelled_answers,
    "grpo": questions,
    "reward": tiny.pairs,
    "distill": tiny.sums,
}
# The most for one run: so 1,000 kills reach every objective under every strategy.
_KILLS_ON_A_LASTING_DISK, _KILLS_ON_VANISHING_DISKS = 10, 15
_MAKING_MODELS = threading.Lock()  # They are drawn from torch's one generator.
_NOISE = {"lora_dropout": 0.1}
_MILESTONE = re.compile(r"^(?:Fetching|Loading|Resuming|Saved) ", re.MULTILINE)
_MILESTONES = 6
# So that the kill falls in one of the next two saves, or uploads.
_FILE_OPERATIONS = 30
_WRITE_REQUESTS = 40


@dataclass
class Campaign:
    """Kills runs, and counts what it has done."""

    root: Path
    objectives: Mapping[str, Flags]
    rng: random.Random
    s3: S3Server | None = None
    kills: collections.Counter[str] = field(default_factory=collections.Counter)
    """By where they struck."""
    runs: int = 0
    largest_difference: float = 0.0
    _unbroken: dict[str, Outcome] = field(default_factory=dict)

    def on_lasting_disk(self, objective: str, layout: Layout, kills: int) -> None:
        flags = {**self.objectives[objective], **_NOISE}
        expected = self._run_unbroken(objective, layout, flags)
        outcome = self._run_with_kills(objective, itertools.repeat(layout), flags, kills)
        assert_same_run(outcome, expected)

    def on_vanishing_disk(self, objective: str, layouts: Sequence[Layout], kills: int) -> None:
        assert self.s3
        flags, url = self.objectives[objective], self.s3.new_url()
        expected = self._run_unbroken(objective, LAYOUTS[0], flags)

        def changing() -> Iterator[Layout]:
            layout = None
            while True:
                yield (layout := self.rng.choice([it for it in layouts if it != layout]))

        outcome = self._run_with_kills(objective, changing(), {**flags, "remote_dir": url}, kills)
        remote_runs.assert_same_losses(outcome, expected)
        differences = zip(outcome.column("loss"), expected.column("loss"), strict=True)
        self.largest_difference = max(self.largest_difference, *(abs(a - b) for a, b in differences))
        for name in ("adapter_model.safetensors", "metrics.jsonl", "result.json"):
            assert self.s3.fs.cat_file(f"{url}/{name}") == (outcome.folder / name).read_bytes(), name
        assert outcome.result["steps"] in self.s3.whole_checkpoints(url)
        if objective in ("grpo", "distill"):
            assert completions(outcome.folder) == completions(expected.folder)
        self.s3.fs.rm(url, recursive=True)

    def _run_unbroken(self, objective: str, layout: Layout, flags: Flags) -> Outcome:
        if (name := repr((objective, layout, flags))) not in self._unbroken:
            folder = self.root / f"unbroken-{len(self._unbroken)}"
            self._unbroken[name] = self._start(objective, folder, layout, flags).wait().succeeded()
        return self._unbroken[name]

    def _start(
        self, objective: str, folder: Path, layout: Layout, flags: Flags, before: object = None
    ) -> Job:
        strategy, ranks = layout
        flags = {**flags, "strategy": strategy, "save_steps": 1}
        if self.s3 and "remote_dir" in flags:
            # Most starts are a launcher's restarts. The others wait for the lease to lapse.
            env = {"QLORA_DIST_LAUNCH_ID": "restarted"} if self.rng.random() < 0.8 else {}
            return remote_runs.start(
                self.s3, folder, ranks, command=objective, before=before, env=env, **flags
            )
        return Job([objective, *as_argv(output_dir=folder, **flags)], ranks, before=before, folder=folder)

    def _run_with_kills(self, objective: str, layouts: Iterator[Layout], flags: Flags, kills: int) -> Outcome:
        """Starts the run again and again, until it ends before its kill or has had `kills` of them."""
        self.runs += 1
        folder, url, newest = self.root / f"run-{self.runs}", flags.get("remote_dir"), 0
        for number in itertools.count():
            start = functools.partial(self._start, objective, folder, next(layouts), flags)
            kinds = ["in a save", "of all ranks", "in an upload" if url else "of all ranks", "of one rank"]
            kind = kinds[self.kills.total() % len(kinds)] if number < kills else None
            outcome = self._kill(start, kind) if kind else start().wait()
            was_killed = -signal.SIGKILL in outcome.codes
            assert "Traceback" not in outcome.console, outcome.console
            if resumed := re.search(r"Resuming from \S*checkpoint-(\d+)", outcome.console):
                assert int(resumed[1]) >= newest, outcome.console
            elif not was_killed:
                assert not newest or "has ended already" in outcome.console, outcome.console
            if not (kind and was_killed):
                return outcome
            self.kills[kind] += 1
            if self.s3 and url:
                shutil.rmtree(folder, ignore_errors=True)
            whole = self.s3.whole_checkpoints(url) if self.s3 and url else checkpoints(folder)
            assert max(whole, default=0) >= newest, f"checkpoint-{newest} is lost"
            newest = max(whole, default=0)
        raise AssertionError

    def _kill(self, start: functools.partial[Job], kind: str) -> Outcome:
        if kind == "in a save":
            pattern, skip = (
                r"^(open|os.rename) \S*\.checkpoint-\d+\.partial",
                self.rng.randrange(_FILE_OPERATIONS),
            )
            return start(
                faults.on_rank(0, faults.at_file_operation(pattern, faults.send("SIGKILL"), skip=skip))
            ).wait()
        job = start()
        if self.s3 and kind == "in an upload":
            requests, chosen = itertools.count(), self.rng.randrange(_WRITE_REQUESTS)

            def strike(piece: bytes) -> None:
                if (
                    piece.startswith((b"PUT", b"DELETE"))
                    and b"/leases/" not in piece
                    and next(requests) == chosen
                ):
                    job.kill()

            self.s3.relay.on_upload = strike
            outcome = job.wait()
            self.s3.relay.on_upload = None
            return outcome
        # Until the first milestone the ranks have not met, and only a launcher could end those that wait.
        wanted, first = self.rng.randrange(kind == "of one rank", _MILESTONES), job.processes[0]

        def has_passed(count: int) -> bool:
            return len(_MILESTONE.findall(job.console)) >= count or not first.is_alive()

        # By the run's own progress, so that no machine is too fast or too busy for its kills.
        remote_runs.wait_for(lambda: has_passed(wanted))
        moment = time.monotonic() + self.rng.uniform(0, 0.1 if "\nSaved " in job.console else 1)
        remote_runs.wait_for(lambda: time.monotonic() > moment or has_passed(wanted + 2))
        if first.is_alive():
            (self.rng.choice(job.processes) if kind == "of one rank" else job).kill()
        return job.wait()


def tiny_objectives(root: Path) -> dict[str, Flags]:
    """The flags of a small run of each objective."""
    shared = {
        "base_model": tiny.save_tiny_model(root / "model"),
        "cache_dir": root / "cache",
        "dtype": "float32",
        "global_batch_size": 3,
        "max_steps": 24,
        "eval_steps": 8,
        "learning_rate": 1e-3,
        "report_prompts": 0,
    }
    own: dict[str, Flags] = {
        "sft": {"per_device_batch_size": 1},
        "grpo": {"reward_funcs": named("letters"), "num_generations": 4, "max_completion_length": 6},
        "distill": {
            "teacher_model": tiny.save_tiny_model(root / "teacher", seed=1),
            "lmbda": 0.5,
            "max_completion_length": 6,
        },
    }
    return {
        name: {
            **shared,
            "dataset": tiny.write_jsonl(root / f"{name}.jsonl", make(23)),
            "eval_dataset": tiny.write_jsonl(root / f"{name}-eval.jsonl", make(3, seed=1)),
            **own.get(name, {}),
        }
        for name, make in _ROWS.items()
    }


def run_campaign(plan: Iterator[tuple[Layout, str, str]], kills: int, seed: int) -> Campaign:
    with (
        tempfile.TemporaryDirectory() as name,
        tempfile.TemporaryDirectory() as store,
        s3_server(Path(store)) as s3,
    ):
        with _MAKING_MODELS:
            campaign = Campaign(Path(name), tiny_objectives(Path(name)), random.Random(seed), s3)
        while left := kills - campaign.kills.total():
            layout, objective, disk = next(plan)
            if disk == "lasting":
                campaign.on_lasting_disk(objective, layout, min(left, _KILLS_ON_A_LASTING_DISK))
            else:
                campaign.on_vanishing_disk(objective, LAYOUTS, min(left, _KILLS_ON_VANISHING_DISKS))
            where = f"{layout[0]} on a lasting disk" if disk == "lasting" else "vanishing disks"
            print(
                f"Seed {seed}, {campaign.kills.total()} kills: {objective}, {where}, ended well.", flush=True
            )
    return campaign


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="Runs at a time, each with its own server.")
    parser.add_argument("--objectives", nargs="+", choices=_ROWS, default=list(_ROWS))
    parser.add_argument(
        "--strategies", nargs="+", choices=dict(LAYOUTS), help="Of the runs on a lasting disk."
    )
    given = parser.parse_args()
    layouts = [it for it in LAYOUTS if not given.strategies or it[0] in given.strategies]
    plan = itertools.cycle(itertools.product(layouts, given.objectives, ("lasting", "vanishing")))
    shares = [len(range(job, given.kills, given.jobs)) for job in range(given.jobs)]
    with ThreadPoolExecutor(given.jobs) as pool:
        futures = [
            pool.submit(run_campaign, plan, kills, given.seed + job) for job, kills in enumerate(shares)
        ]
        for future in as_completed(futures):
            if error := future.exception():
                traceback.print_exception(error)  # At once: the other job may go on for an hour.
    campaigns = [future.result() for future in futures]
    kills = sum((it.kills for it in campaigns), collections.Counter[str]())
    print(
        f"{kills.total()} kills: {', '.join(f'{count} {kind}' for kind, count in kills.items())}."
        f" All {sum(it.runs for it in campaigns)} runs ended as the unbroken ones, with nothing lost and no hang."
        f" Over changing layouts, losses differed by at most {max(it.largest_difference for it in campaigns):.1e}."
    )


if __name__ == "__main__":
    main()
