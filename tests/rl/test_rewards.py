"""What rewards get and may return, and how a run ends when they fail or give no signal."""

import contextlib
import functools
import itertools
import json
import re

import numpy as np
import pytest
import torch

import qlora_dist
from qlora_dist import InputError
from qlora_dist.engine.core import EngineCore
from qlora_dist.losses.grpo import compute_advantages
from tests import tiny
from tests.rl import rewards
from tests.rl.conftest import assert_same_run, completions, grpo, named, questions
from tests.runtime.outcomes import assert_fails_with, checkpoints
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

FAULTS = {
    "raises": "raised KeyError: 'key' (rewards.py, line",
    "exits": "raised SystemExit",
    "sleeps": "hangs: it gave no result in 3 s (rewards.py, line",
    "holds the GIL": "hangs",
    "hides the interrupt": "hangs",
    "waits": "hangs",
    "too few": "returned 1 value(s) for 4 completion(s)",
    "nan": "returned NaN for the completion",
    "infinite": "returned inf",
    "text": "returned '1'",
    "nothing": "returned None, which is no list",
}


@pytest.fixture
def run(flags, tmp_path):
    """In this process."""

    def finetune(**own):
        given = {name: it for name, it in (flags | {"eval_dataset": None} | own).items() if it is not None}
        return qlora_dist.finetune(objective="grpo", output_dir=tmp_path / "run", **given)

    return finetune


@pytest.fixture(scope="module")
def sound(flags, tmp_path_factory):
    return grpo(tmp_path_factory.mktemp("sound"), **flags | {"reward_funcs": named("fragile")}).succeeded()


@pytest.mark.parametrize(
    ("fault", "ranks"),
    sweep(
        [(fault, ranks) for fault in FAULTS for ranks in (1, 2)],
        usual=[("raises", 2), ("nan", 1)],
    ),
)
def test_a_failing_reward_ends_all_ranks_with_the_last_update_saved(flags, sound, tmp_path, fault, ranks):
    # The second prompt of the third update is rank 1's.
    prompt = [it["prompt"] for it in completions(sound.folder) if it["step"] == 3][4]
    [row] = [it["number"] for it in questions(8) if it["question"] in prompt]
    flags = flags | {
        "reward_funcs": named("fragile"),
        "hang_minutes": 0.05 if "hangs" in FAULTS[fault] else None,
    }
    failed = grpo(tmp_path, ranks, env={"FAULT": fault, "ROW": row}, **flags, save_strategy="no")
    assert_fails_with(failed, 2, f"train.jsonl, line {row + 1}, the reward fragile {FAULTS[fault]}")
    assert checkpoints(tmp_path) == [2] and completions(tmp_path)[-1]["step"] == 2
    if fault == "raises":
        assert_same_run(grpo(tmp_path, **flags), sound)


@pytest.mark.parametrize("fault", ["exits", "too few", "infinite", "text", "nothing"])
def test_a_reward_that_always_fails_is_refused_before_the_weights_load(run, tmp_path, monkeypatch, fault):
    monkeypatch.setattr("qlora_dist.training.factory.load_engine", None)
    with pytest.raises(InputError) as refusal:
        run(reward_funcs=lambda **_: rewards.FAULTS[fault]())
    assert f"line 1, the reward lambda {FAULTS[fault]}" in str(refusal.value)


def test_a_missing_column_is_named_with_those_that_are_there(run):
    with pytest.raises(
        InputError, match=r"(?s)parameter solution must be a column.*\['question', 'answer', 'number'\]"
    ):
        run(reward_funcs=lambda completions, solution, **_: [])


def test_a_missing_package_and_a_mistyped_name_get_their_own_fixes(run):
    with pytest.raises(InputError, match="Install the package"):
        run(reward_funcs=lambda **_: __import__("no_such_package"))
    with pytest.raises(InputError, match=r"Did you mean letters\?"):
        run(reward_funcs=named("leters"))


@pytest.mark.exhaustive
def test_a_parameter_takes_its_column_in_any_case_and_a_try_hides_no_need_of_messages(run, tmp_path):
    def guarded(completions, answer):
        try:
            return [len(it[0]["content"]) + int(own) for it, own in zip(completions, answer, strict=True)]
        except Exception:
            return [0] * len(completions)

    def by_get(prompts, completions):
        with contextlib.suppress(AttributeError):
            return [sum(len(it.get("content")) for it in own) for own in prompts]
        return [0] * len(completions)

    def either(completions):
        return [float(isinstance(it, str) and it[:1] == it[:2][:1]) for it in completions]

    (tmp_path / "rows.csv").write_text("Question;Answer\nWhy?;100\n")
    run(dataset=tmp_path / "rows.csv", reward_funcs=[guarded, by_get, either], max_steps=1)
    for line in completions(tmp_path / "run"):
        assert line["rewards"] == {"guarded": 100 + len(line["completion"]), "by_get": 4, "either": 1}


@pytest.mark.exhaustive
def test_a_reward_that_is_edited_before_a_resume_scores_the_baseline_anew(run, flags):
    def score(completions, trainer_state, offset):
        assert offset or trainer_state.global_step < 3
        return [offset + it for it in rewards.letters(completions)]

    own = {"eval_dataset": flags["eval_dataset"], "eval_steps": 1, "learning_rate": 1e-12}
    with pytest.raises(InputError, match="AssertionError"):
        run(reward_funcs=functools.partial(score, offset=0), **own)
    result = run(reward_funcs=functools.partial(score, offset=100), **own)
    assert result.history[0]["eval_reward"] + 100 == pytest.approx(result.base_metrics["reward"])
    assert result.base_metrics == result.eval_metrics
    assert (result.best_step, result.best_eval_loss) == (1, result.eval_loss)


