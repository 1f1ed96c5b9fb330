"""Reward models by plain transformers, peft and TRL. It imports nothing from qlora_dist."""

import json
import os
from pathlib import Path

import torch
from peft import AutoPeftModelForSequenceClassification, PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig


def loading_options(quantization):
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    quantized = {"quantization_config": four_bit} if quantization == "nf4" else {}
    return {"num_labels": 1, "dtype": torch.float32, "device_map": "cpu", **quantized}


def without_repacking(model):
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def load(folder, quantization="none", *, base=None):
    """A whole model, an adapter by peft's auto class or, given its `base`, an adapter on that."""
    options = loading_options(quantization)
    if base:
        model = PeftModel.from_pretrained(
            AutoModelForSequenceClassification.from_pretrained(base, **options), folder
        )
    elif Path(folder, "adapter_config.json").exists():
        model = AutoPeftModelForSequenceClassification.from_pretrained(folder, **options)
    else:
        model, found = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not (found["missing_keys"] or found["unexpected_keys"]), found
    return without_repacking(model).eval(), AutoTokenizer.from_pretrained(folder)


def chat(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def chats_of(path):
    """Each pair's chosen and rejected conversation, in turn."""
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [chat(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]


@torch.no_grad()
def score_alone(model, tokenizer, chats):
    return [model(**tokenizer.apply_chat_template(it, return_tensors="pt")).logits.item() for it in chats]


@torch.no_grad()
def score_padded(model, tokenizer, chats):
    """As the model card says."""
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return (
        model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    )


def train_with_trl(cases, flags, start, folder):
    """In a process of its own, since TRL leaves state behind. Each update is one micro-batch of all pairs."""
    from datasets import Dataset
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_OFFLINE = True
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from trl import RewardConfig, RewardTrainer

    for name, (rows, coefficient) in cases.items():
        base = AutoModelForSequenceClassification.from_pretrained(
            flags["base_model"], **loading_options("nf4")
        )
        model = PeftModel.from_pretrained(without_repacking(base), start, is_trainable=True)
        args = RewardConfig(
            output_dir=str(folder / name),
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=len(rows),
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            center_rewards_coefficient=coefficient,
            **{
                it: flags[it]
                for it in ("max_steps", "learning_rate", "lr_scheduler_type", "optim", "max_grad_norm")
            },
        )
        tokenizer = AutoTokenizer.from_pretrained(flags["base_model"])
        trainer = RewardTrainer(
            model, args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
        )
        trainer.train()
        (folder / f"{name}.json").write_text(json.dumps(trainer.state.log_history[:-1]))
        save_file(get_peft_model_state_dict(model), folder / f"{name}.safetensors")
