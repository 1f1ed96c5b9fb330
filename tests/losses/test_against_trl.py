"""Each preference loss and its gradients, against TRL's own trainers on the same tokens."""

import json

import pytest
from safetensors.torch import load_file

import qlora_dist
from tests import tiny
from tests.losses.with_trl import train_each
from tests.ranks import CONTEXT

pytestmark = pytest.mark.slow

CASES = {
    **{
        name: {"loss_type": name, "beta": 0.2}
        for name in ("sigmoid", "hinge", "sigmoid_norm", "apo_zero", "apo_down")
    },
    "ipo": {"loss_type": "ipo", "beta": 0.5},
    "robust": {"loss_type": "robust", "label_smoothing": 0.2},
    "sft": {"loss_type": "sft"},
    "mixed": {"loss_type": ["sigmoid", "sft", "apo_down"], "loss_weights": [0.8, 0.3, 0.5]},
    "orpo": {"loss_type": "orpo", "beta": 0.5},
    "simpo": {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.7, "label_smoothing": 0.1},
    "kto": {"loss_type": "kto", "desirable_weight": 1.5, "undesirable_weight": 0.8},
    "apo_zero_unpaired": {"loss_type": "apo_zero_unpaired", "undesirable_weight": 2.0},
}


@pytest.fixture(scope="module")
def flags(base):
    """With plain SGD, the weights' change is the sum of the gradients."""
    return {
        **{name: base[name] for name in ("base_model", "cache_dir", "dtype", "lora_r")},
        "prompt_template": "raw",
        "global_batch_size": 6,
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "save_strategy": "no",
    }


@pytest.fixture(scope="module")
def from_trl(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    files = {
        "dpo": tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(6)),
        "kto": tiny.write_jsonl(folder / "labelled.jsonl", tiny.labelled_answers(6)),
    }
    objectives = {name: "kto" if name in ("kto", "apo_zero_unpaired") else "dpo" for name in CASES}
    cases = {name: (it, files[it], CASES[name]) for name, it in objectives.items()}
    process = CONTEXT.Process(target=train_each, args=(cases, flags, folder))
    process.start()
    process.join(400)
    assert process.exitcode == 0
    return folder, cases


@pytest.mark.parametrize("name", CASES)
def test_losses_rewards_and_gradients_are_trls(flags, from_trl, tmp_path, name):
    folder, cases = from_trl
    objective, dataset, own = cases[name]
    run = qlora_dist.finetune(dataset=dataset, objective=objective, output_dir=tmp_path, **flags, **own)
    theirs = json.loads((folder / f"{name}.json").read_text())
    keys = ["loss", "grad_norm", "rewards/chosen", "rewards/rejected", "rewards/margins"]
    keys += ["kl"] if objective == "kto" else ["rewards/accuracies"]
    for key in keys:
        assert [line[key] for line in run.history] == pytest.approx(
            [line[key] for line in theirs], abs=1e-4
        ), key
    assert name != "kto" or theirs[-1]["kl"] > 0.01, "the baseline was never used"

    expected = load_file(folder / f"{name}.safetensors")
    weights = load_file(tmp_path / "adapter_model.safetensors")
    assert weights.keys() == expected.keys()
    tolerance = 1e-4 * flags["learning_rate"]
    assert max((weights[key] - it).abs().max() for key, it in expected.items()) < tolerance
    assert max(it.abs().max() for key, it in expected.items() if "lora_B" in key) > 20 * tolerance
