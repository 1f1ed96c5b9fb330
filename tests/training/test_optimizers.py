"""Low-bit optimizers and quantised training."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import reference as plain
from tests.ranks import train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


def uncompiled():
    """torchao compiles its step for each shape, which takes minutes on a CPU. The arithmetic is the same."""
    torch.compiler.set_stance("force_eager")


@pytest.fixture(scope="module")
def full(base):
    return {**base, "lora_r": 0, "learning_rate": 1e-3, "weight_decay": 0.0, "before": uncompiled}


@pytest.fixture(scope="module")
def exact(full):
    return plain.train_plainly(full)


def saved_loss(folder, flags):
    return plain.held_out_loss(AutoModelForCausalLM.from_pretrained(folder), flags)


@pytest.mark.parametrize(
    ("optim", "strategy", "ranks"),
    sweep(
        [
            ("adamw_torch_8bit", "fsdp", 2),
            ("adamw_torch_4bit", "auto", 1),
            ("adamw_8bit", "ddp", 2),
            ("adafactor", "auto", 1),
        ],
        usual=[("adamw_torch_8bit", "fsdp", 2)],
    ),
)
def test_an_optimizer_lowers_the_loss_and_resumes(full, exact, tmp_path, optim, strategy, ranks):
    flags = {**full, "optim": optim, "strategy": strategy}
    outcome = train(tmp_path / "run", ranks, **flags).succeeded()
    losses = outcome.column("loss")
    assert losses[-1] < losses[0] - 0.5
    assert losses != pytest.approx(exact.losses, abs=1e-5)
    assert saved_loss(tmp_path / "run", flags) == pytest.approx(outcome.result["eval_loss"], abs=1e-4)
    resumed = train(
        tmp_path / "resumed", ranks, **flags, resume=tmp_path / "run" / "checkpoint-4"
    ).succeeded()
    # torchao's moments are stored as their values, and quantised again on the way in.
    assert resumed.result["eval_loss"] == pytest.approx(
        outcome.result["eval_loss"], abs=2e-3 if "torch" in optim else 0, rel=0
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("optim", "first", "then"), [("paged_adamw_8bit", "fsdp", "ddp"), ("paged_adamw_32bit", "fsdp", "zero3")]
)
def test_bitsandbytes_optimizers_train_lora_under_fsdp2_and_resume(base, tmp_path, optim, first, then):
    # bitsandbytes keeps 8-bit state only for tensors of 4,096 elements or more.
    flags = {**base, "optim": optim, "lora_r": 64, "learning_rate": 5e-4}
    outcome = train(tmp_path / "run", 2, **flags, strategy=first).succeeded()
    assert outcome.column("loss")[-1] < outcome.column("loss")[0] - 0.5
    checkpoint = tmp_path / "run" / "checkpoint-4"
    state_bytes, adapter_bytes = (
        (checkpoint / f"{name}.safetensors").stat().st_size for name in ("optimizer", "adapter_model")
    )
    assert (state_bytes < 1.2 * adapter_bytes) == optim.endswith("8bit")
    resumed = train(tmp_path / "resumed", 2, **flags, strategy=then, resume=checkpoint).succeeded()
    assert resumed.result["eval_loss"] == pytest.approx(outcome.result["eval_loss"], abs=1e-4)


def test_an_optimizer_takes_its_own_arguments(base, tmp_path):
    flags = {**base, "optim": "sgd", "learning_rate": 0.1}
    with_momentum = train(tmp_path / "a", **flags, optim_args="momentum=0.9,nesterov=true").succeeded()
    assert with_momentum.result["eval_loss"] < train(tmp_path / "b", **flags).succeeded().result["eval_loss"]
    refused = train(tmp_path / "c", **flags, optim_args={"momentm": 0.9})
    assert refused.codes == [2] and "momentm" in refused.console


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("mode", "strategy", "dtype"),
    [
        ("int8_weights", "ddp", "bfloat16"),
        ("int8_mixed", "fsdp", "bfloat16"),
        pytest.param("int8_mixed", "zero3", "float32", marks=pytest.mark.exhaustive),
        pytest.param("bitnet", "fsdp", "bfloat16", marks=pytest.mark.exhaustive),
        ("bitnet", "zero3", "float32"),
    ],
)
def test_quantised_training_lowers_the_loss_and_saves_a_plain_model(full, tmp_path, mode, strategy, dtype):
    flags = {**full, "quantized_training": mode, "strategy": strategy, "dtype": dtype}
    outcome = train(tmp_path, 2, **flags).succeeded()
    losses = outcome.column("loss")
    assert losses[-1] < losses[0] - 0.3
    # The same run but for the mode: in bfloat16 any run differs from the exact one.
    twin = train(tmp_path / "twin", 2, **flags | {"quantized_training": "none"}).succeeded()
    differences = [abs(ours - theirs) for ours, theirs in zip(losses, twin.column("loss"), strict=True)]
    assert max(differences) > 1e-4
    assert mode == "bitnet" or max(differences) < 0.05  # 8 bits follow the run, and 1.58 don't.
    # Plain transformers doesn't quantise the activations, as two of the modes do.
    assert saved_loss(tmp_path, flags) == pytest.approx(outcome.result["eval_loss"], abs=0.02)
    weights = outcome.weights
    assert (len(weights["model.layers.0.mlp.up_proj.weight"].unique()) == 3) == (mode == "bitnet")
    assert len(weights["lm_head.weight"].unique()) > 256
    if mode == "int8_weights":
        assert outcome.result["ranks"][0]["base_weight_bytes"] < 73_728 * 1.1 + 35_136 * 4
