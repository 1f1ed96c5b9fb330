"""Translates the entries of Axolotl's `datasets` into sources of --dataset, for `convert`."""

import re
from collections.abc import Mapping
from typing import Any

from qlora_dist.data.parse.shapes import CONVERSATION_COLUMNS
from qlora_dist.tools.convert_job import REWRITE_DATA, ConfigConversion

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
_AXOLOTL_DATASET_NO_OPS: dict[str, tuple[object, ...]] = {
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
_AXOLOTL_ROLE_NAMES = {
    "system": {"system"},
    "user": {"user", "human"},
    "assistant": {"assistant", "gpt"},
    "tool": {"tool"},
}


def convert_axolotl_datasets(job: ConfigConversion) -> None:
    """Translate Axolotl's `datasets` and `test_datasets`."""
    listed = job.remaining.get("datasets") or ()
    for key, flag in (("datasets", "dataset"), ("test_datasets", "eval_dataset")):
        if entries := job.pop_key(key):
            if not (
                isinstance(entries, list) and all(isinstance(it, dict) and "path" in it for it in entries)
            ):
                raise ValueError(f"{key} must be a list of entries, each with a path")
            job.set_flag(
                flag, [source for entry in entries for source in _convert_axolotl_dataset(job, entry)], key
            )
    kinds = {str(it.get("type")).partition(".")[0] for it in listed}
    if (
        "chat_template" in job.flags
        and "chat_template" in kinds
        and job.remaining.get("chat_template") != job.flags["chat_template"]
    ):
        job.refuse(f"the types {sorted(kinds)} together", "A run has one chat template. Give all one type.")


def _convert_axolotl_dataset(job: ConfigConversion, given: Mapping[str, Any]) -> list[dict[str, object]]:
    """Translate one entry into a source for each of its files."""
    entry = {key: value for key, value in given.items() if value is not None}
    path, files = entry.pop("path"), entry.pop("data_files", None)
    source: dict[str, object] = {key: entry.pop(key) for key in ("name", "split") if key in entry}
    is_supervised = job.flags.get("objective", "sft") in ("sft", "distill")
    source |= (_convert_axolotl_sft_type if is_supervised else _convert_preference_type)(job, entry)
    for key in ("chosen", "rejected"):
        if (column := entry.pop(f"field_{key}", key)) != key:
            source[f"{key}_column"] = column
    if all(
        set(names) <= _AXOLOTL_ROLE_NAMES.get(role, set()) for role, names in entry.get("roles", {}).items()
    ):
        entry.pop("roles", None)
    if entry.pop("drop_system_message", False):
        source["drop_system_message"] = True
    if column := entry.pop("logprobs_field", None):
        source["ignore_columns"] = [column]
    if files and path not in _FILE_KINDS:
        source["data_files"] = files
    for key, value in entry.items():
        if value not in _AXOLOTL_DATASET_NO_OPS.get(key, ()):
            job.refuse(f"{key} {value} of {path}", _ENTRY_ADVICE.get(key, REWRITE_DATA))
    paths = ([files] if isinstance(files, str) else files) if files and path in _FILE_KINDS else [path]
    return [{"path": it, **source} for it in paths]


def _convert_axolotl_sft_type(job: ConfigConversion, entry: dict[str, Any]) -> dict[str, object]:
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
    return source | _convert_axolotl_sft_type(job, entry)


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
