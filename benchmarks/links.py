"""Time an update on two nodes, which are network namespaces with a throttled link. It needs root, `ip` and `tc`.

python -m benchmarks.links --megabits 16 0 --blocking

Each node has one CPU rank, which trains an 8M-weight Llama with gradient checkpointing.
"""

import argparse
import functools
import re
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from benchmarks.processes import write_examples
from tests import tiny
from tests.launch.network import two_hosts
from tests.ranks import train

_SHAPE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "initializer_range": 0.02}
_TOKENS = 128
_UPDATES = 6
_BLOCKING = "fsdp with blocking gathers"


def _with_blocking_gathers(place: Callable[[], None]) -> None:
    """As FSDP2 runs on a CPU by itself."""
    place()
    mock.patch("torch.distributed.fsdp.FSDPModule._set_unshard_async_op").start()
    mock.patch("qlora_dist.distributed.fsdp.FSDP2Strategy._set_prefetching").start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, nargs="+", default=[16, 0], help="0 is no limit")
    parser.add_argument("--ranks_per_node", type=int, default=1)
    parser.add_argument("--blocking", action="store_true", help=f"also time {_BLOCKING}")
    arguments = parser.parse_args()
    ranks = 2 * arguments.ranks_per_node
    with tempfile.TemporaryDirectory() as name, two_hosts(folder := Path(name)) as network:
        flags = {
            "base_model": tiny.save_tiny_model(folder / "model", **_SHAPE),
            "dataset": write_examples(folder / "rows.jsonl", ranks * _UPDATES, _TOKENS),
            "cache_dir": folder / "cache",
            "global_batch_size": ranks,
            "max_steps": _UPDATES,
            # As for a model too large to stay gathered.
            "gradient_checkpointing": True,
            "lora_r": 4,
            "save_strategy": "no",
            "report_prompts": 0,
        }

        def time_run(strategy: str, before: Callable[[], None], label: str) -> str:
            run = Path(tempfile.mkdtemp(dir=folder))
            outcome = train(run, ranks, before=before, strategy=strategy, **flags).succeeded()
            seconds = [ranks * _TOKENS / rate for rate in outcome.column("tokens_per_s")[1:]]
            print(
                f"  {label} runs {outcome.result['strategy']}: {statistics.median(seconds):.2f} s an update"
                f" ({min(seconds):.2f} to {max(seconds):.2f}),"
                f" {statistics.median(outcome.column('waiting_share')[1:]):.0%} waiting"
            )
            for line in re.findall(r"(?:An all-gather|By these rates|Among all ranks).*", outcome.console):
                print(f"    {line}", flush=True)
            return outcome.result["strategy"]

        place = network.placing(arguments.ranks_per_node)
        for megabits in arguments.megabits:
            print(f"{megabits} Mbit/s" if megabits else "No limit")
            network.throttle(megabits)
            other = "fsdp" if time_run("auto", place, "auto") == "hsdp" else "hsdp"
            time_run(other, place, other)
            if arguments.blocking:
                time_run("fsdp", functools.partial(_with_blocking_gathers, place), _BLOCKING)


if __name__ == "__main__":
    main()
