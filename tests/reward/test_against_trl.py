"""The Bradley-Terry loss, its metrics and its gradients, against TRL's RewardTrainer from the same rows."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import qlora_dist
from tests import tiny
from tests.ranks import CONTEXT
from tests.reward import plain

pytestmark = pytest.mark.slow

TEXTS = tiny.pairs(6)
CHATS = [
    {side: plain.chat(row["prompt"], row[side]) for side in ("chosen", "rejected")} | {"margin": number / 4}
    for number, row in enumerate(TEXTS)
]
CASES = {"texts": (TEXTS, None), "chats with margins, centred": (CHATS, 0.1)}


@pytest.fixture(scope="module")
def from_trl(base, tmp_path_factory):
    """With plain SGD, the weights' change is the sum of the gradients."""
    folder = tmp_path_factory.mktemp("trl")
    flags = {name: base[name] for name in ("base_model", "cache_dir", "dtype")}
    flags |= {"max_steps": 3, "optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant"}
    flags |= {"global_batch_size": 6, "max_grad_norm": 0.0, "save_strategy": "no"}
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        base["base_model"], num_labels=1, dtype=torch.float32
    )
    config = LoraConfig(r=4, target_modules="all-linear", task_type="SEQ_CLS")
    get_peft_model(model, config).save_pretrained(folder / "start")
    process = CONTEXT.Process(target=plain.train_with_trl, args=(CASES, flags, folder / "start", folder))
    process.start()
    process.join(400)
    assert process.exitcode == 0
    return folder, flags


@pytest.mark.parametrize("name", CASES)
def test_the_loss_the_metrics_and_the_gradients_are_trls(from_trl, tmp_path, name):
    (folder, flags), (rows, coefficient) = from_trl, CASES[name]
    run = qlora_dist.finetune(
        dataset=rows,
        objective="reward",
        output_dir=tmp_path,
        init_adapter=folder / "start",
        center_rewards_coefficient=coefficient,
        prompt_template="raw" if name == "texts" else "auto",
        **flags,
    )
    theirs = json.loads((folder / f"{name}.json").read_text())
    for key in ("loss", "grad_norm", "accuracy", "margin", "min_reward", "mean_reward", "max_reward"):
        expected = [float(line[key]) for line in theirs]
        assert [line[key] for line in run.history] == pytest.approx(expected, abs=1e-4, rel=0), key
    start, ours, trls = map(
        load_file,
        (
            folder / "start/adapter_model.safetensors",
            tmp_path / "adapter_model.safetensors",
            folder / f"{name}.safetensors",
        ),
    )
    assert ours.keys() == trls.keys() and "base_model.model.score.weight" in ours
    found, expected = (torch.cat([(it[key] - start[key]).flatten() for key in trls]) for it in (ours, trls))
    assert (found - expected).norm() < 1e-4 * expected.norm()
