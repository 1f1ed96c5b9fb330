"""Builds a run's settings from the command line, its config file, and accelerate's and DeepSpeed's files."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from qlora_dist.config.flags import (
    DTYPE_SWITCHES,
    DuplicateKeyError,
    ErrorCollector,
    FlagParser,
    flag,
    load_json,
    load_yaml,
)
from qlora_dist.config.foreign_keys import detect_config_trainer
from qlora_dist.config.objective import DEFAULT_OBJECTIVE
from qlora_dist.config.settings import SETTINGS_SECTIONS, Settings, build_settings_section
from qlora_dist.errors import InputError

REQUIRED_FLAG_PLACEHOLDERS = {"base_model": "-", "dataset": "-"}
"""Valid values for the required flags, so that the others can be checked without them."""

# Keys with the values that we honour, and the fix for any other value.
_ACCELERATE_ALLOWED_VALUES = {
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
_ACCELERATE_ENV_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")

_DEEPSPEED_KEY_TO_FLAG = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}
# Tuning of DeepSpeed's engine, which leaves the result alone.
_DEEPSPEED_PASSTHROUGH_KEYS = {"steps_per_print", "wall_clock_breakdown"} | {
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
_DEEPSPEED_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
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
_DEEPSPEED_KEY_FIXES = {
    "scheduler": "Remove `scheduler`, and give its schedule as --lr_scheduler_type and --warmup_steps."
    " Without them it becomes the default one.",
    "optimizer": "Remove that key, and choose the optimizer with --optim and --optim_args. Without them it is AdamW.",
}
_DEEPSPEED_DEFAULT_FIX = (
    "Remove that key; the run then goes without what it asks for, which may change the result."
    " docs/strategies.md lists the keys that are honoured."
)


@dataclass(frozen=True, kw_only=True)
class ConfigFileSettings:
    """Config file"""

    config: str | None = flag(
        None, "A YAML file of these flags. Flags on the command line beat it.", is_path=True
    )
    print_config: bool = flag(False, "Print the resulting settings as YAML, and exit. It takes no value.")


@dataclass(frozen=True)
class ParsedSettings:
    """A run's settings, with what parsing learned of where they came from."""

    settings: Settings
    extra: Any
    """The command's own settings, if it has any."""
    notes: list[str]
    """What was overridden, for the log."""
    config_file: str | None = None
    given: frozenset[str] = frozenset()
    """The flags that are not left to a default."""


def parse_settings(
    argv: Sequence[str],
    *,
    command: str,
    description: str,
    extra: type | None = None,
    defaults: Mapping[str, object] | None = None,
    overrides: Mapping[str, object] | None = None,
) -> ParsedSettings:
    """Parse the flags of `sft`, and those of the command's own settings class `extra`.

    `defaults` stand below everything that the user gave, and so can make a required flag optional. `overrides` are
    one point of a sweep's grid.
    """
    flags = _run_flag_parser(command, description, extra)
    faults = ErrorCollector()
    given = flags.read_argv(argv, faults) | flags.read_mapping(overrides or {}, " in --grid", faults)
    return _resolve_settings(flags, given, "the command line", extra, defaults or {}, faults)


def settings_from_keywords(
    keywords: Mapping[str, object],
    *,
    command: str = "sft",
    extra: type | None = None,
    defaults: Mapping[str, object] | None = None,
) -> ParsedSettings:
    """Parse the keywords of a Python call, which are the flags' names, as `parse_settings` parses flags."""
    flags = _run_flag_parser(command, "", extra)
    faults = ErrorCollector()
    given = flags.read_mapping(_to_builtin_types(keywords), "", faults)
    return _resolve_settings(flags, given | {"print_config": None}, "the call", extra, defaults or {}, faults)


def _run_flag_parser(command: str, description: str, extra: type | None) -> FlagParser:
    own = [extra] if extra else []
    return FlagParser(command, description, [ConfigFileSettings, *own, *SETTINGS_SECTIONS.values()])


def sections_from_argv(
    argv: Sequence[str], command: str, description: str, sections: Sequence[type]
) -> list[Any]:
    """Parse the command line of a command that takes only its own settings classes, and not the flags of `sft`."""
    given = FlagParser(command, description, sections).from_argv(argv)
    return [build_settings_section(section, given) for section in sections]


def sections_from_keywords(
    keywords: Mapping[str, object], command: str, sections: Sequence[type]
) -> list[Any]:
    """Parse the keywords of a Python call whose command takes only its own settings classes."""
    faults = ErrorCollector()
    given = FlagParser(command, "", sections).read_mapping(_to_builtin_types(keywords), "", faults)
    faults.raise_any()
    return [
        build_settings_section(section, {name: it for name, it in given.items() if it is not None})
        for section in sections
    ]


