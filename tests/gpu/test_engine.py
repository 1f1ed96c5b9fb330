"""A user's loop on GPUs."""

import pytest

from tests.engine.loops import adam_steps, check_sgd_step, one_sgd_step, run_script
from tests.export.adapters import peft_adapter
from tests.gpu.checks import needs_deepspeed

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, {}),
        (2, {"strategy": "fsdp"}),
        pytest.param(2, {"strategy": "ddp", "sequence_parallel": 2}, marks=pytest.mark.exhaustive),
        pytest.param(2, {"strategy": "zero3"}, marks=[needs_deepspeed, pytest.mark.exhaustive]),
    ],
)
def test_the_gradient_of_a_callers_loss_is_plain_pefts(gpus, llama, tmp_path, ranks, flags):
    model = peft_adapter(tmp_path / "first", llama, quantization="nf4")
    flags = {"base_model": llama, "init_adapter": tmp_path / "first", **flags}
    _, returned = run_script(one_sgd_step, ranks, flags, tmp_path / "last", gpus=gpus)
    check_sgd_step(model, returned, tmp_path / "last")
    assert [own["device"] for own in returned] == ["cuda"] * ranks


@pytest.mark.exhaustive
def test_a_state_of_the_cpu_goes_on_on_gpus(gpus, llama, tmp_path):
    flags = {"base_model": llama, "lora_r": 4}
    _, [unbroken] = run_script(adam_steps, 1, flags, 4, gpus=gpus)
    _, [start] = run_script(
        adam_steps, 1, flags, 2, None, tmp_path / "state", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    _, [end, _] = run_script(adam_steps, 2, flags | {"strategy": "fsdp"}, 4, tmp_path / "state", gpus=gpus)
    assert start + end == pytest.approx(unbroken, rel=1e-4)
