"""`convert`: translates a config of Axolotl, LLaMA-Factory or TRL, by the table in config/foreign_keys.py."""

import re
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
    QUANTIZATION_KEYS,
    TRAINER_DEFAULTS,
    TRL,
    ConfigConversion,
    detect_config_trainer,
    find_key_rule,
    translate_method_keys,
)
from qlora_dist.config.grpo import GRPO_FLAGS
from qlora_dist.config.parser import build_settings
from qlora_dist.config.settings import CANONICAL_FLAG_NAMES, FLAG_FIELDS, SETTINGS_SECTIONS
from qlora_dist.errors import InputError
from qlora_dist.tools.convert_datasets import (
    convert_axolotl_datasets,
    convert_llama_factory_datasets,
    convert_trl_datasets,
    read_local_rows,
)
from qlora_dist.tools.convert_grpo import convert_axolotl_grpo, convert_trl_grpo, has_grpo_keys
from qlora_dist.tools.convert_reward import convert_reward_keys, has_reward_keys

_MAX_CONFIG_BYTES = 2**20
_TRL_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "grpo": 1e-6, "reward": 1e-4}
_NEEDLESS_PLUGINS = ("CutCrossEntropy", "Liger", "Kernels", "SwanLab", "ExpertParallel")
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
    reward_model