def build_settings(values: Mapping[str, object], faults: ErrorCollector) -> Settings:
    """Build a run's settings from parsed flags, or raise all their faults with those already in `faults`."""
    required = REQUIRED_FLAG_PLACEHOLDERS | {"objective": values.get("objective", DEFAULT_OBJECTIVE)}
    return faults.build_or_raise_all(Settings.from_flat, values, required)


def _to_builtin_types(value: object) -> Any:
    """Convert paths, tuples and NumPy's numbers to the types of a config file, which YAML can store."""
    if isinstance(value, Mapping):
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin_types(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _resolve_settings(
    flags: FlagParser,
    given: Mapping[str, object],
    origin: str,
    extra: type | None,
    defaults: Mapping[str, object],
    faults: ErrorCollector,
) -> ParsedSettings:
    """Layer the flags: the command line beats the config file, which beats DeepSpeed's and accelerate's."""
    layers = [(origin, given)]
    if path := str(given.get("config") or ""):
        try:
            in_file = _read_config_file(path, faults)
        except InputError as unreadable:
            faults.add(unreadable)
            faults.raise_any()
        if trainer := detect_config_trainer(in_file):
            fix = f"Run `qlora-dist convert {shlex.quote(path)} > converted.yaml`, and give that file."
            faults.add(
                InputError(f"{path} is a config of {trainer}, whose keys and defaults are not ours.", fix)
            )
        layers.insert(0, (path, flags.read_mapping(in_file, f" in {path}", faults)))
    asked, _ = _merge_config_layers(layers)
    launcher = read_accelerate_env(os.environ, faults)
    if path := str(asked.get("deepspeed") or launcher.get("deepspeed") or ""):
        with faults.catch_input_error(about="strategy"):
            layers.insert(
                0, (path, flags.read_mapping(read_deepspeed_config(path).flags, f" from {path}", faults))
            )
    layers.insert(0, ("the launcher's config", launcher))
    values, notes = _merge_config_layers(layers)
    notes += _drop_stale_launcher_flags(values, asked)
    names = frozenset(values)
    values = {**defaults, **values}
    settings = build_settings(values, faults)
    if values.get("print_config"):
        print(settings.to_yaml(), end="")
        raise SystemExit(0)
    return ParsedSettings(
        settings, build_settings_section(extra, values) if extra else None, notes, values.get("config"), names
    )


def _merge_config_layers(
    layers: Sequence[tuple[str, Mapping[str, object]]],
) -> tuple[dict[str, Any], list[str]]:
    """Merge named layers of flags, the last winning. Also returns a note on each override."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    notes = []
    for origin, layer in layers:
        for name, value in layer.items():
            if name in values and values[name] not in (value, None):
                if (
                    value == "auto"
                    and name in ("strategy", "dtype")
                    and origins[name].startswith("the launcher")
                ):
                    continue
                notes.append(f"{name}: {value} from {origin} overrides {values[name]} from {origins[name]}.")
            values[name], origins[name] = value, origin
    return {name: value for name, value in values.items() if value is not None}, notes


def _drop_stale_launcher_flags(values: dict[str, object], asked: Mapping[str, object]) -> list[str]:
    """Remove what the launcher's files set only for the sake of something that the user has overridden."""
    strategy = str(values.get("strategy", "auto"))
    superseded = {
        "gradient_accumulation_steps": "global_batch_size" in asked,
        "shard_group_size": strategy != "hsdp",
        "offload": strategy == "ddp",
        "deepspeed": not strategy.startswith("zero"),
    }
    return [
        f"{name}: {values.pop(name)} from the launcher's config no longer applies."
        for name, is_superseded in superseded.items()
        if is_superseded and values.get(name) and name not in asked
    ]


def _read_config_file(path: str, faults: ErrorCollector) -> dict[str, Any]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        document = yaml.compose(text)
        try:
            loaded = load_yaml(text)
        except DuplicateKeyError as twice:
            faults.add(InputError(f"{path}, {twice}.", "Keep the line that you mean."))
            loaded = load_yaml(text, last_wins=True)  # So that its other faults are found too.
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Can't read --config {path}: {error}", "Give a YAML file in UTF-8.") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} is not a mapping of flags.", "Write one `flag: value` on each line.")
    values: dict[str, Any] = {}
    for key, node in document.value:
        name = str(key.value)
        if name == "config":
            cause = f"{path}, line {key.start_mark.line + 1}: config names another config file."
            faults.add(InputError(cause, "Copy that file's lines here instead."))
            continue
        # A scalar is taken as typed, like a flag's value: YAML would turn `no` into false and `007` into 7.
        is_text = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        values[name] = node.value if is_text else loaded.get(name)
        if name == "choices" and isinstance(node, yaml.SequenceNode):
            values[name] = yaml.load(yaml.serialize(node), yaml.BaseLoader)
    return values


def read_accelerate_env(environ: Mapping[str, str], faults: ErrorCollector) -> dict[str, Any]:
    """The flags that an accelerate config amounts to. What can't be honoured is noted in `faults`.

    `accelerate launch` hands its file over as environment variables.
    """
    given = {name: environ[name].lower() for name in environ if name.startswith(_ACCELERATE_ENV_PREFIXES)}
    given = {name: value for name, value in given.items() if value not in ("none", "auto", "")}
    for name, (key, honoured, fix) in _ACCELERATE_ALLOWED_VALUES.items():
        if name in given and given[name] not in honoured:
            faults.add(
                InputError(
                    f"The accelerate config's `{key}` can't be honoured ({name}={environ[name]}).", fix
                )
            )
    flags: dict[str, Any] = {}
    if dtype := DTYPE_SWITCHES.get(given.get("ACCELERATE_MIXED_PRECISION", "no")):
        flags["dtype"] = dtype
    if int(given.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1)) > 1:
        flags["gradient_accumulation_steps"] = int(given["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"])
    if given.get("ACCELERATE_USE_FSDP") == "true":
        with faults.catch_input_error(about="strategy"):
            flags |= _flags_from_fsdp_env(given)
    elif given.get("ACCELERATE_USE_DEEPSPEED") == "true":
        flags |= _flags_from_deepspeed_env(given, environ)
    elif "ACCELERATE_MIXED_PRECISION" in given and "RANK" in environ:
        flags["strategy"] = "ddp"
    return flags


