"""Held-out loss and answers by plain transformers and peft, so that neither trainer marks its own work."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

MOST_NEW_TOKENS = 256
_FINAL_LINE = re.compile(r"\n#### (-?[\d,.]+)\s*\Z")

Pairs = Sequence[tuple[str, str]]


def load(model: str, adapter: Path | None, dtype: str) -> Any:
    """The NF4 base that both trained against, made dense once so that generating is quick."""
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = AutoModelForCausalLM.from_pretrained(
        model, dtype=getattr(torch, dtype), quantization_config=four_bit
    )
    base.dequantize()
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


@torch.no_grad()
def held_out_loss(model: Any, tokenizer: Any, pairs: Pairs) -> float:
    """Over the answers' tokens and their end of turn."""
    total = count = 0
    for question, answer in pairs:
        prompt, target = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (_prompt(tokenizer, question), answer + tokenizer.eos_token)
        )
        logits = model(input_ids=torch.tensor([prompt + target[:-1]]), logits_to_keep=len(target)).logits[0]
        total += torch.nn.functional.cross_entropy(
            logits.float(), torch.tensor(target), reduction="sum"
        ).item()
        count += len(target)
    return total / count


def count_answers(model: Any, tokenizer: Any, pairs: Pairs) -> tuple[int, int]:
    """Of the greedy answers: those that end in `#### NUMBER` and then stop, and those whose number is right."""
    prompts = [_prompt(tokenizer, question) for question, _ in pairs]
    inputs = tokenizer(
        prompts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
    )
    rows = model.generate(**inputs, max_new_tokens=MOST_NEW_TOKENS, do_sample=False)
    in_form = right = 0
    for row, (_, expected) in zip(rows[:, inputs.input_ids.shape[1] :], pairs, strict=True):
        text, stop, _ = tokenizer.decode(row).partition(tokenizer.eos_token)
        if stop and (found := _FINAL_LINE.search(text)):
            in_form += 1
            right += found[1].replace(",", "") == expected.rpartition("#### ")[2].replace(",", "")
    return in_form, right


def judge(model: str, adapter: Path | None, dtype: str, for_loss: Pairs, to_answer: Pairs) -> dict[str, Any]:
    loaded, tokenizer = load(model, adapter, dtype), AutoTokenizer.from_pretrained(model)
    in_form, right = count_answers(loaded, tokenizer, to_answer)
    return {"loss": held_out_loss(loaded, tokenizer, for_loss), "in_form": in_form, "right": right}


def _prompt(tokenizer: Any, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
