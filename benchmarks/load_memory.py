"""How a rank's peak private memory while loading grows with the 4-bit model: 4 blocks against 64.

    python -m benchmarks.load_memory

Loading is all of `sft` before the first update, the engine's start included. The ranks are forked from one
process that has imported the libraries, which moves every peak by the same amount.

On four ranks at TinyLlama's width and r 16, each byte of 4-bit blocks should cost a rank 0.39 bytes: 0.25 for
its shard, 0.01 for the scales, and 0.13 for the adapters, which start whole on every rank.
"""

import argparse
import functools
import os
import tempfile
import threading
from pathlib import Path

from benchmarks.processes import private_bytes, write_examples
from benchmarks.random_model import SHAPES, write_random_model
from tests.ranks import Job, as_argv


def load_and_exit(argv: list[str]) -> None:
    """On each rank: print its peak, and what it holds at the end."""
    from qlora_dist.config.parser import parse_settings
    from qlora_dist.distributed.ranks import init_distributed_ranks
    from qlora_dist.runtime.launch import StopListener
    from qlora_dist.training.factory import build_trainer
    from qlora_dist.training.prepare import prepare_run
    from qlora_dist.training.session import open_session

    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, private_bytes(os.getpid()))

    threading.Thread(target=watch, daemon=True).start()
    settings = parse_settings(argv, command="sft", description="").settings
    with (
        init_distributed_ranks(hang_minutes=settings.parallel.hang_minutes) as ranks,
        open_session(settings, ranks, StopListener()) as session,
    ):
        _loaded = build_trainer(prepare_run(settings, session), session)
        done.set()
        held = private_bytes(os.getpid())
        # One write, so that the ranks' lines can't mix.
        os.write(1, f"peak {max(peak, held)} {held}\n".encode())
    raise SystemExit(0)


def measure(flags: list[str], ranks: int) -> tuple[int, int]:
    outcome = Job([], ranks, before=functools.partial(load_and_exit, flags)).wait(timeout=3600).succeeded()
    rows = [line.split() for line in outcome.stdout.splitlines() if line.startswith("peak")]
    return max(int(row[1]) for row in rows), max(int(row[2]) for row in rows)


def four_bit_block_bytes(shape: str) -> float:
    """The codes alone, without their scales."""
    fields = SHAPES[shape]
    hidden, share = fields["hidden_size"], fields["num_key_value_heads"] / fields["num_attention_heads"]
    return hidden * (2 * hidden * (1 + share) + 3 * fields["intermediate_size"]) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="tinyllama-1b")
    parser.add_argument("--blocks", type=int, nargs=2, default=[4, 64])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--strategies", nargs="+", default=["fsdp", "zero3"])
    parser.add_argument("--lora_r", type=int, nargs="+", default=[16])
    arguments = parser.parse_args()
    few, many = arguments.blocks
    growth = (many - few) * four_bit_block_bytes(arguments.shape)
    print(f"| strategy | r | {few} blocks | {many} blocks | growth of the peak | of what is held after |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        models = [
            write_random_model(Path(scratch, str(count)), arguments.shape, count) for count in (few, many)
        ]
        data = write_examples(Path(scratch, "examples.jsonl"), 16, 16)
        for rank in arguments.lora_r:
            for strategy in arguments.strategies:
                flags = {"dataset": data, "cache_dir": scratch, "dtype": "float32", "lora_r": rank}
                small, large = (
                    measure(
                        as_argv(
                            base_model=model,
                            output_dir=f"{model}-{strategy}-{rank}",
                            strategy=strategy,
                            **flags,
                        ),
                        arguments.ranks,
                    )
                    for model in models
                )
                peaks = f"{small[0] / 2**20:,.0f} MiB | {large[0] / 2**20:,.0f} MiB"
                ratios = " | ".join(f"{(b - a) / growth:.2f}" for a, b in zip(small, large, strict=True))
                print(f"| {strategy} | {rank} | {peaks} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
