"""Shared rows, activations on the host and a divided vocabulary, on GPUs."""

import pytest
import torch

from tests import tiny
from tests.gpu.checks import assert_few_syncs, assert_same_run, assert_whole_fast_step
from tests.gpu.devices import ARE_REAL
from tests.gpu.emulator import H100, T4

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "ranks", "flags"),
    [
        (H100, 2, {"sequence_parallel": 2, "offload_activations": True, "strategy": "fsdp"}),
        (T4, 2, {"sequence_parallel": 2, "strategy": "ddp"}),
        pytest.param(H100, 4, {"sequence_parallel": 4, "strategy": "hsdp"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_it_is_the_cpus_run(gpus, bundles, on_cpu, gpu, ranks, flags):
    dtype = "bfloat16" if gpu == H100 else "float16"
    outcome = gpus.train(ranks, gpu=gpu, **{**bundles["tokens"], **flags, "dtype": dtype}).succeeded()
    assert_whole_fast_step(outcome)
    assert f"sequence parallel over {ranks}" in outcome.console
    assert_same_run(outcome, on_cpu("tokens", dtype))
    assert_few_syncs(outcome)


def count_the_peak_from_each_update():
    from qlora_dist.training.trainer import Trainer

    def update(trainer, plainly=Trainer.train_step):
        torch.cuda.reset_peak_memory_stats()
        return plainly(trainer)

    Trainer.train_step = update


@pytest.mark.exhaustive
def test_offloaded_inputs_leave_the_card_and_change_no_bit(gpus, base, tmp_path):
    blocks, tokens = 16, 500
    rows = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [{"input_ids": [3 + place % 250 for place in range(tokens)]}]
    )
    flags = {**base, "dataset": rows, "eval_dataset": None, "max_steps": 2, "dtype": "bfloat16"}
    flags |= {
        "gradient_checkpointing": True,
        "lora_targets": "q_proj",
    }  # Few gradients, which would move the peak.
    flags |= {"base_model": tiny.save_tiny_model(tmp_path / "model", num_hidden_layers=blocks)}
    kept, offloaded = (
        gpus.train(**flags, offload_activations=on, fault=count_the_peak_from_each_update).succeeded()
        for on in (False, True)
    )
    assert "with their inputs on the host" in offloaded.console
    assert offloaded.column("grad_norm") == pytest.approx(
        kept.column("grad_norm"), rel=1e-3 * ARE_REAL, abs=0
    )
    saved = kept.column("peak_memory_bytes")[-1] - offloaded.column("peak_memory_bytes")[-1]
    assert saved >= (blocks - 3) * tokens * tiny.SHAPE["hidden_size"] * 2
