"""One trainer's run of the recipe in a process of its own: `python -m benchmarks.grpo.train JOB`, where JOB is JSON."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import yaml
from transformers import TrainerCallback

from benchmarks.preference.train import RANK, load_base
from qlora_dist.eval.metrics import final_number

RECIPE = Path(__file__).parents[2] / "recipes" / "grpo_arithmetic.yaml"
_SHARED = ("learning_rate", "lr_scheduler_type", "num_generations", "max_completion_length")
_STOP_TOKEN = 2


def is_right(
    completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: object
) -> list[float]:
    """The recipe's reward, in a form that both trainers take."""
    return [
        final_number(messages[0]["content"], expected, is_cut_off=ids[-1] != _STOP_TOKEN)
        for messages, ids, expected in zip(completions, completion_ids, answer, strict=True)
    ]


class Clock(TrainerCallback):
    """Notes each update's reward and time."""

    def __init__(self) -> None:
        self.rewards: list[float] = []
        self.seconds: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_log(
        self, _args: object, _state: object, _control: object, logs: dict[str, float], **_: object
    ) -> None:
        if "reward" in logs:
            self.rewards.append(logs["reward"])
            self.seconds.append(time.perf_counter() - self.started)
            print(
                f"update {len(self.rewards)}: reward {logs['reward']:.3f}, {self.seconds[-1]:.0f} s",
                flush=True,
            )


def with_ours(
    job: dict[str, Any], recipe: dict[str, Any], rows: list[dict[str, object]], clock: Clock
) -> None:
    import qlora_dist
    from qlora_dist.runtime.host_memory import prefer_huge_pages

    prefer_huge_pages()
    qlora_dist.finetune(
        recipe["base_model"],
        rows,
        objective="grpo",
        reward_funcs=[is_right],
        output_dir=job["folder"],
        callbacks=[clock],
        save_strategy="no",
        resume="never",
        **{name: recipe[name] for name in (*_SHARED, "global_batch_size")},
        **{name: job[name] for name in ("dtype", "max_steps", "seed")},
    )


def with_trl(
    job: dict[str, Any], recipe: dict[str, Any], rows: list[dict[str, object]], clock: Clock
) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    own = dict(job["settings"])
    model = load_base(job["dtype"], own.pop("attention", "sdpa"))
    model = model.dequantize() if own.pop("dense", False) else model
    completions = recipe["global_batch_size"] * recipe["num_generations"]
    args = GRPOConfig(
        output_dir=job["folder"],
        use_cpu=True,
        bf16=job["dtype"] == "bfloat16",
        gradient_accumulation_steps=completions // own["per_device_train_batch_size"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{name: recipe[name] for name in _SHARED},
        **{name: job[name] for name in ("max_steps", "seed")},
        **own,
    )
    adapter = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    GRPOTrainer(
        model, is_right, args, Dataset.from_list(rows), peft_config=adapter, callbacks=[clock]
    ).train()


def main(job: dict[str, Any]) -> None:
    recipe, clock = yaml.safe_load(RECIPE.read_text()), Clock()
    rows = [
        {"prompt": [{"role": "user", "content": it["question"]}], "answer": it["answer"]}
        for it in map(json.loads, Path(job["rows"]).read_text().splitlines())
    ]
    (with_trl if job["settings"] else with_ours)(job, recipe, rows, clock)
    measured = {
        "rewards": clock.rewards,
        "seconds": clock.seconds,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    Path(job["folder"], "measured.json").write_text(json.dumps(measured))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
