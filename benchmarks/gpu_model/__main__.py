"""Launches, time and memory of 8 x 1,024 tokens on Llama-3-8B's shape, LoRA r 16, as modelled for an H100.

It needs g++, the CPU build of torch and the extra `benchmark`, and no GPU.

The base is NF4, both trainers use Liger's kernels, and the optimizer's step is left out. costs.py has the
rates.
"""

import argparse
import importlib
import importlib.util
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.gpu_model.contenders import CONTENDERS, Result, trace
from tests.gpu import emulator


def print_tables(results: dict[str, Result], *, explain: bool) -> None:
    print(
        "| modelled | launches | ms | ms outside large products and attention | peak GiB |\n"
        + "| --- " * 5
        + "|"
    )
    for name, (totals, _) in results.items():
        launches, milliseconds, outside, peak = totals.values()
        print(f"| {name} | {launches:,} | {milliseconds:.0f} | {outside:.0f} | {peak / 2**30:.1f} |")
    for name, (_, parts) in results.items() if explain else ():
        print(f"\n| {name} | launches | ms |\n| --- | --- | --- |")
        for part, (launches, milliseconds) in parts.items():
            print(f"| {part} | {launches:,} | {milliseconds:.1f} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_model", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["ours", "ours_exact", "trl"])
    parser.add_argument("--blocks", type=int, help="in place of the model's 32")
    parser.add_argument("--explain", action="store_true", help="also list each kind of operation")
    parser.add_argument("--json", action="store_true", help="print the totals as one JSON object")
    parser.add_argument("--decoding", action="store_true", help="model decoding instead of training")
    flags = parser.parse_args()
    if importlib.util.find_spec("liger_kernel") is None:
        parser.error("it counts Liger's kernels: pip install -e '.[benchmark]'")
    if flags.decoding:
        emulator.install(with_triton=True)
        importlib.import_module("benchmarks.gpu_model.decoding").report(
            flags.blocks, explain=flags.explain, as_json=flags.json
        )
        return 0
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = {name: pool.submit(trace, name, flags.blocks) for name in flags.contenders}
        results = {name: job.result() for name, job in jobs.items()}
    if flags.json:
        print(json.dumps({name: result.totals for name, result in results.items()}))
    else:
        print_tables(results, explain=flags.explain)
    return 0


if __name__ == "__main__":
    sys.exit(main())
