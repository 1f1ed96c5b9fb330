"""Each loss of GRPO and its gradient, against TRL's own trainer on the completions that we sampled."""

import json

import pytest
from safetensors.torch import load_file

import qlora_dist
from tests import tiny
from tests.ranks import CONTEXT
from tests.rl.conftest import named
from tests.rl.with_trl import train_each

pytestmark = pytest.mark.slow

CLIPPED = {"num_iterations": 3, "epsilon": 0.01, "epsilon_high": 0.02}
CASES = {
    "dapo": {},
    "grpo": {"loss_type": "grpo", "beta": 0.5, "scale_rewards": "batch", **CLIPPED},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "temperature": 0.7},
    "sequence": {"importance_sampling_level": "sequence", "beta": 0.5, "temperature": 1.3, **CLIPPED}
    | {"epsilon": 0.002, "epsilon_high": 0.002},
    "masked dapo": {"mask_truncated_completions": True, **CLIPPED},
    "masked grpo": {"mask_truncated_completions": True, "loss_type": "grpo", "beta": 0.1},
}


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    """With plain SGD, the weights' change is the sum of the gradients. The row numbered 0 has no advantage."""
    folder = tmp_path_factory.mktemp("trl")
    rows = [{"prompt": it["prompt"], "number": n} for n, it in enumerate(tiny.sums(4))]
    flags = {name: base[name] for name in ("base_model", "cache_dir", "dtype", "lora_r")} | {
        "dataset": tiny.write_jsonl(folder / "rows.jsonl", rows),
        "reward_weights": [2.0, 0.5, 1.0],
        "num_generations": 6,
        "max_completion_length": 80,
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.3,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
    }
    ours = {}
    for name, own in CASES.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RECORD", str(folder / f"{name}.jsonl"))
            ours[name] = qlora_dist.finetune(
                objective="grpo",
                output_dir=folder / name,
                reward_funcs=named("letters_of_odd_rows", "digits", "recorded"),
                prompt_template="raw",
                global_batch_size=4,
                per_device_batch_size=5,
                save_strategy="no",
                **flags,
                **own,
            )
    process = CONTEXT.Process(target=train_each, args=(CASES, flags, folder))
    process.start()
    process.join(400)
    assert process.exitcode == 0
    return folder, ours


@pytest.mark.parametrize("name", CASES)
def test_losses_metrics_and_gradients_are_trls(runs, name):
    folder, ours = runs
    theirs = json.loads((folder / f"{name}.json").read_text())
    history, own = ours[name].history, CASES[name]
    keys = ["loss", "grad_norm", "reward", "reward_std", "rewards/digits/mean"]
    # When it scales by the batch, TRL counts the batch as one group here.
    keys += ["frac_reward_zero_std"] * (own.get("scale_rewards") != "batch")
    keys += [key for key in theirs[0] if key.startswith("completions/")]
    keys += ["clip_ratio/region_mean"] + ["kl"] * ("beta" in own)
    keys += ["entropy"] * (name in ("dapo", "dr_grpo"))
    for key in keys:
        # TRL logs a batch's figures only in its first iteration.
        expected = [line[key] for line in theirs if key in line]
        assert [line[key] for line in history][: len(expected)] == pytest.approx(expected, abs=1e-4), key
    assert 0 < theirs[0]["completions/clipped_ratio"] < 1 and history[0]["frac_reward_zero_std"] > 0
    assert "epsilon" not in own or theirs[-1]["clip_ratio/region_mean"] > 0.02, "nothing was clipped"
    assert "beta" not in own or theirs[-1]["kl"] > 1e-5

    expected = load_file(folder / f"{name}.safetensors")
    weights = load_file(folder / name / "adapter_model.safetensors")
    assert weights.keys() == expected.keys()
    tolerance = 1e-4 * 0.3
    assert max((weights[key] - it).abs().max() for key, it in expected.items()) < tolerance
    assert max(it.abs().max() for key, it in expected.items() if "lora_B" in key) > 20 * tolerance
