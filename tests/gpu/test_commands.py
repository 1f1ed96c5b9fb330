"""`evaluate`, `generate` and `merge`, with an adapter that a card trained."""

import json

import pytest

from tests.gpu.checks import TOLERANCES, assert_same_run
from tests.gpu.emulator import H100, T4

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def trained(cards, bundles):
    flags = {**bundles["tokens"], "dtype": "bfloat16", "report_prompts": 1, "merge": True}
    return cards.train(2, strategy="fsdp", **flags).succeeded()


def test_the_answers_for_the_report_leave_the_run_as_it_is(trained, on_cpu):
    assert_same_run(trained, on_cpu("tokens", "bfloat16"))


@pytest.mark.parametrize(("card", "dtype", "ranks"), [(H100, "bfloat16", 2), (T4, "float16", 1)], ids=str)
def test_evaluate_gives_the_loss_of_the_cpu(cards, trained, on_cpu, base, card, dtype, ranks):
    flags = {"adapter": trained.folder, "dataset": base["eval_dataset"], "cache_dir": base["cache_dir"]}
    outcome = cards.run("evaluate", ranks, card=card, dtype=dtype, json=True, **flags).succeeded()
    assert outcome.events.used_card
    expected = on_cpu("tokens", "bfloat16").result["eval_loss"]
    assert json.loads(outcome.stdout)["eval_loss"] == pytest.approx(expected, abs=TOLERANCES["bfloat16"][0])


def answers(outcome):
    return [json.loads(line)["answer"] for line in outcome.succeeded().stdout.splitlines()]


def test_generate_gives_the_answers_of_the_cpu(cards, trained, base):
    """In float32, since a random model's likeliest tokens are too close for less."""
    flags = {"adapter": trained.folder, "dataset": base["eval_dataset"], "max_new_tokens": 6}
    on_card = cards.run("generate", dtype="float32", **flags)
    assert on_card.events.used_card
    assert answers(on_card) == answers(cards.run_on_cpu("generate", dtype="float32", **flags))
    assert len(answers(on_card)) == 5 and any(answers(on_card))


def test_generate_samples_from_the_merged_model(cards, trained, base):
    flags = {"dataset": base["eval_dataset"], "max_new_tokens": 6, "temperature": 1, "top_p": 0.9}
    outcome = cards.run("generate", card=T4, base_model=trained.folder / "merged", dtype="float16", **flags)
    assert outcome.events.used_card and len(set(answers(outcome))) > 1


def test_merge_beside_a_card_writes_the_model_that_the_cpu_does(cards, trained, tmp_path):
    flags = {"adapter": trained.folder}
    beside_card = cards.run("merge", output_dir=tmp_path / "card", **flags).succeeded()
    on_cpu = cards.run_on_cpu("merge", output_dir=tmp_path / "cpu", **flags)
    files = [
        {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
        for folder in (on_cpu.folder, beside_card.folder, trained.folder / "merged")
    ]
    assert files[0] and files[0] == files[1] == files[2]
