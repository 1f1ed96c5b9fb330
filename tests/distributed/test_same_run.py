"""Every strategy, on real ranks, against the plain one-process loop."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests import reference as plain
from tests.ranks import train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

SHARDED = {"fsdp", "hsdp", "zero3"}


@pytest.fixture(scope="module")
def reference(base):
    expected = plain.train_plainly(base)
    # Otherwise a wrong clip or a dead adapter could pass.
    assert min(expected.grad_norms) < 1 < max(expected.grad_norms) or min(expected.grad_norms) > 1
    assert expected.losses[-1] < expected.losses[0] - 0.1
    return expected


@pytest.fixture(scope="module")
def whole_bytes(base, tmp_path_factory):
    outcome = train(tmp_path_factory.mktemp("single"), **{**base, "max_steps": 1}).succeeded()
    return outcome.result["ranks"][0]["base_weight_bytes"]


@pytest.mark.parametrize(
    ("strategy", "ranks", "extra"),
    sweep(
        [
            ("auto", 1, {}),
            ("auto", 1, {"per_device_batch_size": None}),
            ("auto", 1, {"fast_path": False}),
            ("fsdp", 1, {"offload": True}),
            ("ddp", 2, {}),
            ("fsdp", 2, {}),
            ("fsdp", 3, {"gradient_checkpointing": True}),
            ("fsdp", 2, {"fast_path": False}),
            ("fsdp", 2, {"offload": True}),
            ("hsdp", 4, {}),
            ("zero1", 2, {}),
            ("zero2", 2, {}),
            ("zero2", 2, {"offload": True}),
            ("zero3", 2, {}),
            ("zero3", 3, {"gradient_checkpointing": True}),
            ("zero3", 2, {"fast_path": False, "gradient_checkpointing": True}),
            ("zero3", 2, {"offload": True}),
        ],
        usual=[
            ("auto", 1, {}),
            ("ddp", 2, {}),
            ("fsdp", 2, {}),
            ("fsdp", 3, {"gradient_checkpointing": True}),
            ("fsdp", 2, {"offload": True}),
            ("hsdp", 4, {}),
            ("zero1", 2, {}),
            ("zero2", 2, {}),
            ("zero3", 2, {}),
        ],
    ),
    ids=str,
)
def test_lora_equals_the_plain_loop(base, reference, whole_bytes, tmp_path, strategy, ranks, extra):
    outcome = train(tmp_path, ranks, **{**base, "strategy": strategy, **extra}).succeeded()
    reference.check(outcome)
    result = outcome.result
    assert result["strategy"] == ("single" if strategy == "auto" else strategy)
    assert result["world_size"] == len(result["ranks"]) == ranks
    assert result["fast_path"] == extra.get("fast_path", True)
    shares = [rank["base_weight_bytes"] / whole_bytes for rank in result["ranks"]]
    if strategy in SHARDED and ranks > 1 and result["fast_path"]:
        assert max(shares) <= (0.4 if ranks == 3 else 0.6)
    elif result["fast_path"]:
        assert shares == [1] * ranks

    reloaded = PeftModel.from_pretrained(plain.load_base(base["base_model"]), tmp_path)
    with torch.no_grad():
        loss = plain.mean_loss(reloaded, plain.encode(base["base_model"], base["eval_dataset"]))
    assert loss.item() == pytest.approx(reference.eval_loss, abs=1e-4)


@pytest.fixture(scope="module")
def bfloat16_reference(base):
    return plain.train_plainly({**base, "dtype": "bfloat16"})


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    sweep(
        [("auto", 1), ("ddp", 2), ("fsdp", 2), ("hsdp", 4), ("zero1", 2), ("zero2", 2), ("zero3", 2)],
        usual=[("fsdp", 2)],
    ),
)
def test_bfloat16_stays_close_with_float32_masters(base, bfloat16_reference, tmp_path, strategy, ranks):
    outcome = train(tmp_path, ranks, **{**base, "dtype": "bfloat16"}, strategy=strategy).succeeded()
    bfloat16_reference.check(outcome, tolerance=1e-2)
    for tensor in outcome.weights.values():
        assert tensor.dtype == torch.float32
        assert not tensor.equal(tensor.bfloat16().float())


@pytest.mark.parametrize(
    ("strategy", "ranks"), sweep([("auto", 1), ("fsdp", 2), ("zero3", 2)], usual=[("fsdp", 2)])
)
def test_an_evaluation_changes_nothing_after_it(base, tmp_path, strategy, ranks):
    flags = {**base, "dtype": "bfloat16", "strategy": strategy, "lora_dropout": 0.1}
    often = train(tmp_path / "often", ranks, **flags, eval_steps=2).succeeded()
    never = train(tmp_path / "never", ranks, **flags, eval_strategy="no").succeeded()
    assert (len(often.column("eval_loss")), len(never.column("eval_loss"))) == (3, 0)
    assert often.column("loss") == never.column("loss")
    torch.testing.assert_close(often.weights, never.weights, rtol=0, atol=0)


@pytest.fixture(scope="module")
def full(base):
    flags = {**base, "lora_r": 0, "learning_rate": 1e-3}
    return flags, plain.train_plainly(flags)


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    sweep(
        [("auto", 1), ("fsdp", 3), ("hsdp", 4), ("zero2", 2), ("zero3", 3)],
        usual=[("auto", 1), ("fsdp", 3), ("zero3", 3)],
    ),
)
def test_a_full_fine_tune_equals_the_plain_loop(full, tmp_path, strategy, ranks):
    flags, expected = full
    expected.check(train(tmp_path, ranks, **flags, strategy=strategy).succeeded())
    with torch.no_grad():
        saved = AutoModelForCausalLM.from_pretrained(tmp_path)
        loss = plain.mean_loss(saved, plain.encode(str(tmp_path), flags["eval_dataset"]))
    assert loss.item() == pytest.approx(expected.eval_loss, abs=1e-4)
