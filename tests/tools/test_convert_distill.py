"""TRL's distillation configs keep their meaning, as files and as objects. Axolotl's names no teacher."""

from pathlib import Path

import pytest
from peft import LoraConfig
from trl import DistillationConfig
from trl.experimental.gkd import GKDConfig

import qlora_dist
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.python_args import ApiCallArguments
from tests import tiny
from tests.tools.converting import convert

TEACHER = {"teacher_model_name_or_path": "org/teacher"}
TRL = {"model_name_or_path": "org/model", "dataset_name": "rows.jsonl"}
KD = {
    "base_model": "org/model",
    "plugins": ["axolotl.integrations.kd.KDPlugin"],
    "datasets": [
        {"path": "org/rows", "type": "axolotl.integrations.kd.chat_template", "logprobs_field": "top"}
    ],
    "kd_trainer": True,
    "kd_alpha": 0.9,
    "kd_temperature": 2,
    "sample_packing": True,
}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": [{"role": "user", "content": "Hi"}]}])


def converted_flags():
    return settings_from_keywords({"config": "ours.yaml"}, command="distill").settings.to_flat()


def flags_of_object(kind, fields, **keywords):
    call = ApiCallArguments.from_keywords(keywords, base_model="org/model", dataset="rows.jsonl")
    return call.training_settings(kind(use_cpu=True, bf16=False, **fields), None).settings.to_flat()


@pytest.mark.parametrize(
    ("kind", "fields", "meaning"),
    [
        (
            DistillationConfig,
            {"use_vllm": True},
            {"lmbda": 1, "beta": 1, "temperature": 1, "max_completion_length": 512, "learning_rate": 1e-6}
            | {"teacher_model": "org/teacher", "teacher_quantization": "none", "max_length": None},
        ),
        (
            DistillationConfig,
            {"beta": 0.0, "temperature": 2.0, "top_p": 0.9, "teacher_model_revision": "v2"},
            {"beta": 0, "temperature": 2, "top_p": 0.9, "teacher_revision": "v2"},
        ),
        (
            GKDConfig,
            {"seq_kd": False, "teacher_model_init_kwargs": {"dtype": "auto"}},
            {
                "lmbda": 0.5,
                "beta": 0.5,
                "temperature": 1,
                "max_completion_length": 128,
                "learning_rate": 2e-5,
            },
        ),
        (
            GKDConfig,
            {"lmbda": 1.0, "seq_kd": True, "max_new_tokens": 9, "max_length": 64, "temperature": 0.5},
            {"lmbda": 1, "max_completion_length": 9, "max_length": 64, "temperature": 1},
        ),
    ],
)
def test_a_file_and_trls_own_object_mean_the_same(kind, fields, meaning):
    assert convert(TRL | TEACHER | fields).unsupported == []
    for flags in (converted_flags(), flags_of_object(kind, TEACHER | fields)):
        assert {name: flags[name] for name in meaning} == meaning and flags["objective"] == "distill"


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        (GKDConfig, {"seq_kd": True}, "seq_kd"),
        (DistillationConfig, {"top_k": 20}, "top_k"),
        (
            DistillationConfig,
            {"teacher_model_name_or_path": {"a": "org/a", "b": "org/b"}},
            "several teachers",
        ),
        (
            DistillationConfig,
            {"teacher_model_init_kwargs": {"quantization_config": {}}},
            "quantization_config",
        ),
    ],
)
def test_what_cannot_be_kept_is_named(kind, fields, cause):
    assert [cause in it for it in convert(TRL | TEACHER | fields).unsupported] == [True]
    with pytest.raises(qlora_dist.InputError, match=cause):
        flags_of_object(kind, TEACHER | fields)


@pytest.mark.parametrize(
    ("fields", "differs"),
    [({"lmbda": 0.5}, True), ({"lmbda": 0.0}, False), ({"lmbda": 1.0, "temperature": 1.0}, False)],
)
def test_gkds_temperature_is_mentioned_where_it_sampled_otherwise(fields, differs, caplog):
    assert any("GKD samples at" in it for it in convert(TRL | TEACHER | fields).cautions) == differs
    flags_of_object(GKDConfig, TEACHER | fields)
    assert ("GKD samples at" in caplog.text) == differs


def test_a_keyword_names_a_teacher_that_is_loaded_in_our_way():
    flags = flags_of_object(GKDConfig, TEACHER, teacher_model="runs/mine", temperature=0.7)
    assert [flags[it] for it in ("teacher_model", "teacher_quantization", "temperature")] == [
        "runs/mine",
        None,
        0.7,
    ]


def test_a_file_must_name_its_teacher():
    assert ["teacher_model_name_or_path" in it for it in convert(TRL, "distill").unsupported] == [True]


def test_axolotls_plugin_lacks_only_a_teacher_unless_it_mixes_in_cross_entropy():
    assert ["names no teacher" in it for it in convert(KD).unsupported] == [True]
    flags = converted_flags()
    assert [flags[it] for it in ("lmbda", "beta", "temperature")] == [0, 0, 2]
    assert flags["dataset"] == [{"path": "org/rows", "ignore_columns": ["top"]}]
    assert "kd_ce_alpha" in convert(KD | {"kd_ce_alpha": 0.1}).unsupported[-1]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_converted_file_and_its_object_train_alike(llama, tmp_path):
    tiny.write_jsonl(Path("rows.jsonl"), tiny.sums(4))
    fields = {
        "teacher_model_name_or_path": str(llama),
        "max_new_tokens": 4,
        "max_steps": 2,
        "logging_steps": 1,
    }
    fields |= {"per_device_train_batch_size": 4, "bf16": False, "max_length": 128}
    convert(TRL | fields | {"model_name_or_path": str(llama), "use_peft": True, "load_in_4bit": True})
    shared = {"cache_dir": tmp_path / "cache", "report_prompts": 0}
    runs = [
        qlora_dist.finetune(llama, "rows.jsonl", config="ours.yaml", output_dir="file", **shared),
        qlora_dist.finetune(
            llama,
            "rows.jsonl",
            args=GKDConfig(use_cpu=True, **fields),
            peft_config=LoraConfig(r=16, lora_alpha=32),
            output_dir="object",
            **shared,
        ),
    ]
    of_file, of_object = ([it["loss"] for it in run.history if "loss" in it] for run in runs)
    assert len(of_file) == 2 and min(of_file) > 0 and of_file == pytest.approx(of_object, rel=1e-4)
