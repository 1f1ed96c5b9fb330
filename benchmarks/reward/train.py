"""One trainer's update in a process of its own: `python -m benchmarks.reward.train JOB`, where JOB is JSON."""

import contextlib
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig, TrainerCallback

from benchmarks.preference.train import MODEL


class UpdateClock(TrainerCallback):
    """Takes the CPU seconds, the loss and the gradient's norm of a run's one update, and perhaps its profile."""

    def __init__(self, *, profiles: bool) -> None:
        self.figures: dict[str, Any] = {}
        self._stack = contextlib.ExitStack()
        self._profiler = torch.profiler.profile() if profiles else None

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._stack.enter_context(self._profiler or contextlib.nullcontext())
        self._started = time.process_time()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.figures["seconds"] = time.process_time() - self._started
        self._stack.close()
        if self._profiler:
            times = {it.key: it.self_cpu_time_total for it in self._profiler.key_averages()}
            largest = sorted(times, key=times.__getitem__, reverse=True)[:8]
            self.figures["profile"] = {name: round(times[name] / sum(times.values()), 3) for name in largest}

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        self.figures |= {name: float(logs[name]) for name in ("loss", "grad_norm") if name in logs}


def with_ours(job: dict[str, Any], rows: list[dict[str, Any]], clock: UpdateClock) -> None:
    import qlora_dist

    qlora_dist.finetune(
        MODEL,
        job["pairs"],
        objective="reward",
        output_dir=job["folder"],
        init_adapter=job["start"],
        dtype="float32",
        global_batch_size=len(rows),
        max_steps=1,
        save_strategy="no",
        resume="never",
        callbacks=[clock],
    )


def with_trl(job: dict[str, Any], rows: list[dict[str, Any]], clock: UpdateClock) -> None:
    from datasets import Dataset
    from peft import PeftModel
    from trl import RewardConfig, RewardTrainer

    own = dict(job["settings"])
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    base = AutoModelForSequenceClassification.from_pretrained(
        MODEL,
        num_labels=1,
        dtype=torch.float32,
        quantization_config=four_bit,
        attn_implementation=own.pop("attention", "sdpa"),
    )
    base = base.dequantize() if own.pop("dense", False) else base
    args = RewardConfig(
        output_dir=job["folder"],
        use_cpu=True,
        bf16=False,
        max_steps=1,
        max_length=None,
        pad_to_multiple_of=None,
        gradient_checkpointing=False,
        gradient_accumulation_steps=len(rows) // own["per_device_train_batch_size"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **own,
    )
    model = PeftModel.from_pretrained(base, job["start"], is_trainable=True)
    RewardTrainer(model, args, train_dataset=Dataset.from_list(rows), callbacks=[clock]).train()


def main(job: dict[str, Any]) -> None:
    rows = [json.loads(line) for line in Path(job["pairs"]).read_text().splitlines()]
    clock = UpdateClock(profiles=job["profile"])
    (with_trl if job["settings"] else with_ours)(job, rows, clock)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    Path(job["folder"], "measured.json").write_text(json.dumps(clock.figures | {"peak_mib": peak}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