def _flags_from_fsdp_env(given: Mapping[str, str]) -> dict[str, Any]:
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


def _flags_from_deepspeed_env(given: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, Any]:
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


@dataclass
class ParsedDeepSpeedConfig:
    """A user's DeepSpeed file, split into our flags and the keys that DeepSpeed gets."""

    flags: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
    """Dotted keys that go to DeepSpeed as they are."""


def read_deepspeed_config(path: str) -> ParsedDeepSpeedConfig:
    """Read a DeepSpeed file. Each key becomes a flag, goes to DeepSpeed, or is refused by name."""
    try:
        values = dict(_flatten_config(load_json(Path(path).read_text(encoding="utf-8-sig"))))
    except DuplicateKeyError as twice:
        raise InputError(f"In the DeepSpeed file {path}, {twice}.", "Keep the one that you mean.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Can't read the DeepSpeed file {path}: {error}", "Give a JSON file in UTF-8."
        ) from None
    result = ParsedDeepSpeedConfig(flags={"strategy": "ddp"})
    faults = ErrorCollector()
    for written, value in values.items():
        # DeepSpeed takes these with and without the prefix.
        prefixed = written.replace("zero_optimization.", "zero_optimization.stage3_")
        key = prefixed if prefixed in {*_DEEPSPEED_PASSTHROUGH_KEYS, *_DEEPSPEED_NO_OP_VALUES} else written
        if isinstance(value, str) and value.lower() in ("true", "false"):
            faults.add(
                InputError(f"`{written}` in {path} is text: {json.dumps(value)}.", "Remove the quotes.")
            )
            continue
        is_idle = key.startswith("fp16.") and values.get("fp16.enabled") is not True
        if (
            (value == "auto" and not key.startswith("scheduler"))
            or is_idle
            or value in _DEEPSPEED_NO_OP_VALUES.get(key, ())
        ):
            continue
        if key in _DEEPSPEED_PASSTHROUGH_KEYS:
            result.engine[key] = value
        elif (flags := _translate_deepspeed_key(key, value)) is not None:
            result.flags |= flags
        else:
            fix = _DEEPSPEED_KEY_FIXES.get(key.partition(".")[0], _DEEPSPEED_DEFAULT_FIX)
            faults.add(InputError(f"`{key}: {json.dumps(value)}` in {path} can't be honoured.", fix))
    faults.raise_any()
    if result.flags.get("gradient_accumulation_steps") == 1 or "global_batch_size" in result.flags:
        result.flags.pop("gradient_accumulation_steps", None)
    if result.flags.get("offload"):
        for what in ("offload_optimizer", "offload_param"):
            key = f"zero_optimization.{what}.device"
            result.engine[key] = values.get(key, "none")
    return result


def _translate_deepspeed_key(key: str, value: object) -> dict[str, Any] | None:
    if key in _DEEPSPEED_KEY_TO_FLAG:
        return {_DEEPSPEED_KEY_TO_FLAG[key]: value}
    if key == "zero_optimization.stage" and value in (0, 1, 2, 3):
        return {"strategy": f"zero{value}" if value else "ddp"}
    if key in ("bf16.enabled", "fp16.enabled") and isinstance(value, bool):
        return {key.partition(".")[0]: True} if value else {}
    if key == "optimizer.params.betas" and isinstance(value, list) and len(value) == 2:
        return {"adam_beta1": value[0], "adam_beta2": value[1]}
    if key in ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"):
        return {"offload": True} if value == "cpu" else {} if value == "none" else None
    return None


def _flatten_config(value: object, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten_config(child, f"{key}.{name}" if key else name)
    else:
        yield key, value
