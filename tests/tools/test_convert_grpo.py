"""The GRPO configs of Axolotl and TRL keep their meaning, or name all that is unsupported."""

import json
from pathlib import Path

import pytest

from qlora_dist.cli import run
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.errors import InputError
from tests import tiny
from tests.ranks import command
from tests.tools.converting import convert

TRL = {"model_name_or_path": "org/model", "dataset_name": "rows.jsonl", "reward_funcs": ["accuracy_reward"]}
REWARDS = """
def spread(prompts, completions, bonus, **kwargs):
    assert isinstance(prompts[0], str) and len(completions) == 4
    return [bonus[0] * place for place in range(4)]
"""


def axolotl(block=None, **keys):
    return {
        "base_model": "org/model",
        "datasets": [{"path": "rows.jsonl"}],
        "rl": "grpo",
        "adapter": "lora",
        "learning_rate": 5e-6,
        "trl": {"reward_funcs": ["rewards.spread"], "max_completion_length": 64} | (block or {}),
    } | keys


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": [{"role": "user", "content": "Hi"}]}])


def converted(config):
    assert convert(config).unsupported == []
    return settings_from_keywords({"config": "ours.yaml"}, command="grpo").settings


@pytest.mark.parametrize(
    ("config", "meaning"),
    [
        (
            TRL,
            {"learning_rate": 1e-6, "warmup_steps": 0, "lora_r": 0, "beta": 0, "loss_type": ["dapo"]}
            | {
                "max_length": None,
                "prompt_column": "prompt",
                "prompt_template": "auto",
                "no_signal_patience": 0,
            },
        ),
        (
            TRL
            | {"use_peft": True, "beta": 0.04, "loss_type": "dr_grpo", "scale_rewards": False, "top_k": 0},
            {"learning_rate": 1e-6, "beta": 0.04, "loss_type": ["dr_grpo"], "scale_rewards": "none"},
        ),
        (TRL | {"use_vllm": True, "vllm_max_model_length": 900}, {"max_length": 900}),
        (TRL | {"use_vllm": "false", "vllm_max_model_length": 900, "max_length": 64}, {"max_length": None}),
        (
            TRL | {"use_bias_correction_kl": False, "max_tool_calling_iterations": 2},
            {"beta": 0, "tools": None},
        ),
        (TRL | {"dataset_prompt_column": "problem"}, {"prompt_column": "problem", "prompt_template": "chat"}),
        (
            axolotl({"temperature": 0.7, "epsilon_high": 0.28, "top_k": None}, sequence_len=128, rl_beta=0.1),
            {"temperature": 0.7, "epsilon_high": 0.28, "beta": 0.1, "max_length": None, "num_epochs": 1}
            | {"reward_funcs": ["rewards.py:spread"], "max_completion_length": 64, "prompt_template": "auto"},
        ),
        (
            axolotl({"beta": 0.2, "scale_rewards": "false"}, rl_beta=0.1),
            {"beta": 0.2, "scale_rewards": "none"},
        ),
        (axolotl({"use_vllm": True}, vllm={"port": 8000, "max_model_len": 900}), {"max_length": 900}),
        (axolotl(vllm={"max_model_len": 900}, sample_packing=True), {"max_length": None, "packing": False}),
    ],
)
def test_a_config_keeps_its_meaning(config, meaning):
    flags = converted(config).to_flat()
    assert {name: flags[name] for name in meaning} == meaning


@pytest.mark.parametrize(
    ("config", "ranks", "prompts"),
    [
        (TRL, 1, 1),
        (TRL | {"gradient_accumulation_steps": 4, "steps_per_generation": 4, "num_generations": 16}, 3, 6),
        (TRL | {"generation_batch_size": 32}, 4, 4),
        (axolotl({"num_generations": 4}, micro_batch_size=2, gradient_accumulation_steps=6), 2, 6),
        (axolotl({"generation_batch_size": 16}, micro_batch_size=2, batch_size=16), 1, 2),
    ],
)
def test_an_update_has_as_many_prompts(config, ranks, prompts):
    assert converted(config).batch.update_size(ranks) == prompts


