"""Translates the keys that are particular to Axolotl, and the entries of its `datasets`."""

import re
from collections.abc import Mapping
from typing import Any

from qlora_dist.config.foreign_keys import TRL
from qlora_dist.config.grpo import GRPO_FLAGS
from qlora_dist.data.parse.shapes import CONVERSATION_COLUMNS
from qlora_dist.tools.convert.job import (
    REWRITE_DATA,
    TRAINER_DEFAULTS,
    ConfigConversion,
    convert_chat_template,
    convert_eval_fraction,
    convert_objective,
    convert_prompt_format,
    convert_rank_groups,
)
from qlora_dist.tools.convert.trl import NOT_READ_BY_GRPO, convert_grpo_keys, has_kl_term

_NEEDLESS_PLUGINS = ("CutCrossEntropy", "Liger", "Kernels", "SwanLab", "ExpertParallel")
_LANGUAGE_MODEL_PARTS = {"model.language_model", "lm_head"}
_READ_ONLY_IN_TRL_BLOCK = {*GRPO_FLAGS, "beta", "loss_type"}
_UNCHANGING_DATASET_TYPES = (None, "passthrough", "passthrough.default")

# Axolotl's `alpaca:STYLE`: the text of a row with an input, and of one without.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."
_WITH_INPUT = f"{_TASK}, paired with an input that provides further context. {_REQUEST}"
_WITHOUT_INPUT = f"{_TASK}. {_REQUEST}"
_ALPACA_STYLES = {
    "alpaca:chat": (
        f"SYSTEM: {_WITH_INPUT}\nUSER: {{instruction}}\n{{input}}\nASSISTANT:",
        f"SYSTEM: {_WITHOUT_INPUT}\nUSER: {{instruction}}\nASSISTANT:",
    ),
    "alpaca:chatml": (
        f"<|im_start|>system\n{_WITH_INPUT}<|im_end|>\n"
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        f"<|im_start|>system\n{_WITHOUT_INPUT}<|im_end|>\n"
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "alpaca:phi": (
        f"<|system|>\n{_WITH_INPUT}<|end|>\n<|user|>\n{{instruction}}<|end|>{{input}}<|assistant|>",
        f"<|system|>\n{_WITHOUT_INPUT}<|end|>\n<|user|>\n{{instruction}}<|end|>\n<|assistant|>\n",
    ),
}

_CHAT_TYPES = (
    "chat_template",
    "chat_template.default",
    "chat_template.argilla_chat",
    "chat_template.argilla",
    "sharegpt",
    "axolotl.integrations.kd.chat_template",
)
_FILE_KINDS = ("json", "csv", "parquet", "arrow", "text")
# The values of an entry's keys with which it is read as we read it.
_DATASET_NO_OPS: dict[str, tuple[object, ...]] = {
    "field_messages": CONVERSATION_COLUMNS,
    "message_property_mappings": (
        {"role": "role", "content": "content"},
        {"role": "from", "content": "value"},
    ),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "message_field_training": ("training", "train", "weight"),
    "field_thinking": ("thinking", "reasoning", "reasoning_content"),
    "template_thinking_key": ("thinking", "reasoning", "reasoning_content"),
    "field_tools": ("tools",),
    "roles_to_train": (["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "chat_template": ("tokenizer_default",),
    "ds_type": _FILE_KINDS,
}
_ENTRY_ADVICE = {
    **dict.fromkeys(("train_on_eos", "train_on_eot"), "Each answer's end of turn is learned, and no other."),
    "roles_to_train": "The assistant's turns are learned, or with completion_only: false all turns.",
}
# The prompt's column in each `chatml.` and `llama3.` type for preferences. None if it is found by its name.
_PROMPT_COLUMNS = {
    **dict.fromkeys(("default", "argilla_chat", "prompt_pairs", "ultra")),
    **{"argilla": "instruction", "icr": "input", "intel": "question"},
}
_USER_DEFINED_KEYS = """
    field_prompt field_system field_chosen field_rejected field_completion field_label
    prompt_format chosen_format rejected_format completion_format
""".split()  # noqa: SIM905
_ROLE_NAMES = {
    "system": {"system"},
    "user": {"user", "human"},
    "assistant": {"assistant", "gpt"},
    "tool": {"tool"},
}


def convert_axolotl(job: ConfigConversion) -> None:
    """Translate what only Axolotl's keys say."""
    _convert_objective_and_data(job)
    convert_eval_fraction(job, "val_set_size")
    if job.pop_key("train_on_inputs"):
        job.set_flag("completion_only", False, "train_on_inputs")
    _convert_template(job)
    _convert_trained_weights(job)
    job.lift_block(job.pop_key("bnb_config_kwargs", {}))
    if job.remaining.get("model_quantization_config") == "Mxfp4Config":
        job.drop_keys(
            "model_quantization_config",
            "model_quantization_config_kwargs",
            why="a base that ships in MXFP4 is read as it is",
        )
    _convert_batch(job)
    _convert_schedule(job)
    _convert_plugins_and_trackers(job)
    if "hub_model_id" in job.remaining:
        job.set_flag("push_to_hub", True, "hub_model_id")


def _convert_objective_and_data(job: ConfigConversion) -> None:
    if job.remaining.get("rl") in ("grpo", "gdpo"):
        _convert_grpo(job)
    else:
        convert_objective(job, "rl", job.pop_key("rl") or "sft")
        if job.pop_key("reward_model"):
            convert_objective(job, "reward_model", "reward")
            # Its Bradley-Terry type cuts a pair before any is dropped.
            job.remaining["excess_length_strategy"] = job.given.get("excess_length_strategy", "truncate")
        if job.pop_key("kd_trainer"):
            _convert_distillation(job)
        _convert_datasets(job)
    if "objective" in job.flags:
        job.drop_keys("sample_packing", why="pairs, rows or prompts are counted, and packed anyway")


def _convert_grpo(job: ConfigConversion) -> None:
    """Translate `rl: grpo` with its `trl` and `vllm` blocks and its data sets."""
    job.set_flag("objective", "grpo", "rl")
    is_gdpo = job.pop_key("rl") == "gdpo"
    _lift_trl_block(job)
    if is_gdpo:
        job.remaining.setdefault("multi_objective_aggregation", "normalize_then_sum")
    unread = ("sequence_len", "excess_length_strategy", "max_prompt_length", "train_on_inputs")
    job.drop_keys(*unread, why=NOT_READ_BY_GRPO)
    if "max_completion_length" not in job.remaining:
        job.refuse("a trl block without max_completion_length", "There it means no limit. Give one.")
    if "chat_template_kwargs" in job.remaining:
        job.caution("chat_template_kwargs is obeyed here. Axolotl's GRPO may not have passed it on.")
    if has_kl_term(job) and "use_bias_correction_kl" not in job.remaining:
        job.caution(
            "The KL term has use_bias_correction_kl, as in TRL 1.20. In Axolotl's older TRL it is off by default."
        )
    for entry in (*job.remaining.get("datasets", ()), *job.remaining.get("test_datasets", ())):
        if (kind := entry.pop("type", None)) not in _UNCHANGING_DATASET_TYPES:
            job.refuse(
                f"type {kind} of {entry.get('path')}",
                "No transform is run here. Save the rows that it makes, with a column `prompt`, and name that"
                " file with no type. The rewards get every column.",
            )
    _convert_datasets(job)
    convert_prompt_format(job, "prompt")
    convert_grpo_keys(job, "micro_batch_size")


def _lift_trl_block(job: ConfigConversion) -> None:
    """Put the block's keys beside the others, where TRL's own files have them."""
    for key in sorted(_READ_ONLY_IN_TRL_BLOCK & job.remaining.keys()):
        job.pop_key(key)
        job.refuse(f"{key} outside the trl block", "Axolotl doesn't read it there. Move it, or remove it.")
    job.lift_block(job.pop_key("trl", {}))
    if "beta" in job.remaining:
        job.drop_keys("rl_beta", why="another key overrides it")


def _convert_distillation(job: ConfigConversion) -> None:
    """Translate the KD plugin as far as it goes: it has a teacher's likeliest tokens, and not the teacher."""
    job.set_flag("objective", "distill", "kd_trainer")
    job.set_flag("lmbda", 0, "kd_trainer")
    job.set_flag("beta", job.pop_key("kd_beta", 0), "kd_beta")
    job.set_flag("temperature", job.pop_key("kd_temperature", 1), "kd_temperature")
    job.refuse(
        "kd_trainer",
        "It learns top-k log-probabilities from the data or a server, and names no teacher. Give the model that"
        " they came from as --teacher_model, whose whole distribution is then learned.",
    )


def _convert_template(job: ConfigConversion) -> None:
    name = job.remaining.get("chat_template", "")
    if "chat_template_jinja" in job.remaining or name.startswith("tokenizer_default"):
        job.drop_keys("chat_template", why="it is so already")
    convert_chat_template(job, "chat_template", str(job.remaining.get("base_model", "")))
    roles = {role: it for role, it in job.pop_key("special_tokens", {}).items() if role != "pad_token"}
    if roles:
        job.caution(f"The tokenizer's own special tokens are used. They should be {roles}.")
    else:
        job.drop_keys("special_tokens", why="nothing is padded")


def _convert_trained_weights(job: ConfigConversion) -> None:
    """Translate which weights are trained. Here the vision and audio towers are frozen unless asked for."""
    has_adapter = "adapter" in job.remaining
    trains_towers = job.remaining.get("lora_target_linear") or not has_adapter
    if has_adapter and "lora_model_dir" in job.remaining:
        job.drop_keys("lora_target_linear", why="the adapter that the run starts from has its own")
    elif has_adapter:
        _convert_lora_targets(job)
    parts = {it.strip("^.*") for it in job.remaining.get("unfrozen_parameters", ())}
    if parts - {"embed_tokens"} == _LANGUAGE_MODEL_PARTS:
        job.drop_keys("unfrozen_parameters", why="only the language model is trained anyway")
        if has_adapter:
            job.caution(
                "unfrozen_parameters is taken to freeze only the vision tower. Axolotl matches it against the names"
                " that peft gives, so there it may also freeze the adapter or train the LM head."
            )
    elif trains_towers and "processor_type" in job.remaining and not job.remaining.get("freeze_mm_modules"):
        job.caution(
            "There the vision and audio towers are trained too. Here they are frozen; with an adapter,"
            " train_vision: true adapts the vision tower."
        )
    if not has_adapter and job.remaining.get("model_config") == {"output_router_logits": True}:
        job.drop_keys("model_config", why="trained routers get the model's load-balancing loss")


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


def _convert_batch(job: ConfigConversion) -> None:
    if (size := job.pop_key("batch_size")) and "gradient_accumulation_steps" not in job.remaining:
        job.lift_block({"gradient_accumulation_steps": size // job.remaining["micro_batch_size"]})
    block_size = job.pop_key("context_parallel", {}).get("size")  # Its other keys choose the algorithm.
    if size := block_size or job.pop_key("sequence_parallel_degree"):
        job.lift_block({"context_parallel_size": size})
    groups, counts = ("context_parallel_size", "tensor_parallel_size"), ("dp_shard_size", "dp_replicate_size")
    convert_rank_groups(job, "micro_batch_size", groups, counts)


def _convert_schedule(job: ConfigConversion) -> None:
    if job.remaining["lr_scheduler"] != "cosine":
        job.drop_keys("cosine_min_lr_ratio", why="the schedule is no cosine")
    elif share := job.pop_key("cosine_min_lr_ratio"):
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


def _convert_plugins_and_trackers(job: ConfigConversion) -> None:
    built_in = (*_NEEDLESS_PLUGINS, *["KD"] * ("kd_trainer" in job.given))
    for plugin in job.remaining.get("plugins", []):
        if plugin.rpartition(".")[2].removesuffix("Plugin") not in built_in:
            job.refuse(f"the plugin {plugin}")
    job.drop_keys("plugins", why="their work is built in, or only saves time or logs")
    switches = {
        "wandb": job.pop_key("use_wandb", "wandb_project" in job.remaining),
        "tensorboard": job.pop_key("use_tensorboard"),
    }
    if trackers := [name for name, is_on in switches.items() if is_on]:
        job.set_flag("report_to", trackers, "use_wandb", "wandb_project", "use_tensorboard")


def _convert_datasets(job: ConfigConversion) -> None:
    """Translate Axolotl's `datasets` and `test_datasets`."""
    listed = job.remaining.get("datasets") or ()
    for key, flag in (("datasets", "dataset"), ("test_datasets", "eval_dataset")):
        if entries := job.pop_key(key):
            if not (
                isinstance(entries, list) and all(isinstance(it, dict) and "path" in it for it in entries)
            ):
                raise ValueError(f"{key} must be a list of entries, each with a path")
            job.set_flag(flag, [source for entry in entries for source in _convert_dataset(job, entry)], key)
    kinds = {str(it.get("type")).partition(".")[0] for it in listed}
    if (
        "chat_template" in job.flags
        and "chat_template" in kinds
        and job.remaining.get("chat_template") != job.flags["chat_template"]
    ):
        job.refuse(f"the types {sorted(kinds)} together", "A run has one chat template. Give all one type.")


def _convert_dataset(job: ConfigConversion, given: Mapping[str, Any]) -> list[dict[str, object]]:
    """Translate one entry into a source for each of its files."""
    entry = {key: value for key, value in given.items() if value is not None}
    path, files = entry.pop("path"), entry.pop("data_files", None)
    source: dict[str, object] = {key: entry.pop(key) for key in ("name", "split") if key in entry}
    is_supervised = job.flags.get("objective", "sft") in ("sft", "distill")
    source |= (_convert_sft_type if is_supervised else _convert_preference_type)(job, entry)
    for key in ("chosen", "rejected"):
        if (column := entry.pop(f"field_{key}", key)) != key:
            source[f"{key}_column"] = column
    if all(set(names) <= _ROLE_NAMES.get(role, set()) for role, names in entry.get("roles", {}).items()):
        entry.pop("roles", None)
    if entry.pop("drop_system_message", False):
        source["drop_system_message"] = True
    if column := entry.pop("logprobs_field", None):
        source["ignore_columns"] = [column]
    if files and path not in _FILE_KINDS:
        source["data_files"] = files
    for key, value in entry.items():
        if value not in _DATASET_NO_OPS.get(key, ()):
            job.refuse(f"{key} {value} of {path}", _ENTRY_ADVICE.get(key, REWRITE_DATA))
    paths = ([files] if isinstance(files, str) else files) if files and path in _FILE_KINDS else [path]
    return [{"path": it, **source} for it in paths]


def _convert_sft_type(job: ConfigConversion, entry: dict[str, Any]) -> dict[str, object]:
    """Translate an entry's `type` into the flags that give the same prompt format."""
    kind = entry.pop("type", None)
    if kind is None or kind in _CHAT_TYPES:
        return {}
    unread = {"drop_system_message": True}  # Its Alpaca forms read no system column.
    if kind in ("alpaca", "alpaca:instruct"):
        return {"prompt_template": "alpaca", **unread}
    if isinstance(kind, str) and kind in _ALPACA_STYLES:
        with_input, without = _ALPACA_STYLES[kind]
        return {"prompt_template": with_input, "no_input_template": without, **unread}
    if kind == "completion":
        return {"dataset_text_field": entry.pop("field", "text"), "overlong": "split"}
    if isinstance(kind, dict) and not any(kind.get(it) for it in ("system_prompt", "field_system")):
        instruction, extra = kind.get("field_instruction", "instruction"), kind.get("field_input")
        bare = kind.get("no_input_format")
        if text := kind.get("format") if extra else bare:
            texts = {"prompt_template": text, "no_input_template": bare if bare != text else None}
            return {
                **{
                    flag: it.replace("{instruction}", f"{{{instruction}}}").replace("{input}", f"{{{extra}}}")
                    for flag, it in texts.items()
                    if it
                },
                "prompt_column": instruction,
                "completion_column": kind.get("field_output", "output"),
            }
    job.refuse(
        f"type {kind}",
        "Write its wording, with any system prompt, as the source's prompt_template and no_input_template.",
    )
    return {}


def _convert_preference_type(job: ConfigConversion, entry: dict[str, Any]) -> dict[str, object]:
    """Translate the `type` of an entry of preference data."""
    kind = entry.get("type")
    if isinstance(kind, dict) or kind in ("user_defined", "user_defined.default"):
        own = {key: entry.pop(key) for key in _USER_DEFINED_KEYS if key in entry}
        del entry["type"]
        return _convert_user_defined_type(job, own | kind if isinstance(kind, dict) else own)
    template, _, variant = str(kind).partition(".")
    named = entry.pop("field_prompt", None) or entry.pop("field_messages", None)
    source: dict[str, object] = {"prompt_column": named} if named not in (None, *CONVERSATION_COLUMNS) else {}
    if template in ("chatml", "llama3") and (variant or "default") in _PROMPT_COLUMNS:
        # Such a type writes that template's text itself, whatever the config's chat_template is.
        job.set_flag("chat_template", template, "datasets")
        column = named or _PROMPT_COLUMNS[variant or "default"]
        del entry["type"]
        return {"prompt_column": column} if column else {}
    if kind == "bradley_terry.chat_template":
        del entry["type"]
        return {"prompt_column": "input", "prompt_template": "chat"}
    if template == "passthrough":
        del entry["type"]
    return source | _convert_sft_type(job, entry)


def _convert_user_defined_type(job: ConfigConversion, given: dict[str, Any]) -> dict[str, object]:
    """Translate a preference type that has its own columns and formats.

    The formats call the columns prompt, system, chosen and so on, or in older releases by their own names.
    """
    sides = ("completion",) if job.flags["objective"] == "kto" else ("chosen", "rejected")
    columns = {it: given.get(f"field_{it}") or it for it in ("prompt", "system", "label", *sides)}
    for key in sorted(given.keys() - set(_USER_DEFINED_KEYS)):
        job.refuse(f"{key} of a type")

    def format_with_columns(role: str, names: Mapping[str, str]) -> str:
        text = given.get(f"{role}_format") or f"{{{role}}}"
        return re.sub(
            r"\{\{|\{([^{}]+)\}", lambda it: f"{{{names[it[1]]}}}" if it[1] in names else it[0], text
        )

    answer = columns[sides[0]]
    answers = [format_with_columns(it, {it: answer, columns[it]: answer}) for it in sides]
    if answers[0] != answers[-1]:
        job.refuse(
            "chosen_format and rejected_format", "Both answers are written alike here. Give them one format."
        )
    template = format_with_columns("prompt", {it: columns[it] for it in ("prompt", "system")}) + answers[0]
    source: dict[str, object] = {"prompt_template": template, "prompt_column": columns["prompt"]}
    source |= {f"{it}_column": columns[it] for it in ("label", *sides) if columns[it] != it}
    if columns["system"] != "system" and f"{{{columns['system']}}}" not in template:
        source["ignore_columns"] = [columns["system"]]
    return source if "{system}" in template else source | {"drop_system_message": True}
