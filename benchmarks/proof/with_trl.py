"""Stock TRL on the raw rows, as its guide has it: it applies the template, masks the prompt and shuffles."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from benchmarks.proof import recipe
from benchmarks.speed.job import Job
from benchmarks.speed.peers.clock import train_and_record


def main(job: Job) -> None:
    dtype, micro_batch = getattr(torch, job.dtype), job.settings["per_device_train_batch_size"]
    args = SFTConfig(
        output_dir=job.folder,
        use_cpu=True,
        bf16=job.dtype == "bfloat16",
        num_train_epochs=1,
        gradient_accumulation_steps=job.accumulation(micro_batch),
        learning_rate=recipe.LEARNING_RATE,
        warmup_steps=recipe.WARMUP_SHARE,
        seed=recipe.SEED,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        **job.settings,
    )
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    chats = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in map(json.loads, Path(job.rows).read_text().splitlines())
    ]
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, quantization_config=four_bit),
        args,
        train_dataset=Dataset.from_list(chats),
        peft_config=LoraConfig(
            r=recipe.LORA_R, lora_alpha=recipe.LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    train_and_record(trainer, job)
    trainer.save_model()


if __name__ == "__main__":
    main(Job.read(sys.argv[1]))
