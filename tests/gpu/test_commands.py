"""`evaluate`, `generate` and `merge`, with an adapter that a GPU trained."""

import json

import pytest

from tests.gpu.checks import TOLERANCES, assert_same_run
from tests.gpu.emulator import H100, T4

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def trained(gpus, bundles):
    flags = {**bundles["tokens"], "dtype": "bfloat16", "report_prompts": 1, "merge": True}
    return gpus.train(2, strategy="fsdp", **flags).succeeded()


def test_the_answers_for_the_report_leave_the_run_as_it_is(trained, on_cpu):
    assert_same_run(trained, on_cpu("tokens", "bfloat16"))


@pytest.mark.parametrize(("gpu", "dtype", "ranks"), [(H100, "bfloat16", 2), (T4, "float16", 1)], ids=str)
def test_evaluate_gives_the_loss_of_the_cpu(gpus, trained, on_cpu, base, gpu, dtype, ranks):
    flags = {"adapter": trained.folder, "dataset": base["eval_dataset"], "cache_dir": base["cache_dir"]}
    outcome = gpus.run("evaluate", ranks, gpu=gpu, dtype=dtype, json=True, **flags).succeeded()
    assert outcome.events.used_gpu
    expected = on_cpu("tokens", "bfloat16").result["eval_loss"]
    assert json.loads(outcome.stdout)["eval_loss"] == pytest.approx(expected, abs=TOLERANCES["bfloat16"][0])


def answers(outcome):
    return [json.loads(line)["answer"] for line in outcome.succeeded().stdout.splitlines()]


def test_generate_gives_the_answers_of_the_cpu(gpus, trained, base):
    """In float32, since a random model's likeliest tokens are too close for less."""
    flags = {"adapter": trained.folder, "dataset": base["eval_dataset"], "max_new_tokens": 6}
    on_gpu = gpus.run("generate", dtype="float32", **flags)
    assert on_gpu.events.used_gpu
    assert answers(on_gpu) == answers(gpus.run_on_cpu("generate", dtype="float32", **flags))
    assert len(answers(on_gpu)) == 5 and any(answers(on_gpu))


def test_generate_samples_from_the_merged_model(gpus, trained, base):
    flags = {"dataset": base["eval_dataset"], "max_new_tokens": 6, "temperature": 1, "top_p": 0.9}
    outcome = gpus.run("generate", gpu=T4, base_model=trained.folder / "merged", dtype="float16", **flags)
    assert outcome.events.used_gpu and len(set(answers(outcome))) > 1


def test_merge_beside_a_gpu_writes_the_model_that_the_cpu_does(gpus, trained, tmp_path):
    flags = {"adapter": trained.folder}
    beside_gpu = gpus.run("merge", output_dir=tmp_path / "gpu", **flags).succeeded()
    on_cpu = gpus.run_on_cpu("merge", output_dir=tmp_path / "cpu", **flags)
    files = [
        {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
        for folder in (on_cpu.folder, beside_gpu.folder, trained.folder / "merged")
    ]
    assert files[0] and files[0] == files[1] == files[2]


@pytest.mark.exhaustive
def test_choices_have_the_probabilities_of_the_cpu(gpus, base):
    """The trie goes through the variable-length kernel, which takes only 16 bits."""
    choices = [a + b + c for a in "ab" for b in "cd" for c in "efg"]
    flags = {"base_model": base["base_model"], "dataset": base["eval_dataset"], "choices": choices}
    on_gpu = gpus.run("generate", gpu=H100, dtype="bfloat16", **flags).succeeded()
    on_cpu = gpus.run_on_cpu("generate", dtype="float32", **flags)
    ours, theirs = (
        [json.loads(it)["probabilities"] for it in own.stdout.splitlines()] for own in (on_gpu, on_cpu)
    )
    assert on_gpu.events.used_gpu and len(ours) == 5
    assert ours == [pytest.approx(it, abs=TOLERANCES["bfloat16"][0]) for it in theirs]
