"""SmolVLM-256M on the markers of recipes/smolvlm_pictures.yaml, each job in a fresh process.

speed: three epochs, beside TRL. judge: plain transformers scores a run's merge. prepare: memory for ten times the rows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from examples.markers import write_split


def measure(kind: str, **job: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        asked = json.dumps({"kind": kind, "folder": folder, **job}, default=str)
        subprocess.run([sys.executable, "-m", "benchmarks.images.jobs", asked], stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "measured.json").read_text())


def compare_speed(folder: Path, flags: argparse.Namespace) -> None:
    write_split(folder, "train", flags.images or 36)
    job = {"rows": folder / "train.jsonl", "dtype": flags.dtype}
    ours = measure("ours", **job)
    print("| | seconds | over ours | peak MiB |\n| --- | --- | --- | --- |")
    print(f"| qlora-dist | {ours['seconds']:.0f} | 1 | {ours['peak_mib']:,.0f} |", flush=True)
    for size in flags.micro_batches:
        trl = measure("trl", **job, epochs=3, micro_batch=size)
        if trl["updates"] != ours["updates"]:
            sys.exit(f"TRL took {trl['updates']} updates, and we {ours['updates']}.")
        figures = f"{trl['seconds']:.0f} | {trl['seconds'] / ours['seconds']:.2f} | {trl['peak_mib']:,.0f}"
        print(f"| TRL, micro-batch {size} | {figures} |", flush=True)


def judge_merge(folder: Path, flags: argparse.Namespace) -> None:
    write_split(folder, "test", flags.images or 24)
    plain = measure("judge", rows=folder / "test.jsonl", model=flags.run / "merged")
    lines = (flags.run / "predictions.jsonl").read_text().splitlines()
    same = sum(
        json.loads(line)["answer_after"].strip() == it
        for line, it in zip(lines, plain["answers"], strict=True)
    )
    print(
        f"Exact match by plain transformers: {plain['exact_match']:.3f}, and {plain['blind']:.3f} on a white page."
    )
    print(f"{same} of {len(lines)} answers are the run's own.")


def grow_rows(folder: Path, flags: argparse.Namespace) -> None:
    for count in (flags.images or 2000, 10 * (flags.images or 2000)):
        write_split(folder, "train", count)
        found = measure("prepare", rows=folder / "train.jsonl")
        print(f"{count:,} images: {found['seconds']:.0f} s, {found['peak_mib']:,.0f} MiB", flush=True)


def main() -> None:
    jobs = {"speed": compare_speed, "judge": judge_merge, "prepare": grow_rows}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--images", type=int)
    parser.add_argument("--run", type=Path, default="output", help="for judge: the recipe's output_dir")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument(
        "--micro_batches", nargs="+", type=int, default=[1, 4], help="TRL's, to find its best"
    )
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        jobs[flags.job](Path(folder), flags)


if __name__ == "__main__":
    main()
