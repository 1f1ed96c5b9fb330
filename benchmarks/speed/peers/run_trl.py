"""Stock TRL, on one process or on FSDP2 ranks."""

import sys
from typing import Any

import torch
from accelerate import DistributedType
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from benchmarks.speed.job import LORA_ALPHA, LORA_R, Job
from benchmarks.speed.peers.clock import train_and_record
from benchmarks.speed.peers.sft_config import sft_fields


def main(job: Job) -> None:
    fields, dtype = sft_fields(job), getattr(torch, job.dtype)
    loading = fields.pop("model_init_kwargs", {})
    args = SFTConfig(**fields)
    if job.ranks > 1:
        # On CPU ranks accelerate would otherwise run DDP in place of FSDP, without a word.
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        # FSDP2 shards only floating-point storage.
        bnb_4bit_quant_storage=dtype if job.ranks > 1 else torch.uint8,
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, quantization_config=four_bit, **loading),
        args,
        train_dataset=Dataset.from_json(job.rows, cache_dir=job.folder).remove_columns("attention_mask"),
        peft_config=LoraConfig(
            r=LORA_R, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    train_and_record(trainer, job)
    if job.ranks > 1:
        _confirm_sharded(trainer.model)
        torch.distributed.destroy_process_group()


def _confirm_sharded(model: Any) -> None:
    if not all(isinstance(block, FSDPModule) for block in model.get_decoder().layers):
        raise RuntimeError("TRL ran without sharding each block.")


if __name__ == "__main__":
    main(Job.read(sys.argv[1]))
