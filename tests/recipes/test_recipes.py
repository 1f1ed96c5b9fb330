"""Each recipe as shipped, with only its model, data and sizes swapped for tiny ones.

The Falcon recipe runs through its SageMaker entry, in tests/launch.
"""

import csv
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM

from benchmarks.random_model import write_config
from qlora_dist.config.parser import settings_from_keywords
from tests import tiny
from tests.families import save_family
from tests.ranks import command, train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "recipes"
# The recipes that only size a run for a model, and that model's shape.
FAMILIES = {
    "qwen3_5_9b": "qwen3.5-9b",
    "gemma3_12b": "gemma3-12b",
    "gemma4_e4b": "gemma4-e4b",
    "mistral3_24b": "mistral3-24b",
    "qwen3_vl_8b": "qwen3-vl-8b",
    "smolvlm_256m": "smolvlm-256m",
    "gpt_oss_20b": "gpt-oss-20b",
    "qwen3_30b_fp8": "qwen3-30b-a3b",
}


def adapter_config(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return config["r"], config["lora_alpha"], config["lora_dropout"], sorted(config["target_modules"])


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    "recipe",
    sorted(
        it
        for it in RECIPES.glob("*.yaml")
        if it.stem not in (*FAMILIES, "dpo_after_sft", "grpo_arithmetic", "smolvlm_pictures")
    ),
    ids=lambda path: path.stem,
)
def test_each_computes_in_bfloat16_and_all_but_one_recompute(recipe, monkeypatch):
    monkeypatch.chdir(ROOT)
    settings = settings_from_keywords({"config": recipe}).settings
    assert settings.model.dtype == "bfloat16"
    assert settings.batch.gradient_checkpointing == (recipe.stem != "qa_deepspeed_gaudi")


@pytest.mark.parametrize("name", sweep(FAMILIES, usual=["qwen3_5_9b", "gpt_oss_20b"]))
def test_a_family_fits_the_gpu_that_its_recipe_names(name, tmp_path):
    recipe = RECIPES / f"{name}.yaml"
    gpu = re.search(r"one GPU of (\d+) GiB", recipe.read_text())[1]
    write_config(tmp_path, FAMILIES[name])
    planned = command("plan", config=recipe, base_model=tmp_path, gpus=1, gpu_memory=f"{gpu}GiB", json=True)
    assert json.loads(planned.succeeded().stdout)["fits"]
    assert "Switched off" not in planned.console and "Using the reference" not in planned.console


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")

    def split(rows):
        return Dataset.from_list(
            [{"text": f"[INST] {r['prompt']} [/INST] {r['completion']}<|im_end|>"} for r in rows]
        )

    DatasetDict(train=split(tiny.sums(16)), test=split(tiny.sums(4, seed=1))).save_to_disk(folder / "data")
    return {
        "config": RECIPES / "mistral_qlora_fsdp.yaml",
        "base_model": save_family(folder / "model", "mistral"),
        "dataset": folder / "data",
        "cache_dir": folder / "cache",
    }


@pytest.mark.parametrize("strategy", sweep(["fsdp", "fsdp1"], usual=["fsdp"]))
def test_mistral(mistral, tmp_path, strategy):
    outcome = train(tmp_path, 2, **mistral, strategy=strategy).succeeded()
    assert (outcome.result["strategy"], outcome.result["steps"]) == (strategy, 6)
    assert ("Beside FSDP2, fsdp1 costs" in outcome.console) == (strategy == "fsdp1")
    assert "2 blocks checkpointed" in outcome.console
    assert [line["step"] for line in outcome.metrics if "eval_loss" in line] == [2, 4, 6]
    assert checkpoints(tmp_path) == [4, 6]
    assert adapter_config(tmp_path) == (16, 8, 0.05, ["k_proj", "o_proj", "q_proj", "v_proj"])
    # One token for each byte, and the one end token that the text has.
    assert outcome.result["tokens"] == 3 * sum(
        len(f"[INST] {r['prompt']} [/INST] {r['completion']}") + 1 for r in tiny.sums(16)
    )
    assert outcome.column("eval_loss")[-1] < outcome.column("eval_loss")[0]


@pytest.mark.exhaustive
def test_mistral_with_answers_only_packing_and_neftune(mistral, tmp_path):
    switches = {"completion_only": True, "response_template": "[/INST]", "instruction_template": "[INST]"}
    outcome = train(
        tmp_path, 2, **mistral, **switches, packing=True, max_length=256, neftune_noise_alpha=5
    ).succeeded()
    assert outcome.result["steps"] == 3
    assert "[/INST]⟦" in outcome.console.replace("] ⟦", "]⟦")


TWO_CALLS = """
import json, sys

sys.modules["bitsandbytes"] = None  # As if it weren't installed.
import qlora_dist

flags = json.loads(sys.argv[1])
results = [qlora_dist.finetune(**flags, resume="never").to_json() for _ in range(2)]
print(json.dumps(results))
"""


