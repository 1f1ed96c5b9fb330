"""The reference for images: the model's processor, its own forward pass on pixels, and plain peft.

It imports nothing from qlora_dist.
"""

import math
import re

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import get_linear_schedule_with_warmup

from benchmarks.census.checkpoints import own_class
from tests.reference import Reference
from tests.vision.models import SEEING, load_processor

SIZES = [(40, 30), (40, 30), (24, 50), (33, 33)]


def write_images(folder):
    """Noise. The first two have one size, and so the same placeholders."""
    for number, size in enumerate(SIZES):
        pixels = np.random.default_rng(number).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def row(question, answer, *images):
    """A second image follows the question."""
    parts = [{"type": "image", "path": f"{number}.png"} for number in images]
    parts.insert(1, {"type": "text", "text": question})
    answer = [{"type": "text", "text": answer}]
    return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]}


ROWS = [
    row("What is it?", "Noise.", 0),
    row("What is it?", "Snow.", 1),
    row("What colour?", "All.", 0),
    row("Add 1, 2.", "3"),
    row("Which?", "The left.", 2, 3),
    row("Alike?", "Yes.", 0, 0),
    row("Say a.", "a"),
]
HELD_OUT = [row("What is it?", "Dots.", 2), row("Add 2, 2.", "4"), row("Which?", "None.", 1, 0)]


def load_model(folder, name):
    return own_class(name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def prompt_inputs(processor, messages, folder, *, asking=True):
    parts = [
        part for message in messages if isinstance(message["content"], list) for part in message["content"]
    ]
    images = [Image.open(folder / part["path"]) for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=asking, tokenize=False)
    return processor(
        text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
    )


def encode(model_folder, name, rows, folder):
    """For each row the model's inputs, and where its last answer starts and ends."""
    processor = load_processor(model_folder, name)
    end = processor.tokenizer.convert_tokens_to_ids(SEEING[name].end_of_turn)
    examples = []
    for messages in (it["messages"] for it in rows):
        start = prompt_inputs(processor, messages[:-1], folder)["input_ids"].shape[1]
        inputs = prompt_inputs(processor, messages, folder, asking=False)
        examples.append((inputs, start, 1 + inputs["input_ids"][0].tolist().index(end, start)))
    return examples


def answer_log_prob(model, inputs, start, stop):
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : stop - 1].float()
    return -torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, start:stop], reduction="sum")


def mean_loss(model, examples):
    return -sum(answer_log_prob(model, *it) for it in examples) / sum(
        stop - start for _, start, stop in examples
    )


def with_lora(model, flags):
    """On the decoder's linear layers and, with train_vision, on the tower's and the projector's."""
    wanted = flags.get("lora_targets", "")
    linear = [name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear)]
    targets = [it for it in linear if re.search(r"(language|text)_model\.layers", it) and it.endswith(wanted)]
    matrices = []
    if flags.get("train_vision"):
        targets += [it for it in linear if not re.search(r"(language|text)_model|lm_head|\.head\.", it)]
        matrices = [
            name for name, _ in model.named_parameters() if name.endswith("mm_input_projection_weight")
        ]
    torch.manual_seed(42)
    rank = flags["lora_r"]
    return get_peft_model(
        model,
        LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, target_parameters=matrices or None),
    )


def train_plainly(flags, name, folder):
    model = with_lora(load_model(flags["base_model"], name), flags).eval()
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=flags["learning_rate"], weight_decay=0)
    schedule = get_linear_schedule_with_warmup(optimizer, flags["warmup_steps"], flags["max_steps"])
    examples = encode(flags["base_model"], name, ROWS, folder)
    size = flags["global_batch_size"]
    reference = Reference(model)
    for step in range(flags["max_steps"]):
        epoch, position = divmod(step, math.ceil(len(examples) / size))
        order = np.random.default_rng([42, epoch]).permutation(len(examples))
        update = [examples[index] for index in order[position * size : (position + 1) * size]]
        loss = mean_loss(model, update)
        loss.backward()
        for tensor in trainable:
            tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        reference.losses.append(loss.item())
        reference.grad_norms.append(torch.nn.utils.clip_grad_norm_(trainable, 1.0).item())
        reference.tokens += sum(inputs["input_ids"].shape[1] for inputs, *_ in update)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    reference.eval_loss = held_out_loss(model, flags["base_model"], name, folder)
    return reference


@torch.no_grad()
def held_out_loss(model, processor_folder, name, folder):
    return mean_loss(model.eval(), encode(processor_folder, name, HELD_OUT, folder)).item()


@torch.no_grad()
def greedy_answers(model, processor_folder, name, folder, most_tokens):
    processor = load_processor(processor_folder, name)
    answers = []
    for messages in (it["messages"] for it in HELD_OUT):
        inputs = prompt_inputs(processor, messages[:-1], folder)
        ids = model.eval().generate(
            **inputs, max_new_tokens=most_tokens, do_sample=False, pad_token_id=0, eos_token_id=2
        )
        answer = ids[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append(processor.tokenizer.decode(answer[:-1] if answer[-1] == 2 else answer))
    return answers
