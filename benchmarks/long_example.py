"""A CPU rank's activation memory for one long example, alone and when ranks share it.

python -m benchmarks.long_example [--lengths 1000 10000]

It is the most bytes of tensors alive during an update, less those alive before it, by torch's profiler.
"""

import argparse
import functools
import itertools
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.processes import write_examples
from benchmarks.random_model import write_random_model
from qlora_dist.engine.core import EngineCore
from tests.ranks import start_training


def record_activations(folder: Path) -> None:
    accumulate = EngineCore.forward_backward

    def profiled(*arguments: object, **options: object) -> object:
        with torch.profiler.profile(profile_memory=True) as profile:
            totals = accumulate(*arguments, **options)
        events = [it for it in profile.profiler.kineto_results.events() if it.name() == "[memory]"]
        changes = (it.nbytes() for it in sorted(events, key=lambda it: it.start_ns()))
        (folder / f"peak-{os.environ.get('RANK', 0)}").write_text(str(max(itertools.accumulate(changes))))
        return totals

    EngineCore.forward_backward = profiled


def measure(model: Path, length: int, ranks: int, flags: dict[str, object]) -> int:
    """Of the fullest rank."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        start_training(
            folder / "run",
            ranks,
            env={"CUDA_VISIBLE_DEVICES": ""},
            before=functools.partial(record_activations, folder),
            base_model=model,
            dataset=write_examples(folder / "rows.jsonl", 1, length),
            cache_dir=folder / "cache",
            max_length=length,
            max_steps=1,
            global_batch_size=1,
            save_strategy="no",
            dtype="float32",
            train_tokens="none",
            sequence_parallel=ranks,
            **flags,
        ).wait(timeout=3600).succeeded()
        return max(int(path.read_text()) for path in folder.glob("peak-*"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_example", description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--shape", default="thin")
    parser.add_argument("--blocks", type=int, default=4)
    options = parser.parse_args()
    print(
        "| checkpointed | tokens | one process, MiB | a rank of two | a rank of four |\n" + "| --- " * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(Path(folder), options.shape, options.blocks)
        for is_recomputed, length in itertools.product((False, True), options.lengths):
            flags = {"gradient_checkpointing": is_recomputed, "strategy": "ddp"}
            alone, *shared = (measure(model, length, ranks, flags) for ranks in (1, 2, 4))
            cells = " | ".join(f"{it / alone:.2f}" for it in shared)
            print(
                f"| {'all' if is_recomputed else 'none'} | {length:,} | {alone / 2**20:,.0f} | {cells} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
