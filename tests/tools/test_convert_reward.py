"""The reward configs of TRL, Axolotl and LLaMA-Factory keep their meaning."""

import json
from pathlib import Path

import pytest

from qlora_dist.config.parser import settings_from_keywords
from tests.tools.converting import convert

TRL = {"model_name_or_path": "org/model", "dataset_name": "org/pairs", "use_peft": True}
AXOLOTL = {
    "base_model": "org/gemma-2",
    "model_type": "AutoModelForSequenceClassification",
    "num_labels": 1,
    "reward_model": True,
    "center_rewards_coefficient": 0.01,
    "datasets": [{"path": "org/pairs", "type": "bradley_terry.chat_template"}],
    "sample_packing": False,
    "learning_rate": 2e-4,
}
FACTORY = {"model_name_or_path": "org/model", "stage": "rm", "dataset": "pairs", "template": "chatml"}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(
        json.dumps({"pairs": {"file_name": "pairs.json", "ranking": True}})
    )


@pytest.mark.parametrize(
    ("config", "objective", "meaning"),
    [
        (TRL, "reward", {"learning_rate": 1e-4, "overlong": "drop", "max_length": 1024, "lora_dropout": 0}),
        (
            TRL | {"lora_task_type": "SEQ_CLS", "lora_modules_to_save": ["score"]},
            None,
            {"lora_modules_to_save": None},
        ),
        (TRL | {"center_rewards_coefficient": 0.01}, None, {"center_rewards_coefficient": 0.01}),
        (
            AXOLOTL,
            None,
            {
                "lora_r": 0,
                "overlong": "truncate",
                "center_rewards_coefficient": 0.01,
                "dataset": [{"path": "org/pairs", "prompt_column": "input", "prompt_template": "chat"}],
            },
        ),
        (FACTORY, None, {"learning_rate": 5e-5, "overlong": "truncate", "lora_r": 8}),
    ],
)
def test_a_reward_config_keeps_its_meaning(config, objective, meaning):
    assert convert(config, objective).unsupported == []
    assert "qlora-dist reward --config" in Path("ours.yaml").read_text()
    flags = settings_from_keywords({"config": "ours.yaml"}, command="inspect").settings.to_flat()
    assert {name: flags[name] for name in meaning} == meaning and flags["objective"] == "reward"


def test_other_kinds_of_reward_model_are_unsupported():
    assert [it.partition(":")[0] for it in convert(AXOLOTL | {"num_labels": 2}).unsupported] == ["num_labels"]
    process = AXOLOTL | {"reward_model": False, "process_reward_model": True}
    assert any("process_reward_model" in it for it in convert(process).unsupported)


def test_trls_reward_model_comes_before_its_functions_as_the_weights_do():
    rewards = {
        "reward_model_name_or_path": "org/judge",
        "reward_funcs": ["accuracy_reward"],
        "reward_weights": [1, 2],
    }
    job = convert(TRL | rewards)
    assert job.unsupported == [] and job.flags["reward_funcs"] == ["org/judge", "accuracy_reward"]
    assert job.flags["reward_weights"] == [1, 2]
