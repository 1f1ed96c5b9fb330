"""GRPO on real ranks: the same completions, rewards and gradients on any layout, and over a kill."""

import functools
import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from tests import reference as plain
from tests.export.adapters import peft_adapter
from tests.families import save_family
from tests.rl.conftest import assert_same_run, completions, grpo, named
from tests.runtime import faults
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

LAYOUTS = {
    **{name: {"strategy": name} for name in ("ddp", "fsdp", "fsdp1", "hsdp", "zero1", "zero2", "zero3")},
    "ulysses": {"strategy": "fsdp", "sequence_parallel": 2},
    "offload": {"strategy": "fsdp", "offload": True},
}
SHARDED = ("fsdp", "fsdp1", "zero3", "ulysses")


@pytest.fixture(scope="module")
def variants(flags, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("initial") / "adapter"
    peft_adapter(adapter, flags["base_model"])
    mixed = flags | {"reward_funcs": named("letters_of_odd_rows", "digits"), "top_p": 0.9}
    with_kl = mixed | {"beta": 0.3, "num_iterations": 2, "temperature": 0.8}
    return {"plain": mixed, "kl": with_kl, "adapter": with_kl | {"init_adapter": adapter, "lora_r": None}}


@pytest.fixture(scope="module")
def unbroken(variants, tmp_path_factory):
    return functools.cache(
        lambda name: grpo(tmp_path_factory.mktemp("unbroken"), **variants[name]).succeeded()
    )


@pytest.mark.parametrize(
    ("layout", "variant"),
    sweep(
        [(layout, variant) for layout in LAYOUTS for variant in ("plain", "kl", "adapter")],
        usual=[("fsdp", "kl"), ("zero3", "plain")],
    ),
)
def test_two_ranks_give_the_run_of_one_process(variants, unbroken, tmp_path, layout, variant):
    outcome = grpo(tmp_path, 2, **variants[variant] | {"per_device_batch_size": 3}, **LAYOUTS[layout])
    assert_same_run(outcome, unbroken(variant))
    held, whole = (it.result["ranks"][0]["base_weight_bytes"] for it in (outcome, unbroken(variant)))
    assert outcome.result["strategy"] == LAYOUTS[layout]["strategy"]
    # FSDP1 holds the embedding in float32, which makes its one copy 1.65 times as large.
    assert layout not in SHARDED or held < 0.6 * whole * (1.65 if layout == "fsdp1" else 1)


def test_a_kill_between_two_iterations_and_a_lost_initial_adapter_change_nothing(
    variants, unbroken, tmp_path
):
    adapter = shutil.copytree(variants["adapter"]["init_adapter"], tmp_path / "initial")
    flags, folder = variants["adapter"] | {"init_adapter": adapter, "save_steps": 1}, tmp_path / "run"
    kill = faults.in_update(2, faults.send("SIGKILL"))
    assert grpo(folder, 2, **flags, strategy="fsdp", before=kill).codes == [-9, -9]
    shutil.rmtree(adapter)
    resumed = grpo(folder, 2, **flags, strategy="zero3")
    assert "checkpoint-1" in resumed.console
    assert_same_run(resumed, unbroken("adapter"))


def test_a_resume_drops_the_completions_after_its_checkpoint(variants, unbroken, tmp_path):
    flags = variants["plain"] | {"save_steps": 2}
    assert grpo(tmp_path, **flags, before=faults.in_update(4, faults.send("SIGKILL"))).codes == [-9]
    assert completions(tmp_path)[-1]["step"] == 3
    with (tmp_path / "completions.jsonl").open("a") as file:
        file.write('{"step": 4, "pro')
    assert_same_run(grpo(tmp_path, 2, **flags, strategy="fsdp"), unbroken("plain"))


def test_the_reference_is_the_initial_adapter_and_not_the_base(unbroken):
    kl = unbroken("adapter").column("kl")
    assert kl[0] == pytest.approx(0, abs=1e-7) and kl[-1] > 1e-4


def test_plain_peft_gives_the_held_out_completions(variants, unbroken):
    folder, base = unbroken("plain").folder, variants["plain"]["base_model"]
    model, tokenizer = (
        PeftModel.from_pretrained(plain.load_base(base), folder),
        AutoTokenizer.from_pretrained(folder),
    )
    lines = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    assert len(lines) == 3
    for line in lines:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": line["question"]}], add_generation_prompt=True, return_tensors="pt"
        )
        with torch.no_grad():
            ids = model.generate(**prompt, max_new_tokens=8, do_sample=False)[
                0, prompt["input_ids"].shape[1] :
            ]
        assert tokenizer.decode(ids).removesuffix("<|im_end|>") == line["answer_after"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("gemma2", {"temperature": 0.6}),
        ("mixtral", {"beta": 0.1}),
        ("llama", {"lora_r": 0, "learning_rate": 1e-4}),
        ("llama", {"fast_path": False, "temperature": 0.6}),
        ("llama", {"use_dora": True, "train_tokens": "<|im_end|>", "beta": 0.1, "lora_dropout": 0.1}),
    ],
)
def test_other_models_and_ways_of_training(flags, tmp_path, family, own):
    flags = flags | {"base_model": save_family(tmp_path / "model", family), "max_steps": 3} | own
    expected = grpo(tmp_path / "one", **flags).succeeded()
    assert_same_run(grpo(tmp_path / "two", 2, **flags, strategy="fsdp"), expected)
