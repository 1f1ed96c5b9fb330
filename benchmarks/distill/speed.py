"""`distill` beside TRL's DistillationTrainer on one core, with a vocabulary of 151,936: time and peak memory.

python -m benchmarks.distill.speed FOLDER

Both models are random, so that every completion has its full length for every trainer.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from benchmarks.preference.train import RANK
from benchmarks.random_model import write_random_model
from tests import reference, tiny

_SHAPES = {"student": "smollm2-135m-qwen-vocabulary", "teacher": "qwen2-0.5b"}
_PROMPTS = 16
_FAST = {"per_device_train_batch_size": 4, "gradient_checkpointing": False}
# `dense` holds the same NF4 values in float32, which spares TRL a dequantisation in each pass.
CONTENDERS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours_checkpointed": {"gradient_checkpointing": True},
    "trl": {"per_device_train_batch_size": 8},
    "trl_fast": _FAST,
    "trl_dense": _FAST | {"dense": True},
}


class Clock(TrainerCallback):
    """Notes each update's loss, and the CPU seconds of all of them."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.started = self.seconds = 0.0

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.started = time.process_time()

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])
            self.seconds = time.process_time() - self.started


def with_ours(folder: Path, prompts: list[dict[str, Any]], clock: Clock, **shared: Any) -> None:
    import qlora_dist
    from qlora_dist.runtime.host_memory import prefer_huge_pages

    prefer_huge_pages()
    qlora_dist.finetune(
        folder / "student",
        prompts,
        objective="distill",
        teacher_model=folder / "teacher",
        dtype="float32",
        global_batch_size=_PROMPTS,
        resume="never",
        callbacks=[clock],
        **shared,
    )


def with_trl(
    folder: Path, prompts: list[dict[str, Any]], clock: Clock, dense: bool = False, **own: Any
) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DistillationConfig, DistillationTrainer

    models = [reference.load_base(folder / name) for name in _SHAPES]
    for model in models:
        model.set_attn_implementation("sdpa")
    args = DistillationConfig(
        use_cpu=True,
        bf16=False,
        gradient_accumulation_steps=_PROMPTS // own["per_device_train_batch_size"],
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        **own,
    )
    DistillationTrainer(
        *(it.dequantize() if dense else it for it in models),
        args,
        Dataset.from_list(prompts),
        peft_config=LoraConfig(
            r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[clock],
    ).train()


def measure(name: str, flags: argparse.Namespace) -> None:
    """Trains in this process, and leaves its figures in a file."""
    rows = tiny.sums(_PROMPTS * flags.max_steps)
    prompts = [{"prompt": [{"role": "user", "content": it["prompt"]}]} for it in rows]
    clock = Clock()
    (with_ours if name.startswith("ours") else with_trl)(
        flags.folder,
        prompts,
        clock,
        output_dir=str(flags.folder / name),
        save_strategy="no",
        learning_rate=2e-4,
        max_steps=flags.max_steps,
        max_completion_length=flags.max_completion_length,
        **CONTENDERS[name],
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    (flags.folder / f"{name}.json").write_text(json.dumps([clock.seconds, peak, clock.losses[0]]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distill.speed", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--max_steps", type=int, default=2)
    parser.add_argument("--max_completion_length", type=int, default=64)
    parser.add_argument("--measure", choices=CONTENDERS, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        measure(flags.measure, flags)
        return
    for name, shape in _SHAPES.items():
        if not (flags.folder / name).exists():
            write_random_model(flags.folder / name, shape)
    print("| | CPU seconds | peak MiB | first loss |", "| --- " * 4 + "|", sep="\n", flush=True)
    environ = os.environ | {
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    for name in flags.contenders:
        command = [sys.executable, "-m", "benchmarks.distill.speed", *sys.argv[1:], "--measure", name]
        subprocess.run(command, env=environ, stdout=sys.stderr, check=True)
        seconds, peak, loss = json.loads((flags.folder / f"{name}.json").read_text())
        print(f"| {name} | {seconds:,.0f} | {peak:,.0f} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
