"""One trainer's run in a process of its own: `python -m benchmarks.preference.train JOB`, where JOB is JSON."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16


def load_base(dtype_name: str, attention: str = "sdpa") -> Any:
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    dtype = getattr(torch, dtype_name)
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=dtype, quantization_config=four_bit, attn_implementation=attention
    )
    for module in model.modules():
        # That kernel repacks the weights when the reference is scored, and then passes on no gradient.
        module.support_avx512bf16_for_cpu = False
    return model


def with_ours(job: dict[str, Any]) -> tuple[float, list[float]]:
    from qlora_dist.cli import run
    from qlora_dist.runtime.host_memory import prefer_huge_pages

    prefer_huge_pages()
    flags = {
        "base_model": MODEL,
        "dataset": job["pairs"],
        "output_dir": job["folder"],
        "prompt_template": "raw",
        "global_batch_size": job["update_size"],
        "num_epochs": 1,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "resume": "never",
        **{name: job[name] for name in ("dtype", "learning_rate")},
    }
    if run(["dpo", *(f"--{name}={value}" for name, value in flags.items())]):
        raise SystemExit(1)
    folder = Path(job["folder"])
    losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "result.json").read_text())["train_seconds"], losses


def with_trl(job: dict[str, Any]) -> tuple[float, list[float]]:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    own = dict(job["settings"])
    model = load_base(job["dtype"], own.pop("attention", "sdpa"))
    args = DPOConfig(
        output_dir=job["folder"],
        use_cpu=True,
        bf16=job["dtype"] == "bfloat16",
        num_train_epochs=1,
        max_length=None,
        learning_rate=job["learning_rate"],
        lr_scheduler_type="constant",
        gradient_accumulation_steps=job["update_size"] // own["per_device_train_batch_size"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **own,
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(job["pairs"]).read_text().splitlines()])
    adapter = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    started = time.perf_counter()
    trainer = DPOTrainer(model, args=args, train_dataset=rows, peft_config=adapter)
    if not args.precompute_ref_log_probs:
        started = time.perf_counter()  # Otherwise the reference has been scored just now, and that counts.
    trainer.train()
    seconds = time.perf_counter() - started
    trainer.save_model(job["folder"])
    return seconds, [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main(job: dict[str, Any]) -> None:
    seconds, losses = with_trl(job) if job["settings"] else with_ours(job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    Path(job["folder"], "measured.json").write_text(
        json.dumps({"seconds": seconds, "peak_mib": peak, "losses": losses})
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
