"""Other trainers' configs keep their meaning, or name all that is unsupported."""

import json
import runpy
from pathlib import Path

import pytest
import yaml

from qlora_dist.cli import run
from qlora_dist.config.data import parse_dataset_specs
from qlora_dist.config.model import AdapterSettings
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.data.prepare import prepare_data
from qlora_dist.errors import InputError
from tests import tiny
from tests.data.runs import DATE, Preparer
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
FULL = AXOLOTL | {"adapter": None, "load_in_4bit": None}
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
    "photos": {"file_name": "sub/rows.jsonl", "columns": {"images": "images"}},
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
                "exact_context": False,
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
        (AXOLOTL | {"sequence_parallel_degree": 2, "micro_batch_size": 4}, {"per_device_batch_size": 2}),
        (AXOLOTL | {"lr_scheduler": "linear", "cosine_min_lr_ratio": 0.1}, {"lr_scheduler_type": "linear"}),
        (FULL, {"router_aux_loss_coef": 0}),
        (FULL | {"model_config": {"output_router_logits": True}}, {"router_aux_loss_coef": None}),
        (FULL | {"unfrozen_parameters": ["^model.language_model.*", "lm_head"]}, {"lora_r": 0}),
        (FACTORY | {"finetuning_type": "full", "moe_aux_loss_coef": 0.01}, {"router_aux_loss_coef": 0.01}),
        (AXOLOTL | {"adapter": "lora", "load_in_4bit": False}, {"quantization": "none", "lora_r": 32}),
        (FULL, {"quantization": "none", "lora_r": 0}),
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
                "overlong": "truncate",
            },
        ),
        (
            AXOLOTL | {"adapter": "lora", "load_in_4bit": "false", "train_on_inputs": "False", "fp16": "no"},
            {"quantization": "none", "completion_only": None, "dtype": "auto"},
        ),
        (
            AXOLOTL | {"fsdp_config": {"offload_params": "false"}, "sample_packing": "yes"},
            {"offload": False, "packing": True},
        ),
        (TRL | {"use_peft": "false", "assistant_only_loss": "true"}, {"lora_r": 0, "completion_only": True}),
        (yaml.safe_dump(AXOLOTL) + "wandb_name: 2024-13-45", {"run_name": "2024-13-45"}),
        (
            FACTORY | {"adapter_name_or_path": "sft", "create_new_adapter": False},
            {"init_adapter": "sft", "lora_r": AdapterSettings.lora_r},
        ),
        (
            FACTORY
            | {
                "stage": "dpo",
                "adapter_name_or_path": "./sft",
                "ref_model": "org/Qwen3-4B",
                "ref_model_adapters": "sft",
            },
            {"init_adapter": "./sft", "objective": "dpo", "overlong": "truncate"},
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


@pytest.mark.parametrize(
    ("config", "meaning", "check"),
    [
        (
            AXOLOTL | {"context_parallel": {"size": 8, "backend": "ring"}, "gradient_accumulation_steps": 3},
            {"global_batch_size": 3, "per_device_batch_size": None},
            "their update on 8 GPUs",
        ),
        (
            AXOLOTL | {"tensor_parallel_size": 2, "dp_shard_size": 4, "dp_replicate_size": 2},
            {"global_batch_size": 8},
            "their update on 16 GPUs",
        ),
        (
            FACTORY
            | {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2, "sequence_parallel": True},
            {"per_device_batch_size": 2, "sequence_parallel": "auto"},
            "Megatron",
        ),
        (
            AXOLOTL | {"fp8": True, "fp8_enable_fsdp_float8_all_gather": True},
            {"dtype": "auto"},
            "No matmul is in fp8",
        ),
        (AXOLOTL | {"streaming": True}, {}, "tokenised whole"),
        (AXOLOTL | {"chat_template": "qwen3"}, {"chat_template": "qwen3"}, "stands for Axolotl's qwen3"),
        (AXOLOTL | {"processor_type": "AutoProcessor"}, {"train_vision": False}, "towers are trained too"),
        (FACTORY | {"packing": True}, {"packing": True}, "attend to each other"),
        (FULL | {"optimizer": "adamw_bnb_8bit"}, {"strategy": "ddp"}, "each rank holds the whole model"),
        (
            AXOLOTL | {"optimizer": "paged_adamw_8bit", "deepspeed": "zero.json"},
            {"strategy": "fsdp", "deepspeed": None, "max_grad_norm": 0.5},
            "ZeRO cuts",
        ),
    ],
)
def test_what_differs_is_said_in_the_file_and_on_the_console(convert, config, meaning, check):
    Path("zero.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "gradient_clipping": 0.5}))
    code, printed, console = convert(config)
    assert code == 0 and check in console and check in printed
    ours = converted_settings()
    assert {name: ours[name] for name in meaning} == meaning


def test_a_deepspeed_file_that_the_run_would_refuse_is_unsupported(convert):
    Path("zero.json").write_text(json.dumps({"optimizer": {"type": "Lamb"}}))
    code, _, console = convert(AXOLOTL | {"deepspeed": "zero.json"})
    assert code == 2 and "Lamb" in console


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
        (AXOLOTL | {"use_peft": False}, "use_peft: Nothing here"),
        (FACTORY | {"finetuning_type": "freeze"}, "finetuning_type freeze: There is LoRA"),
        (FACTORY | {"stage": "ppo"}, "stage ppo"),
        (FACTORY | {"template": "vicuna"}, "template vicuna"),
        (
            AXOLOTL | {"datasets": [{"path": "a", "type": "chat_template", "train_on_eos": "all"}]},
            "train_on_eos all",
        ),
        (AXOLOTL | {"unfrozen_parameters": ["model.language_model.*"]}, "Parts of a model"),
        (AXOLOTL | {"model_config": {"output_router_logits": True}}, "Only trained routers"),
        (AXOLOTL | {"qat": {"weight_dtype": "int4"}}, "Quantisation-aware"),
        (AXOLOTL | {"nf4_backend": "torchao"}, "nf4_backend"),
        (FACTORY | {"freeze_multi_modal_projector": False}, "freeze_multi_modal_projector"),
        (FACTORY | {"dataset": None, "export_dir": "merged"}, "qlora-dist merge"),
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
        (yaml.safe_dump(AXOLOTL) + "lora_r: 8", "lora_r is set twice"),
        ("base_model: m\ndatasets:\n- path: a\n  path: b", "line 4: path is set twice"),
        (FACTORY | {"train_on_prompt": "false"}, "takes for true"),
        (AXOLOTL | {"load_in_4bit": "maybe"}, "Write true or false"),
        (FACTORY | {"stage": "dpo", "adapter_name_or_path": "sft"}, "the reference org/Qwen3-4B:"),
        (
            FACTORY | {"stage": "dpo", "adapter_name_or_path": "a", "ref_model_adapters": "b"},
            "Qwen3-4B with b",
        ),
        (FACTORY | {"adapter_name_or_path": "sft", "create_new_adapter": True}, "Merge the adapter"),
        (FACTORY | {"dataset": "films", "default_system": "Obey."}, "films may have its own"),
        (
            AXOLOTL | {"rl": "dpo", "datasets": [{"path": "a", "type": {"chosen_format": "{chosen}!"}}]},
            "Give them one format",
        ),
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


def test_images_start_from_the_media_folder(convert):
    for given, folder in (({}, "data"), ({"media_dir": "media"}, "media")):
        convert(FACTORY | {"dataset": "photos"} | given)
        assert converted_settings()["dataset"][0]["image_folder"] == folder


CHATML = "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
OWN_FIELDS = {"field_prompt": "ask", "field_system": "rules", "field_chosen": "yes", "field_rejected": "no"}
OWN_FORMATS = {
    "prompt_format": "{system} [{prompt}] ",
    "chosen_format": "{chosen}.",
    "rejected_format": "{rejected}.",
}
OWN_ROW = {"ask": "q", "rules": "s", "yes": "a", "no": "b"}


@pytest.mark.parametrize(
    ("entry", "row", "text"),
    [
        (
            {"type": "chatml.intel"},
            {"system": "s", "question": "q", "chosen": "a", "rejected": "b"},
            CHATML + "«%s",
        ),
        ({"type": OWN_FIELDS | OWN_FORMATS}, OWN_ROW, "s [q] «%s."),
        ({"type": "user_defined.default", **OWN_FIELDS, **OWN_FORMATS}, OWN_ROW, "s [q] «%s."),
        ({"type": OWN_FIELDS}, OWN_ROW, "q«%s"),
        (
            {"type": "chat_template.default", "field_prompt": "ask"},
            {"system": "s", "ask": "q", "chosen": "a", "rejected": "b"},
            CHATML + "«%s",
        ),
    ],
)
def test_axolotls_pairs_get_its_text(convert, tmp_path, entry, row, text):
    prepare = Preparer(tmp_path, tiny.tiny_tokenizer())
    code, _, console = convert(
        AXOLOTL | {"rl": "dpo", "datasets": [{"path": prepare.write("a.jsonl", [row]), **entry}]}
    )
    assert code == 0, console
    flags = {"config": "ours.yaml", "cache_dir": tmp_path / "cache"}
    data = prepare_data(
        settings_from_keywords(flags, command="inspect").settings.data,
        prepare.tokenizer,
        context_length=None,
        vocab_size=len(prepare.tokenizer),
        start_date=DATE,
        show_progress=False,
        objective="dpo",
    )
    assert [it.strip() for it in prepare.show(data.train)] == [text % it + "<|im_end|>»" for it in "ab"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config", "dataset:\n  path: a\n  path: b", "line 3: path is set twice"),
        ("deepspeed", '{"zero_optimization": {"stage": 2, "stage": 3}}', "stage is set twice"),
        ("deepspeed", '{"fp16": {"enabled": "true"}}', "Remove the quotes"),
    ],
)
def test_our_other_config_files_are_as_strict(tmp_path, name, content, cause):
    (tmp_path / "file").write_text(content)
    with pytest.raises(InputError, match=cause):
        settings_from_keywords({"base_model": "m", "dataset": "d", name: tmp_path / "file"})


def test_our_own_config_keeps_a_date_as_text_and_reads_a_quoted_variable(tmp_path):
    source = "{path: a, chat_template_kwargs: {enable_thinking: 'false', day: 2024-13-45}}"
    (tmp_path / "file").write_text(f"run_name: 2024-13-45\nbase_model: m\ndataset: {source}")
    data = settings_from_keywords({"config": tmp_path / "file"}).settings.data
    own = data.with_source_flags(parse_dataset_specs(data.dataset, "dataset")[0].flags)
    assert own.chat_template_kwargs == {"enable_thinking": False, "day": "2024-13-45"}


def test_trl_learns_only_the_completion_where_the_rows_have_one(convert):
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "a", "completion": "b"}])
    _, _, console = convert(TRL | {"dataset_name": "rows.jsonl"}, "--objective", "sft")
    assert converted_settings()["completion_only"] is True and "Warning" not in console
    assert converted_settings()["prompt_template"] == "raw"
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "a", "completion": "b", "label": False}])
    convert(TRL | {"dataset_name": "rows.jsonl"})
    assert converted_settings()["objective"] == "kto"


@pytest.mark.parametrize(
    ("config", "trainer"), [(AXOLOTL, "Axolotl"), (FACTORY, "LLaMA-Factory"), (TRL, "TRL")]
)
def test_sft_points_to_convert(convert, capsys, config, trainer):
    convert(config)
    assert run(["sft", "--config", "theirs.yaml"]) == 2
    console = capsys.readouterr().err
    assert f"a config of {trainer}" in console and "qlora-dist convert theirs.yaml" in console


@pytest.mark.exhaustive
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