@pytest.mark.exhaustive
def test_a_finished_run_is_no_result_of_a_reward_that_has_changed(run):
    def score(completions, trainer_state, sign=1):
        return [trainer_state.global_step + sign * it for it in rewards.letters(completions)]

    def noise(completions, draws=itertools.count()):  # noqa: B008
        return [next(draws) for _ in completions]

    first = run(reward_funcs=[score, noise], max_steps=2)
    assert run(reward_funcs=[score, noise], max_steps=2).history == first.history
    with pytest.raises(InputError, match=r"(?s)the reward score has changed since: it gave.*--resume never"):
        run(reward_funcs=[functools.partial(score, sign=-1), noise], max_steps=2)


def test_rewards_get_trls_arguments_in_the_rows_own_form(run, tmp_path):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    texts = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "How?", "tests": [1, {"a": 2.5}]}])
    chats = tiny.write_jsonl(tmp_path / "b.jsonl", [{"prompt": asked, "solution": "x"}])
    calls = []

    def keep(**arguments):
        calls.append(
            json.loads(json.dumps(arguments, default=lambda it: getattr(it, "max_steps", "function")))
        )
        arguments["tests"][0] and arguments["tests"][0].clear()
        return torch.arange(4.0)

    run(dataset=[texts, chats], reward_funcs=keep, max_steps=2)
    text, chat = sorted(calls[-2:], key=lambda it: isinstance(it["prompts"][0], list))
    logged = {it["completion"] for it in completions(tmp_path / "run")}
    assert text["prompts"] == ["How?"] * 4 and set(text["completions"]) <= logged
    assert (text["tests"], text["solution"], text["trainer_state"]) == ([[1, {"a": 2.5}]] * 4, [None] * 4, 2)
    assert chat["prompts"] == [asked] * 4 and chat["solution"] == ["x"] * 4
    assert all(it == [{"role": "assistant", "content": it[0]["content"]}] for it in chat["completions"])
    assert all(0 < len(ids) <= 8 for ids in chat["completion_ids"])


def test_trls_own_rewards_partials_and_our_scores_run_on_a_file_of_texts(run, tmp_path):
    from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

    def scaled(completions, by):
        return (by * len(it) for it in completions)

    functions = [
        "think_format_reward",
        "chrf",
        get_repetition_penalty_reward(2),
        get_soft_overlong_punishment(8, 4),
    ]
    functions += [functools.partial(scaled, by=1), functools.partial(scaled, by=2), *named("with_alarm")]
    run(reward_funcs=functions, reward_weights=[1, 1, 1, 1, 0.5, 0, 1], max_steps=1)
    for line in completions(tmp_path / "run"):
        own = line["rewards"]
        assert own["scaled_2"] == 2 * own["scaled"] == 2 * len(line["completion"])
        assert line["reward"] == pytest.approx(sum(own.values()) - 2.5 * own["scaled"])
        assert own["think_format_reward"] == 0 and len(own) == 7


def test_completions_with_no_advantage_cost_no_pass_and_a_prompt_is_computed_once(run, tmp_path, monkeypatch):
    passes, forward = [], EngineCore._backward

    def counting(engine, objective, groups, *others):
        passes.append(len(groups))
        return forward(engine, objective, groups, *others)

    monkeypatch.setattr(EngineCore, "_backward", counting)
    run(reward_funcs=named("letters_of_odd_rows"), global_batch_size=8, max_steps=1)
    with_advantage = sum(it["advantage"] != 0 for it in completions(tmp_path / "run"))
    assert passes == [with_advantage] and 4 <= with_advantage <= 16


def test_equal_rewards_give_exactly_no_advantage_whatever_their_rounding():
    found = compute_advantages(
        np.array([[0.1] * 3, [0.1 + 0.2, 0.3, 0.3], [np.nan, 1, np.nan], [0, np.nan, 1]]), "group"
    )
    assert not found[:3].any()
    assert found[3] == pytest.approx([-0.707, 0, 0.707], abs=1e-3)


@pytest.mark.parametrize(
    ("own", "words"),
    [
        (
            {"reward_funcs": "exact_match"},
            r"cut off before their end.*exact_match gave 0 to every completion",
        ),
        ({"mask_truncated_completions": True}, r"cut off before their end, and --mask_truncated_completions"),
        ({"reward_funcs": lambda completions, **_: [None] * 4}, r"lambda gave only None.\nFix: Find out why"),
    ],
)
def test_a_run_with_no_signal_ends_early_with_its_cause_and_no_model(run, tmp_path, own, words):
    result = run(**own, max_steps=50, max_completion_length=1, no_signal_patience=6)
    assert (result.status, result.steps, result.exit_code) == ("no_signal", 5, 5)
    assert re.search(words, result.no_signal)
    assert not (tmp_path / "run" / "adapter_model.safetensors").exists()
    assert "No signal" in (tmp_path / "run" / "report.html").read_text()
    assert run(**own, max_steps=50, max_completion_length=1).no_signal == result.no_signal


@pytest.mark.exhaustive
def test_a_run_whose_signal_ends_keeps_what_it_has_learned(run, flags, tmp_path):
    def at_first(completions, trainer_state, **_):
        return rewards.letters(completions) if trainer_state.global_step < 2 else [1] * len(completions)

    result = run(
        reward_funcs=at_first, max_steps=50, no_signal_patience=1, eval_dataset=flags["eval_dataset"]
    )
    assert (result.status, result.stop_reason, result.steps) == ("finished", "no_signal", 7)
    assert result.history[-1]["eval_reward"] == 1 and "at_first gave 1" in result.no_signal
    assert (tmp_path / "run" / "adapter_model.safetensors").exists()
