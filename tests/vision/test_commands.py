"""Every command knows images."""

import functools
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from PIL import Image

import qlora_dist
from examples.markers import write_split
from qlora_dist.vision.encoder import ImageFeatureCache, VisionEncoder
from tests import tiny
from tests.ranks import Job, command, train
from tests.vision import reference
from tests.vision.test_same_run import expected

pytestmark = pytest.mark.slow

NAME = "idefics3"


def count_decoded(log):
    prepare = VisionEncoder._load_image

    def counting(self, key):
        prepared = prepare(self, key)
        if isinstance(prepared, dict):
            with log.open("a") as file:
                print(key, file=file)
        return prepared

    VisionEncoder._load_image = counting


@pytest.fixture(scope="module")
def run(seeing, tmp_path_factory):
    flags = seeing(NAME) | {
        "train_vision": True,
        "max_image_pixels": 1024,
        "report_prompts": 3,
        "merge": True,
    }
    return train(tmp_path_factory.mktemp("run"), **flags, eval_metric="chrf", max_new_tokens=4).succeeded()


def test_the_merge_and_its_processor_give_the_runs_loss_and_answers(run, image_index):
    merged = run.folder / "merged"
    model = reference.load_model(merged, NAME)
    assert "of 4 tokens each" in run.console
    assert reference.held_out_loss(model, merged, NAME, image_index) == pytest.approx(
        run.result["eval_loss"], abs=1e-4
    )
    answers = command(
        "generate", adapter=run.folder, dataset=image_index / "eval.jsonl", max_new_tokens=4
    ).succeeded()
    plain = reference.greedy_answers(model, merged, NAME, image_index, 4)
    assert [json.loads(line)["answer"] for line in answers.stdout.splitlines()] == plain
    one = command(
        "generate",
        base_model=merged,
        prompt="What is it?",
        image=image_index / "2.png",
        max_new_tokens=4,
        json=True,
    )
    assert json.loads(one.succeeded().stdout)["answer"] == plain[0]


@pytest.mark.exhaustive
def test_evaluate_gives_the_runs_figures_on_other_ranks(run, image_index):
    flags = {
        "dataset": image_index / "eval.jsonl",
        "eval_metric": "chrf",
        "max_new_tokens": 4,
        "strategy": "zero3",
    }
    found = json.loads(command("evaluate", 2, adapter=run.folder, **flags, json=True).succeeded().stdout)
    assert found["eval_loss"] == pytest.approx(run.result["eval_loss"], abs=1e-4)
    assert found["eval_metrics"] == run.result["eval_metrics"]


def test_the_card_says_that_the_model_sees(run):
    assert "pipeline_tag: image-text-to-text" in (run.folder / "README.md").read_text()


def test_the_report_has_thumbnails(run):
    page = (run.folder / "report.html").read_text()
    assert page.count('<img class="thumbnail"') >= 3 and "[4 image tokens]" in page


def test_inspect_and_plan(seeing, image_index):
    flags = seeing(NAME)
    shown = json.loads(command("inspect", **flags, limit=7, json=True).succeeded().stdout)
    plain = reference.encode(flags["base_model"], NAME, reference.ROWS, image_index)
    assert [it["input_ids"] for it in shown["examples"]] == [
        inputs["input_ids"][0].tolist() for inputs, *_ in plain
    ]
    assert shown["examples"][5]["images"] == 2 * [str(image_index / "0.png")]
    assert shown["summary"]["pictures"]["distinct"] == 4

    def weights(**others):
        planned = command("plan", **flags | others, gpu_memory="8GiB", json=True).succeeded()
        return json.loads(planned.stdout)["per_rank_bytes"]["base_weights"]

    model = reference.load_model(flags["base_model"], NAME).model
    tower = sum(it.nbytes for part in (model.vision_model, model.connector) for it in part.parameters())
    assert weights() - weights(dataset=None, eval_dataset=None, max_length=99) == tower


@pytest.mark.exhaustive
def test_a_frozen_vision_encoder_encodes_each_image_once_within_its_budget(seeing, image_index, tmp_path):
    flags = seeing(NAME) | {"cache_dir": tmp_path / "cache", "per_device_batch_size": 1}

    def decoded(name, **others):
        log = tmp_path / f"{name}.log"
        log.touch()
        outcome = train(
            tmp_path / name, **flags | others, before=functools.partial(count_decoded, log)
        ).succeeded()
        expected(flags, NAME, image_index).check(outcome)
        return len(log.read_text().split()), outcome.console

    often, console = decoded("tight", image_cache_gib=1e-6)
    assert often > 8 and "fill --image_cache_gib" in console
    assert decoded("first")[0] == 4
    kept = sorted((tmp_path / "cache").glob("tower-outputs/*/*.safetensors"))
    kept[0].write_bytes(kept[0].read_bytes()[:-4] + b"flip")
    assert decoded("second")[0] == 1


