"""Reward models on a GPU: their training, and their scores in grpo."""

import pytest

from tests import tiny
from tests.gpu.checks import SYNCS_IN_AN_UPDATE, assert_few_syncs, assert_same_run, assert_whole_fast_step
from tests.gpu.emulator import H100, T4
from tests.reward.test_in_grpo import save_encoder
from tests.rl.conftest import completions
from tests.sweeps import sweep

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

LAYOUTS = {
    "fsdp": (H100, 2, {"dtype": "bfloat16"}),
    "one T4": (T4, 1, {"dtype": "float16"}),
    "zero3": (H100, 2, {"dtype": "bfloat16", "strategy": "zero3"}),
    "every weight": (H100, 2, {"dtype": "bfloat16", "lora_r": 0, "learning_rate": 1e-4}),
}


@pytest.fixture(scope="module")
def flags(bundles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return bundles["lora"] | {
        "command": "reward",
        "dataset": tiny.write_jsonl(folder / "train.jsonl", [it | {"margin": 0.5} for it in tiny.pairs(23)]),
        "eval_dataset": tiny.write_jsonl(folder / "eval.jsonl", tiny.pairs(5, seed=1)),
        "neftune_noise_alpha": None,
        "learning_rate": 5e-4,
        "report_prompts": 1,
    }


@pytest.mark.parametrize("name", sweep(LAYOUTS, usual=["fsdp"]))
def test_a_reward_run_is_that_of_the_cpu(gpus, flags, name):
    gpu, ranks, own = LAYOUTS[name]
    outcome = gpus.train(ranks, gpu=gpu, **flags | own).succeeded()
    assert_whole_fast_step(outcome)
    assert "the head against plain transformers" in outcome.console
    assert_same_run(outcome, gpus.train_on_cpu(**flags | own))
    if name == "fsdp":
        assert_few_syncs(
            outcome, expected=SYNCS_IN_AN_UPDATE + 1
        )  # And for the least and the greatest reward.


@pytest.mark.exhaustive
def test_grpo_gets_the_rewards_of_the_cpu(gpus, base, flags, tmp_path):
    models = [gpus.train_on_cpu(**flags).folder, save_encoder(tmp_path / "encoder")]
    own = base | {
        "command": "grpo",
        "reward_funcs": list(map(str, models)),
        "max_steps": 2,
        "eval_dataset": None,
    }
    own |= {"global_batch_size": 3, "num_generations": 3, "max_completion_length": 6}
    outcome = gpus.train(2, **own).succeeded()
    assert_whole_fast_step(outcome)
    found, expected = (completions(it.folder) for it in (outcome, gpus.train_on_cpu(**own)))
    assert [it["rewards"] for it in found] == [pytest.approx(it["rewards"], abs=1e-3) for it in expected]
