"""Turns the Python API's arguments into flags: tables, metric functions, and TRL's and peft's configs."""

import dataclasses
import enum
import functools
import itertools
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qlora_dist.config.flags import ErrorCollector
from qlora_dist.config.foreign_distill import DISTILLATION_KEYS, translate_distillation
from qlora_dist.config.foreign_keys import find_key_rule
from qlora_dist.config.functions import PYTHON_CALLABLE_MARKER
from qlora_dist.config.grpo import GRPO_FLAGS
from qlora_dist.config.model import ModelSettings
from qlora_dist.config.objective import DEFAULT_OBJECTIVE, OBJECTIVE_TRAITS
from qlora_dist.config.parser import ParsedSettings, sections_from_keywords, settings_from_keywords
from qlora_dist.config.settings import CANONICAL_FLAG_NAMES
from qlora_dist.config.training import OptimizerSettings
from qlora_dist.data.images import images_to_data_urls
from qlora_dist.data.in_memory import save_in_memory_datasets
from qlora_dist.errors import InputError
from qlora_dist.runtime import launch

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import TrainingArguments

    from qlora_dist.eval.metrics import MetricFunction

logger = logging.getLogger(__name__)

# These make the run that the object describes, so they count even at its defaults.
_TAKEN_AT_DEFAULTS = {field.name for field in dataclasses.fields(OptimizerSettings)} | {"beta"}
_OBJECTIVE_BY_CONFIG_CLASS = {kind: name for name, it in OBJECTIVE_TRAITS.items() for kind in it.trl_configs}
_BATCH_FLAGS = {
    "global_batch_size",
    "per_device_batch_size",
    "gradient_accumulation_steps",
    "num_generations",
}
# A keyword for one of these also sets aside what the object says of the others.
_OVERRIDDEN_TOGETHER = {
    "num_epochs": ("max_steps",),
    "warmup_epochs": ("warmup_steps",),
    "metric_for_best_model": ("greater_is_better",),
    "eval_strategy": ("eval_steps",),
    "eval_steps": ("eval_strategy",),
    "save_strategy": ("save_steps",),
    "save_steps": ("save_strategy",),
    "loss_type": ("loss_weights",),
    "teacher_model": ("teacher_quantization", "teacher_revision"),
}
_SEPARATELY_READ_FIELDS = {
    "bf16",
    "fp16",
    "use_cpu",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "local_rank",
    "steps_per_generation",
    "generation_batch_size",
}
_LORA_CONFIG_FLAGS = {"r": "lora_r", "modules_to_save": "lora_modules_to_save"} | {
    name: name for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")
}
_IGNORED_LORA_FIELDS = """
    task_type peft_type peft_version base_model_name_or_path revision auto_mapping
    inference_mode fan_in_fan_out runtime_config target_modules target_parameters
""".split()  # noqa: SIM905
_LEAVE_AT_DEFAULT_FIX = "Nothing here does that. Leave it at its default, and the run is made without it."

_DATA_FLAGS = ("dataset", "dataset_dir", "eval_dataset", "retain_dataset")
_FUNCTION_FLAGS = ("eval_metric", "reward_funcs", "tools")


@dataclass(frozen=True)
class ApiCallArguments:
    """The keywords of a Python call, on their way to settings."""

    keywords: dict[str, object]
    functions: dict[str, "MetricFunction"]
    """The metrics, rewards and tools that were given as functions, by name."""

    @classmethod
    def from_keywords(cls, flags: Mapping[str, object], **named: object) -> "ApiCallArguments":
        """Gather a call's `**flags` and its named parameters, of which None means not given."""
        keywords = {name: value for name, value in named.items() if value is not None} | dict(flags)
        for name in ("base_model", "adapter"):
            if not isinstance(given := keywords.get(name), str | os.PathLike | None):
                raise InputError(
                    f"{name} is a {type(given).__name__}, but each rank loads its own part from files.",
                    "Give its name on the hub or its folder. A finished run has that as `run.output_dir`.",
                )
        functions: dict[str, MetricFunction] = {}
        for flag in _FUNCTION_FLAGS:
            listed = given if isinstance(given := keywords.get(flag), list | tuple) else [given]
            if any(map(callable, listed)):
                keywords[flag] = [_register_function(it, functions) if callable(it) else it for it in listed]
        return cls(keywords, functions)

    def settings(
        self, command: str, extra: type | None = None, defaults: Mapping[str, object] | None = None
    ) -> ParsedSettings:
        """Parse the keywords as a run's settings, after saving any rows in memory to the cache."""

        def parse(keywords: Mapping[str, object]) -> ParsedSettings:
            return settings_from_keywords(keywords, command=command, extra=extra, defaults=defaults)

        # The other flags come first: they say where a table is saved.
        without_data = self.keywords | {
            name: "-" for name in _DATA_FLAGS if self.keywords.get(name) is not None
        }
        return parse(self._with_tables_saved(parse(without_data).settings.data.cache_dir))

    def training_settings(
        self, args: "TrainingArguments | None", peft_config: "LoraConfig | None"
    ) -> ParsedSettings:
        """Parse the keywords on top of what TRL's and peft's config objects ask for."""
        theirs: dict[str, object] = {}
        notes = []
        if args is not None:
            theirs |= flags_from_training_args(args, self.keywords)
            notes.append(f"From {type(args).__name__}: {_format_flag_values(theirs)}.")
        if peft_config is not None:
            model = dataclasses.replace(self, keywords=theirs | self.keywords).settings("sft").settings.model
            lora = flags_from_lora_config(peft_config, self.keywords, model)
            theirs |= lora
            notes.append(f"From {type(peft_config).__name__}: {_format_flag_values(lora)}.")
        parsed = dataclasses.replace(self, keywords=theirs | self.keywords).settings("sft")
        return dataclasses.replace(parsed, notes=notes + parsed.notes)

    def parse_sections(self, command: str, sections: Sequence[type]) -> list[Any]:
        """Parse the keywords of a command that takes only its own settings classes."""
        keywords = self._with_tables_saved(None)
        images = {"image": images_to_data_urls(keywords["image"])} if "image" in keywords else {}
        return sections_from_keywords(keywords | images, command, sections)

    def _with_tables_saved(self, cache_dir: str | None) -> dict[str, object]:
        return {
            name: save_in_memory_datasets(value, name, cache_dir) if name in _DATA_FLAGS else value
            for name, value in self.keywords.items()
        }


