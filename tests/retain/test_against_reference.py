"""The loss, the KL term and their gradient, against plain transformers and peft with whole logits."""

import json

import pytest
import torch
from peft import PeftModel

import qlora_dist
from tests import reference as plain
from tests import tiny
from tests.families import save_family
from tests.ranks import command, train
from tests.retain.conftest import chat_rows, retained_set, written_answers
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


def plain_examples(flags, answers, folder):
    """Each retained row in ChatML, by its place in the store, where the answered ones come first."""
    rows = sorted(chat_rows(30), key=lambda it: "completion" not in it)
    path = tiny.write_jsonl(folder / "plain.jsonl", [{"completion": ""} | it for it in rows])
    return [
        (torch.cat([ids[:prompt], torch.tensor(answers[place])]) if place in answers else ids, prompt)
        for place, (ids, prompt) in enumerate(plain.encode(flags["base_model"], path))
    ]


def mean_kl(model, reference, examples):
    each = []
    for ids, prompt in examples:
        with torch.no_grad():
            theirs = reference(input_ids=ids[None]).logits[0, prompt - 1 : -1]
        each.append(plain.divergence(model(input_ids=ids[None]).logits[0, prompt - 1 : -1], theirs, 0))
    return torch.cat(each).mean()


def initial_model(flags, **options):
    model = plain.load_base(flags["base_model"], quantization="none" if flags["lora_r"] == 0 else "nf4")
    first = flags.get("init_adapter")
    return PeftModel.from_pretrained(model, first, **options) if first else model


@pytest.mark.parametrize(
    ("variant", "fast_path"),
    sweep(
        [(name, is_fast) for name in ("lora", "adapter", "dora", "full") for is_fast in (True, False)],
        usual=[("lora", True)],
    ),
)
def test_a_run_and_its_evaluation_are_those_of_plain_peft(variants, tmp_path, variant, fast_path):
    flags = variants[variant] | {"retain_batch_size": 30, "fast_path": fast_path}
    outcome = train(tmp_path / "run", **flags).succeeded()
    rows, answers = retained_set(flags), written_answers(outcome)
    assert (len(rows.trained), len(rows.held_out), len(answers)) == (27, 3, 10)
    examples = plain_examples(flags, answers, tmp_path)
    trained, held_out = ([examples[place] for place in it] for it in (rows.trained, rows.held_out))
    reference, losses, divergences = initial_model(flags).eval(), [], []

    def both_terms(model, update, _dtype):
        loss = plain.mean_loss(model, update)
        if not torch.is_grad_enabled():
            return loss
        divergence = mean_kl(model, reference, trained)
        losses.append(loss.item())
        divergences.append(divergence.item())
        return loss + flags["retain_weight"] * divergence

    model = initial_model(flags, is_trainable=True)
    expected = plain.train_plainly(
        flags | {"lora_r": flags["lora_r"] or 0}, model=model, mean_loss=both_terms
    )
    expected.losses = losses
    expected.check(outcome)
    assert outcome.column("retain_kl") == pytest.approx(divergences, rel=1e-4, abs=1e-6)
    assert divergences[0] < 1e-6 and divergences[-1] > 1e-3
    drift = mean_kl(expected.model, reference, held_out).item()
    assert outcome.column("eval_retain_kl") == pytest.approx([drift], rel=1e-4)
    assert ("reference shares the base" in outcome.console) == (variant in ("lora", "adapter"))

    subject = {"base_model" if variant == "full" else "adapter": outcome.folder}
    subject |= {"cache_dir": flags["cache_dir"], "retain_dataset": flags["retain_dataset"]}
    alone = qlora_dist.evaluate(**subject)
    assert alone.held_out and alone.eval_metrics == pytest.approx({"retain_kl": drift}, rel=1e-4)
    assert alone.eval_loss == pytest.approx(plain.mean_loss(expected.model, held_out).item(), abs=1e-4)
    if variant == "lora":
        # Of another set every row counts, and a prompt gets the answer that it got in the run.
        subject["retain_dataset"] = tiny.write_jsonl(tmp_path / "other.jsonl", chat_rows(30)[::-1])
        found = command("evaluate", **subject, dataset=flags["eval_dataset"], json=True).succeeded()
        both, everywhere = json.loads(found.stdout), mean_kl(expected.model, reference, examples).item()
        assert both["eval_metrics"] == pytest.approx({"retain_kl": everywhere}, rel=1e-4)
        assert both["eval_loss"] == pytest.approx(expected.eval_loss, abs=1e-4)


