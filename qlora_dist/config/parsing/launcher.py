"""What an accelerate config asks for. `accelerate launch` hands its file over as environment variables."""

from collections.abc import Mapping
from typing import Any

from qlora_dist.config.parsing.faults import Faults
from qlora_dist.errors import InputError

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}

# Keys with the values that we honour, and the way on for any other value.
_LIMITS = {
    "ACCELERATE_MIXED_PRECISION": (
        "mixed_precision",
        ("no", "bf16", "fp16"),
        "Use no, bf16 or fp16, which round differently.",
    ),
    "ACCELERATE_DYNAMO_BACKEND": ("dynamo_backend", ("no",), "Remove it, and use --compile true."),
    "ACCELERATE_USE_MEGATRON_LM": ("distributed_type", ("false",), "Use FSDP, DEEPSPEED or MULTI_GPU."),
    "FSDP_AUTO_WRAP_POLICY": (
        "fsdp_auto_wrap_policy",
        ("transformer_based_wrap",),
        "Use TRANSFORMER_BASED_WRAP: each block is a shard unit.",
    ),
    "FSDP_IGNORED_MODULES": ("fsdp_ignored_modules", (), "Remove it."),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": (
        "fsdp_activation_checkpointing_offload",
        ("false",),
        "Remove it.",
    ),
    "PARALLELISM_CONFIG_TP_SIZE": ("parallelism_config_tp_size", ("1",), "Set it to 1."),
    "PARALLELISM_CONFIG_CP_SIZE": (
        "parallelism_config_cp_size",
        ("1",),
        "Set it to 1, and give --sequence_parallel.",
    ),
    "PARALLELISM_CONFIG_SP_SIZE": (
        "parallelism_config_sp_size",
        ("1",),
        "Set it to 1, and give --sequence_parallel.",
    ),
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": (
        "offload_optimizer_device",
        ("cpu",),
        "Use cpu or none.",
    ),
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": ("offload_param_device", ("cpu",), "Use cpu or none."),
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": ("deepspeed_moe_layer_cls_names", (), "Remove it."),
}
_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")


def launcher_variables(environ: Mapping[str, str]) -> list[str]:
    return [name for name in environ if name.startswith(_PREFIXES)]


def read_launcher(environ: Mapping[str, str], faults: Faults) -> dict[str, Any]:
    """The flags that the launcher's config amounts to. What can't be honoured is noted in `faults`."""
    given = {name: environ[name].lower() for name in launcher_variables(environ)}
    given = {name: value for name, value in given.items() if value not in ("none", "auto", "")}
    for name, (key, honoured, fix) in _LIMITS.items():
        if name in given and given[name] not in honoured:
            faults.add(
                InputError(
                    f"The accelerate config's `{key}` can't be honoured ({name}={environ[name]}).", fix
                )
            )
    flags: dict[str, Any] = {}
    if dtype := _DTYPES.get(given.get("ACCELERATE_MIXED_PRECISION", "no")):
        flags["dtype"] = dtype
    if int(given.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1)) > 1:
        flags["gradient_accumulation_steps"] = int(given["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"])
    if given.get("ACCELERATE_USE_FSDP") == "true":
        with faults.collecting(about="strategy"):
            flags |= _fsdp_flags(given)
    elif given.get("ACCELERATE_USE_DEEPSPEED") == "true":
        flags |= _deepspeed_flags(given, environ)
    elif "ACCELERATE_MIXED_PRECISION" in given and "RANK" in environ:
        flags["strategy"] = "ddp"
    return flags


def _fsdp_flags(given: Mapping[str, str]) -> dict[str, Any]:
    # accelerate takes a file without `fsdp_version` for FSDP1.
    is_first = given.get("FSDP_VERSION", "1") == "1"
    flags: dict[str, Any] = {"strategy": "fsdp1" if is_first else "fsdp"}
    modes = {given.get("FSDP_SHARDING_STRATEGY"), given.get("FSDP_RESHARD_AFTER_FORWARD")}
    if modes & {"hybrid_shard", "4"}:
        if is_first:
            raise InputError(
                "The accelerate config's `fsdp_sharding_strategy` is hybrid, which only FSDP2 has here.",
                "Add `fsdp_version: 2` under `fsdp_config`.",
            )
        flags["strategy"] = "hsdp"
    elif modes & {"no_shard", "3"}:
        flags["strategy"] = "ddp"
    if modes & {"false", "shard_grad_op", "hybrid_shard_zero2", "2", "5"}:
        raise InputError(
            "The accelerate config's `fsdp_reshard_after_forward` or `fsdp_sharding_strategy` asks to keep every"
            " block gathered, which can't be promised.",
            "Set `fsdp_reshard_after_forward: true`. Blocks stay gathered anyway while memory allows.",
        )
    if int(given.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", 1)) > 1:
        flags |= {
            "strategy": "hsdp",
            "shard_group_size": int(given.get("PARALLELISM_CONFIG_DP_SHARD_SIZE", 1)),
        }
    if given.get("FSDP_OFFLOAD_PARAMS") == "true":
        flags["offload"] = True
    if given.get("FSDP_ACTIVATION_CHECKPOINTING") == "true":
        flags["gradient_checkpointing"] = True
    return flags


def _deepspeed_flags(given: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, Any]:
    stage = given.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")
    flags: dict[str, Any] = {}
    if "ACCELERATE_DEEPSPEED_CONFIG_FILE" in given:
        flags["deepspeed"] = environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"]
    else:
        flags["strategy"] = "ddp" if stage == "0" else f"zero{stage}"
    if "ACCELERATE_GRADIENT_CLIPPING" in given:
        flags["max_grad_norm"] = float(given["ACCELERATE_GRADIENT_CLIPPING"])
    if any(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what}_DEVICE" in given for what in ("OPTIMIZER", "PARAM")):
        flags["offload"] = True
    return flags
