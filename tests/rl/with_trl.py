"""TRL's GRPOTrainer on completions that are given to it. It imports nothing from qlora_dist."""

import json
import os
from collections import defaultdict
from pathlib import Path

import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoTokenizer

from tests import reference as plain
from tests.rl import rewards


def train_each(cases, flags, folder):
    """In a process of its own, since TRL leaves state behind. Each update has all the rows."""
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_OFFLINE = True
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(flags["base_model"])
    rows = [json.loads(line) for line in Path(flags["dataset"]).read_text().splitlines()]

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            step = self.state.global_step
            return [self.sampled[step, tokenizer.decode(it)].pop() for it in prompt_ids], None, None

    for name, own in cases.items():
        model = plain.load_base(flags["base_model"])
        torch.manual_seed(42)
        adapter = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, adapter)
        shared = ("max_steps", "learning_rate", "lr_scheduler_type", "optim", "max_grad_norm")
        args = GRPOConfig(
            output_dir=str(folder / f"{name}-trl"),
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=len(rows) * flags["num_generations"],
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            reward_weights=flags["reward_weights"][:2],
            **{key: flags[key] for key in (*shared, "num_generations", "max_completion_length")},
            **own,
        )
        functions = [rewards.letters_of_odd_rows, rewards.digits]
        trainer = Replaying(model, functions, args, Dataset.from_list(rows), processing_class=tokenizer)
        trainer.sampled = defaultdict(list)
        for step, prompt, ids in map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines()):
            trainer.sampled[step, prompt] = ids
        trainer.train()
        (folder / f"{name}.json").write_text(json.dumps(trainer.state.log_history[:-1]))
        weights = get_peft_model_state_dict(model)
        save_file(weights, folder / f"{name}.safetensors")
