"""A user's DeepSpeed file. Each key becomes a flag, goes to the engine, or is refused by name."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qlora_dist.config.parsing.documents import KeyTwice, load_json
from qlora_dist.config.parsing.faults import Faults
from qlora_dist.errors import InputError

_AS_FLAG = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}
# Tuning of the engine, which leaves the result alone.
_FOR_ENGINE = {"steps_per_print", "wall_clock_breakdown"} | {
    f"zero_optimization.{key}"
    for key in (
        "allgather_bucket_size",
        "allgather_partitions",
        "contiguous_gradients",
        "overlap_comm",
        "reduce_bucket_size",
        "reduce_scatter",
        "round_robin_gradients",
        "sub_group_size",
        "stage3_max_live_parameters",
        "stage3_max_reuse_distance",
        "stage3_param_persistence_threshold",
        "stage3_prefetch_bucket_size",
        "offload_optimizer.pin_memory",
        "offload_param.pin_memory",
    )
}
# Keys that describe what we do anyway, with the values for which that holds.
_ALREADY_SO: dict[str, tuple[object, ...]] = {
    "optimizer.type": ("AdamW", "adamw", "Adam", "adam"),
    "optimizer.params.torch_adam": (True, False),
    "optimizer.params.adam_w_mode": (True,),
    "zero_allow_untested_optimizer": (True,),
    "zero_force_ds_cpu_optimizer": (False,),
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": (True, False),
    "communication_data_type": ("fp32",),
    "data_types.grad_accum_dtype": ("fp32",),
    "fp16.loss_scale": (0,),
    "fp16.initial_scale_power": (16,),
    "fp16.loss_scale_window": (1000,),
    "fp16.min_loss_scale": (1,),
}
_FIXES = {
    "scheduler": "Remove `scheduler`, and give its schedule as --lr_scheduler_type and --warmup_steps."
    " Without them it becomes the default one.",
    "optimizer": "Remove that key, and choose the optimizer with --optim and --optim_args. Without them it is AdamW.",
}
_OTHER_FIX = (
    "Remove that key; the run then goes without what it asks for, which may change the result."
    " docs/strategies.md lists the keys that are honoured."
)


@dataclass
class DeepSpeedFile:
    flags: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
    """Dotted keys of the engine's config."""


def read_deepspeed_file(path: str) -> DeepSpeedFile:
    try:
        values = dict(_leaves(load_json(Path(path).read_text(encoding="utf-8-sig"))))
    except KeyTwice as twice:
        raise InputError(f"In the DeepSpeed file {path}, {twice}.", "Keep the one that you mean.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Can't read the DeepSpeed file {path}: {error}", "Give a JSON file in UTF-8."
        ) from None
    result = DeepSpeedFile(flags={"strategy": "ddp"})
    faults = Faults()
    for key, value in values.items():
        if isinstance(value, str) and value.lower() in ("true", "false"):
            faults.add(InputError(f"`{key}` in {path} is text: {json.dumps(value)}.", "Remove the quotes."))
            continue
        is_idle = key.startswith("fp16.") and values.get("fp16.enabled") is not True
        if (
            (value == "auto" and not key.startswith("scheduler"))
            or is_idle
            or value in _ALREADY_SO.get(key, ())
        ):
            continue
        if key in _FOR_ENGINE:
            result.engine[key] = value
        elif (flags := _flags_for(key, value)) is not None:
            result.flags |= flags
        else:
            fix = _FIXES.get(key.partition(".")[0], _OTHER_FIX)
            faults.add(InputError(f"`{key}: {json.dumps(value)}` in {path} can't be honoured.", fix))
    faults.raise_any()
    if result.flags.get("gradient_accumulation_steps") == 1 or "global_batch_size" in result.flags:
        result.flags.pop("gradient_accumulation_steps", None)
    if result.flags.get("offload"):
        for what in ("offload_optimizer", "offload_param"):
            key = f"zero_optimization.{what}.device"
            result.engine[key] = values.get(key, "none")
    return result


def _flags_for(key: str, value: object) -> dict[str, Any] | None:
    if key in _AS_FLAG:
        return {_AS_FLAG[key]: value}
    if key == "zero_optimization.stage" and value in (0, 1, 2, 3):
        return {"strategy": f"zero{value}" if value else "ddp"}
    if key in ("bf16.enabled", "fp16.enabled") and isinstance(value, bool):
        return {key.partition(".")[0]: True} if value else {}
    if key == "optimizer.params.betas" and isinstance(value, list) and len(value) == 2:
        return {"adam_beta1": value[0], "adam_beta2": value[1]}
    if key in ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"):
        return {"offload": True} if value == "cpu" else {} if value == "none" else None
    return None


def _leaves(value: object, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _leaves(child, f"{key}.{name}" if key else name)
    else:
        yield key, value
