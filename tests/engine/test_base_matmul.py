"""--base_matmul in whole runs: against plain peft with the same rounding, on real ranks, and what `auto` chooses."""

import functools
import json
import os

import pytest
import torch
import yaml
from peft import PeftModel

import qlora_dist
from tests import reference as plain
from tests import tiny
from tests.families import save_family
from tests.int8_reference import with_int8_matmuls
from tests.ranks import Job, as_argv, command, train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

LAYOUTS = {
    **{name: {"strategy": name} for name in ("ddp", "fsdp", "fsdp1", "hsdp", "zero2", "zero3")},
    "ulysses": {"strategy": "fsdp", "sequence_parallel": 2, "gradient_checkpointing": True},
    "offload": {"strategy": "fsdp", "offload": True},
}


@pytest.fixture(scope="module")
def flags(base):
    """The tiny model's keys and values are 32 wide, so those layers stay exact beside the others."""
    return base | {"base_matmul": "int8", "max_steps": 4}


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("int8"), **flags).succeeded()


@pytest.fixture(scope="module")
def exact(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("exact"), **flags | {"base_matmul": "auto"}).succeeded()


def first_distance(one, other):
    """Before any weight has changed, and rounding has taken two runs apart."""
    return sum(abs(one.column(name)[0] - other.column(name)[0]) for name in ("loss", "grad_norm"))


def assert_int8_run(outcome, alone, exact):
    assert outcome.result["base_matmul"] == "int8"
    assert first_distance(outcome, alone) < first_distance(exact, alone) / 5
    assert outcome.column("loss") == pytest.approx(alone.column("loss"), abs=3e-3, rel=0)


def test_it_is_plain_peft_with_the_same_rounding(flags, alone, exact):
    expected = plain.train_plainly(flags, model=with_int8_matmuls(plain.load_base(flags["base_model"])))
    expected.check(alone, tolerance=5e-3)
    assert (exact.result["base_matmul"], alone.result["base_matmul"]) == ("exact", "int8")


def test_each_layer_rounds_as_documented_in_both_passes(flags):
    """Layer by layer, since in a whole model one value that rounds the other way changes many later ones."""
    plainly = with_int8_matmuls(plain.load_base(flags["base_model"])).train().model.layers[0]
    with qlora_dist.Engine(flags["base_model"], base_matmul="int8", dtype="float32") as engine:
        ours = engine._core.plan.meta_model.model.get_base_model().model.layers[0]
        for name in ("mlp", "mlp.down_proj", "self_attn.q_proj", "self_attn.k_proj"):
            torch.manual_seed(0)
            inputs = torch.randn(1, 50, 128 if "down" in name else 64, requires_grad=True)
            outputs = [block.get_submodule(name)(inputs) for block in (ours, plainly)]
            grads = [torch.autograd.grad(it, inputs, outputs[1].detach().sin())[0] for it in outputs]
            # Exact matmuls are 1e-2 away, or more.
            assert all(
                (found - wanted).norm() < 3e-3 * wanted.norm() for found, wanted in (outputs, grads)
            ), name


def test_the_held_out_loss_is_that_of_plain_peft_and_of_evaluate(flags, alone):
    model = PeftModel.from_pretrained(plain.load_base(flags["base_model"]), alone.folder)
    assert alone.result["eval_loss"] == pytest.approx(plain.held_out_loss(model, flags), abs=1e-5)
    assert qlora_dist.evaluate(alone.folder, flags["eval_dataset"]).eval_loss == pytest.approx(
        alone.result["eval_loss"], abs=1e-5
    )


@pytest.mark.parametrize("layout", sweep(list(LAYOUTS), usual=["fsdp"]))
def test_two_ranks_give_the_run_of_one(flags, alone, exact, tmp_path, layout):
    outcome = train(tmp_path, 2, **flags, **LAYOUTS[layout]).succeeded()
    assert_int8_run(outcome, alone, exact)
    held, whole = (it.result["ranks"][0]["base_weight_bytes"] for it in (outcome, alone))
    assert (held < whole) == (layout not in ("ddp", "zero2"))


@pytest.mark.parametrize(
    "more", sweep([{"fast_path": False}, {"compile": True}], usual=[{"fast_path": False}]), ids=str
)
def test_other_kernels_keep_the_arithmetic(flags, alone, exact, tmp_path, more):
    outcome = train(tmp_path, **flags, **more).succeeded()
    assert_int8_run(outcome, alone, exact)
    assert "Switched off" not in outcome.console


