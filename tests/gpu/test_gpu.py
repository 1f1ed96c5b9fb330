"""`pytest -m gpu`: one CUDA card, random models, no network."""

import importlib.util

import pytest
import torch

from qlora_dist.model.fast.attention import varlen_kernel_works
from qlora_dist.runtime.device import claim_device
from tests import reference as plain
from tests.families import save_family
from tests.ranks import train

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

needs_deepspeed = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="DeepSpeed isn't installed"
)
ONE_CARD = {"CUDA_VISIBLE_DEVICES": "0"}


def test_the_variable_length_kernel_is_in_use():
    device = claim_device(0, 1)
    assert varlen_kernel_works(device, torch.bfloat16) == device.has_varlen_attention


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, {}),
        (1, {"fast_path": False}),
        (1, {"gradient_checkpointing": True}),
        (1, {"strategy": "fsdp", "offload": True}),
        pytest.param(1, {"strategy": "zero3", "offload": True}, marks=needs_deepspeed),
        # One FSDP2 rank skips gathering, so two share the card and talk by gloo.
        (2, {"strategy": "fsdp"}),
        (2, {"strategy": "ddp"}),
    ],
    ids=str,
)
def test_the_run_equals_the_plain_loop(base, tmp_path, dtype, tolerance, ranks, flags):
    flags = {**base, **flags, "dtype": dtype}
    outcome = train(tmp_path, ranks, **flags, env=ONE_CARD).succeeded()
    assert (outcome.result["device"], outcome.result["strategy"]) == ("cuda", flags.get("strategy", "single"))
    assert "kernel fails" not in outcome.console
    plain.train_plainly(flags, device="cuda").check(outcome, tolerance)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "falcon_alibi", "qwen3_moe"])
def test_a_family_takes_the_fast_step(base, tmp_path, family):
    flags = {
        **base,
        "base_model": save_family(tmp_path / "model", family),
        "dtype": "bfloat16",
        "max_steps": 3,
    }
    fast, slow = (train(tmp_path / str(on), **flags, fast_path=on).succeeded() for on in (True, False))
    assert fast.result["fast_path"]
    assert fast.column("loss") == pytest.approx(slow.column("loss"), abs=1e-2)


@pytest.mark.parametrize(
    "flags", [{"dtype": "float16"}, {"optim": "paged_adamw_8bit"}, {"compile": True}], ids=str
)
def test_it_learns_and_resumes(base, tmp_path, flags):
    flags = {**base, "dtype": "bfloat16", "max_steps": 12, "save_total_limit": 0, **flags}
    whole = train(tmp_path / "whole", **flags).succeeded()
    assert whole.column("loss")[-1] < whole.column("loss")[0] - 0.3
    resumed = train(tmp_path / "resumed", **flags, resume=tmp_path / "whole" / "checkpoint-8").succeeded()
    assert resumed.column("loss") == pytest.approx(whole.column("loss"), abs=1e-2)
