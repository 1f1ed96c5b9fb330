"""GRPO beside TRL's GRPOTrainer on one core: the time and the memory until the sampled reward reaches a target."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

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
    job |= {key: vars(flags)[key] for key in ("dtype", "target", "max_steps", "seed")}
    command = [sys.executable, "-m", "benchmarks.grpo.train", json.dumps(job)]
    environ = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(
        ["taskset", "-c", str(flags.core), *command], env=os.environ | environ, stdout=sys.stderr, check=True
    )
    return json.loads((folder / "measured.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grpo", description=__doc__)
    parser.add_argument("rows", type=Path, help="the rows of recipes/grpo_arithmetic.yaml")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["ours", "trl_dense"])
    parser.add_argument("--target", type=float, default=0.5, help="the mean reward of five updates")
    parser.add_argument("--max_steps", type=int, default=60, help="2 is enough to compare TRL's settings")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--core", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("output-grpo"))
    flags = parser.parse_args()
    print("| | updates | seconds | seconds an update | peak MiB |\n" + "| --- " * 5 + "|", flush=True)
    for name in flags.contenders:
        run = train(name, flags)
        updates = run["arrived"] or len(run["seconds"])
        seconds, short = run["seconds"][updates - 1], "" if run["arrived"] else ", short of the target"
        print(
            f"| {name} | {updates}{short} | {seconds:.0f} | {seconds / updates:.1f} | {run['peak_mib']:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
