"""The independent reference: plain transformers and peft in one process, one example at a time.

It imports nothing from qlora_dist.
"""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributions import Categorical, kl_divergence
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    get_linear_schedule_with_warmup,
)


def load_base(base_model, dtype="float32", quantization="nf4", device="cpu", **four_bit_options):
    dtype = getattr(torch, dtype)
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quantization,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        **four_bit_options,
    )
    quantized = {} if quantization == "none" else {"quantization_config": four_bit}
    model = AutoModelForCausalLM.from_pretrained(
        base_model, dtype=dtype, device_map=device, attn_implementation="eager", **quantized
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def encode(base_model, dataset):
    """ChatML written out by hand; the answer and its end of turn are supervised."""
    tokenizer = AutoTokenizer.from_pretrained(base_model)
    examples = []
    for row in map(json.loads, Path(dataset).read_text().splitlines()):
        prompt = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        prompt, answer = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (prompt, f"{row['completion']}<|im_end|>")
        )
        examples.append((torch.tensor(prompt + answer), len(prompt)))
    return examples


def mean_loss(model, examples, dtype="float32"):
    total = 0
    with torch.autocast(model.device.type, getattr(torch, dtype), enabled=dtype != "float32"):
        for ids, prompt in examples:
            ids = ids.to(model.device)
            logits = model(input_ids=ids[None], use_cache=False).logits[0].float()
            total += torch.nn.functional.cross_entropy(logits[prompt - 1 : -1], ids[prompt:], reduction="sum")
    return total / sum(len(ids) - prompt for ids, prompt in examples)


@dataclass
class Reference:
    model: torch.nn.Module
    losses: list = field(default_factory=list)
    grad_norms: list = field(default_factory=list)
    eval_loss: float | None = None
    tokens: int = 0

    def check(self, outcome, tolerance=1e-4):
        assert outcome.column("loss") == pytest.approx(self.losses, abs=tolerance, rel=0)
        assert outcome.column("grad_norm") == pytest.approx(self.grad_norms, abs=tolerance, rel=0)
        assert outcome.result["eval_loss"] == pytest.approx(self.eval_loss, abs=tolerance, rel=0)
        assert outcome.result["tokens"] == self.tokens


def train_plainly(flags, *, model=None, device="cpu", mean_loss=mean_loss, **lora):
    """What `sft` with these flags must do. `model` replaces the base, and `lora` adds to peft's config."""
    dtype, rank, size = flags["dtype"], flags["lora_r"], flags["global_batch_size"]
    quantization = flags.get("quantization", "nf4" if rank else "none")
    model = model or load_base(flags["base_model"], dtype if rank else "float32", quantization, device)
    if rank:
        torch.manual_seed(42)
        model = get_peft_model(
            model, LoraConfig(**{"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear", **lora})
        )
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    groups = [
        {
            "params": [tensor for tensor in trainable if tensor.ndim > 1],
            "weight_decay": flags["weight_decay"],
        },
        {"params": [tensor for tensor in trainable if tensor.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=flags["learning_rate"], eps=flags.get("adam_epsilon", 1e-8))
    schedule = get_linear_schedule_with_warmup(optimizer, flags["warmup_steps"], flags["max_steps"])
    examples = encode(flags["base_model"], flags["dataset"])
    reference = Reference(model.train())
    for step in range(flags["max_steps"]):
        epoch, position = divmod(step, math.ceil(len(examples) / size))
        order = np.random.default_rng([42, epoch]).permutation(len(examples))
        update = [examples[index] for index in order[position * size : (position + 1) * size]]
        loss = mean_loss(model, update, dtype)
        loss.backward()
        reference.losses.append(loss.item())
        reference.grad_norms.append(
            torch.nn.utils.clip_grad_norm_(trainable, flags.get("max_grad_norm", 1.0)).item()
        )
        reference.tokens += sum(len(ids) + 1 for ids, _ in update)  # With the line break that ends ChatML.
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        reference.eval_loss = mean_loss(
            model.eval(), encode(flags["base_model"], flags["eval_dataset"]), dtype
        ).item()
    return reference


def divergence(student, teacher, beta):
    """Each token's, from whole logits: the forward KL at 0, the reverse at 1, and between the generalised JSD."""
    size = min(student.shape[-1], teacher.shape[-1])
    own, theirs = (Categorical(logits=it[..., :size]) for it in (student, teacher))
    if beta in (0, 1):
        return kl_divergence(own, theirs) if beta else kl_divergence(theirs, own)
    mixture = Categorical(probs=beta * theirs.probs + (1 - beta) * own.probs)
    return beta * kl_divergence(theirs, mixture) + (1 - beta) * kl_divergence(own, mixture)


def load_dequantized(base_model):
    """For fused experts and Falcon's layers, which transformers leaves unquantised: through NF4 and back."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = load_base(base_model, quantization="none")
    for name, tensor in model.named_parameters():
        if tensor.ndim >= 2 and re.search(r"\.(layers|h)\.", name) and not name.endswith("mlp.gate.weight"):
            # Flat, since the AVX-512 kernel takes the wrong scales for rows that end inside a block.
            packed = quantize_4bit(tensor.data.flatten(), quant_type="nf4", compress_statistics=True)
            tensor.data = dequantize_4bit(*packed).view(tensor.shape)
    return model


@torch.no_grad()
def held_out_loss(model, flags):
    return mean_loss(model.eval(), encode(flags["base_model"], flags["eval_dataset"])).item()


@torch.no_grad()
def greedy_answers(model, base_model, prompts, most_tokens):
    """By transformers' own `generate`, one prompt at a time."""
    tokenizer = AutoTokenizer.from_pretrained(base_model)
    answers = []
    for prompt in prompts:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.eval().generate(**inputs, max_new_tokens=most_tokens, do_sample=False, pad_token_id=0)
        answer = ids[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append(tokenizer.decode(answer[:-1] if answer[-1] == tokenizer.eos_token_id else answer))
    return answers


@torch.no_grad()
def choice_probabilities(model, tokenizer, prompt, choices):
    """One pass for each choice, with ChatML written out: its tokens and the end of the turn, then a softmax."""
    asked = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    scores = []
    for choice in choices:
        answer = tokenizer.encode(f"{choice}<|im_end|>")
        logits = model.eval()(input_ids=torch.tensor([asked + answer]), use_cache=False).logits[0]
        scores.append(logits[len(asked) - 1 : -1].log_softmax(-1)[range(len(answer)), answer].sum())
    return dict(zip(choices, torch.stack(scores).softmax(0).tolist(), strict=True))