def test_a_generation_batch_is_refused_on_ranks_where_it_would_be_several_updates():
    with pytest.raises(InputError, match="global_batch_size is 4"):
        converted(TRL | {"generation_batch_size": 32}).batch.update_size(1)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (
            TRL | {"steps_per_generation": 4, "top_k": 20, "delta": 2},
            ["steps_per_generation", "top_k", "delta"],
        ),
        (TRL | {"generation_batch_size": 16, "gradient_accumulation_steps": 4}, ["generation_batch_size"]),
        (TRL | {"max_prompt_length": 512, "loss_type": "bnpo"}, ["max_prompt_length", "bnpo"]),
        (TRL | {"use_vllm": True, "vllm_structured_outputs_regex": "a+"}, ["vllm_structured_outputs_regex"]),
        (TRL | {"beta": 0.1, "use_bias_correction_kl": False}, ["use_bias_correction_kl", "--beta needs"]),
        (
            TRL | {"reward_funcs": ["format", "get_soft_overlong_punishment"], "reward_weights": [1, 2]},
            ["the reward format", "FILE.py:overlong"],
        ),
        (TRL | {"reward_funcs": None, "num_generations": 4}, ["without reward_funcs"]),
        (axolotl({"reward_funcs": ["org/judge-v0.1"], "rollout_func": "a.b"}), ["--tools"]),
        (axolotl({"max_completion_length": None, "sync_ref_model": True}), ["no limit", "sync_ref_model"]),
        (axolotl(datasets=[{"path": "rows.jsonl", "type": "rewards.to_prompt"}]), ["type rewards.to_prompt"]),
        (axolotl(rl="gdpo", temperature=0.5), ["GDPO", "temperature outside the trl block"]),
        (axolotl(rl="dpo", trl=None, temperature=1.0, top_p=0.9), ["temperature", "top_p"]),
    ],
)
def test_each_unsupported_key_is_named_once(config, named):
    unsupported = convert(config).unsupported
    assert len(unsupported) == len(named)
    assert all(any(words in line for line in unsupported) for words in named)
    assert run(["convert", "theirs.yaml"]) == 2


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (TRL | {"use_peft": True}, "dropout of 0.05"),
        (TRL | {"reward_funcs": ["not_installed.rewards.spread"]}, "PYTHONPATH"),
        (TRL | {"dataset_name": "org/rows"}, "prompt_template: raw"),
        (axolotl({"beta": 0.1}), "use_bias_correction_kl"),
    ],
)
def test_what_may_differ_is_said(config, words):
    job = convert(config, "grpo" if "dataset_name" in config else None)
    assert [words in it for it in job.cautions] == [True] and not job.unsupported


@pytest.mark.parametrize("config", [TRL, axolotl()])
def test_a_text_gets_no_chat_template(config):
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "Hi"}])
    assert converted(config).data.prompt_template == "raw"


def test_the_objective_may_be_named(capsys):
    assert "rloo" in convert(TRL).cautions[0]
    assert run(["convert", "theirs.yaml", "--objective", "grpo"]) == 0
    printed = capsys.readouterr().out
    assert "qlora-dist grpo --config" in printed and "rloo" not in printed


@pytest.mark.slow
def test_a_converted_config_trains(llama, tmp_path):
    rows = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": it["prompt"], "bonus": 2} for it in tiny.sums(4)]
    )
    block = {"num_generations": 4, "max_completion_length": 6, "use_vllm": True}
    keys = {"micro_batch_size": 4, "gradient_accumulation_steps": 2, "logging_steps": 1, "bf16": False}
    converted(axolotl(block, base_model=str(llama), datasets=[{"path": str(rows)}], **keys))
    command(
        "grpo",
        config=tmp_path / "ours.yaml",
        reward_funcs=f"{tmp_path}/rewards.py:spread",
        cache_dir=tmp_path / "cache",
        output_dir=tmp_path / "run",
    ).succeeded()
    lines = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert [(it["reward"], it["grad_norm"] > 0) for it in lines if "reward" in it] == [(3, True)] * 2
