"""TRL's and peft's config objects as flags. What they ask for and we don't do is refused by name."""

import dataclasses
import enum
import fnmatch
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from qlora_dist.config.model import ModelSettings
from qlora_dist.config.parsing.faults import Faults
from qlora_dist.config.parsing.foreign_keys import ADVICE, ALREADY_SO, NO_EFFECT, RENAMED
from qlora_dist.config.settings import OWN_NAMES
from qlora_dist.config.training import OptimizerSettings
from qlora_dist.errors import InputError
from qlora_dist.runtime import launch

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import TrainingArguments

# These make the run that the object describes, so they count even at its defaults.
_ALWAYS_TAKEN = {field.name for field in dataclasses.fields(OptimizerSettings)} | {"beta"}
_OBJECTIVES = {"SFTConfig": "sft", "DPOConfig": "dpo", "KTOConfig": "kto"}
_BATCH_FLAGS = {"global_batch_size", "per_device_batch_size", "gradient_accumulation_steps"}
_REPLACED_WITH = {
    "num_epochs": ("max_steps",),
    "warmup_epochs": ("warmup_steps",),
    "metric_for_best_model": ("greater_is_better",),
    "eval_strategy": ("eval_steps",),
    "eval_steps": ("eval_strategy",),
    "save_strategy": ("save_steps",),
    "save_steps": ("save_strategy",),
    "loss_type": ("loss_weights",),
}
_READ_APART = {
    "bf16",
    "fp16",
    "use_cpu",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "local_rank",
}
_LORA_NAMES = {"r": "lora_r", "modules_to_save": "lora_modules_to_save"} | {
    name: name for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")
}
_IDLE_IN_LORA = {
    "task_type",
    "peft_type",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
}
_IDLE_IN_LORA |= {"inference_mode", "fan_in_fan_out", "runtime_config", "target_modules", "target_parameters"}
_NO_EQUIVALENT = "Nothing here does that. Leave it at its default, and the run is made without it."


def trainer_flags(args: "TrainingArguments", keywords: Mapping[str, object]) -> dict[str, object]:
    """Those of an SFTConfig or the like, but for the flags that `keywords` give."""
    import torch
    from transformers import TrainingArguments

    if not isinstance(args, TrainingArguments):
        raise InputError(
            f"args is a {type(args).__name__}.", "Give TRL's config object, or each flag as a keyword."
        )
    classes = [kind.__name__ for kind in type(args).__mro__]
    objective = next((_OBJECTIVES[name] for name in classes if name in _OBJECTIVES), None)
    if objective is None and type(args) is not TrainingArguments:
        raise InputError(
            f"args is a {classes[0]}.", f"Give one of {', '.join(_OBJECTIVES)}, or each flag as a keyword."
        )
    if objective and keywords.get("objective", objective) != objective:
        raise InputError(
            f"args is a {classes[0]}, and objective is {keywords['objective']}.", "Remove one of them."
        )
    if args.use_cpu and torch.cuda.is_available():
        raise InputError("args has use_cpu, and there is a GPU.", ADVICE["use_cpu"])
    untouched = type(args)(use_cpu=args.use_cpu, bf16=args.bf16, fp16=args.fp16)
    flags: dict[str, object] = {"dtype": "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"}
    faults = Faults()
    for name in (
        field.name for field in dataclasses.fields(args) if field.init and field.name not in _READ_APART
    ):
        value = getattr(args, name)
        is_changed = value != getattr(untouched, name)
        value = value.value if isinstance(value, enum.Enum) else value
        own = OWN_NAMES.get(name) or RENAMED.get(name)
        if name == "loss_type" and objective == "sft" and value in ("nll", "chunked_nll"):
            continue
        if own and value is not None and (is_changed or own in _ALWAYS_TAKEN):
            flags[own] = value
        elif is_changed and not own and not _is_idle(name, value):
            faults.add(
                InputError(f"args sets {name}, which is no flag here.", ADVICE.get(name, _NO_EQUIVALENT))
            )
    faults.raise_any()
    flags |= {"objective": objective} if objective else {}

    return _beside_keywords(flags, args, keywords)


def _beside_keywords(
    flags: dict[str, object], args: "TrainingArguments", keywords: Collection[str]
) -> dict[str, object]:
    """Leave out what a keyword gives, and what would undo a keyword."""
    given = {OWN_NAMES.get(name, "dtype" if name in ("bf16", "fp16") else name) for name in keywords}
    if given.isdisjoint(_BATCH_FLAGS):
        # Only the product changes the run. The micro-batch is left to what memory allows.
        size = args.per_device_train_batch_size * args.gradient_accumulation_steps
        flags["global_batch_size"] = size * launch.world_size()
    elif "global_batch_size" not in given:
        flags["per_device_batch_size"] = args.per_device_train_batch_size
        flags["gradient_accumulation_steps"] = args.gradient_accumulation_steps
    given |= {other for name in given for other in _REPLACED_WITH.get(name, ())}
    if flags.get("lr_scheduler_type") == "constant" and "lr_scheduler_type" not in given:
        given.add("warmup_steps")  # transformers' constant schedule has none, whatever this says.
    return {name: value for name, value in flags.items() if name not in given}


def lora_flags(config: "LoraConfig", keywords: Collection[str], model: ModelSettings) -> dict[str, object]:
    """Those of a LoraConfig, but for the flags that `keywords` give."""
    from peft import LoraConfig

    if type(config) is not LoraConfig:
        raise InputError(
            f"peft_config is a {type(config).__name__}.", "Give a LoraConfig: only LoRA and DoRA are trained."
        )
    untouched = LoraConfig()
    faults = Faults()
    for name in (field.name for field in dataclasses.fields(config)):
        if name not in (*_LORA_NAMES, *_IDLE_IN_LORA) and getattr(config, name) != getattr(untouched, name):
            advice = (
                "Name those tokens in train_tokens." if name == "trainable_token_indices" else _NO_EQUIVALENT
            )
            faults.add(InputError(f"peft_config sets {name}, which is no flag here.", advice))
    faults.raise_any()
    flags = {
        own: getattr(config, name) for name, own in _LORA_NAMES.items() if getattr(config, name) is not None
    }
    if "lora_targets" not in keywords:
        flags["lora_targets"] = _targets(config, model)
    return {name: value for name, value in flags.items() if name not in keywords}


def _targets(config: "LoraConfig", model: ModelSettings) -> list[str]:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    from qlora_dist.model.source import open_model

    modules = config.target_modules
    if modules is None:
        kind = open_model(model).config.model_type
        if (
            not (modules := TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind))
            and not config.target_parameters
        ):
            raise InputError(
                f"peft has no default target_modules for {kind}.", 'Give target_modules="all-linear".'
            )
    names = [modules] if isinstance(modules, str) else sorted(modules or ())
    return names + list(config.target_parameters or ())


def _is_idle(name: str, value: object) -> bool:
    if name == "dataset_kwargs" and isinstance(value, Mapping):
        return not value.get("skip_prepare_dataset")  # TRL reads no other key.
    return value in ALREADY_SO.get(name, ()) or any(
        fnmatch.fnmatchcase(name, pattern) for pattern in NO_EFFECT
    )
