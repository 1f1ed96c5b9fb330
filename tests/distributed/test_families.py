"""Each model family on two FSDP2 ranks against plain transformers and peft, and then merged."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import reference as plain
from tests.families import FAMILIES, save_family, takes_fast_step
from tests.ranks import train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = {"target_modules": ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def family_flags(base, folder, family):
    # Stored in float32, since a merged model takes the type of its base.
    model = save_family(folder, family, dtype=torch.float32)
    return {**base, "base_model": model, "max_steps": 3, "per_device_batch_size": 3}


def reference_for(flags, family):
    if family in ("mixtral", "qwen3_moe"):
        return plain.train_plainly(flags, model=plain.load_dequantized(flags["base_model"]), **EXPERTS)
    if family.startswith("falcon"):
        return plain.train_plainly(flags, model=plain.load_dequantized(flags["base_model"]))
    return plain.train_plainly(flags)


@pytest.mark.parametrize(
    "family",
    sweep(FAMILIES, usual=["qwen3_moe", "gemma2"]),
)
def test_a_family_matches_plain_transformers_and_merges(base, tmp_path, family):
    if family == "falcon_alibi" and not takes_fast_step(family):
        pytest.skip(
            "this transformers' eager and default attention disagree on ALiBi, so there is no reference"
        )
    flags = family_flags(base, tmp_path / "model", family)
    expected = reference_for(flags, family)
    outcome = train(tmp_path / "run", 2, **flags, strategy="fsdp", merge=True).succeeded()
    assert outcome.result["fast_path"] and "Switched off" not in outcome.console
    expected.check(outcome)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "merged", attn_implementation="eager")
    assert plain.held_out_loss(merged, flags) == pytest.approx(expected.eval_loss, abs=1e-4)


@pytest.mark.parametrize(
    ("strategy", "ranks"), sweep([("auto", 1), ("fsdp", 2), ("zero3", 2)], usual=[("fsdp", 2)])
)
def test_experts_are_quantised_and_sharded_and_may_go_unused(base, tmp_path, strategy, ranks):
    # The epoch's last update has one example, so one rank runs only a filler, which uses 4 of 16 experts at most.
    flags = {**family_flags(base, tmp_path / "model", "qwen3_moe"), "global_batch_size": 11}
    expected = reference_for(flags, "qwen3_moe")
    outcome = train(
        tmp_path / "run", ranks, **flags, strategy=strategy, merge=strategy == "zero3"
    ).succeeded()
    expected.check(outcome)
    sizes = {
        name: tensor.numel()
        for name, tensor in plain.load_base(flags["base_model"], quantization="none").named_parameters()
    }
    total, quantised = sum(sizes.values()), sum(size for name, size in sizes.items() if "_proj" in name)
    assert f"{quantised / total:.1%} of the {total:,} base weights are quantised" in outcome.console
    assert not any("mlp.gate." in name for name in outcome.weights)
    assert max(rank["base_weight_bytes"] for rank in outcome.result["ranks"]) < (
        0.52 * quantised + 4 * (total - quantised)
    ) * (1 if ranks == 1 else 0.6)
    assert (tmp_path / "run" / "merged").exists() == (strategy == "zero3")


@pytest.mark.exhaustive
def test_the_router_is_trained_when_asked(base, tmp_path):
    flags = family_flags(base, tmp_path / "model", "mixtral")
    model = plain.load_dequantized(flags["base_model"])
    expected = plain.train_plainly(
        flags, model=model, target_modules=ATTENTION, target_parameters=["gate.weight"]
    )
    expected.check(train(tmp_path / "run", 2, **flags, lora_targets="attention,gate").succeeded())
