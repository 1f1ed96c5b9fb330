import json
from pathlib import Path

import pytest

from tests import tiny
from tests.ranks import Job, as_argv

REWARDS = str(Path(__file__).with_name("rewards.py"))


def named(*functions):
    return [f"{REWARDS}:{it}" for it in functions]


def questions(count, seed=0):
    rows = tiny.sums(count, seed)
    return [{"question": it["prompt"], "answer": it["completion"], "number": n} for n, it in enumerate(rows)]


def grpo(folder, ranks=1, *, before=None, env=None, **flags):
    return Job(
        ["grpo", *as_argv(output_dir=folder, **flags)], ranks, before=before, env=env, folder=folder
    ).wait()


def completions(folder):
    return [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()]


def assert_same_run(outcome, expected):
    outcome.succeeded()
    assert completions(outcome.folder) == completions(expected.folder)
    assert [it.keys() for it in outcome.metrics] == [it.keys() for it in expected.metrics]
    for name in ("loss", "grad_norm", "reward", "entropy", "kl", "eval_reward"):
        assert outcome.column(name) == pytest.approx(expected.column(name), rel=1e-4, abs=1e-5), name
    assert 0 < max(outcome.column("sampling_logp_difference")) < 1e-3
    assert max(expected.column("grad_norm")) > 0.01


@pytest.fixture(scope="session")
def flags(base, tmp_path_factory):
    """A small run. Three prompts of four completions divide evenly among no two ranks."""
    folder = tmp_path_factory.mktemp("prompts")
    return base | {
        "dataset": tiny.write_jsonl(folder / "train.jsonl", questions(8)),
        "eval_dataset": tiny.write_jsonl(folder / "eval.jsonl", questions(3, seed=1)),
        "reward_funcs": named("letters"),
        "num_generations": 4,
        "max_completion_length": 8,
        "global_batch_size": 3,
        "per_device_batch_size": None,
        "max_steps": 4,
    }
