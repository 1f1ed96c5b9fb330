"""Other trainers' configs keep their meaning, or name all that is unsupported."""

import json
import runpy
from pathlib import Path

import pytest
import yaml

from qlora_dist.cli.main import run
from qlora_dist.config.parsing.parser import settings_from_keywords
from tests import tiny
from tests.data.runs import Preparer
from tests.ranks import command

DOCS = Path(__file__).parents[2] / "docs"
AXOLOTL = {
    "base_model": "org/Llama-3-8B",
    "datasets": [{"path": "org/rows", "type": "alpaca"}],
    "adapter": "qlora",
    "load_in_4bit": True,
    "lora_r": 32,
    "lora_alpha": 16,
    "lora_target_linear": True,
    "learning_rate": "1e-4",
}
FACTORY = {
    "model_name_or_path": "org/Qwen3-4B",
    "stage": "sft",
    "dataset": "rows",
    "template": "qwen3_nothink",
}
TRL = {"model_name_or_path": "org/model", "dataset_name": "org/rows", "use_peft": True}
INDEX = {
    "rows": {"file_name": "rows.jsonl"},
    "named": {"hf_hub_url": "org/set", "subset": "en", "columns": {"prompt": "q", "response": "a"}},
    "own": {"file_name": "rows.jsonl", "columns": {"system": "system"}},
    "films": {"file_name": "films.json", "formatting": "sharegpt", "columns": {"videos": "videos"}},
}


