"""Reads another trainer's config, translates the keys that all of them share, and writes ours."""

from pathlib import Path
from typing import Any

import yaml

from qlora_dist.config.flags import (
    DuplicateKeyError,
    ErrorCollector,
    FlagParser,
    MultipleInputErrors,
    load_yaml,
    split_comma_list,
)
from qlora_dist.config.foreign_keys import (
    ADAPTER_KIND_KEYS,
    AXOLOTL,
    LLAMA_FACTORY,
    LLAMA_FACTORY_V1,
    QUANTIZATION_KEYS,
    TRL,
    detect_config_trainer,
    find_key_rule,
    translate_method_keys,
)
from qlora_dist.config.grpo import GRPO_FLAGS
from qlora_dist.config.parser import build_settings, read_deepspeed_config
from qlora_dist.config.settings import FLAG_FIELDS, SETTINGS_SECTIONS, Settings, check_strategy_support
from qlora_dist.errors import InputError
from qlora_dist.tools.convert.axolotl import convert_axolotl
from qlora_dist.tools.convert.job import ConfigConversion, flag_for_key
from qlora_dist.tools.convert.llama_factory import convert_llama_factory, convert_llama_factory_v1
from qlora_dist.tools.convert.trl import convert_trl

_MAX_CONFIG_BYTES = 2**20
_BAD_VALUE_ERRORS = (
    AttributeError,
    KeyError,
    RecursionError,
    TypeError,
    ValueError,
    ZeroDivisionError,
    yaml.YAMLError,
)
_ADAPTER_FLAGS = ("lora_r", "lora_alpha", "lora_dropout", "lora_targets", "use_dora", "use_rslora")
_DOUBLE_QUANTIZATION_KEYS = ("use_bnb_nested_quant", "double_quantization", "bnb_4bit_use_double_quant")

# As pydantic reads them for Axolotl, and argparse for TRL.
_BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "f", "n", "0"), False),
}
# Those that are neither a flag of ours nor in the table of keys.
_BOOLEAN_KEYS = """
    load_in_4bit load_in_8bit use_peft bf16 bfloat16 fp16 float16 use_wandb use_tensorboard enable_thinking
    freeze_vision_tower create_new_adapter offload_params fsdp_offload_params pissa_init relora use_vllm
    reward_model kd_trainer freeze_mm_modules
""".split()  # noqa: SIM905
_FALSE_OR_NAME_KEYS = ("rl", "fsdp")  # These are false, or else a name.


def convert_config_file(path: Path, objective: str | None = None) -> ConfigConversion:
    """Translate a config file into our flags. `objective` is for the files that name none."""
    given = _read_foreign_config(path)
    trainer = detect_config_trainer(given) or (TRL if "model_name_or_path" in given else None)
    if trainer is None:
        raise InputError(
            f"{path} is no config of Axolotl, LLaMA-Factory or TRL.",
            "If it is one of ours, give it as --config.",
        )
    if objective and trainer in (AXOLOTL, LLAMA_FACTORY):
        raise InputError(f"A config of {trainer} says itself what is trained.", "Remove --objective.")
    job = ConfigConversion(path, trainer, given)
    try:
        job.remaining = _parse_quoted_booleans(job, "", job.remaining)
        if trainer == AXOLOTL:
            convert_axolotl(job)
        elif trainer == LLAMA_FACTORY:
            convert_llama_factory(job)
        elif trainer == LLAMA_FACTORY_V1:
            convert_llama_factory_v1(job, objective)
        else:
            convert_trl(job, objective)
        _convert_lora_and_quantization(job)
        _convert_dtype(job)
        _convert_remaining_keys(job)
        _convert_trained_layers(job)
    except _BAD_VALUE_ERRORS as error:
        raise InputError(
            f"{path} has a value that {trainer} doesn't take ({type(error).__name__}: {error}).",
            f"Check that {trainer} runs it.",
        ) from None
    _validate_conversion(job)
    return job


def format_converted_config(job: ConfigConversion) -> str:
    """The converted config as YAML, with a comment on the fate of each key."""
    command = job.flags.get("objective", "sft")
    lines = [
        _yaml_comment(f"Converted from {job.path.name}, a config of {job.trainer}."),
        _yaml_comment(f"Run it with: qlora-dist {command} --config THIS_FILE"),
        _yaml_comment(
            "Rows come in another order, and all tokens of an update count alike: see docs/migrating.md."
        ),
        *(_yaml_comment(f"UNSUPPORTED {it}") for it in job.unsupported),
        *(_yaml_comment(f"Check: {it}") for it in job.cautions),
        "",
    ]
    for flag in (it for it in FLAG_FIELDS if it in job.flags):
        own = yaml.safe_dump({flag: job.flags[flag]}, allow_unicode=True, sort_keys=False, width=10**6)
        own, origin = own.removesuffix("\n"), job.origins.get(flag)
        if origin and "\n" not in own:
            lines.append(f"{own}  {_yaml_comment(origin)}")
        else:
            lines += [_yaml_comment(origin), own] if origin else [own]
    lines.append("")
    lines += [
        _yaml_comment(f"Needless, as {reason}: {', '.join(keys)}")
        for reason, keys in job.needless.items()
        if keys
    ]
    return "\n".join(lines).rstrip("\n") + "\n"


