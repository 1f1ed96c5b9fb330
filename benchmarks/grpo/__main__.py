"""GRPO beside TRL's GRPOTrainer on one core: the time and the memory of the recipe, and to a given reward.

Both have the same reward, adapter and learning rate. A reward is the mean of the last five updates' samples.
TRL's settings are ranked by their first two updates, and `trl_dense_4` is the fastest on a Zen 3 core.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

# The sampled reward, as the mean of a few updates.
_TARGETS, _WINDOW = (0.5, 0.7), 5
_FAST = {"per_device_train_batch_size": 8, "gradient_checkpointing": False}
# `dense` holds the same NF4 values in float32, which spares TRL a dequantisation in each pass.
CONTENDERS: dict[str, dict[str, object]] = {
    "ours": {},
    "trl": _FAST,
    "trl_dense": _FAST | {"dense": True},
    "trl_dense_2": _FAST | {"dense": True, "per_device_train_batch_size": 2},
    "trl_dense_4": _FAST | {"dense": True, "per_device_train_batch_size": 4},
    "trl_dense_eager": _FAST | {"dense": True, "attention": "eager"},
    "trl_continuous": _FAST | {"dense": True, "use_transformers_continuous_batching": True},
    "trl_checkpointed": _FAST | {"gradient_checkpointing": True},
}


def train(name: str, flags: argparse.Namespace) -> dict[str, Any]:
    folder = flags.folder / f"{name}-{flags.seed}"
    job = {"rows": str(flags.rows), "folder": str(folder), "settings": CONTENDERS[name]}
    job |= {key: vars(flags)[key] for key in ("dtype", "max_steps", "seed")}
    command = [sys.executable, "-m", "benchmarks.grpo.train", json.dumps(job)]
    environ = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(
        ["taskset", "-c", str(flags.core), *command], env=os.environ | environ, stdout=sys.stderr, check=True
    )
    return json.loads((folder / "measured.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grpo", description=__doc__)
    parser.add_argument("rows", type=Path, help="the rows of recipes/grpo_arithmetic.yaml")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["ours", "trl_dense_4"])
    parser.add_argument("--max_steps", type=int, default=30, help="2 is enough to compare TRL's settings")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--core", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("output-grpo"))
    flags = parser.parse_args()
    titles = ["", *(f"seconds to {it}" for it in _TARGETS), "seconds in all", "last reward", "peak MiB"]
    print(_table_row(titles), _table_row(["---"] * len(titles)), sep="\n", flush=True)
    for name in flags.contenders:
        run = train(name, flags)
        rewards, seconds = run["rewards"], run["seconds"]
        means = [statistics.fmean(rewards[: end + 1][-_WINDOW:]) for end in range(len(rewards))]
        arrivals = [
            next(
                (f"{seconds[at]:,.0f} (update {at + 1})" for at, it in enumerate(means) if it >= target),
                "never",
            )
            for target in _TARGETS
        ]
        totals = [f"{seconds[-1]:,.0f}", f"{means[-1]:.2f}", f"{run['peak_mib']:,.0f}"]
        print(_table_row([name, *arrivals, *totals]), flush=True)


def _table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