_FEATURES = [
    {"use_dora": True, "lora_dropout": 0.1},
    {"quantization": "int8"},
    {"quantization": "fp4", "dtype": "float16"},
    {"lora_targets": "q_proj", "neftune_noise_alpha": 5},
    {"family": "mixtral"},
    {"family": "qwen2"},
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("more", _FEATURES, ids=str)
def test_features_stay_close_to_their_exact_runs(flags, tmp_path, more):
    flags = flags | more
    if family := flags.pop("family", None):
        flags["base_model"] = save_family(tmp_path / "model", family)
    rounded, exact = (
        train(tmp_path / it, **flags | {"base_matmul": it}).succeeded() for it in ("int8", "exact")
    )
    assert rounded.column("loss") == pytest.approx(exact.column("loss"), abs=2e-2, rel=0)
    assert first_distance(rounded, exact) > 1e-5


def test_dpo_scores_its_reference_in_the_arithmetic_of_each_policy(flags, tmp_path):
    def write(name, rows):
        pairs = [{"prompt": it["prompt"], "chosen": it["completion"], "rejected": "No idea."} for it in rows]
        return tiny.write_jsonl(tmp_path / name, pairs)

    flags = flags | {
        "dataset": write("train.jsonl", tiny.sums(7)),
        "eval_dataset": write("eval.jsonl", tiny.sums(4, 1)),
    }
    argv = as_argv(
        **flags | {"output_dir": tmp_path / "run", "max_steps": 1, "eval_on_start": True, "beta": 1}
    )
    outcome = Job(["dpo", *argv], folder=tmp_path / "run").wait().succeeded()
    # Against a reference in the other arithmetic these are some hundredths.
    assert (
        abs(outcome.column("rewards/chosen")[0]) < 1e-3
        and abs(outcome.column("eval_rewards/chosen")[0]) < 1e-4
    )


def favour_int8(speedup=2.0, least_cosine=None, slow_rank=None):
    """A tiny model is too narrow to gain, so this stands for the timing."""
    from qlora_dist.engine import base_matmul
    from qlora_dist.engine.checks import int8_gradient

    base_matmul._LEAST_WIDTH = 64
    measure = base_matmul.measure_int8_speedup
    is_slow = os.environ.get("RANK", "0") == str(slow_rank)
    base_matmul.measure_int8_speedup = lambda *args: measure(*args) and (1.0 if is_slow else speedup)
    int8_gradient._FOR_AUTO = least_cosine or int8_gradient._FOR_AUTO


def stored_choices(outcome):
    record = json.loads((outcome.folder / "qlora_dist.json").read_text())["settings"]
    config = yaml.safe_load((outcome.folder / "run_config.yaml").read_text())
    return {it["base_matmul"] for it in (record, config, outcome.result)}


@pytest.fixture(scope="module")
def auto(flags):
    return flags | {"base_matmul": "auto", "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def exact_in_bfloat16(auto, tmp_path_factory):
    return train(tmp_path_factory.mktemp("bfloat16"), **auto).succeeded()


def test_auto_takes_int8_where_it_is_faster_and_a_resume_keeps_it(auto, exact_in_bfloat16, tmp_path):
    whole = train(tmp_path / "whole", before=favour_int8, **auto, save_steps=2).succeeded()
    assert stored_choices(whole) == {"int8"} and "cosine of 0.99" in whole.console.replace("1.000", "0.99")
    assert stored_choices(exact_in_bfloat16) == {"exact"}
    assert whole.column("loss") != exact_in_bfloat16.column("loss")
    middle = whole.folder / "checkpoint-2"
    resumed = train(tmp_path / "resumed", **auto, resume=middle).succeeded()
    assert stored_choices(resumed) == {"int8"} and resumed.column("loss") == whole.column("loss")
    assert "with int8 matmuls" in resumed.console
    refused = train(tmp_path / "other", **auto | {"base_matmul": "exact"}, resume=middle)
    assert refused.codes == [2] and "--base_matmul was int8, and is now exact" in refused.console


def time_int8_as_twice_as_fast():
    from qlora_dist.engine import base_matmul

    base_matmul.measure_int8_speedup = lambda *_: 2.0


def test_auto_leaves_a_model_of_smollm2s_width_exact_whatever_the_timing(auto, tmp_path):
    model = tiny.save_tiny_model(tmp_path / "model", hidden_size=576, intermediate_size=576)
    flags = auto | {"base_model": model, "max_steps": 1}
    outcome = train(tmp_path / "run", before=time_int8_as_twice_as_fast, **flags).succeeded()
    assert stored_choices(outcome) == {"exact"} and "in int8" not in outcome.console


def favour_int8_without_bfloat16():
    from qlora_dist.runtime.device import Device

    Device.has_native_bfloat16 = False
    favour_int8()


@pytest.mark.parametrize(("dtype", "choice"), [("float32", "exact"), ("auto", "int8")])
def test_auto_is_exact_in_float32_only_if_that_was_asked_for(auto, tmp_path, dtype, choice):
    changes = {"dtype": dtype, "max_steps": 1}
    outcome = train(tmp_path, before=favour_int8_without_bfloat16, **auto | changes).succeeded()
    assert outcome.result["dtype"] == "float32" and stored_choices(outcome) == {choice}


def test_auto_leaves_preferences_exact(auto, tmp_path):
    pairs = [{"prompt": it["prompt"], "chosen": it["completion"], "rejected": "No."} for it in tiny.sums(7)]
    data = {
        "dataset": tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs),
        "eval_dataset": None,
        "max_steps": 1,
    }
    argv = ["dpo", *as_argv(**auto | data, output_dir=tmp_path / "run")]
    assert stored_choices(Job(argv, before=favour_int8, folder=tmp_path / "run").wait().succeeded()) == {
        "exact"
    }


@pytest.mark.exhaustive
def test_auto_is_exact_on_all_ranks_if_one_gains_nothing(auto, tmp_path):
    outcome = train(tmp_path, 2, before=functools.partial(favour_int8, slow_rank=1), **auto).succeeded()
    assert stored_choices(outcome) == {"exact"} and "1.00 times their speed" in outcome.console


def test_auto_goes_back_to_the_exact_run_if_the_gradient_strays(auto, exact_in_bfloat16, tmp_path):
    outcome = train(tmp_path, before=functools.partial(favour_int8, least_cosine=1.0), **auto).succeeded()
    assert (
        stored_choices(outcome) == {"exact"} and "stay exact, since in int8 the gradient" in outcome.console
    )
    assert outcome.column("loss") == exact_in_bfloat16.column("loss")


def spoil_the_last_token():
    from qlora_dist.kernels.int8 import Int8Kernels

    product = Int8Kernels.product

    def spoiled(*args, **named):
        total = product(*args, **named)
        total[-1] *= 1.1
        return total

    favour_int8()
    Int8Kernels.product = spoiled


def test_a_wrong_kernel_is_caught_before_the_weights_load(auto, tmp_path):
    outcome = train(tmp_path / "auto", before=spoil_the_last_token, **auto).succeeded()
    assert stored_choices(outcome) == {"exact"} and "the int8 kernels fail their check" in outcome.console
    asked = train(tmp_path / "asked", before=spoil_the_last_token, **auto | {"base_matmul": "int8"})
    assert (
        asked.codes == [1] and "fail their check" in asked.console and "quantised to nf4" not in asked.console
    )


def test_a_model_whose_gradient_int8_destroys_is_refused(flags, tmp_path):
    folder = save_family(tmp_path / "model", "llama", initializer_range=1.0, num_hidden_layers=6)
    outcome = train(tmp_path / "run", **flags | {"base_model": folder})
    assert outcome.codes == [2] and "Use --base_matmul exact" in outcome.console and not outcome.metrics
    with pytest.raises(qlora_dist.InputError, match="cosine"):
        qlora_dist.Engine(folder, base_matmul="int8", dtype="float32")


@pytest.mark.parametrize("more", [{"quantization": "none"}, {"lora_r": 0}], ids=str)
def test_it_is_refused_without_a_quantised_base(flags, tmp_path, more):
    with pytest.raises(qlora_dist.InputError, match="for a frozen, quantised base"):
        qlora_dist.finetune(output_dir=tmp_path, **flags | more)


def test_it_is_refused_if_no_layer_fits(flags, tmp_path):
    folder = save_family(tmp_path / "model", "llama", hidden_size=96)
    outcome = train(tmp_path / "run", **flags | {"base_model": folder})
    planned = command("plan", **flags | {"base_model": folder})
    assert all(it.codes == [2] and "multiples of 64" in it.console for it in (outcome, planned))
