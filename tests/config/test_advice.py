"""A config of another trainer gets all its faults at once, each with advice that keeps the run it meant."""

import json
import pickle
import re

import pytest
import yaml

from qlora_dist.config.foreign_keys import FOREIGN_KEYS
from qlora_dist.config.parser import parse_settings, settings_from_keywords
from qlora_dist.config.settings import FLAG_FIELDS, check_strategy_support
from qlora_dist.errors import InputError

HARMLESS = "Remove it: that doesn't change what is trained."
REQUIRED = {"base_model": "m", "dataset": "d"}


def refusal(*argv):
    with pytest.raises(InputError) as raised:
        parse_settings(list(map(str, argv)), command="sft", description="")
    return raised.value


def faults_in(error):
    return getattr(error, "faults", [error])


def fixes(error):
    return {re.match(r"--([\w-]+)", fault.cause)[1]: fault.fix for fault in faults_in(error)}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("load_in_8bit: false", "--quantization none"),
        ("load_in_8bit: false, load_in_4bit: true", "(--quantization nf4) is the default"),
        ("load_in_4bit: false, load_in_8bit: true", "Use --quantization int8"),
        ("load_in_4bit: false", "--quantization none"),
        ("load_in_4bit: false, bnb_4bit_quant_type: nf4", "--quantization none"),
        ("load_in_4bit: true, bnb_4bit_quant_type: fp4", "Use --quantization fp4"),
        ("quantization_bit: 8, quantization_type: nf4", "Use --quantization int8"),
        ("bnb_4bit_quant_type: fp4", "Use --quantization fp4"),
        ("sample_packing: true, neat_packing: false", "keeping one changes the run"),
        ("sample_packing: true, neat_packing: true", "It takes the same value"),
        ("sequence_len: 512", "--overlong drop"),
        ("adapter: lora", "--quantization none"),
        ("adapter: qlora", "is the default"),
        ("adapter: llama-adapter", "may give another result"),
        ("use_peft: false", "--lora_r 0"),
        ("finetuning_type: full", "--lora_r 0"),
        ("finetuning_type: lora, quantization_bit: 8", "--quantization int8"),
        ("quantization_bit: 2", "may give another result"),
        ("train_on_inputs: true", "--completion_only false"),
        ("train_on_inputs: false", HARMLESS),
        ("train_on_prompt: true", "--completion_only false"),
        ("lora_model_dir: old", "--init_adapter"),
        ("adapter_name_or_path: old", "--init_adapter"),
        ("rl: dpo", "not what the config asks for"),
        ("stage: kto", "not what the config asks for"),
        ("stage: sft", HARMLESS),
        ("max_samples: 100", "limit: N"),
        ("val_set_size: 500", "not a count"),
        ("val_size: 0.1", "--eval_fraction? It takes the same value"),
        ("lora_target: all", "all-linear"),
        ("label_smoothing_factor: 0.1", "removing it changes the run"),
        ("label_smoothing_factor: 0.0", HARMLESS),
        ("overwrite_output_dir: false", HARMLESS),
        ("flash_attention: true", HARMLESS),
        ("use_ray: true", HARMLESS),
        ("wandb_name: mine", "--run_name"),
        ("mlflow_run_name: mine", "--report_to"),
        ("adam_eps: 0.1", "--adam_epsilon? It takes the same value"),
        ("bf16: auto", "--dtype auto is the default"),
        ("loraplus_lr_ratio: 16", "may give another result"),
        ("rl: grpo", "sft, kto, grpo"),
        ("use_vllm: true, vllm_mode: server, log_completions: true, ref_model_sync_steps: 8", HARMLESS),
        ("top_k: 0, repetition_penalty: 1.0, entropy_coef: 0.0", HARMLESS),
        ("top_k: 20, min_p: 0.1, vllm_guided_decoding_regex: a", "--temperature and --top_p alone"),
        ("steps_per_generation: 4, generation_batch_size: 64", "--global_batch_size prompts"),
        ("max_prompt_length: 512", "--max_length bounds"),
        ("reward_model_name_or_path: org/judge", "--reward_funcs"),
        ("use_bias_correction_kl: false", "removing it changes the run"),
        ("adam_beta3: 0.9", "If it is another setting"),
    ],
)
def test_advice_depends_on_the_value_however_it_is_given(tmp_path, keys, words):
    given = yaml.safe_load(f"{{{keys}}}")
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(REQUIRED | given))
    with pytest.raises(InputError) as from_call:
        settings_from_keywords(REQUIRED | given)
    argv = [word for name, value in (REQUIRED | given).items() for word in (f"--{name}", str(value).lower())]
    for error in (refusal("--config", tmp_path / "run.yaml"), refusal(*argv), from_call.value):
        found = fixes(error)
        assert set(found) == set(given) and all(words in fix for fix in found.values())


def test_a_key_is_not_sent_to_a_flag_that_the_config_sets_otherwise():
    error = refusal("--lora_target_modules", "q_proj", "--lora_target_parameters", "experts.down_proj")
    assert "Both it and lora_target_modules are --lora_targets" in fixes(error)["lora_target_parameters"]


def test_the_table_names_only_flags_that_exist_and_no_key_that_is_one():
    names = {alias for field in FLAG_FIELDS.values() for alias in (field.name, *field.metadata["aliases"])}
    rules = FOREIGN_KEYS.values()
    advised = set(re.findall(r"--(\w+)", " ".join(rule.advice or "" for rule in rules))) - {"no_local_rank"}
    assert advised | {rule.flag for rule in rules if rule.flag} <= names
    # `convert` leaves these two to the memory plan and to the user.
    assert FOREIGN_KEYS.keys() & names == {"gradient_checkpointing", "torch_compile"}


def test_all_the_faults_of_a_config_come_in_one_message_and_none_that_only_follows(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "datasets: [{path: d, type: alpaca}]\nmicro_batch_size: 2\ngradient_accumulation_steps: 4\n"
        "wandb_project:\nlora_r: four\nlora_dropout: 2\nlora_alpha: -1\nnum_epochs: 0\n"
        "save_strategy: epoch\nsave_steps: 5\n"
    )
    error = refusal("--config", tmp_path / "run.yaml", "--dtype", "half", "--sead", 1)
    assert set(fixes(error)) == {
        *("datasets", "micro_batch_size", "wandb_project", "lora_r", "lora_dropout", "lora_alpha"),
        *("num_epochs", "save_steps", "dtype", "sead", "base_model"),
    }
    assert str(error).startswith("The settings have 11 faults.") and str(error).count("\nFix: ") == 11
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_so_do_those_of_the_launchers_files(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    (tmp_path / "ds.json").write_text(json.dumps({"optimizer": {"type": "Lamb"}, "amp": {"enabled": True}}))
    error = refusal("--base_model", "m", "--dataset", "d", "--deepspeed", tmp_path / "ds.json", "--seed", -1)
    assert len(faults_in(error)) == 5 and "Without them it is AdamW" in str(error)


def test_so_does_all_that_a_strategy_cannot_do():
    settings = settings_from_keywords(REQUIRED | {"use_dora": True, "compile": True}).settings
    with pytest.raises(InputError, match=r"(?s)--use_dora.*--compile"):
        check_strategy_support(settings, "fsdp1")
