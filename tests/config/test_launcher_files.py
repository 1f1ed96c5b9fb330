"""accelerate and DeepSpeed files: the shipped ones, and users' own."""

import json
from pathlib import Path

import pytest
from accelerate.commands import launch

from qlora_dist.config.parser import parse_settings, read_deepspeed_config
from qlora_dist.errors import InputError

ROOT = Path(__file__).parents[2]


def parse(*argv):
    argv = ["--base_model", "m", "--dataset", "d", *map(str, argv)]
    return parse_settings(argv, command="sft", description="").settings


@pytest.fixture
def launched_with(monkeypatch):
    """Give this process the environment that accelerate itself makes of a file."""

    def apply(path):
        args = launch.launch_command_parser().parse_args(["--config_file", str(path), "-m", "qlora_dist.sft"])
        args, *_ = launch._validate_launch_command(args)
        args.deepspeed_fields_from_accelerate_config = ""
        environ = (
            launch.prepare_deepspeed_cmd_env(args)[1]
            if args.use_deepspeed
            else launch.prepare_multi_gpu_env(args)
        )
        for name, value in {**environ, "RANK": "0"}.items():
            monkeypatch.setenv(name, value)
        return args

    return apply


@pytest.mark.parametrize("path", sorted((ROOT / "accelerate_configs").iterdir()), ids=lambda path: path.stem)
def test_a_shipped_accelerate_file_asks_for_what_its_name_says(path, launched_with):
    assert launched_with(path).num_processes == 2
    settings = parse()
    strategy, _, offload = path.stem.partition("_")
    assert (settings.parallel.strategy, settings.parallel.offload) == (strategy, bool(offload))
    assert settings.model.dtype == "auto"


@pytest.mark.parametrize("path", sorted((ROOT / "deepspeed_configs").iterdir()), ids=lambda path: path.stem)
def test_a_shipped_deepspeed_file_asks_for_what_its_name_says(path):
    parallel = parse("--deepspeed", path).parallel
    assert f"{parallel.strategy}{'_offload' * parallel.offload}" == path.stem


def accelerate_file(folder, text):
    (folder / "own.yaml").write_text(f"compute_environment: LOCAL_MACHINE\nnum_processes: 4\n{text}")
    return folder / "own.yaml"


FSDP = "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("distributed_type: FSDP\nfsdp_config:\n  fsdp_use_orig_params: true", {"strategy": "fsdp1"}),
        (
            f"mixed_precision: bf16\n{FSDP}  fsdp_activation_checkpointing: true",
            {"dtype": "bfloat16", "gradient_checkpointing": True},
        ),
        (
            f"{FSDP}parallelism_config:\n  parallelism_config_dp_replicate_size: 2\n"
            "  parallelism_config_dp_shard_size: 2",
            {"strategy": "hsdp", "shard_group_size": 2},
        ),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 1\n  gradient_clipping: 0.3\n"
            "  gradient_accumulation_steps: 1",
            {"strategy": "zero1", "max_grad_norm": 0.3, "gradient_accumulation_steps": None},
        ),
    ],
)
def test_a_users_accelerate_file_is_honoured(tmp_path, launched_with, text, expected):
    launched_with(accelerate_file(tmp_path, text))
    assert expected.items() <= parse().to_flat().items()


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (f"{FSDP}  fsdp_auto_wrap_policy: SIZE_BASED_WRAP", "fsdp_auto_wrap_policy"),
        (f"{FSDP}  fsdp_reshard_after_forward: false", "fsdp_reshard_after_forward"),
        (f"{FSDP}parallelism_config:\n  parallelism_config_tp_size: 2", "parallelism_config_tp_size"),
        (f"{FSDP}dynamo_config:\n  dynamo_backend: INDUCTOR", "dynamo_backend"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n  offload_param_device: nvme",
            "offload_param_device",
        ),
    ],
)
def test_a_users_accelerate_file_is_refused_by_key(tmp_path, launched_with, text, key):
    launched_with(accelerate_file(tmp_path, text))
    with pytest.raises(InputError, match=key):
        parse()


def test_a_flag_beats_the_launchers_strategy_and_what_came_with_it(launched_with):
    launched_with(ROOT / "accelerate_configs" / "zero3_offload.yaml")
    parallel = parse("--strategy", "ddp").parallel
    assert (parallel.strategy, parallel.offload) == ("ddp", False)


OWN = {
    "train_batch_size": 32,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "fp16": {"enabled": False, "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "betas": [0.8, 0.9], "eps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
        "offload_optimizer": {"device": "cpu"},
    },
}


def test_a_users_deepspeed_file_is_honoured(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(OWN), encoding="utf-8-sig")
    expected = {
        "strategy": "zero3",
        "offload": True,
        "global_batch_size": 32,
        "per_device_batch_size": 2,
        "max_grad_norm": 0.5,
        "dtype": "bfloat16",
        "learning_rate": 1e-5,
        "adam_beta1": 0.8,
    }
    assert expected.items() <= parse("--deepspeed", tmp_path / "ds.json").to_flat().items()
    assert read_deepspeed_config(tmp_path / "ds.json").engine == {
        "zero_optimization.overlap_comm": True,
        "zero_optimization.offload_optimizer.device": "cpu",
        "zero_optimization.offload_param.device": "none",
    }


@pytest.mark.parametrize(
    ("extra", "key"),
    [
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler.type"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, "fp16.loss_scale"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "zero_quantized_weights"),
    ],
)
def test_a_users_deepspeed_file_is_refused_by_key(tmp_path, extra, key):
    (tmp_path / "ds.json").write_text(json.dumps({**OWN, **extra}))
    with pytest.raises(InputError, match=key):
        parse("--deepspeed", tmp_path / "ds.json")


def test_a_key_of_stage_3_needs_no_prefix(tmp_path):
    zero = {"stage": 3, "max_live_parameters": 0, "gather_16bit_weights_on_model_save": True}
    (path := tmp_path / "zero3.json").write_text(json.dumps({"zero_optimization": zero}))
    assert read_deepspeed_config(str(path)).engine == {"zero_optimization.stage3_max_live_parameters": 0}