""".split()  # noqa: SIM905
_FALSE_OR_NAME_KEYS = ("rl", "fsdp")  # These are false, or else a name.

# The template here that writes a conversation without tools as theirs does.
SAME_TEMPLATES = {
    AXOLOTL: {
        "aya": "cohere",
        "chatml": "chatml",
        "cohere": "cohere",
        "gemma": "gemma",
        "gemma3": "gemma3",
        "llama3": "llama3",
        "mistral_v1": "mistral",
        "qwen2_vl": "qwen2_5_vl",
        "qwen_25": "qwen2_5",
    },
    LLAMA_FACTORY: {"chatml": "chatml", "llama3": "llama3", "qwen": "qwen2_5", "qwen3_nothink": "chatml"},
}
# Any other template is taken for the model's own if the model's name has the template's, or one of these.
_TEMPLATE_FAMILIES = {
    "deepseek3": "deepseekv3",
    "gemma4_unified": "gemma4",
    "llama3_2_vision": "llama32",
    "mllama": "llama32",
    "phi_35": "phi35",
    "qwen3_5": "qwen3",
}


def convert_config_file(path: Path, objective: str | None = None) -> ConfigConversion:
    """Translate a config file into our flags. Only TRL's need `objective`, since they don't name one."""
    given = _read_foreign_config(path)
    trainer = detect_config_trainer(given) or (TRL if "model_name_or_path" in given else None)
    if trainer is None:
        raise InputError(
            f"{path} is no config of Axolotl, LLaMA-Factory or TRL.",
            "If it is one of ours, give it as --config.",
        )
    if objective and trainer != TRL:
        raise InputError(f"A config of {trainer} says itself what is trained.", "Remove --objective.")
    job = ConfigConversion(path, trainer, given)
    try:
        job.remaining = _parse_quoted_booleans(job, "", job.remaining)
        if trainer == AXOLOTL:
            _convert_axolotl(job)
        elif trainer == LLAMA_FACTORY:
            _convert_llama_factory(job)
        else:
            _convert_trl(job, objective)
        _convert_lora_and_quantization(job)
        _convert_dtype(job)
        _convert_remaining_keys(job)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError, ZeroDivisionError) as error:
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
    elif not meant and job.trainer == LLAMA_FACTORY:
        job.refuse(
            f"{key} {value!r}",
            f"In quotes it is text, which {LLAMA_FACTORY} takes for true. Write true or false, without them.",
        )
    return bool(meant)


def _is_boolean_key(key: str) -> bool:
    field = FLAG_FIELDS.get(_flag_for_key(key) or "")
    if key in _BOOLEAN_KEYS or (field and field.type in (bool, bool | None)):
        return True
    return any(isinstance(it, bool) for it in find_key_rule(key).no_op_values)


def _flag_for_key(key: str) -> str | None:
    return CANONICAL_FLAG_NAMES.get(key) or find_key_rule(key).flag


def _convert_axolotl(job: ConfigConversion) -> None:
    if job.remaining.get("rl") in ("grpo", "gdpo"):
        convert_axolotl_grpo(job)
    else:
        _convert_objective(job, "rl", job.pop_key("rl") or "sft")
        if job.pop_key("reward_model"):
            _convert_objective(job, "reward_model", "reward")
        convert_axolotl_datasets(job)
    _convert_eval_fraction(job, "val_set_size")
    if job.pop_key("train_on_inputs"):
        job.set_flag("completion_only", False, "train_on_inputs")
    _convert_axolotl_template(job)
    if "adapter" in job.remaining and "lora_model_dir" not in job.remaining:
        _convert_lora_targets(job)
    elif "adapter" in job.remaining:
        job.drop_keys("lora_target_linear", why="the adapter that the run starts from has its own")
    job.remaining |= job.pop_key("bnb_config_kwargs", {})
    if job.remaining.get("model_quantization_config") == "Mxfp4Config":
        job.drop_keys(
            "model_quantization_config",
            "model_quantization_config_kwargs",
            why="a base that ships in MXFP4 is read as it is",
        )
    _convert_schedule(job)
    _convert_plugins_and_trackers(job)
    if "objective" in job.flags:
        job.drop_keys("sample_packing", why="pairs or prompts are counted, and packed anyway")


def _convert_axolotl_template(job: ConfigConversion) -> None:
    name = job.remaining.get("chat_template", "")
    if "chat_template_jinja" in job.remaining or name.startswith("tokenizer_default"):
        job.drop_keys("chat_template", why="it is so already")
    _convert_chat_template(job, "chat_template", str(job.remaining.get("base_model", "")))
    roles = {role: it for role, it in job.pop_key("special_tokens", {}).items() if role != "pad_token"}
    if roles:
        job.cautions.append(f"The tokenizer's own special tokens are used. They should be {roles}.")
    else:
        job.drop_keys("special_tokens", why="nothing is padded")


def _convert_lora_targets(job: ConfigConversion) -> None:
    keys = ("lora_target_linear", "lora_target_modules", "lora_target_parameters")
    is_all, modules, tensors = map(job.pop_key, keys)
    names = [modules] if isinstance(modules, str) else modules or []
    if is_all:  # It adds the two. A projection is in all-linear already, if the model has it.
        names = ["all-linear", *(it for it in names if not it.endswith("_proj"))]
    if targets := names + (tensors or []):
        job.set_flag("lora_targets", targets, *keys)
    else:
        job.set_flag("lora_targets", TRAINER_DEFAULTS[TRL]["lora_target_modules"], *keys)


def _convert_schedule(job: ConfigConversion) -> None:
    if (size := job.pop_key("batch_size")) and "gradient_accumulation_steps" not in job.remaining:
        job.set_flag("gradient_accumulation_steps", size // job.remaining["micro_batch_size"], "batch_size")
    if (sp_size := job.pop_key("context_parallel_size", 1)) > 1:
        _convert_context_parallel(job, sp_size)
    if share := job.pop_key("cosine_min_lr_ratio"):
        job.pop_key("lr_scheduler")
        job.set_flag("lr_scheduler_type", "cosine_with_min_lr", "cosine_min_lr_ratio")
        job.set_flag("lr_scheduler_kwargs", {"min_lr_rate": share}, "cosine_min_lr_ratio")
    for key, flag in (("evals_per_epoch", "eval_steps"), ("saves_per_epoch", "save_steps")):
        times = job.remaining.get(key, 0) * float(job.remaining["num_epochs"])
        if job.remaining.get(key, 0) <= 1 or times <= 1 or flag in job.remaining:
            job.drop_keys(key, why="once an epoch is the default")
        elif flag == "eval_steps" and not (job.flags.get("eval_fraction") or "eval_dataset" in job.flags):
            job.drop_keys(key, why="nothing is held out")
        else:
            job.pop_key(key)
            job.set_flag(flag, 1 / times, key)
    if job.remaining.get("early_stopping_patience"):
        job.set_flag("load_best_model_at_end", True, "early_stopping_patience")


def _convert_context_parallel(job: ConfigConversion, sp_size: int) -> None:
    """Keep the update's size. There, a sequence-parallel group counts as one rank; here every rank counts."""
    for key in ("gradient_accumulation_steps", "micro_batch_size"):
        if job.remaining.get(key, 1) % sp_size == 0:
            flag = _flag_for_key(key) or key
            job.set_flag(flag, job.pop_key(key) // sp_size, key, "context_parallel_size")
            return
    job.refuse("context_parallel_size", "Remove it, and give --global_batch_size, which counts no ranks.")


def _convert_plugins_and_trackers(job: ConfigConversion) -> None:
    for plugin in job.remaining.get("plugins", []):
        if plugin.rpartition(".")[2].removesuffix("Plugin") not in _NEEDLESS_PLUGINS:
            job.refuse(f"the plugin {plugin}")
    job.drop_keys("plugins", why="those that only save time or log aren't needed")
    switches = {
        "wandb": job.pop_key("use_wandb", "wandb_project" in job.remaining),
        "tensorboard": job.pop_key("use_tensorboard"),
    }
    if trackers := [name for name, is_on in switches.items() if is_on]:
        job.set_flag("report_to", trackers, "use_wandb", "wandb_project", "use_tensorboard")


def _convert_llama_factory(job: ConfigConversion) -> None:
    stage = job.pop_key("stage", "sft")
    if stage == "dpo" and "pref_loss" in job.remaining:
        job.set_flag("loss_type", job.pop_key("pref_loss"), "pref_loss")
    _convert_objective(job, "stage", {"pt": "sft", "rm": "reward"}.get(stage, stage))
    convert_llama_factory_datasets(job, is_text=stage == "pt")
    _convert_eval_fraction(job, "val_size")
    if stage == "pt":
        job.remaining.setdefault("packing", True)
        job.drop_keys("template", why="plain text takes no template")
    else:
        job.set_flag("overlong", "truncate")
    _convert_initial_adapter(
        job, has_reference=stage in ("dpo", "kto") and job.given.get("pref_loss") not in ("orpo", "simpo")
    )
    if job.pop_key("enable_thinking") is False:
        job.set_flag("chat_template_kwargs", {"enable_thinking": False}, "enable_thinking")
    _convert_chat_template(job, "template", str(job.remaining.get("model_name_or_path", "")))
    if job.pop_key("train_on_prompt"):
        job.set_flag("completion_only", False, "train_on_prompt")
    if job.remaining.get("lora_target") == "all":
        job.remaining["lora_target"] = "all-linear"
    if job.pop_key("freeze_vision_tower") is False:
        job.set_flag("train_vision", True, "freeze_vision_tower")


def _convert_initial_adapter(job: ConfigConversion, *, has_reference: bool) -> None:
    """Check the adapter that the run starts from. Here it is also the reference; there, only if the config says so."""
    adapters = split_comma_list(job.remaining.get("adapter_name_or_path"))
    if len(adapters) > 1:
        job.refuse("several adapters", "Merge all but the last into the base, and name only that one.")
    if job.remaining.get("create_new_adapter") and adapters:
        job.refuse("create_new_adapter", "Merge the adapter, and name the merged model as the base instead.")
    job.drop_keys("create_new_adapter", why="a run goes on with the adapter that it starts from")
    base = job.remaining.get("model_name_or_path", "")
    theirs = [
        job.remaining.get("ref_model", base),
        *split_comma_list(job.remaining.get("ref_model_adapters")),
    ]
    if has_reference and list(map(Path, theirs)) != list(map(Path, [base, *adapters])):
        job.refuse(
            f"the reference {' with '.join(theirs)}",
            "Here it is always the model that the run starts from, with its adapter. To accept that, name those"
            " as ref_model and ref_model_adapters.",
        )
    job.drop_keys(
        "ref_model", "ref_model_adapters", why="the reference is the model that the run starts from"
    )


def _convert_trl(job: ConfigConversion, objective: str | None) -> None:
    """Translate the keys of TRL's command line. Its file doesn't say which command it is for."""
    if job.remaining.get("loss_type") in ("nll", "chunked_nll"):
        job.drop_keys("loss_type", why="it is so already")
    sources = convert_trl_datasets(job)
    _convert_eval_fraction(job, "test_split_size")
    row = next(read_local_rows(Path(sources[0]["path"])), {}) if sources else {}
    objective = objective or _guess_objective(job, row)
    job.remaining.setdefault("learning_rate", _TRL_LEARNING_RATES[objective])
    if objective == "grpo":
        convert_trl_grpo(job)
    else:
        _convert_trl_with_answers(job, objective, row)
    if job.remaining.get("use_peft") and (tensors := job.pop_key("lora_target_parameters")):
        modules = job.pop_key("lora_target_modules")
        names = [modules] if isinstance(modules, str) else modules
        job.set_flag("lora_targets", names + tensors, "lora_target_modules", "lora_target_parameters")


def _convert_trl_with_answers(job: ConfigConversion, objective: str, row: dict[str, object]) -> None:
    """Translate what is particular to the objectives that learn from the data's own answers."""
    _convert_objective(job, "loss_type", objective)
    job.set_flag("overlong", "drop" if objective == "reward" else "truncate")
    if isinstance(row.get("prompt"), str) and isinstance(row.get("completion", row.get("chosen")), str):
        job.set_flag("prompt_template", "raw")
    if objective == "sft":
        _convert_loss_masking(job, set(row))
    elif job.remaining.get("disable_dropout", True):
        job.drop_keys("lora_dropout", why="TRL turns dropout off for preferences")


def _guess_objective(job: ConfigConversion, row: dict[str, object]) -> str:
    """Guess a TRL config's objective from its keys, and from the data's first row if that is at hand."""
    if has_grpo_keys(job):
        job.cautions.append(
            "It was taken for a config of grpo. Those of rloo, which isn't here, look the same."
        )
        return "grpo"
    if has_reward_keys(job, row):
        return "reward"
    if row.keys() >= {"completion", "label"}:
        return "kto"
    if (
        job.remaining.keys() & {"desirable_weight", "undesirable_weight"}
        or job.remaining.get("loss_type") == "kto"
    ):
        return "kto"
    if job.remaining.keys() & {"beta", "loss_type"}:
        return "dpo"
    if "rejected" in row:
        job.cautions.append("It was taken for a config of dpo. For a reward model, add --objective reward.")
        return "dpo"
    if not row:
        job.cautions.append("It was taken for a config of sft. If it isn't, convert it with --objective.")
    return "sft"


def _convert_loss_masking(job: ConfigConversion, columns: set[str]) -> None:
    """Set completion_only. By default TRL learns a conversation whole, and of a prompt and a completion the latter."""
    keys = ("assistant_only_loss", "completion_only_loss")
    assistant_only, completion_only = map(job.pop_key, keys)
    if assistant_only or completion_only is not None:
        job.set_flag("completion_only", bool(assistant_only or completion_only), *keys)
        return
    if not columns:
        job.cautions.append(
            "completion_only: false is what TRL does with messages and text. If the rows have prompt and"
            " completion, it learns only the completion: remove that line."
        )
    job.set_flag("completion_only", {"prompt", "completion"} <= columns, *keys)


def _convert_objective(job: ConfigConversion, key: str, name: str) -> None:
    """Set the objective from `name`, which is an objective or one of dpo's losses."""
    if name in ("ipo", "orpo", "simpo"):
        job.set_flag("loss_type", name, key)
        name = "dpo"
    if name not in ("sft", "dpo", "kto", "reward"):
        job.refuse(
            f"{key} {name}",
            "There are sft, dpo with its losses, kto, reward, and the grpo of Axolotl and TRL.",
        )
    elif name != "sft":
        job.set_flag("objective", name, key)
    if name == "reward":
        convert_reward_keys(job)
    for share in ("pref_ftx", "rpo_alpha"):
        if weight := job.pop_key(share):
            job.set_flag("loss_type", [job.flags.pop("loss_type", "sigmoid"), "sft"], share)
            job.set_flag("loss_weights", [1, weight], share)


def _convert_chat_template(job: ConfigConversion, key: str, model: str) -> None:
    """Translate the name of a chat template that is built into the other trainer."""
    if (name := job.pop_key(key)) is None:
        return
    if same := SAME_TEMPLATES[job.trainer].get(name):
        job.set_flag("chat_template", same, key)
    elif _alphanumeric_only(
        _TEMPLATE_FAMILIES.get(name, name).removesuffix("_nothink")
    ) in _alphanumeric_only(model):
        job.cautions.append(
            f"The model's own chat template stands for {job.trainer}'s {name}, and may differ in its default"
            " system prompt or its spaces. `qlora-dist inspect` shows the text."
        )
    else:
        job.refuse(
            f"{key} {name}", "Give that template's Jinja file as chat_template, or use the model's own."
        )


def _alphanumeric_only(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _convert_eval_fraction(job: ConfigConversion, key: str) -> None:
    """Set eval_fraction, also to 0: by default they hold nothing out, and we would take a source's test split."""
    size = job.pop_key(key, 0)
    if float(size) >= 1:
        job.refuse(f"{key} {size}", "Give a share of the rows, not a count.")
    elif "eval_dataset" not in job.flags:
        job.set_flag("eval_fraction", float(size), key)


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
        idle = [key for key in job.remaining if _flag_for_key(key) in _ADAPTER_FLAGS]
        job.drop_keys(*idle, why="the adapter that the run starts from has its own")
    job.set_flag("quantization", flags["quantization"], *ADAPTER_KIND_KEYS, *QUANTIZATION_KEYS)
    nested = [job.pop_key(key) for key in _DOUBLE_QUANTIZATION_KEYS if key in job.remaining]
    if flags["quantization"] not in ("none", "int8") and not all(nested or [job.trainer != TRL]):
        job.cautions.append("The 4-bit scales are always quantised too, which rounds the base a little more.")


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
    for name in split_comma_list(job.flags.get("lora_targets")):
        if name in ("embed_tokens", "lm_head"):
            job.refuse(f"an adapter on {name}", "Train it whole, by lora_modules_to_save, or leave it out.")
    # These two render a conversation once, so they learn earlier answers as the template rewrites them.
    if job.trainer != LLAMA_FACTORY and "objective" not in job.flags:
        job.set_flag("exact_context", False)
    if "hub_model_id" in job.flags and job.trainer == AXOLOTL:
        job.set_flag("push_to_hub", True, "hub_model_id")


def _convert_key_by_rule(job: ConfigConversion, key: str) -> None:
    rule, value = find_key_rule(key), job.pop_key(key)
    is_switched_off = value is False and rule.advice and not rule.no_op_values
    if value in rule.no_op_values or is_switched_off:
        job.drop_keys(key, why="it is so already")
    elif rule.needless:
        job.drop_keys(key, why=rule.needless)
    elif key in GRPO_FLAGS and job.flags.get("objective") != "grpo":
        job.refuse(key, "Here it is a setting of grpo alone.")
    elif not rule.advice and (flag := _flag_for_key(key)):
        job.set_flag(flag, value, key)
    else:
        job.refuse(key, rule.advice)


def _validate_conversion(job: ConfigConversion) -> None:
    """List as unsupported each value or combination that a run would refuse. The run reads DeepSpeed's file."""
    faults = ErrorCollector()
    flags = {name: value for name, value in job.flags.items() if name != "deepspeed"}
    values = FlagParser("sft", "", list(SETTINGS_SECTIONS.values())).read_mapping(flags, "", faults)
    try:
        build_settings(values, faults)
    except InputError as error:
        for fault in error.faults if isinstance(error, MultipleInputErrors) else [error]:
            job.refuse(fault.cause.removesuffix("."), fault.fix)
