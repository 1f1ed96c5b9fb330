"""A trained router's balance loss is transformers' own of each example, on any layout."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from qlora_dist.checkpoint.migrate import settings_for_resume
from qlora_dist.config.settings import Settings
from qlora_dist.engine import build
from tests import reference as plain
from tests import tiny
from tests.families import save_family
from tests.hub_layouts import save_checkpoint
from tests.ranks import train

pytestmark = pytest.mark.slow

COEFFICIENT = 2.0


@pytest.fixture(scope="module")
def flags(base, tmp_path_factory):
    """One update of all five rows, which share their first tokens."""
    folder = tmp_path_factory.mktemp("mixture")
    return {
        **base,
        "base_model": save_family(folder / "model", "qwen3_moe", router_aux_loss_coef=COEFFICIENT),
        "dataset": tiny.write_jsonl(folder / "rows.jsonl", tiny.sums(5)),
        "eval_dataset": None,
        "global_batch_size": 5,
        "max_steps": 1,
        "lora_r": 0,
    }


def plain_update(flags, coefficient=COEFFICIENT):
    """The loss, the balance loss and the gradient's norm."""
    model = AutoModelForCausalLM.from_pretrained(flags["base_model"], dtype=torch.float32)
    examples = plain.encode(flags["base_model"], flags["dataset"])
    line_break = torch.tensor(tiny.tiny_tokenizer().encode("\n"))
    passes = [model(torch.cat([ids, line_break])[None], output_router_logits=True) for ids, _ in examples]
    loss, balance = plain.mean_loss(model, examples), torch.stack([it.aux_loss for it in passes]).mean()
    (loss + coefficient * balance).backward()
    return [
        loss.item(),
        balance.item(),
        torch.nn.utils.get_total_norm([it.grad for it in model.parameters()]).item(),
    ]


def first_update(outcome):
    return [outcome.succeeded().metrics[0].get(name) for name in ("loss", "router_aux_loss", "grad_norm")]


def tile_the_blocks():
    recompute = build.checkpoint_blocks
    build.checkpoint_blocks = lambda blocks, host: (
        build.tile_mlps_and_norms(blocks, 16),
        recompute(blocks, host),
    )


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {"fast_path": False, "per_device_batch_size": 3}),
        (1, {"per_device_batch_size": 5, "gradient_checkpointing": True, "before": tile_the_blocks}),
        (2, {"strategy": "fsdp", "sequence_parallel": 2, "gradient_checkpointing": True}),
        (2, {"strategy": "zero3", "per_device_batch_size": 1}),
        exhaustive(2, {"strategy": "ddp", "per_device_batch_size": 1}),
        exhaustive(2, {"strategy": "fsdp1"}),
        exhaustive(1, {"compile": True, "gradient_checkpointing": True}),
    ],
    ids=lambda it: "-".join(it) if isinstance(it, dict) else None,
)
def test_the_update_is_that_of_transformers_on_each_example(flags, tmp_path, ranks, layout):
    expected = plain_update(flags)
    assert abs(expected[2] - plain_update(flags, 0)[2]) > 0.01
    assert first_update(train(tmp_path, ranks, **flags | layout)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["gpt_oss", exhaustive("mixtral")])
def test_an_adapter_on_the_router_gets_it_and_a_frozen_router_has_none(flags, tmp_path, family):
    model = save_family(tmp_path / "model", family, router_aux_loss_coef=COEFFICIENT)
    flags = {**flags, "base_model": model, "lora_r": 4, "quantization": "none"}
    targets = ["q_proj", "router" if family == "gpt_oss" else "gate"]
    loss, balance, norm = first_update(train(tmp_path / "a", **flags, lora_targets=targets))
    assert [loss, balance] == pytest.approx(plain_update(flags)[:2], abs=1e-4)
    without = first_update(train(tmp_path / "b", **flags, lora_targets=targets, router_aux_loss_coef=0))
    assert without[1] is None and abs(without[2] - norm) > 1e-3
    refused = train(tmp_path / "c", **flags, lora_targets="q_proj", router_aux_loss_coef=1)
    assert refused.codes == [2] and "trains none" in refused.console


def as_an_earlier_release():
    from_flat = Settings.from_flat
    Settings.from_flat = lambda values: from_flat({**values, "rules": 2, "router_aux_loss_coef": 0.0})


def test_a_run_of_an_earlier_release_goes_on_without_it_and_on_its_base_in_nf4(base, tmp_path):
    assert (
        settings_for_resume(
            Settings.from_flat({"base_model": "m", "dataset": "d"}), {}, rules=2
        ).optimizer.router_aux_loss_coef
        == 0
    )
    flags = {**base, "base_model": save_checkpoint(tmp_path / "base", "mxfp4"), "max_steps": 3}
    flags |= {"lora_targets": "q_proj,router", "save_steps": 2}
    whole = train(tmp_path / "whole", **flags, before=as_an_earlier_release).succeeded()
    resumed = train(tmp_path / "run", **flags, resume=whole.folder / "checkpoint-2", merge=True).succeeded()
    assert resumed.column("grad_norm") == whole.column("grad_norm") and not resumed.column("router_aux_loss")
    merged = AutoModelForCausalLM.from_pretrained(resumed.folder / "merged")
    assert json.loads((resumed.folder / "merged" / "merge.json").read_text())["quantization"] == "nf4"
    assert plain.held_out_loss(merged, flags) == pytest.approx(whole.result["eval_loss"], abs=1e-4)