@pytest.mark.exhaustive
def test_qwen_lora_as_a_call_made_twice(tmp_path):
    rows = [{"instruction": row["prompt"], "input": "", "output": row["completion"]} for row in tiny.sums(20)]
    flags = {
        "config": str(RECIPES / "qwen_lora_rocm.yaml"),
        "base_model": save_family(tmp_path / "model", "qwen2"),
        "dataset": {"path": tiny.write_jsonl(tmp_path / "alpaca.jsonl", rows), "split": "train[:16]"},
        "cache_dir": str(tmp_path / "cache"),
        "output_dir": str(tmp_path / "out"),
    }
    done = subprocess.run(
        [sys.executable, "-c", TWO_CALLS, json.dumps(flags)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)
    assert first["status"] == second["status"] == "finished"
    assert first["train_loss"] == second["train_loss"]
    assert first["steps"] == 1 and first["train_seconds"] > 0 and "CPU" in first["device_name"]
    assert "Training: 16 examples" in done.stderr and "### Instruction:" in done.stderr
    assert "Below is an instruction" not in done.stderr
    line = json.loads((tmp_path / "out" / "metrics.jsonl").read_text())
    assert line["learning_rate"] == 2e-4
    assert yaml.safe_load((tmp_path / "out" / "run_config.yaml").read_text())["global_batch_size"] == 8
    assert checkpoints(tmp_path / "out") == []


@pytest.fixture
def questions(llama, tmp_path):
    with (tmp_path / "questions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Question", "Answer"), *(row.values() for row in tiny.sums(8))])
    return {
        "config": RECIPES / "qa_deepspeed_gaudi.yaml",
        "base_model": llama,
        "dataset": tmp_path / "questions.csv",
        "cache_dir": tmp_path / "cache",
        "global_batch_size": 2,
        "before": functools.partial(os.chdir, ROOT),
    }


@pytest.mark.exhaustive
def test_questions_under_deepspeed(questions, tmp_path):
    output = tmp_path / "out"
    outcome = train(output, 2, **questions).succeeded()
    assert (outcome.result["strategy"], outcome.result["steps"], outcome.result["eval_loss"]) == (
        "zero2",
        12,
        None,
    )
    assert "no paged memory on cpu" in outcome.console
    rates = outcome.column("learning_rate")
    assert rates.index(max(rates)) == 4
    assert len(checkpoints(output)) == 5
    assert not list(output.glob("checkpoint-*/optimizer*"))
    assert AutoModelForCausalLM.from_pretrained(output / "merged").num_parameters() > 0

    (output / "result.json").unlink()
    refused = train(output, 1, **questions)
    assert refused.codes == [2] and "--save_only_model" in refused.console


def test_questions_as_a_full_fine_tune(questions, llama, tmp_path):
    train(tmp_path / "out", 2, **questions, lora_r=0, merge=False).succeeded()
    trained, before = (AutoModelForCausalLM.from_pretrained(path) for path in (tmp_path / "out", llama))
    assert not torch.equal(trained.lm_head.weight, before.lm_head.weight)


def wandb_history(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    # An offline run is a LevelDB log: a header, then blocks of 32 KiB with pieces of protobuf records.
    content = next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    position, pieces = 7, b""
    while position + 7 <= len(content):
        if (left := -position % 2**15) < 7:
            position += left
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        pieces += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            record, pieces = Record.FromString(pieces), b""
            if record.HasField("history"):
                yield {
                    item.key or "/".join(item.nested_key): json.loads(item.value_json)
                    for item in record.history.item
                }


def test_qwen_full_with_an_offline_wandb_run(tmp_path):
    rows = [{"query": row["prompt"], "response": row["completion"], "type": "sum"} for row in tiny.sums(6)]
    model = save_family(tmp_path / "model", "qwen2", max_position_embeddings=2048)
    outcome = train(
        tmp_path / "out",
        config=RECIPES / "qwen_full_quantized.yaml",
        base_model=model,
        dataset=tiny.write_jsonl(tmp_path / "math.jsonl", rows),
        cache_dir=tmp_path / "cache",
        max_steps=4,
        logging_steps=2,
        freeze_embeddings=True,
        env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"},
    ).succeeded()
    assert "Let's think step by step." in outcome.console and "(100%)" in outcome.console.replace(
        "(99%)", "(100%)"
    )
    assert outcome.column("learning_rate") == [1e-4, 1e-4]
    logged = [row for row in wandb_history(tmp_path / "out") if "train/loss" in row]
    for name in ("loss", "grad_norm", "peak_memory_bytes"):
        assert [row[f"train/{name}"] for row in logged] == pytest.approx(outcome.column(name))
    trained, before = (AutoModelForCausalLM.from_pretrained(path).model for path in (tmp_path / "out", model))
    assert torch.equal(trained.embed_tokens.weight, before.embed_tokens.weight)
    assert not torch.equal(trained.layers[0].mlp.up_proj.weight, before.layers[0].mlp.up_proj.weight)
