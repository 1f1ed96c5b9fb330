"""The configs of LLaMA-Factory's v1 trainer keep their meaning, or name all that is unsupported."""

from pathlib import Path

import pytest
import yaml

from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.data.prepare import prepare_data
from tests import tiny
from tests.data.runs import DATE, Preparer
from tests.tools import converting

ALPACA = {"instruction": "Add ", "input": "1 + 1", "output": "2"}


def turn(role, text, kind="text"):
    return {
        "role": role,
        "content": [{"type": kind, "value": text}],
        "loss_weight": float(role == "assistant"),
    }


def chat(answer):
    return [{"role": "user", "content": "Add 1 + 1"}, {"role": "assistant", "content": answer}]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(keys, row=ALPACA, **entry):
    tiny.write_jsonl(Path("rows.jsonl"), [row])
    Path("index.yaml").write_text(
        yaml.safe_dump({"rows": {"path": "rows.jsonl", "source": "local", **entry}})
    )
    return converting.convert({"model": "org/model", "train_dataset": "index.yaml"} | keys)


def converted_settings():
    return settings_from_keywords({"config": "ours.yaml", "cache_dir": "cache"}, command="inspect").settings


@pytest.mark.parametrize(
    ("keys", "meaning"),
    [
        (
            {"max_new_tokens": 128, "dist_config": {"name": "fsdp2", "dcp_path": None}},
            {"lora_r": 0, "learning_rate": 1e-4, "lr_scheduler_type": "constant", "weight_decay": 0.01}
            | {"per_device_batch_size": 1, "dtype": "bfloat16", "max_length": 2048, "max_new_tokens": None},
        ),
        (
            {"peft_config": {"name": "lora", "r": 4}, "quant_config": {"name": "bnb"}},
            {
                "lora_r": 4,
                "lora_alpha": 16,
                "lora_dropout": 0.05,
                "lora_targets": "all-linear",
                "quantization": "nf4",
            },
        ),
        ({"peft_config": {"name": "lora"}, "quant_config": {"name": "auto"}}, {"quantization": "none"}),
        ({"dist_config": {"name": "fsdp2", "offload_params": True}}, {"offload": True}),
        ({"cp_size": 2, "dp_size": 3}, {"global_batch_size": 3}),
        ({"cp_size": 2, "global_batch_size": 8}, {"global_batch_size": 8}),
        ({"batching_strategy": "dynamic_padding_free"}, {"packing": True}),
        ({"batching_strategy": "padding_free"}, {"packing": False}),
    ],
)
def test_the_meaning_is_kept(keys, meaning):
    assert convert(keys).unsupported == []
    flags = converted_settings().to_flat()
    assert {name: flags[name] for name in meaning} == meaning


@pytest.mark.parametrize(
    ("row", "entry", "answers"),
    [
        (ALPACA, {"converter": "alpaca", "size": 1}, "2"),
        ({"messages": [turn("user", "Add 1 + 1"), turn("assistant", "2")]}, {}, "2"),
        ({"prompt": "Add 1 + 1", "chosen": chat("2"), "rejected": chat("3")}, {"converter": "pair"}, "23"),
        (
            {
                f"{side}_messages": [turn("user", "Add 1 + 1"), turn("assistant", answer)]
                for side, answer in (("chosen", "2"), ("rejected", "3"))
            },
            {},
            "23",
        ),
    ],
)
def test_each_form_of_its_data_gets_its_text(tmp_path, row, entry, answers):
    assert convert({}, row, **entry).unsupported == []
    settings, prepare = converted_settings(), Preparer(tmp_path, tiny.tiny_tokenizer())
    data = prepare_data(
        settings.data,
        prepare.tokenizer,
        context_length=None,
        vocab_size=len(prepare.tokenizer),
        start_date=DATE,
        show_progress=False,
        objective=settings.objective.objective,
    )
    prompt = "<|im_start|>user\nAdd 1 + 1<|im_end|>\n<|im_start|>assistant\n"
    assert [it.strip() for it in prepare.show(data.train)] == [f"{prompt}«{it}<|im_end|>»" for it in answers]


@pytest.mark.parametrize(
    ("keys", "data", "cause"),
    [
        ({"peft_config": {"name": "freeze", "freeze_trainable_layers": 2}}, {}, "finetuning_type freeze"),
        ({"optim_config": {"name": "muon"}}, {}, "optim_config"),
        ({"dist_config": {"name": "fsdp2", "dcp_path": "weights"}}, {}, "dcp_path"),
        ({"train_dataset": "org/set/index.yaml"}, {}, "Download it"),
        ({}, {"converter": "mine"}, "converter mine"),
        ({}, {"row": {"messages": [turn("user", "a.jpg", "image_url")]}}, "image_url parts"),
    ],
)
def test_what_cannot_be_kept_is_named_once(keys, data, cause):
    assert [cause in it for it in convert(keys, **data).unsupported] == [True]
