"""The further uses of a model that has trained: sampling, GRPO and a reward head, each judged by plain peft."""

import contextlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qlora_dist
from benchmarks.census.commands import false_alarm, run_command, summarize
from benchmarks.census.findings import Outcome
from qlora_dist.training import grpo
from tests import tiny
from tests.reward.plain import chats_of, score_alone

TOLERANCE = 1e-4
# Two log-probabilities this close are equal but for float32's rounding.
_TIE = 2e-6
_NEW_TOKENS = 8
_SETTINGS = {"dtype": "float32", "max_length": 128}
_SCHEDULE = {"global_batch_size": 2, "max_steps": 2, "warmup_steps": 0, "report_prompts": 0}


def try_uses(folder: Path, plain: PeftModel) -> dict[str, Outcome]:
    """`folder` has a `base` and its `run`, which `plain` has loaded."""
    trials = {
        "sampling": lambda: _try_sampling(folder, plain),
        "GRPO": lambda: _try_grpo(folder, plain),
        "reward head": lambda: _try_reward_head(folder),
    }
    outcomes = {}
    for name, trial in trials.items():
        try:
            outcomes[name] = trial()
        except qlora_dist.InputError as refusal:
            outcomes[name] = Outcome("refused", refusal.cause)
        except Exception as error:
            outcomes[name] = Outcome("crash", summarize(error))
    return outcomes


def _try_sampling(folder: Path, plain: PeftModel) -> Outcome:
    with (
        contextlib.redirect_stderr(io.StringIO()) as console,
        qlora_dist.Engine(folder / "base", init_adapter=folder / "run", **_SETTINGS) as engine,
    ):
        outcome = compare_greedy(engine, plain, prompts=3, new_tokens=_NEW_TOKENS)
    return Outcome("wrong", alarm) if (alarm := false_alarm(console.getvalue())) else outcome


def compare_greedy(engine: qlora_dist.Engine, plain: PeftModel, *, prompts: int, new_tokens: int) -> Outcome:
    """Compare greedy completions of prompts of uneven lengths, token by token, with plain peft's choice."""
    asked = [it["input_ids"][: it["weights"].index(1)] for it in engine.encode(tiny.sums(prompts))]
    ties = 0
    for [sample] in engine.sample(asked, max_new_tokens=new_tokens, temperature=0):
        picked, likeliest = _plain_log_probs(plain, sample.prompt_ids, sample.token_ids)
        behind, error = _distance(picked, likeliest), _distance(picked, sample.log_probs)
        if not (behind <= _TIE and error <= TOLERANCE):
            detail = f"a token is {behind:.1e} behind the likeliest, and a log-probability off by {error:.1e}"
            return Outcome("wrong", detail)
        ties += behind > 0
    plan = engine._core.plan.decoding
    way = f"{plan.method}, {plan.replica or 'in place'}"
    return Outcome("passes", f"{way}: {prompts - ties} of {prompts} equal, {ties} parted at a tie")


def sum_of_ids(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that tells a random model's completions apart."""
    return [float(sum(ids)) for ids in completion_ids]


def _try_grpo(folder: Path, plain: PeftModel) -> Outcome:
    flags = {"init_adapter": folder / "run", "dataset": folder / "train.jsonl", "eval_fraction": 0}
    flags |= {"reward_funcs": f"{__name__}:sum_of_ids", "num_generations": 2, "learning_rate": 1e-3}
    # No file of a run has its samples' log-probabilities.
    with mock.patch.object(grpo, "completion_lines", wraps=grpo.completion_lines) as recorded:
        failure = _train("grpo", folder, **flags, max_completion_length=_NEW_TOKENS)
    if failure:
        return failure
    _step, _sampler, rows, groups, *_ = recorded.call_args_list[0].args
    for row, group in zip(rows, groups, strict=True):
        for sample in group:
            error = _distance(_plain_log_probs(plain, row.ids, sample.token_ids)[0], sample.log_probs)
            if not error <= TOLERANCE:
                return Outcome("wrong", f"a sample's log-probability is off by {error:.1e}")
    updates = [it for it in _metrics(folder / "grpo") if grpo.SAMPLING_DIFFERENCE_KEY in it]
    if not updates and all(len({tuple(it.token_ids) for it in group}) == 1 for group in groups):
        return Outcome(
            "not run", "the random model gives each prompt the same sample, so there is no advantage"
        )
    error = max(it[grpo.SAMPLING_DIFFERENCE_KEY] for it in updates)
    if not error <= TOLERANCE:
        return Outcome("wrong", f"sampling and training differ by {error:.1e}")
    if not all(it["grad_norm"] > 0 for it in updates):
        return Outcome("wrong", "an update has no gradient")
    return Outcome("passes")


def _try_reward_head(folder: Path) -> Outcome:
    pairs = tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(4))
    held_out = tiny.write_jsonl(folder / "held_out_pairs.jsonl", tiny.pairs(2, seed=1))
    flags = {"dataset": pairs, "eval_dataset": held_out, "lora_r": 4, "learning_rate": 1e-2}
    if failure := _train("reward", folder, **flags):
        return failure
    run = folder / "reward"
    if not any(it.any() for name, it in load_file(run / "adapter_model.safetensors").items() if "_B" in name):
        return Outcome("wrong", "training left the adapter at zero")
    base = AutoModelForSequenceClassification.from_pretrained(
        folder / "base", num_labels=1, dtype=torch.float32, attn_implementation="eager"
    )
    model, tokenizer = PeftModel.from_pretrained(base, run).eval(), AutoTokenizer.from_pretrained(run)
    scores = torch.tensor(score_alone(model, tokenizer, chats_of(held_out)))
    margins = scores[::2] - scores[1::2]
    # Five figures of four scores, which spares a second load of the model by `generate`.
    expected = {"mean_reward": scores.mean(), "min_reward": scores.min(), "max_reward": scores.max()}
    expected |= {"margin": margins.mean(), "loss": -margins.sigmoid().log().mean()}
    found = [it for it in _metrics(run) if "eval_margin" in it][-1]
    for name, value in expected.items():
        if not abs(found[f"eval_{name}"] - value) <= TOLERANCE * max(1, scores.abs().max()):
            return Outcome(
                "wrong", f"plain peft has the {name} {value:.5f}, and the run {found[f'eval_{name}']:.5f}"
            )
    return Outcome("passes")


def _train(command: str, folder: Path, **flags: object) -> Outcome | None:
    places = {"base_model": folder / "base", "output_dir": folder / command, "cache_dir": folder / "cache"}
    failure, log = run_command(command, **places, **_SETTINGS, **_SCHEDULE, **flags)
    return failure or (Outcome("wrong", alarm) if (alarm := false_alarm(log)) else None)


def _metrics(run: Path) -> list[dict[str, float]]:
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


@torch.no_grad()
def _plain_log_probs(plain: PeftModel, prompt: list[int], completion: list[int]) -> tuple[Tensor, Tensor]:
    """Those of the completion's tokens, and of the likeliest in each one's place."""
    logits = plain.eval()(input_ids=torch.tensor([prompt + completion[:-1]]), use_cache=False).logits
    log_probs = logits[0, len(prompt) - 1 :].log_softmax(-1)
    return log_probs[range(len(completion)), completion], log_probs.amax(-1)


def _distance(one: Tensor, other: Tensor | Sequence[float]) -> float:
    return (one - torch.as_tensor(other)).abs().max().item()