def test_the_budget_is_shared_among_the_ranks(tmp_path):
    output = torch.ones(1, 16, 16)
    for kept in [ImageFeatureCache(tmp_path, 5 * output.nbytes, writers=2) for _ in range(2)]:
        for key in range(10):
            kept.write(-id(kept) - key, output)
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.exhaustive
def test_a_resume_on_another_layout_goes_on_and_one_with_a_changed_image_is_refused(
    seeing, image_index, tmp_path
):
    data = shutil.copytree(image_index, tmp_path / "data")
    flags = seeing("gemma3") | {"train_vision": True, "save_steps": 1, "save_total_limit": 3}
    flags |= {"dataset": data / "train.jsonl", "eval_dataset": data / "eval.jsonl"}
    checkpoint = train(tmp_path / "first", **flags).succeeded().folder / "checkpoint-1"
    resumed = train(tmp_path / "second", 2, **flags, resume=checkpoint, strategy="zero3").succeeded()
    assert "Resuming from" in resumed.console
    expected(flags, "gemma3", image_index).check(resumed)
    shutil.copy(data / "1.png", data / "0.png")
    refused = train(tmp_path / "third", **flags, resume=checkpoint)
    assert refused.codes == [2] and "training data gives other tokens" in refused.console


def test_dpo_goes_on_from_an_adapted_vision_encoder_with_that_as_its_reference(
    run, seeing, image_index, tmp_path
):
    rows = [
        {"prompt": "What is it?", "chosen": chosen, "rejected": rejected, "image": str(image_index / name)}
        for name, chosen, rejected in (("0.png", "Noise.", "Snow."), ("1.png", "Snow.", "Noise."))
    ]
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    flags = seeing(NAME) | {"dataset": pairs, "eval_dataset": pairs, "max_image_pixels": 1024, "lora_r": None}
    flags |= {"init_adapter": run.folder, "output_dir": tmp_path / "dpo"}
    refused = command("dpo", **flags)
    assert refused.codes == [2] and "--train_vision true" in refused.console
    command("dpo", **flags, train_vision=True).succeeded()

    @torch.no_grad()
    def margins(adapter):
        model = PeftModel.from_pretrained(reference.load_model(flags["base_model"], NAME), adapter).eval()
        sides = [
            reference.row("What is it?", it[side], n)
            for n, it in enumerate(rows)
            for side in ("chosen", "rejected")
        ]
        scores = [
            reference.answer_log_prob(model, *it)
            for it in reference.encode(adapter, NAME, sides, image_index)
        ]
        return torch.stack(scores[::2]) - torch.stack(scores[1::2])

    loss = (
        -torch.nn.functional.logsigmoid(0.1 * (margins(tmp_path / "dpo") - margins(run.folder))).mean().item()
    )
    assert json.loads((tmp_path / "dpo/result.json").read_text())["eval_loss"] == pytest.approx(
        loss, abs=1e-4
    )
    assert loss < math.log(2) - 1e-3


def test_adapting_the_vision_encoder_needs_images(seeing, base, tmp_path):
    refused = train(
        tmp_path, **seeing(NAME) | {"dataset": base["dataset"], "eval_dataset": None}, train_vision=True
    )
    assert refused.codes == [2] and "shows it no image" in refused.console


@pytest.mark.exhaustive
def test_the_recipe_runs_on_its_own_images(seeing, tmp_path):
    write_split(tmp_path, "train", 4)
    write_split(tmp_path, "test", 2)
    places = {
        "dataset": tmp_path / "train.jsonl",
        "eval_dataset": tmp_path / "test.jsonl",
        "cache_dir": tmp_path,
    }
    recipe = Path(__file__).parents[2] / "recipes" / "smolvlm_pictures.yaml"
    outcome = train(
        tmp_path / "run", config=recipe, base_model=seeing(NAME)["base_model"], **places
    ).succeeded()
    assert "Images: 6 distinct" in outcome.console and "exact_match" in outcome.result["eval_metrics"]
    assert outcome.column("loss")[-1] < outcome.column("loss")[0]
    assert (outcome.folder / "merged" / "preprocessor_config.json").exists()


def test_a_run_from_an_adapter_keeps_its_size_of_images(run, seeing, tmp_path):
    flags = seeing(NAME) | {"init_adapter": run.folder, "train_vision": True, "max_steps": 1}
    train(tmp_path, **flags).succeeded()
    name = "preprocessor_config.json"
    assert (tmp_path / name).read_text() == (run.folder / name).read_text()


@pytest.mark.exhaustive
def test_generate_takes_an_image_in_memory_and_refuses_a_repeated_flag(run, image_index):
    asked = {"max_new_tokens": 4, "dtype": "float32"}
    [by_path] = qlora_dist.generate(run.folder, "What?", image=str(image_index / "0.png"), **asked)
    [in_memory] = qlora_dist.generate(run.folder, "What?", image=Image.open(image_index / "0.png"), **asked)
    assert in_memory.answer == by_path.answer
    twice = ["--image", image_index / "0.png", f"--image={image_index / '1.png'}"]
    outcome = Job(["generate", "--adapter", run.folder, "--prompt", "What?", *twice]).wait()
    assert outcome.codes == [2] and "--image [a.png,b.png]" in outcome.console
