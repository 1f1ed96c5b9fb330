import subprocess
import sys

import numpy as np
import pytest
import yaml

from qlora_dist.config.flags import parse_duration
from qlora_dist.config.parser import parse_settings, settings_from_keywords
from qlora_dist.config.settings import check_strategy_support
from qlora_dist.errors import InputError


def parse(*argv):
    return parse_settings(
        ["--base_model", "m", "--dataset", "d", *map(str, argv)], command="sft", description=""
    )


def flat(*argv):
    return parse(*argv).settings.to_flat()


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--dtype half", "auto, bfloat16, float16 or float32"),
        ("--lora_r four", "a whole number"),
        ("--lora_r -1", "at least 0"),
        ("--lora_dropout 1", "not including, 1"),
        ("--learning_rate .inf", "finite"),
        ("--packing maybe", "true or false"),
        ("--learning-rate 1", "Did you mean --learning_rate"),
        ("--max_seq_length 9", "--max_length"),
        ("--label_smoothing_factor 0.1", "--label_smoothing_factor is not a flag"),
        ("--hub_token=secret", "HF_TOKEN"),
        ("--lr=1e-4", "Did you mean --learning_rate"),
        ("--sequence_len=512", "Did you mean --max_length"),
        ("--lora_targets q_proj v_proj", "follows no flag"),
        ("--num_epochs 1 --num_train_epochs 2", "disagree"),
        ("--bf16 --dtype float32", "disagree"),
        ("--gradient_accumulation_steps 2", "needs --per_device_batch_size"),
        ("--lora_r 0 --quantization nf4", "--quantization none"),
        ("--lora_r 0 --lora_dropout 0.1", "no meaning"),
        ("--lora_r 0 --merge true", "nothing to merge"),
        ("--quantized_training bitnet", "--lora_r 0"),
        ("--use_dora true --quantization int8", "DoRA"),
        ("--save_strategy epoch --save_steps 5", "would be ignored"),
        ("--eval_strategy steps", "needs --eval_steps"),
        ("--lr_scheduler_type constant --warmup_steps 5", "constant_with_warmup"),
        ("--optim_args lr=1", "--learning_rate"),
        ("--time_limit soon", "90m"),
        ("--strategy ddp --offload true", "nothing to move"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause_and_fix(argv, words):
    with pytest.raises(InputError) as refusal:
        parse(*argv.split())
    assert words in str(refusal.value) and "\nFix: " in str(refusal.value)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("argv", "strategy"),
    [
        ("--optim adamw_8bit", "zero2"),
        ("--optim adamw_torch_4bit", "zero3"),
        ("--optim adafactor", "zero1"),
        ("--optim paged_adamw_32bit --lora_r 0", "fsdp"),
        ("--optim adamw_torch_8bit", "fsdp1"),
        ("--use_dora true", "fsdp1"),
        ("--offload true", "fsdp1"),
        ("--lora_r 0 --quantized_training int8_weights", "hsdp"),
    ],
)
def test_what_a_strategy_cannot_do_is_refused(argv, strategy):
    settings = parse(*argv.split()).settings
    check_strategy_support(settings, "single")
    with pytest.raises(InputError):
        check_strategy_support(settings, strategy)


def test_trls_names_work():
    theirs = flat(
        "--num_train_epochs", 2, "--per_device_train_batch_size", 4, "--bf16", "--model_name_or_path", "m"
    )
    assert theirs == flat("--num_epochs", 2, "--per_device_batch_size", 4, "--dtype", "bfloat16")


@pytest.mark.parametrize("text", ["### Answer:\n", "[/INST]", "null", "007", "{question}: yes"])
def test_text_stays_as_typed(text):
    assert flat("--system_prompt", text)["system_prompt"] == text


def test_a_file_is_read_as_people_type_it(tmp_path):
    lines = [
        "save_strategy: no",
        "learning_rate: 1e-5",
        "system_prompt: 007",
        "time_limit: 1:30:00",
        "max_length:",
    ]
    (tmp_path / "run.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    expected = flat(
        "--save_strategy",
        "no",
        "--learning_rate",
        0.00001,
        "--system_prompt",
        "007",
        "--time_limit",
        "1:30:00",
    )
    assert flat("--config", tmp_path / "run.yaml") == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [("seed: 1\nseed: 2", "line 2: seed is set twice"), ("sead: 1", "--seed"), ("- a", "mapping")],
)
def test_a_bad_file_is_refused(tmp_path, text, words):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        parse("--config", tmp_path / "run.yaml")


def test_a_flag_beats_the_file_which_beats_the_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert flat()["dtype"] == "float16"
    (tmp_path / "run.yaml").write_text("dtype: bfloat16")
    assert flat("--config", tmp_path / "run.yaml")["dtype"] == "bfloat16"
    parsed = parse("--dtype", "float32", "--config", tmp_path / "run.yaml")
    assert parsed.settings.model.dtype == "float32"
    assert "overrides float16 from the launcher's config" in parsed.notes[0]
    assert "float32 from the command line overrides bfloat16" in parsed.notes[1]


def test_the_printed_config_is_taken_back(tmp_path, capsys):
    argv = [
        "--lora_targets",
        "[q_proj,v_proj]",
        "--response_template",
        "### A:\n",
        "--chat_template_kwargs",
        "{a: 1}",
    ]
    with pytest.raises(SystemExit):
        parse(*argv, "--print_config")
    (tmp_path / "run.yaml").write_text(capsys.readouterr().out)
    assert flat("--config", tmp_path / "run.yaml") == flat(*argv)


def test_the_size_of_an_update():
    def size(*argv):
        return parse(*argv).settings.batch.update_size(world_size=3)

    assert (size(), size("--global_batch_size", 5, "--per_device_batch_size", 2)) == (16, 5)
    assert size("--per_device_batch_size", 2, "--gradient_accumulation_steps", 4) == 24
    with pytest.raises(InputError, match="is 24"):
        size("--per_device_batch_size", 2, "--gradient_accumulation_steps", 4, "--global_batch_size", 16)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("45s", 45), ("1h30m", 5400), ("90", 5400), ("2:30", 150), ("1:00:05", 3605), ("1-2", 93600)],
)
def test_lengths_of_time(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "command", ["sft", "sweep", "inspect", "plan", "merge", "export", "evaluate", "generate", "doctor"]
)
def test_help_imports_no_heavy_library(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qlora_dist", command, "--help"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and f"usage: qlora-dist {command}" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jsonargparse" in imported and not imported & {"torch", "transformers", "datasets"}


@pytest.mark.parametrize("grid", ["{lora_r: [8, -1]}", "{lora_r: [8, 8]}"])
def test_a_bad_grid_is_refused_before_torch_is_imported(grid):
    flags = ["--base_model", "m", "--dataset", "d", "--grid", grid]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qlora_dist", "sweep", *flags],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "lora_r" in done.stderr
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_python_call_takes_numpy_numbers_and_nested_paths(tmp_path):
    keywords = {
        "learning_rate": np.logspace(-4, -3, 2)[1],
        "seed": np.int64(7),
        "lora_targets": ("q_proj", "v_proj"),
    }
    settings = settings_from_keywords(
        {"base_model": "m", "dataset": [{"path": tmp_path}], **keywords}
    ).settings
    stored = yaml.safe_load(settings.to_yaml())
    assert (stored["learning_rate"], stored["seed"], stored["lora_targets"]) == (
        1e-3,
        7,
        ["q_proj", "v_proj"],
    )
    assert stored["dataset"] == [{"path": str(tmp_path)}]
