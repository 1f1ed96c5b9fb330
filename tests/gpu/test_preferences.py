"""Preference runs, and scoring answers, on a GPU."""

import pytest

from tests import tiny
from tests.gpu.checks import assert_few_syncs, assert_same_run, assert_whole_fast_step
from tests.gpu.emulator import H100, T4
from tests.sweeps import sweep

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize(
    ("objective", "loss_type", "gpu", "dtype", "ranks"),
    sweep(
        [
            ("dpo", "sigmoid,sft,orpo,simpo", H100, "bfloat16", 2),
            ("kto", "kto", T4, "float16", 1),
        ],
        usual=[("kto", "kto", T4, "float16", 1)],
    ),
    ids=["pairs", "labels"],
)
def test_each_objective_gives_the_run_of_the_cpu(
    gpus, bundles, tmp_path, objective, loss_type, gpu, dtype, ranks
):
    make = tiny.pairs if objective == "dpo" else tiny.labelled_answers
    flags = {
        **bundles["lora"],
        "dataset": tiny.write_jsonl(tmp_path / "train.jsonl", make(23)),
        "eval_dataset": tiny.write_jsonl(tmp_path / "eval.jsonl", make(5, seed=1)),
        "neftune_noise_alpha": None,
        "learning_rate": 5e-4,
        "loss_type": loss_type,
        "dtype": dtype,
        "eval_metric": "chrf",
        "max_new_tokens": 4,
    }
    outcome = gpus.train(ranks, command=objective, gpu=gpu, **flags).succeeded()
    assert_whole_fast_step(outcome)
    assert_same_run(outcome, gpus.train_on_cpu(command=objective, **flags))
    assert "chrf" in outcome.result["eval_metrics"] and (outcome.folder / "best").is_dir()
    if objective == "dpo":
        assert_few_syncs(outcome)
