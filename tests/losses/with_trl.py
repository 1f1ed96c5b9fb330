"""TRL's own trainers, as the reference for the preference losses. It imports nothing from qlora_dist."""

import json
import os
from pathlib import Path

import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoTokenizer

from tests import reference as plain


def train_each(cases, flags, folder):
    """In a process of its own, since TRL leaves state behind. Each update is one micro-batch of all rows."""
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_OFFLINE = True
    os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", CUDA_VISIBLE_DEVICES="")
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    for name, (objective, dataset, own) in cases.items():
        config, trainer_class = (KTOConfig, KTOTrainer) if objective == "kto" else (DPOConfig, DPOTrainer)
        own = dict(own)
        if own["loss_type"] == "orpo":
            config, trainer_class = ORPOConfig, ORPOTrainer
            del own["loss_type"]
        elif own["loss_type"] == "simpo":
            config, trainer_class = CPOConfig, CPOTrainer
            own["cpo_alpha"] = 0.0
        rows = Dataset.from_list([json.loads(line) for line in Path(dataset).read_text().splitlines()])
        model = plain.load_base(flags["base_model"])
        torch.manual_seed(42)
        model = get_peft_model(
            model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
        )
        shared = ("max_steps", "learning_rate", "lr_scheduler_type", "optim", "max_grad_norm")
        args = config(
            output_dir=str(folder / name),
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=len(rows),
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **{key: flags[key] for key in shared},
            **own,
        )
        tokenizer = AutoTokenizer.from_pretrained(flags["base_model"])
        trainer = trainer_class(model=model, args=args, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        (folder / f"{name}.json").write_text(json.dumps(trainer.state.log_history[:-1]))
        save_file(get_peft_model_state_dict(model), folder / f"{name}.safetensors")
