"""`qlora-dist plan` against the measured peak of real runs on CPU ranks.

    python -m benchmarks.plan_accuracy [--forked] [RUN_NUMBER ...]

The peak is the largest `peak_memory_bytes` in result.json. It prints a Markdown table, row by row.

Three runs are no independent checks: the terms for the fragmentation of glibc's heap and for ZeRO-3's release
of a frozen embedding were fitted to the two thin models and to the one under zero3.
"""

import argparse
import contextlib
import io
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.processes import run_command, write_examples
from benchmarks.random_model import write_random_model
from qlora_dist import cli
from tests.ranks import Job, as_argv


@dataclass(frozen=True)
class Run:
    shape: str
    blocks: int
    length: int
    ranks: int
    flags: dict[str, Any] = field(default_factory=dict)
    teacher: tuple[str, int] | None = None
    """Its shape and blocks, if the run is distill's."""


RUNS = [
    Run("narrow", 1, 64, 2, {"strategy": "fsdp", "gradient_checkpointing": True}),
    Run("thin", 40, 1024, 1),
    Run("narrow", 2, 64, 2, {"strategy": "zero3"}),
    Run("smollm2-135m", 4, 64, 1, {"lora_r": 0}),
    Run("thin", 24, 768, 2, {"strategy": "ddp", "fast_path": False}),
    Run("narrow", 2, 32, 3, {"strategy": "fsdp"}),
    Run("smollm2-135m", 8, 64, 2, {"strategy": "zero2", "lora_r": 256}),
    Run("qwen2-0.5b", 1, 256, 1, {"gradient_checkpointing": True, "fast_path": False}),
    Run("narrow", 2, 32, 2, {"strategy": "fsdp1", "quantization": "int8"}),
    Run("smollm2-135m", 8, 64, 2, {"strategy": "fsdp", "lora_r": 0, "gradient_checkpointing": True}),
    Run("smollm2-135m-qwen-vocabulary", 2, 256, 1, {"lmbda": 0}, teacher=("qwen2-0.5b", 2)),
]


def compare(run: Run, scratch: Path, *, forked: bool) -> str:
    flags = as_argv(
        base_model=write_random_model(scratch / "model", run.shape, run.blocks),
        dataset=write_examples(scratch / "examples.jsonl", 2 * run.ranks, run.length, 8 * bool(run.teacher)),
        cache_dir=scratch / "cache",
        output_dir=scratch / "run",
        dtype="float32",
        max_length=run.length,
        global_batch_size=run.ranks,
        max_steps=2,  # The optimizer's state is there only from the second.
        **run.flags,
    )
    command = "distill" if run.teacher else "sft"
    if run.teacher:
        flags += as_argv(teacher_model=write_random_model(scratch / "teacher", *run.teacher))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.plan_command([*flags, "--objective", command, "--cpu_ranks", str(run.ranks), "--json"])
    parts = json.loads(printed.getvalue())["per_rank_bytes"]
    if forked:
        Job([command, *flags], run.ranks).wait(timeout=3600).succeeded()
    else:
        run_command([command, *flags], run.ranks)
    result = json.loads((scratch / "run" / "result.json").read_text())
    peak = max(rank["peak_memory_bytes"] for rank in result["ranks"])
    cells = [
        f"{run.shape}, {run.blocks}" + ("; teacher {}, {}".format(*run.teacher) if run.teacher else ""),
        run.length,
        run.ranks,
        f"`{' '.join(as_argv(**run.flags))}`" if run.flags else "",
        *(f"{size / 2**20:,.0f}" for size in (parts["total"], peak)),
        f"{parts['total'] / peak - 1:+.1%}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "numbers", nargs="*", type=int, default=range(len(RUNS)), help="From 0. Default: all."
    )
    parser.add_argument(
        "--forked",
        action="store_true",
        help="Import the libraries once. A forked rank maps about 60 MiB less of their code than a fresh one.",
    )
    arguments = parser.parse_args()
    print("| shape, blocks | length | ranks | flags | plan, MiB | measured, MiB | error |")
    print("| --- " * 7 + "|")
    for number in arguments.numbers:
        with tempfile.TemporaryDirectory() as scratch:
            print(compare(RUNS[number], Path(scratch), forked=arguments.forked), flush=True)


if __name__ == "__main__":
    main()
