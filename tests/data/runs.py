"""Prepares data as a run would, and reads the result back as text."""

import datetime
import importlib.util
import json
import re
import shlex
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from qlora_dist.config.data import DataSettings
from qlora_dist.data.prepare import prepare_data
from qlora_dist.errors import InputError

TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
DATE = datetime.date(2031, 2, 3)


class Preparer:
    def __init__(self, folder, tokenizer):
        self.folder = folder
        self.tokenizer = tokenizer

    def __call__(self, dataset, *, context_length=None, date=DATE, objective="sft", inherited=None, **flags):
        """`dataset` is a list of rows, or what the flag takes."""
        if isinstance(dataset, list) and isinstance(dataset[0], dict) and "path" not in dataset[0]:
            dataset = self.write("rows.jsonl", dataset)
        dataset = str(dataset) if isinstance(dataset, Path) else dataset
        return prepare_data(
            DataSettings(dataset=dataset, **{"cache_dir": str(self.folder / "cache"), **flags}),
            self.tokenizer,
            context_length=context_length,
            vocab_size=len(self.tokenizer),
            start_date=date,
            show_progress=False,
            objective=objective,
            inherited=inherited,
        )

    def write(self, name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def marked(self, dataset, **flags):
        return self.show(self(dataset, **flags).train)

    def refusal(self, dataset, **flags):
        with pytest.raises(InputError) as refused:
            self(dataset, **flags)
        return refused.value

    def show(self, store):
        """Each example's text, with what is supervised between « and »."""
        return ["".join(f"«{text}»" if learn else text for text, learn in self.runs(it)) for it in store]

    def runs(self, example):
        pairs = zip(example.input_ids.tolist(), example.labels.tolist(), strict=True)
        for learn, group in groupby(pairs, key=lambda pair: pair[1] != -100):
            yield self.tokenizer.decode([token for token, _ in group]), learn

    def answers(self, example):
        return [text for text, learn in self.runs(example) if learn]


def advised(refusal):
    """The flags of each reading that a refusal suggests."""
    readings = []
    for line in re.findall(r"^  .*?: (--.*)", refusal.fix, re.MULTILINE):
        words = shlex.split(line)
        values = (json.loads(it) if it[0] == "[" or it.isdigit() else it for it in words[1::2])
        readings.append(dict(zip((word.removeprefix("--") for word in words[::2]), values, strict=True)))
    return readings


def llama_like_tokenizer(prepend_scheme="first"):
    """SentencePiece's habits: spaces become ▁, one is put before the text, and BOS is added."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    core.decoder = decoders.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"],
        initial_alphabet=["\n", *map(chr, range(33, 127))],
        show_progress=False,
    )
    core.train_from_iterator(["The capital is Paris [INST] yes no [/INST]"], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>")


def trl_template(name):
    return str(TRL_TEMPLATES / f"{name}.jinja")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(number, **arguments):
    return {
        "id": f"call0000{number}",
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }


def result(number, text):
    return {"role": "tool", "content": text, "tool_call_id": f"call0000{number}", "name": "weather"}


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": PARAMETERS}}
]
