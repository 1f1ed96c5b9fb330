"""Small runs with a real tokenizer, since llama.cpp's converter knows tokenizers by their behaviour."""

import functools
import os

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from qlora_dist.errors import InputError
from qlora_dist.export.llama_cpp import find_llama_cpp
from tests import tiny
from tests.ranks import train

ANSWERS = {
    "I was billed twice.": "Billing team",
    "It crashes.": "Bug report",
    "Where is my parcel?": "Shipping",
}
SYSTEM = 'You sort {{ tickets }} into "teams".'
RUNS = {
    "plain": ("instruct", {"system_prompt": SYSTEM}),
    "rslora": ("instruct", {"use_rslora": True, "lora_alpha": 8}),
    "added_tokens": (
        "base",
        {
            "chat_template": "llama3",
            "train_tokens": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        },
    ),
    # llama.cpp knows the usual stop tokens by their spelling, whatever the file says.
    "own_stop": (
        "base",
        {"chat_template": "{% for it in messages %}{{ it.content }}<empty_output>{% endfor %}"},
    ),
    "no_chat": ("base", {}),
}


@pytest.fixture(scope="session")
def llama_cpp():
    try:
        return find_llama_cpp(None)
    except InputError as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


def save_model(folder, kind):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    if kind == "base":
        tokenizer.chat_template = None
        tokenizer.bos_token = tokenizer.eos_token = tokenizer.pad_token = "<|endoftext|>"
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, **ids))
    # With the usual small weights, no adapter could make a frozen head sure of a token.
    torch.nn.init.normal_(model.lm_head.weight, std=0.3)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the folder of one of RUNS, which has learned ANSWERS."""
    folder = tmp_path_factory.mktemp("gguf")
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in ANSWERS.items()]
    dataset = tiny.write_jsonl(folder / "train.jsonl", rows)
    model = functools.cache(lambda kind: save_model(folder / kind, kind))

    @functools.cache
    def run(name):
        kind, flags = RUNS[name]
        schedule = {"global_batch_size": 3, "max_steps": 80, "learning_rate": 5e-3, "report_prompts": 0}
        places = {"base_model": model(kind), "dataset": dataset, "cache_dir": folder / "cache"}
        return train(folder / name, **places, **schedule, **flags, dtype="float32").succeeded().folder

    return run