def _yaml_comment(text: str) -> str:
    """A comment of one line: a line break in a user's key must not start a line of YAML."""
    return "# " + "".join(it if it.isprintable() else " " for it in text)


def _read_foreign_config(path: Path) -> dict[str, object]:
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise InputError(f"{path} has more than 1 MiB.", "Give the trainer's config, not its data.")
        given = load_yaml(path.read_bytes())
    except DuplicateKeyError as twice:
        raise InputError(f"{path}, {twice}.", "Keep the line that you mean.") from None
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Can't read {path}: {error}", "Give a YAML file.") from None
    if not isinstance(given, dict):
        raise InputError(f"{path} is not a mapping of keys.", "Give the trainer's config.")
    return {str(key): value for key, value in given.items()}


def _parse_quoted_booleans(job: ConfigConversion, key: str, value: Any) -> Any:
    """Give each boolean in quotes, at any depth, the value that its trainer reads; or refuse it."""
    if isinstance(value, dict):
        return {name: _parse_quoted_booleans(job, str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [_parse_quoted_booleans(job, "", item) for item in value]
    if not (isinstance(value, str) and _is_boolean_key(key)) or (key, value) == ("bf16", "auto"):
        return value
    meant = _BOOLEAN_WORDS.get(value.strip().lower())
    if meant is None and key in _FALSE_OR_NAME_KEYS:
        return value
    if meant is None:
        job.refuse(f"{key} {value!r}", "Write true or false.")
    elif not meant and job.trainer in (LLAMA_FACTORY, LLAMA_FACTORY_V1):
        job.refuse(
            f"{key} {value!r}",
            f"In quotes it is text, which {LLAMA_FACTORY} takes for true. Write true or false, without them.",
        )
    return bool(meant)


def _is_boolean_key(key: str) -> bool:
    field = FLAG_FIELDS.get(flag_for_key(key) or "")
    if key in _BOOLEAN_KEYS or (field and field.type in (bool, bool | None)):
        return True
    return any(isinstance(it, bool) for it in find_key_rule(key).no_op_values)


def _convert_lora_and_quantization(job: ConfigConversion) -> None:
    """Translate whether there is an adapter, and how the base is stored."""
    # A second key of this kind remains, and is refused later.
    kind_key = next((key for key in ADAPTER_KIND_KEYS if key in job.remaining), "finetuning_type")
    method = {kind_key: job.pop_key(kind_key, "full")}
    method |= {key: job.pop_key(key) for key in QUANTIZATION_KEYS if key in job.remaining}
    flags = translate_method_keys(method)
    if flags is None:
        asked = ", ".join(f"{key} {value}" for key, value in method.items() if key in job.given)
        job.refuse(asked, "There is LoRA on 4, 8 or 16 bits, or a full fine-tune.")
        return
    if "lora_r" in flags:
        idle = [key for key in job.remaining if key.startswith(("lora_", "peft_"))]
        job.drop_keys(*idle, why="there is no adapter")
        job.set_flag("lora_r", 0, *ADAPTER_KIND_KEYS)
    elif job.remaining.keys() & {"adapter_name_or_path", "lora_model_dir"}:
        idle = [key for key in job.remaining if flag_for_key(key) in _ADAPTER_FLAGS]
        job.drop_keys(*idle, why="the adapter that the run starts from has its own")
    job.set_flag("quantization", flags["quantization"], *ADAPTER_KIND_KEYS, *QUANTIZATION_KEYS)
    nested = [job.pop_key(key) for key in _DOUBLE_QUANTIZATION_KEYS if key in job.remaining]
    if flags["quantization"] not in ("none", "int8") and not all(nested or [job.trainer != TRL]):
        job.caution("The 4-bit scales are always quantised too, which rounds the base a little more.")


def _convert_dtype(job: ConfigConversion) -> None:
    keys = ("bf16", "bfloat16", "fp16", "float16")
    bf16, bfloat16, fp16, float16 = map(job.pop_key, keys)
    job.drop_keys("torch_dtype", "dtype", "bnb_4bit_compute_dtype", why="dtype is the one compute dtype")
    if fp16 or float16:
        job.set_flag("dtype", "float16", *keys)
    else:
        job.set_flag(
            "dtype", "auto" if bf16 == "auto" else "bfloat16" if bf16 or bfloat16 else "float32", *keys
        )


def _convert_remaining_keys(job: ConfigConversion) -> None:
    """Translate whatever no other step has taken."""
    if "constant" in (job.remaining.get("lr_scheduler"), job.remaining.get("lr_scheduler_type")):
        job.drop_keys("warmup_ratio", "warmup_steps", why="a constant schedule has no warm-up")
    if "warmup_ratio" in job.remaining:
        has_steps = float(str(job.given.get("warmup_steps", 0)))
        job.drop_keys("warmup_ratio" if has_steps else "warmup_steps", why="another key overrides it")
    if not job.flags.get("eval_fraction") and "eval_dataset" not in job.flags:
        job.drop_keys("eval_steps", "eval_strategy", "evaluation_strategy", why="nothing is held out")
    fsdp = job.remaining.get("fsdp_config")
    if isinstance(fsdp, dict) and (fsdp.get("fsdp_offload_params") or fsdp.get("offload_params")):
        job.pop_key("fsdp_config")
        job.set_flag("offload", True, "fsdp_config")
    for key in list(job.remaining):
        _convert_key_by_rule(job, key)
    # These two render a conversation once, so they learn earlier answers as the template rewrites them.
    if job.trainer in (AXOLOTL, TRL) and "objective" not in job.flags:
        job.set_flag("exact_context", False)


def _convert_trained_layers(job: ConfigConversion) -> None:
    """Translate what follows from the layers that are trained."""
    targets = split_comma_list(job.flags.get("lora_targets"))
    for name in (it for it in targets if it in ("embed_tokens", "lm_head")):
        job.refuse(f"an adapter on {name}", "Train it whole, by lora_modules_to_save, or leave it out.")
    if "all-linear" in targets:
        origin = job.origins.get("lora_targets", "as given")
        job.origins["lora_targets"] = f"{origin}; here it also takes fused experts, if the model has any"
    # These add the routers' load-balancing loss only when asked, and we do whenever a router is trained.
    trains_routers = job.flags.get("lora_r") == 0 or any(
        "gate" in it.split(".") or "router" in it for it in targets
    )
    is_asked = "model_config" in job.given or "router_aux_loss_coef" in job.flags
    if trains_routers and not is_asked and job.trainer != TRL:
        job.set_flag("router_aux_loss_coef", 0)


def _convert_key_by_rule(job: ConfigConversion, key: str) -> None:
    rule, value = find_key_rule(key), job.pop_key(key)
    is_switched_off = value is False and rule.advice and not rule.no_op_values
    if value in rule.no_op_values or is_switched_off:
        job.drop_keys(key, why="it is so already")
    elif rule.caution:
        job.caution(f"{key}: {rule.caution}")
    elif rule.needless:
        job.drop_keys(key, why=rule.needless)
    elif key in GRPO_FLAGS and job.flags.get("objective") != "grpo":
        job.refuse(key, "Here it is a setting of grpo alone.")
    elif not rule.advice and (flag := flag_for_key(key)):
        job.set_flag(flag, value, key)
    else:
        job.refuse(key, rule.advice)


def _validate_conversion(job: ConfigConversion) -> None:
    """List as unsupported each value or combination that a run would refuse."""
    faults, flags = ErrorCollector(), dict(job.flags)
    file = Path(str(flags.pop("deepspeed", "")))
    try:
        in_file = read_deepspeed_config(str(file)).flags if file.is_file() else {}
        parser = FlagParser("sft", "", list(SETTINGS_SECTIONS.values()))
        _choose_strategy(
            job, build_settings(parser.read_mapping(in_file | flags, "", faults), faults), in_file
        )
    except InputError as error:
        for fault in error.faults if isinstance(error, MultipleInputErrors) else [error]:
            # A missing flag follows from a key that is listed already.
            if not (job.unsupported and fault.cause.endswith(" is missing.")):
                job.refuse(fault.cause.removesuffix("."), fault.fix)


def _choose_strategy(job: ConfigConversion, settings: Settings, deepspeed_flags: dict[str, object]) -> None:
    """Take another strategy if the one that several ranks would get can't do this run. All give the same result."""
    conflict = None
    for strategy in (settings.parallel.resolve_strategy(world_size=2), "fsdp", "ddp"):
        try:
            check_strategy_support(settings, strategy)
            break
        except InputError as error:
            conflict = conflict or error
    if conflict:
        job.flags = deepspeed_flags | job.flags | {"strategy": strategy}
        job.origins["strategy"] = "see the check above"
        for flag in ("deepspeed", *["offload"] * (strategy == "ddp")):
            job.flags.pop(flag, None)
        memory = "each rank holds the whole model" if strategy == "ddp" else "memory may differ"
        job.caution(f"{conflict.cause} So the strategy is {strategy}: it is the same run, but {memory}.")
