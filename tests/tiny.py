"""Tiny random models, a tokenizer and example rows, all made on the spot."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 272,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}


def tiny_tokenizer():
    """One token for each byte, and ChatML."""
    alphabet = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_model(folder, model_type="llama", *, seed=0, dtype=torch.bfloat16, shape=SHAPE, **config):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**shape, **config}))
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def sums(count, seed=0):
    """Questions and answers of uneven lengths."""
    rng = random.Random(seed)
    terms = [[rng.randrange(100) for _ in range(rng.randint(2, 7))] for _ in range(count)]
    return [
        {"prompt": f"Add {', '.join(map(str, row))}.", "completion": f"{'+'.join(map(str, row))}={sum(row)}"}
        for row in terms
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def labelled(count, seed=0):
    """A classification that a tiny model half learns in a few updates: the prompt's last word is its class."""
    rng = random.Random(seed)
    labels = [rng.choice("abc") for _ in range(count)]
    return [
        {"id": number, "prompt": f"{'z' * rng.randrange(9)} {label * 6}", "completion": label}
        for number, label in enumerate(labels)
    ]


def pairs(count, seed=0):
    """A sum, against one that is cut short or has more after it."""
    rng = random.Random(seed)
    return [
        {
            "prompt": row["prompt"],
            "chosen": row["completion"],
            "rejected": rng.choice(
                [row["completion"][:3] + "?", f"{row['completion']} or {rng.randrange(999)}"]
            ),
        }
        for row in sums(count, seed)
    ]


def labelled_answers(count, seed=0):
    """Two of three are good."""
    return [
        {
            "prompt": row["prompt"],
            "completion": row["chosen" if number % 3 else "rejected"],
            "label": bool(number % 3),
        }
        for number, row in enumerate(pairs(count, seed))
    ]