def _register_function(function: Callable[..., Any], functions: dict[str, "MetricFunction"]) -> str:
    """Keeps a function under a name of its own, and returns its spec."""
    if hasattr(function, "state_dict"):
        raise InputError(
            f"A {type(function).__name__} is a model.",
            "Give a reward model's folder or hub name, or a function that calls it.",
        )
    named = function.func if isinstance(function, functools.partial) else function
    stem = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    name = next(it for it in names if functions.setdefault(it, function) == function)
    return f"{PYTHON_CALLABLE_MARKER}:{name}"


def _format_flag_values(flags: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in flags.items())


def flags_from_training_args(args: "TrainingArguments", keywords: Mapping[str, object]) -> dict[str, object]:
    """Translate an SFTConfig or the like into flags, but for those that `keywords` give."""
    import torch

    objective = _objective_of(args, keywords)
    if args.use_cpu and torch.cuda.is_available():
        raise InputError("args has use_cpu, and there is a GPU.", str(find_key_rule("use_cpu").advice))
    defaults = type(args)(use_cpu=args.use_cpu, bf16=args.bf16, fp16=args.fp16)
    flags: dict[str, object] = {"dtype": "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"}
    faults = ErrorCollector()
    traits = OBJECTIVE_TRAITS[objective or DEFAULT_OBJECTIVE]
    taken, read_already = _TAKEN_AT_DEFAULTS, _SEPARATELY_READ_FIELDS
    if traits.has_rewards:
        _check_grpo_config(vars(args), keywords, faults)
        taken = {*taken, *GRPO_FLAGS, "loss_type"}
    if traits.has_teacher:
        flags |= _flags_from_distillation_config(vars(args), keywords, faults)
        read_already = read_already.union(DISTILLATION_KEYS)
    for field in dataclasses.fields(args):
        if not field.init or field.name in read_already:
            continue
        name, value = field.name, getattr(args, field.name)
        is_changed = value != getattr(defaults, name)
        value = value.value if isinstance(value, enum.Enum) else value
        if name == "loss_type" and traits.imitates and value in ("nll", "chunked_nll"):
            continue
        if name == "dataset_kwargs" and isinstance(value, Mapping) and not value.get("skip_prepare_dataset"):
            continue  # TRL reads no other key of it.
        if name == "use_bias_correction_kl" and not keywords.get("beta", vars(args)["beta"]):
            continue
        rule = find_key_rule(name)
        own = CANONICAL_FLAG_NAMES.get(name) or rule.flag
        if own and value is not None and (is_changed or own in taken):
            flags[own] = value
        elif is_changed and not own and not rule.is_ignorable(value):
            fix = rule.advice or _LEAVE_AT_DEFAULT_FIX
            faults.add(InputError(f"args sets {name}, which is no flag here.", fix))
    faults.raise_any()
    flags |= {"objective": objective} if objective else {}

    return _drop_overridden_flags(flags, args, keywords)


def _objective_of(args: object, keywords: Mapping[str, object]) -> str | None:
    """The objective that a config object's class names. transformers' own names none."""
    from transformers import TrainingArguments

    classes = [kind.__name__ for kind in type(args).__mro__]
    if not isinstance(args, TrainingArguments):
        raise InputError(f"args is a {classes[0]}.", "Give TRL's config object, or each flag as a keyword.")
    objective = next(filter(None, map(_OBJECTIVE_BY_CONFIG_CLASS.get, classes)), None)
    # TRL derives the configs of other methods from these, and at their defaults no field tells them apart.
    is_other_method = (
        type(args).__module__.startswith("trl.") and classes[0] not in _OBJECTIVE_BY_CONFIG_CLASS
    )
    if is_other_method or (objective is None and type(args) is not TrainingArguments):
        raise InputError(
            f"args is a {classes[0]}.",
            f"Give one of {', '.join(_OBJECTIVE_BY_CONFIG_CLASS)}, or each flag as a keyword.",
        )
    if objective and keywords.get("objective", objective) != objective:
        raise InputError(
            f"args is a {classes[0]}, and objective is {keywords['objective']}.", "Remove one of them."
        )
    return objective


