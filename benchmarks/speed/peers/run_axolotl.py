"""Axolotl: the steps of `axolotl train`, on rows that are tokens already and without the saving."""

import functools
import sys

from axolotl.cli.config import load_cfg
from axolotl.common.datasets import TrainDatasetMeta
from axolotl.core import training_args
from axolotl.train import setup_model_and_trainer
from axolotl.utils.dict import DictDefault
from datasets import Dataset

from benchmarks.speed.job import LEARNING_RATE, LORA_ALPHA, LORA_R, SEED, Job
from benchmarks.speed.peers.clock import train_and_record


def main(job: Job) -> None:
    micro_batch = job.micro_batch(job.settings["micro_batch_size"])
    fields = {
        "base_model": job.model,
        "datasets": [{"path": job.rows, "ds_type": "json", "type": None}],
        "output_dir": f"{job.folder}/output",
        "sequence_len": job.longest,
        "adapter": "qlora",
        "load_in_4bit": True,
        "lora_r": LORA_R,
        "lora_alpha": LORA_ALPHA,
        "lora_dropout": 0.0,
        "lora_target_linear": True,
        "bf16": job.dtype == "bfloat16",
        "fp16": False,
        "num_epochs": 1,
        "optimizer": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "max_grad_norm": 1.0,
        "seed": SEED,
        # The file is shuffled already, so that every contender makes the same updates.
        "curriculum_sampling": True,
        "logging_steps": 1,
        "save_strategy": "no",
        **job.settings,
        "micro_batch_size": micro_batch,
        "gradient_accumulation_steps": job.accumulation(micro_batch),
    }
    if job.device == "cpu":
        # transformers refuses bfloat16 on a CPU without this field, and Axolotl has no key for it.
        arguments = training_args.AxolotlTrainingArguments
        arguments.__init__ = functools.partialmethod(arguments.__init__, use_cpu=True)
    rows = Dataset.from_json(job.rows, cache_dir=job.folder)
    data = TrainDatasetMeta(train_dataset=rows, total_num_steps=len(rows) // job.update_size)
    trainer, *_ = setup_model_and_trainer(load_cfg(DictDefault(fields)), data)
    # Left alone, it averages the micro-batches' mean losses. This weighs tokens equally, as the others do,
    # at no cost in time.
    trainer.model_accepts_loss_kwargs = True
    train_and_record(trainer, job)


if __name__ == "__main__":
    main(Job.read(sys.argv[1]))
