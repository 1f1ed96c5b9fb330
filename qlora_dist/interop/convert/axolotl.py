"""Axolotl's own keys."""

import re
from collections.abc import Mapping
from typing import Any

from qlora_dist.config.settings import OWN_NAMES
from qlora_dist.data.rows.shapes import CONVERSATION_COLUMNS
from qlora_dist.interop.convert import common, mapping
from qlora_dist.interop.convert.conversion import Conversion

_CHAT_TYPES = (
    "chat_template",
    "chat_template.default",
    "chat_template.argilla_chat",
    "chat_template.argilla",
    "sharegpt",
)
_FILE_KINDS = ("json", "csv", "parquet", "arrow", "text")
# The values of an entry's keys with which it is read as we read it.
_ALREADY_SO: dict[str, tuple[object, ...]] = {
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
_OWN_FORMAT_KEYS = """
    field_prompt field_system field_chosen field_rejected field_completion field_label
    prompt_format chosen_format rejected_format completion_format
""".split()  # noqa: SIM905
_ROLES = {
    "system": {"system"},
    "user": {"user", "human"},
    "assistant": {"assistant", "gpt"},
    "tool": {"tool"},
}


def convert_axolotl(job: Conversion) -> None:
    common.convert_objective(job, "rl", job.take("rl") or "sft")
    listed = job.left.get("datasets") or ()
    for key, flag in (("datasets", "dataset"), ("test_datasets", "eval_dataset")):
        if entries := job.take(key):
            if not (
                isinstance(entries, list) and all(isinstance(it, dict) and "path" in it for it in entries)
            ):
                raise ValueError(f"{key} must be a list of entries, each with a path")
            job.set(flag, [source for entry in entries for source in _sources(job, entry)], key)
    kinds = {str(it.get("type")).partition(".")[0] for it in listed}
    if (
        "chat_template" in job.flags
        and "chat_template" in kinds
        and job.left.get("chat_template") != job.flags["chat_template"]
    ):
        job.refuse(f"the types {sorted(kinds)} together", "A run has one chat template. Give all one type.")
    common.convert_held_out_share(job, "val_set_size")
    if job.take("train_on_inputs"):
        job.set("completion_only", False, "train_on_inputs")
    _convert_template(job)
    if "adapter" in job.left and "lora_model_dir" not in job.left:
        _convert_targets(job)
    elif "adapter" in job.left:
        job.drop("lora_target_linear", "the adapter that the run starts from has its own")
    job.left |= job.take("bnb_config_kwargs", {})
    if job.left.get("model_quantization_config") == "Mxfp4Config":
        for key in ("model_quantization_config", "model_quantization_config_kwargs"):
            job.drop(key, "a base that ships in MXFP4 is read as it is")
    _convert_schedule(job)
    _convert_plumbing(job)
    if "objective" in job.flags:
        job.drop("sample_packing", "pairs are counted, and packed anyway")


def _sources(job: Conversion, given: Mapping[str, Any]) -> list[dict[str, object]]:
    entry = {key: value for key, value in given.items() if value is not None}
    path, files = entry.pop("path"), entry.pop("data_files", None)
    source: dict[str, object] = {key: entry.pop(key) for key in ("name", "split") if key in entry}
    source |= _preference_format(job, entry) if "objective" in job.flags else _format(job, entry)
    for key in ("chosen", "rejected"):
        if (column := entry.pop(f"field_{key}", key)) != key:
            source[f"{key}_column"] = column
    if all(set(names) <= _ROLES.get(role, set()) for role, names in entry.get("roles", {}).items()):
        entry.pop("roles", None)
    if entry.pop("drop_system_message", False):
        source["drop_system_message"] = True
    if files and path not in _FILE_KINDS:
        source["data_files"] = files
    for key, value in entry.items():
        if value not in _ALREADY_SO.get(key, ()):
            job.refuse(f"{key} {value} of {path}", _ENTRY_ADVICE.get(key, common.REWRITE_DATA))
    paths = ([files] if isinstance(files, str) else files) if files and path in _FILE_KINDS else [path]
    return [{"path": it, **source} for it in paths]


def _format(job: Conversion, entry: dict[str, Any]) -> dict[str, object]:
    kind = entry.pop("type", None)
    if kind is None or kind in _CHAT_TYPES:
        return {}
    unread = {"drop_system_message": True}  # Its Alpaca forms read no system column.
    if kind in ("alpaca", "alpaca:instruct"):
        return {"prompt_template": "alpaca", **unread}
    if isinstance(kind, str) and kind in mapping.ALPACA_STYLES:
        with_input, without = mapping.ALPACA_STYLES[kind]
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


def _preference_format(job: Conversion, entry: dict[str, Any]) -> dict[str, object]:
    kind = entry.get("type")
    if isinstance(kind, dict) or kind in ("user_defined", "user_defined.default"):
        own = {key: entry.pop(key) for key in _OWN_FORMAT_KEYS if key in entry}
        del entry["type"]
        return _own_preference_format(job, own | kind if isinstance(kind, dict) else own)
    template, _, variant = str(kind).partition(".")
    named = entry.pop("field_prompt", None) or entry.pop("field_messages", None)
    source: dict[str, object] = {"prompt_column": named} if named not in (None, *CONVERSATION_COLUMNS) else {}
    if template in ("chatml", "llama3") and (variant or "default") in _PROMPT_COLUMNS:
        # Such a type writes that template's text itself, whatever the config's chat_template is.
        job.set("chat_template", template, "datasets")
        column = named or _PROMPT_COLUMNS[variant or "default"]
        del entry["type"]
        return {"prompt_column": column} if column else {}
    if template == "passthrough":
        del entry["type"]
    return source | _format(job, entry)


def _own_preference_format(job: Conversion, given: dict[str, Any]) -> dict[str, object]:
    """Its formats call the columns prompt, system, chosen and so on, or in older releases by their own names."""
    sides = ("completion",) if job.flags["objective"] == "kto" else ("chosen", "rejected")
    columns = {it: given.get(f"field_{it}") or it for it in ("prompt", "system", "label", *sides)}
    for key in sorted(given.keys() - set(_OWN_FORMAT_KEYS)):
        job.refuse(f"{key} of a type")

    def renamed(role: str, names: Mapping[str, str]) -> str:
        text = given.get(f"{role}_format") or f"{{{role}}}"
        return re.sub(
            r"\{\{|\{([^{}]+)\}", lambda it: f"{{{names[it[1]]}}}" if it[1] in names else it[0], text
        )

    answer = columns[sides[0]]
    answers = [renamed(it, {it: answer, columns[it]: answer}) for it in sides]
    if answers[0] != answers[-1]:
        job.refuse(
            "chosen_format and rejected_format", "Both answers are written alike here. Give them one format."
        )
    template = renamed("prompt", {it: columns[it] for it in ("prompt", "system")}) + answers[0]
    source: dict[str, object] = {"prompt_template": template, "prompt_column": columns["prompt"]}
    source |= {f"{it}_column": columns[it] for it in ("label", *sides) if columns[it] != it}
    if columns["system"] != "system" and f"{{{columns['system']}}}" not in template:
        source["ignore_columns"] = [columns["system"]]
    return source if "{system}" in template else source | {"drop_system_message": True}


def _convert_template(job: Conversion) -> None:
    name = job.left.get("chat_template", "")
    if "chat_template_jinja" in job.left or name.startswith("tokenizer_default"):
        job.drop("chat_template", "it is so already")
    common.convert_template(job, "chat_template", str(job.left.get("base_model", "")))
    roles = {role: it for role, it in job.take("special_tokens", {}).items() if role != "pad_token"}
    if roles:
        job.cautions.append(f"The tokenizer's own special tokens are used. They should be {roles}.")
    else:
        job.drop("special_tokens", "nothing is padded")


def _convert_targets(job: Conversion) -> None:
    keys = ("lora_target_linear", "lora_target_modules", "lora_target_parameters")
    is_all, modules, tensors = map(job.take, keys)
    names = [modules] if isinstance(modules, str) else modules or []
    if is_all:  # It adds the two. A projection is in all-linear already, if the model has it.
        names = ["all-linear", *(it for it in names if not it.endswith("_proj"))]
    if targets := names + (tensors or []):
        job.set("lora_targets", targets, *keys)
    else:
        job.set("lora_targets", mapping.DEFAULTS[mapping.TRL]["lora_target_modules"], *keys)


def _convert_schedule(job: Conversion) -> None:
    if (size := job.take("batch_size")) and "gradient_accumulation_steps" not in job.left:
        job.set("gradient_accumulation_steps", size // job.left["micro_batch_size"], "batch_size")
    if (sharers := job.take("context_parallel_size", 1)) > 1:
        _divide_batch(job, sharers)
    if share := job.take("cosine_min_lr_ratio"):
        job.take("lr_scheduler")
        job.set("lr_scheduler_type", "cosine_with_min_lr", "cosine_min_lr_ratio")
        job.set("lr_scheduler_kwargs", {"min_lr_rate": share}, "cosine_min_lr_ratio")
    for key, flag in (("evals_per_epoch", "eval_steps"), ("saves_per_epoch", "save_steps")):
        times = job.left.get(key, 0) * float(job.left["num_epochs"])
        if job.left.get(key, 0) <= 1 or times <= 1 or flag in job.left:
            job.drop(key, "once an epoch is the default")
        elif flag == "eval_steps" and not (job.flags.get("eval_fraction") or "eval_dataset" in job.flags):
            job.drop(key, "nothing is held out")
        else:
            job.take(key)
            job.set(flag, 1 / times, key)
    if job.left.get("early_stopping_patience"):
        job.set("load_best_model_at_end", True, "early_stopping_patience")


def _divide_batch(job: Conversion, sharers: int) -> None:
    """There, ranks that share a row count as one. Here, every rank counts."""
    for key in ("gradient_accumulation_steps", "micro_batch_size"):
        if job.left.get(key, 1) % sharers == 0:
            job.set(
                OWN_NAMES.get(key) or mapping.RENAMED[key],
                job.take(key) // sharers,
                key,
                "context_parallel_size",
            )
            return
    job.refuse("context_parallel_size", "Remove it, and give --global_batch_size, which counts no ranks.")


def _convert_plumbing(job: Conversion) -> None:
    for plugin in job.left.get("plugins", []):
        if plugin.rpartition(".")[2].removesuffix("Plugin") not in mapping.NEEDLESS_PLUGINS:
            job.refuse(f"the plugin {plugin}")
    job.drop("plugins", "those that only save time or log aren't needed")
    switches = {
        "wandb": job.take("use_wandb", "wandb_project" in job.left),
        "tensorboard": job.take("use_tensorboard"),
    }
    if trackers := [name for name, is_on in switches.items() if is_on]:
        job.set("report_to", trackers, "use_wandb", "wandb_project", "use_tensorboard")