def _flags_from_distillation_config(
    fields: Mapping[str, object], keywords: Mapping[str, object], faults: ErrorCollector
) -> dict[str, object]:
    """Translate the teacher, the divergence and the sampling of a DistillationConfig or a GKDConfig."""
    # What GKD's other fields mean depends on lmbda.
    given = {**fields, "lmbda": keywords["lmbda"]} if "lmbda" in keywords else fields
    translated = translate_distillation(given, is_gkd="seq_kd" in fields)
    for flag, (what, fix) in translated.refusals.items():
        if flag not in keywords:
            faults.add(InputError(f"args asks for {what}, which isn't done here.", fix))
    for flag, text in translated.cautions.items():
        if flag not in keywords:
            logger.warning(text)
    return translated.flags


def _check_grpo_config(
    fields: Mapping[str, object], keywords: Collection[str], faults: ErrorCollector
) -> None:
    """Refuse what a GRPOConfig asks for by no field alone, or by a None."""
    # It works each of steps_per_generation and generation_batch_size out from the other.
    steps, per_update = fields["steps_per_generation"], fields["gradient_accumulation_steps"]
    if steps != per_update and "global_batch_size" not in keywords:
        faults.add(
            InputError(
                f"By its steps_per_generation or generation_batch_size, args samples {steps} micro-batch(es) at once,"
                f" and its gradient_accumulation_steps is {per_update}.",
                f"Leave the first two out. {find_key_rule('steps_per_generation').advice}",
            )
        )
    if fields["max_completion_length"] is None and "max_completion_length" not in keywords:
        faults.add(
            InputError(
                "args sets max_completion_length to None, and memory is planned by it.", "Give a limit."
            )
        )


def _drop_overridden_flags(
    flags: dict[str, object], args: "TrainingArguments", keywords: Collection[str]
) -> dict[str, object]:
    """Leave out what a keyword gives, and what would undo a keyword."""
    given = {
        CANONICAL_FLAG_NAMES.get(name, "dtype" if name in ("bf16", "fp16") else name) for name in keywords
    }
    if given.isdisjoint(_BATCH_FLAGS):
        # Only the product changes the run. The micro-batch is left to what memory allows.
        size = args.per_device_train_batch_size * args.gradient_accumulation_steps
        # A GRPOConfig's sizes count completions, and our global batch counts prompts.
        flags["global_batch_size"] = math.ceil(
            size * launch.world_size() / vars(args).get("num_generations", 1)
        )
    elif "global_batch_size" not in given:
        flags["per_device_batch_size"] = args.per_device_train_batch_size
        flags["gradient_accumulation_steps"] = args.gradient_accumulation_steps
    given |= {other for name in given for other in _OVERRIDDEN_TOGETHER.get(name, ())}
    if flags.get("lr_scheduler_type") == "constant" and "lr_scheduler_type" not in given:
        given.add("warmup_steps")  # transformers' constant schedule has none, whatever this says.
    return {name: value for name, value in flags.items() if name not in given}


def flags_from_lora_config(
    config: "LoraConfig", keywords: Collection[str], model: ModelSettings
) -> dict[str, object]:
    """Translate a LoraConfig into flags, but for those that `keywords` give."""
    from peft import LoraConfig

    if type(config) is not LoraConfig:
        raise InputError(
            f"peft_config is a {type(config).__name__}.", "Give a LoraConfig: only LoRA and DoRA are trained."
        )
    defaults = LoraConfig()
    faults = ErrorCollector()
    for name in (field.name for field in dataclasses.fields(config)):
        if name not in (*_LORA_CONFIG_FLAGS, *_IGNORED_LORA_FIELDS) and getattr(config, name) != getattr(
            defaults, name
        ):
            advice = (
                "Name those tokens in train_tokens."
                if name == "trainable_token_indices"
                else _LEAVE_AT_DEFAULT_FIX
            )
            faults.add(InputError(f"peft_config sets {name}, which is no flag here.", advice))
    faults.raise_any()
    flags = {
        own: getattr(config, name)
        for name, own in _LORA_CONFIG_FLAGS.items()
        if getattr(config, name) is not None
    }
    if "lora_targets" not in keywords:
        flags["lora_targets"] = _lora_config_targets(config, model)
    return {name: value for name, value in flags.items() if name not in keywords}


def _lora_config_targets(config: "LoraConfig", model: ModelSettings) -> list[str]:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    from qlora_dist.models.source import open_model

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
