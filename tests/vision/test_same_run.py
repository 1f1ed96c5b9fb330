"""Images give plain transformers' losses and gradients, in every family and on any layout."""

import json

import pytest
from peft import PeftModel

from qlora_dist.vision.processor import VISION_FAMILIES
from tests.ranks import train
from tests.sweeps import sweep
from tests.vision import reference
from tests.vision.models import MAIN, SEEING

pytestmark = pytest.mark.slow

_EXPECTED = {}


def expected(flags, name, image_index):
    key = (name, flags.get("train_vision"))
    if key not in _EXPECTED:
        _EXPECTED[key] = reference.train_plainly(flags, name, image_index)
    return _EXPECTED[key]


def test_every_family_that_is_offered_is_tested():
    assert set(VISION_FAMILIES) == set(SEEING)


@pytest.mark.parametrize(
    "name",
    sweep(SEEING, usual=["idefics3", "qwen3_vl"]),
)
def test_one_process_trains_and_generates_as_transformers_does(seeing, image_index, tmp_path, name):
    flags = seeing(name)
    outcome = train(tmp_path, **flags, eval_metric="chrf", max_new_tokens=4, eval_on_start=False).succeeded()
    assert "Switched off" not in outcome.console and outcome.result["fast_path"]
    plain = expected(flags, name, image_index)
    plain.check(outcome)
    answers = [
        json.loads(line)["answer_after"] for line in (tmp_path / "predictions.jsonl").read_text().splitlines()
    ]
    assert answers == reference.greedy_answers(plain.model, flags["base_model"], name, image_index, 4)


@pytest.mark.parametrize(
    ("name", "strategy", "train_vision"),
    sweep(
        [(name, strategy, on) for name in MAIN for strategy in ("fsdp", "zero3") for on in (False, True)]
        + [("gemma3", strategy, True) for strategy in ("ddp", "zero2")]
        + [("gemma3", "fsdp1", False)],
        usual=[("gemma3", "fsdp", True)],
    ),
)
def test_ranks_stay_in_step_whether_or_not_they_have_an_image(
    seeing, image_index, tmp_path, name, strategy, train_vision
):
    flags = {**seeing(name), "train_vision": train_vision}
    outcome = train(tmp_path, 2, **flags | {"report_prompts": 1}, strategy=strategy, per_device_batch_size=1)
    assert outcome.succeeded().result["strategy"] == strategy
    if strategy in ("fsdp", "zero3"):
        alone = sum(
            it.numel() for it in reference.load_model(flags["base_model"], name).get_decoder().parameters()
        )
        assert all(0 < rank["base_weight_bytes"] < 2 * alone for rank in outcome.result["ranks"])
    expected(flags, name, image_index).check(outcome)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SEEING)
def test_an_adapted_vision_encoder_comes_back_in_peft_and_in_the_merge(seeing, image_index, tmp_path, name):
    flags = {**seeing(name), "train_vision": True}
    outcome = train(tmp_path, **flags, merge=True).succeeded()
    expected(flags, name, image_index).check(outcome)
    in_tower = [it for key, it in outcome.weights.items() if "lora_B" in key and "_model.layers" not in key]
    assert in_tower and all(it.any() for it in in_tower)
    adapted = PeftModel.from_pretrained(reference.load_model(flags["base_model"], name), tmp_path)
    merged = reference.load_model(tmp_path / "merged", name)
    for model, folder in ((adapted, tmp_path), (merged, tmp_path / "merged")):
        loss = reference.held_out_loss(model, folder, name, image_index)
        assert loss == pytest.approx(outcome.result["eval_loss"], abs=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*MAIN, "gemma4"])
def test_the_reference_implementation_takes_images_too(seeing, image_index, tmp_path, name):
    flags = seeing(name)
    outcome = train(tmp_path, **flags, fast_path=False, eval_metric="chrf", max_new_tokens=4).succeeded()
    plain = expected(flags, name, image_index)
    plain.check(outcome)
    answers = [
        json.loads(line)["answer_after"] for line in (tmp_path / "predictions.jsonl").read_text().splitlines()
    ]
    assert answers == reference.greedy_answers(plain.model, flags["base_model"], name, image_index, 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_sequence_parallelism_may_split_an_image(seeing, image_index, tmp_path, name):
    flags = {**seeing(name), "train_vision": True}
    outcome = train(tmp_path, 2, **flags, sequence_parallel=2, gradient_checkpointing=True).succeeded()
    assert "sequence parallel over 2" in outcome.console
    expected(flags, name, image_index).check(outcome)