@pytest.mark.exhaustive
def test_with_a_weight_of_0_it_only_measures_and_with_one_the_model_drifts_less(flags, tmp_path):
    prompts = [{"prompt": it["prompt"]} for it in chat_rows(30)]
    flags = flags | {"retain_dataset": tiny.write_jsonl(tmp_path / "prompts.jsonl", prompts)}
    noisy = flags | {"lora_dropout": 0.1, "neftune_noise_alpha": 5, "eval_steps": 2, "max_steps": 6}
    noisy |= {"eval_dataset": None, "per_device_batch_size": None}
    without = {name: it for name, it in noisy.items() if "retain" not in name and name != "eval_steps"}
    free = train(tmp_path / "free", **without).succeeded()
    measured = train(tmp_path / "measured", **noisy | {"retain_weight": 0}).succeeded()
    held = train(tmp_path / "held", **noisy | {"retain_weight": 30}).succeeded()

    torch.testing.assert_close(measured.weights, free.weights, rtol=0, atol=0)
    assert measured.column("grad_norm") == free.column("grad_norm") and not measured.column("retain_kl")
    # The task's term has the same masks and noise, and the KL term none.
    assert held.column("loss")[0] == pytest.approx(free.column("loss")[0], abs=1e-5)
    assert held.column("retain_kl")[0] == pytest.approx(0, abs=1e-7)
    assert len(held.column("eval_retain_kl")) == 3
    assert held.column("eval_retain_kl")[-1] < 0.5 * measured.column("eval_retain_kl")[-1]

    # Only what a run reaches is answered, and by the reference, however far the model has moved by then.
    answers = written_answers(measured)
    assert answers.keys() == set(retained_set(flags).held_out.tolist())
    assert answers.items() < written_answers(held).items() and len(written_answers(held)) == 3 + 6 * 2

    drift = measured.result["eval_metrics"]["retain_kl"]
    assert drift == measured.column("eval_retain_kl")[-1] and measured.result["eval_loss"] is None
    assert f"eval_retain_kl is {drift:.4f}" in measured.console.splitlines()[-1]
    assert f"<b>{drift:.4f}</b>held-out drift" in (measured.folder / "report.html").read_text()
    assert "retain" not in (free.folder / "run_config.yaml").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "more",
    [
        {"packing": True, "global_batch_size": 2},
        {"base_matmul": "int8"},
        {"use_dora": True},
        {"lora_modules_to_save": ["lm_head", "norm"]},
        {"train_tokens": ["<answer>"]},
        {"dtype": "bfloat16"},
        {"gradient_checkpointing": True, "lora_dropout": 0.1},
        {"choices": "auto", "eval_dataset": None},
    ],
    ids=lambda it: next(iter(it)),
)
def test_the_reference_is_the_model_that_the_run_starts_as(flags, tmp_path, more):
    outcome = train(tmp_path, **flags | more, eval_on_start=True).succeeded()
    for name in ("retain_kl", "eval_retain_kl"):
        first, *_, last = outcome.column(name)
        assert abs(first) < 1e-5 and last > 1e-3


@pytest.mark.exhaustive
def test_an_update_has_the_routers_balance_loss_once(flags, tmp_path):
    model = save_family(tmp_path / "model", "qwen3_moe", router_aux_loss_coef=2.0)
    flags = flags | {"base_model": model, "lora_r": 0, "max_steps": 1}
    without = {name: it for name, it in flags.items() if "retain" not in name}
    [held], [free] = (
        train(tmp_path / name, **it).succeeded().column("grad_norm")
        for name, it in (("held", flags), ("free", without))
    )
    assert held == pytest.approx(free, rel=1e-4)  # At the start, the KL has no gradient.


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_on_images_retains_text(flags, seeing, tmp_path, ranks):
    own = {name: it for name, it in flags.items() if "retain" in name} | {"train_vision": True}
    without = train(tmp_path / "free", **seeing("gemma3"), train_vision=True).succeeded()
    outcome = train(tmp_path / "held", ranks, **seeing("gemma3") | own).succeeded()
    assert outcome.column("grad_norm")[0] == pytest.approx(without.column("grad_norm")[0], rel=1e-4)
    assert abs(outcome.column("retain_kl")[0]) < 1e-6 < outcome.column("eval_retain_kl")[-1]
