"""On a GPU, the product equals plain transformers and peft, and the fast step equals the plain path."""

import pytest
from safetensors.torch import load_file

from tests import reference as plain
from tests.families import save_family, takes_fast_step
from tests.gpu.checks import assert_whole_fast_step, needs_deepspeed
from tests.gpu.devices import ARE_REAL

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# What emulation can't show, or has shown in test_layouts.py.
needs_real_gpu = pytest.mark.skipif(not ARE_REAL, reason="only for a real GPU")


def distance(one, other, names):
    """Between two sets of tensors. One that `other` lacks counts as zeros."""
    return sum((one[name] - other.get(name, 0)).square().sum().item() for name in names) ** 0.5


def on_real_gpu(*values, marks=()):
    return pytest.param(*values, marks=[needs_real_gpu, *marks])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), on_real_gpu("bfloat16", 1e-2)])
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, {"fast_path": False}),
        (1, {"gradient_checkpointing": True}),
        on_real_gpu(1, {}),
        on_real_gpu(1, {"strategy": "fsdp", "offload": True}),
        on_real_gpu(1, {"strategy": "zero3", "offload": True}, marks=[needs_deepspeed]),
        on_real_gpu(2, {"strategy": "fsdp"}),
        on_real_gpu(2, {"strategy": "ddp"}),
    ],
    ids=str,
)
def test_the_run_equals_the_plain_loop(gpus, base, dtype, tolerance, ranks, flags):
    flags = {**base, **flags, "dtype": dtype}
    outcome = gpus.train(ranks, **flags).succeeded()
    assert (outcome.result["device"], outcome.result["strategy"]) == ("cuda", flags.get("strategy", "single"))
    if flags.get("fast_path", True):
        assert_whole_fast_step(outcome)
    plain.train_plainly(flags, device="cuda" if ARE_REAL else "cpu").check(outcome, tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "family", ["gemma2", "falcon_alibi", on_real_gpu("mistral"), on_real_gpu("qwen3_moe")]
)
def test_a_family_takes_the_fast_step(gpus, base, tmp_path, family):
    if not takes_fast_step(family):
        pytest.skip("this release of transformers has no seam for its attention")
    flags = {**base, "base_model": save_family(tmp_path, family), "dtype": "bfloat16", "max_steps": 3}
    fast, slow = (gpus.train(**flags, fast_path=on).succeeded() for on in (True, False))
    assert_whole_fast_step(fast)
    assert fast.column("loss") == pytest.approx(slow.column("loss"), abs=1e-2)
    # Three updates hardly move the loss, so it says nothing of the backward pass.
    assert fast.column("grad_norm") == pytest.approx(slow.column("grad_norm"), rel=2e-2)
    # Each of these starts at zero. Adam takes a whole step also where a gradient is only rounding.
    trained = [name for name in slow.weights if ".lora_B." in name]
    assert trained and distance(fast.weights, slow.weights, trained) < 0.25 * distance(
        slow.weights, {}, trained
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags",
    [{"optim": "paged_adamw_8bit"}, on_real_gpu({"dtype": "float16"}), on_real_gpu({"compile": True})],
    ids=str,
)
def test_it_learns_and_resumes(gpus, base, flags):
    # At this rank the adapters are large enough for bitsandbytes to keep their state in 8 bits.
    flags = {**base, "dtype": "bfloat16", "max_steps": 12, "save_total_limit": 0, "lora_r": 64, **flags}
    flags |= {"learning_rate": 5e-4}
    whole = gpus.train(**flags).succeeded()
    assert_whole_fast_step(whole)
    assert whole.column("loss")[-1] < whole.column("loss")[0] - 0.3
    resumed = gpus.train(**flags, resume=whole.folder / "checkpoint-8").succeeded()
    assert resumed.column("loss") == pytest.approx(whole.column("loss"), abs=1e-2)
    # Eight of those losses are copies, and the others would pass with an optimizer that began afresh.
    assert "Resuming from" in resumed.console
    saved = load_file(whole.folder / "checkpoint-8" / "adapter_model.safetensors")
    assert distance(resumed.weights, whole.weights, saved) < 0.1 * distance(whole.weights, saved, saved)