@pytest.fixture
def convert(tmp_path, capsys, monkeypatch):
    """Gives the exit code, the printed config and the console."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INDEX))

    def call(config, *flags):
        Path("theirs.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        code = run(["convert", "theirs.yaml", *flags])
        printed = capsys.readouterr()
        Path("ours.yaml").write_text(printed.out)
        return code, printed.out, printed.err

    return call


def converted_settings():
    settings = settings_from_keywords({"config": "ours.yaml"}, command="inspect").settings
    return yaml.safe_load(settings.to_yaml())


@pytest.mark.parametrize(
    ("config", "meaning"),
    [
        (
            AXOLOTL,
            {
                "num_epochs": 1,
                "lr_scheduler_type": "cosine",
                "max_length": 512,
                "overlong": "drop",
                "eval_fraction": 0,
                "quantization": "nf4",
                "lora_alpha": 16,
                "learning_rate": 1e-4,
                "dataset": [{"path": "org/rows", "prompt_template": "alpaca", "drop_system_message": True}],
            },
        ),
        (
            AXOLOTL | {"context_parallel_size": 2, "gradient_accumulation_steps": 6},
            {"gradient_accumulation_steps": 3, "per_device_batch_size": 1},
        ),
        (
            AXOLOTL
            | {"dataset_exact_deduplication": True, "datasets": [{"path": "a/b", "data_files": ["c.json"]}]},
            {"deduplicate": True, "dataset": [{"path": "a/b", "data_files": ["c.json"]}]},
        ),
        (
            AXOLOTL
            | {
                "bnb_config_kwargs": {"bnb_4bit_quant_type": "fp4"},
                "lora_target_modules": ["q_proj", "gate"],
            },
            {"quantization": "fp4", "lora_targets": ["all-linear", "gate"]},
        ),
        (FACTORY | {"default_system": "Obey."}, {"system_prompt": "Obey."}),
        (AXOLOTL | {"adapter": "lora", "load_in_4bit": False}, {"quantization": "none", "lora_r": 32}),
        (AXOLOTL | {"adapter": None, "load_in_4bit": None}, {"quantization": "none", "lora_r": 0}),
        (
            AXOLOTL | {"bf16": False, "fp16": True, "batch_size": 8},
            {"dtype": "float16", "gradient_accumulation_steps": 8},
        ),
        (
            AXOLOTL | {"num_epochs": 2, "evals_per_epoch": 4, "val_set_size": 0.1, "warmup_ratio": 0.2},
            {"eval_steps": 0.125, "eval_fraction": 0.1, "warmup_steps": 0.2},
        ),
        (
            AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3, "fsdp_config": {"offload_params": True}},
            {"objective": "dpo", "loss_type": ["orpo"], "beta": 0.3, "offload": True},
        ),
        (
            FACTORY,
            {
                "lora_r": 8,
                "learning_rate": 5e-5,
                "quantization": "none",
                "dtype": "float32",
                "warmup_steps": 0,
                "max_length": 2048,
                "per_device_batch_size": 8,
                "chat_template": "chatml",
            },
        ),
        (
            FACTORY | {"stage": "dpo", "pref_loss": "hinge", "pref_ftx": 0.5, "quantization_bit": 8},
            {
                "objective": "dpo",
                "loss_type": ["hinge", "sft"],
                "loss_weights": [1, 0.5],
                "quantization": "int8",
            },
        ),
        (
            TRL,
            {
                "learning_rate": 2e-5,
                "lora_dropout": 0.05,
                "lora_targets": ["q_proj", "v_proj"],
                "quantization": "none",
                "max_length": 1024,
                "completion_only": False,
            },
        ),
        (TRL | {"beta": 0.2}, {"objective": "dpo", "learning_rate": 1e-6, "lora_dropout": 0}),
        (TRL | {"use_peft": False, "assistant_only_loss": True}, {"lora_r": 0, "completion_only": True}),
    ],
)
def test_the_meaning_is_kept_also_where_it_is_their_default(convert, config, meaning):
    code, _, console = convert(config)
    assert code == 0, console
    ours = converted_settings()
    assert {name: ours[name] for name in meaning} == meaning


def test_every_key_is_named_and_all_that_are_unsupported_at_once(convert):
    odd = {"relora": True, "made_up": 3, "optimizer": "lion", "val_set_size": 100, "plugins": ["a.KDPlugin"]}
    idle = {"flash_attention": True, "wandb_entity": None, "hub_token": "hf_secret", "x\nlora_r: 1": None}
    code, printed, console = convert(AXOLOTL | odd | idle)
    assert code == 2
    for word in ("relora", "made_up", "lion", "val_set_size 100", "KDPlugin"):
        assert word in console and word in printed
    assert all(key.split()[0] in printed for key in AXOLOTL | idle)
    assert "hf_secret" not in printed + console and yaml.safe_load(printed)["lora_r"] == 32


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (FACTORY | {"dataset": "rows,missing"}, "has no such entry"),
        (FACTORY | {"dataset": "films"}, "videos videos of films"),
        (FACTORY | {"dataset_dir": "elsewhere"}, "no elsewhere/dataset_info.json"),
        (FACTORY | {"stage": "ppo"}, "stage ppo"),
        (FACTORY | {"template": "vicuna"}, "template vicuna"),
        (
            AXOLOTL | {"datasets": [{"path": "a", "type": "chat_template", "train_on_eos": "all"}]},
            "train_on_eos all",
        ),
        (AXOLOTL | {"context_parallel_size": 2}, "--global_batch_size"),
        (FACTORY | {"dataset": "rows,own", "default_system": "Obey."}, "as own has its own"),
        (FACTORY | {"adapter_name_or_path": "sft,dpo"}, "several adapters"),
        (AXOLOTL | {"default_system_message": "Obey."}, "replaces a row's own"),
        (AXOLOTL | {"lora_target_modules": ["q_proj", "lm_head"]}, "an adapter on lm_head"),
        (AXOLOTL | {"bnb_config_kwargs": {"llm_int8_skip_modules": ["mlp"]}}, "llm_int8_skip_modules"),
        (AXOLOTL | {"datasets": "a.jsonl"}, "must be a list of entries"),
        (AXOLOTL | {"datasets": 3}, "a value that Axolotl doesn't take"),
        ({"base_model": "m", "dataset": "d"}, "no config of Axolotl"),
        ("- a\n- b", "not a mapping"),
        ("a: [", "Can't read"),
    ],
)
def test_what_cannot_be_kept_is_named(convert, config, cause):
    code, _, console = convert(config)
    assert code == 2 and cause in console


def test_the_index_gives_each_source_its_place_and_columns(convert):
    convert(FACTORY | {"dataset": "rows, named", "max_samples": 5})
    own, named = converted_settings()["dataset"]
    assert (own["path"], own["limit"]) == ("data/rows.jsonl", 5)
    assert [named[it] for it in ("path", "name", "prompt_column", "completion_column")] == [
        "org/set",
        "en",
        "q",
        "a",
    ]


def test_trl_learns_only_the_completion_where_the_rows_have_one(convert):
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "a", "completion": "b"}])
    _, _, console = convert(TRL | {"dataset_name": "rows.jsonl"}, "--objective", "sft")
    assert converted_settings()["completion_only"] is True and "Warning" not in console


@pytest.mark.parametrize(
    ("config", "trainer"), [(AXOLOTL, "Axolotl"), (FACTORY, "LLaMA-Factory"), (TRL, "TRL")]
)
def test_sft_points_to_convert(convert, capsys, config, trainer):
    convert(config)
    assert run(["sft", "--config", "theirs.yaml"]) == 2
    console = capsys.readouterr().err
    assert f"a config of {trainer}" in console and "qlora-dist convert theirs.yaml" in console


@pytest.mark.slow
def test_an_alpaca_row_gets_llama_factorys_text_and_a_pattern_its_layers(convert, llama, tmp_path):
    row = {"instruction": "Add.", "input": "1 + 1", "output": "2", "system": "Unread there."}
    tiny.write_jsonl(Path("data/rows.jsonl"), [row])
    given = {
        "model_name_or_path": llama,
        "cutoff_len": 128,
        "max_steps": 1,
        "dataset_dir": str(tmp_path / "data"),
    }
    assert convert(FACTORY | given)[0] == 0
    flags = {"config": tmp_path / "ours.yaml", "cache_dir": tmp_path / "cache"}
    [example] = json.loads(command("inspect", **flags, json=True).succeeded().stdout)["examples"]
    assert (
        tiny.tiny_tokenizer()
        .decode(example["input_ids"])
        .startswith("<|im_start|>user\nAdd.\n1 + 1<|im_end|>\n<|im_start|>assistant\n2<|im_end|>")
    )
    pattern = r"model\.layers\.[1]\.self_attn\.(q|v)_proj"
    command("sft", **flags, lora_targets=pattern, output_dir=tmp_path / "run", report_prompts=0).succeeded()
    saved = json.loads((tmp_path / "run" / "adapter_config.json").read_text())
    assert sorted(saved["target_modules"]) == ["1.self_attn.q_proj", "1.self_attn.v_proj"]


def test_an_alpaca_style_has_one_wording_with_an_input_and_one_without(convert, tmp_path):
    prepare = Preparer(tmp_path, tiny.tiny_tokenizer())
    rows = [{"instruction": "Add.", "input": it, "output": "2"} for it in ("1 + 1", "")]
    convert(AXOLOTL | {"datasets": [{"path": prepare.write("rows.jsonl", rows), "type": "alpaca:chat"}]})
    full, bare = prepare.marked(converted_settings()["dataset"])
    assert full.startswith("SYSTEM: Below") and "further context" in full and "further" not in bare
    assert "\nUSER: Add.\n1 + 1\nASSISTANT:«2" in full and "\nUSER: Add.\nASSISTANT:«2" in bare


def test_the_manuals_tables_are_the_mapping():
    writer = runpy.run_path(str(DOCS / "write_migration_tables.py"))
    assert (DOCS / "migrating.md").read_text().endswith(writer["tables"]()), "run `make docs`"
