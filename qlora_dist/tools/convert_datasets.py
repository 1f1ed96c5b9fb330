"""Translates the data set entries of Axolotl, LLaMA-Factory and TRL into sources of --dataset, for `convert`."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qlora_dist.config.flags import (
    DuplicateKeyError,
    load_json,
    split_comma_list,
)
from qlora_dist.config.foreign_keys import (
    ConfigConversion,
)
from qlora_dist.data.parse.messages import is_message
from qlora_dist.data.parse.shapes import CONVERSATION_COLUMNS
from qlora_dist.data.read.files import file_format, read_rows
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.errors import InputError

_REWRITE_DATA = "Rewrite the data in one of the shapes of docs/data.md."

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

_DATASET_INFO_FILE = "dataset_info.json"
_DATASET_INFO_COLUMN_FLAGS = {
    "prompt": ("prompt_column", "instruction"),
    "response": ("completion_column", "output"),
    "chosen": ("chosen_column", "chosen"),
    "rejected": ("rejected_column", "rejected"),
    "kto_tag": ("label_column", "kto_tag"),
}
# The names under which we find a column or a tag by ourselves.
_KNOWN_NAMES = {
    "messages": CONVERSATION_COLUMNS,
    "query": ("input",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "images": ("images", "image"),
    "role_tag": ("role", "from"),
    "content_tag": ("content", "value"),
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "system_tag": ("system",),
    "observation_tag": ("observation", "tool"),
    "function_tag": ("function_call",),
}
# It reads these only if the index names them.
_OPTIONAL_COLUMNS = ("system", "history", "tools")
_OTHER_HUBS = ("ms_hub_url", "om_hub_url")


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
    source |= (
        _convert_preference_type(job, entry)
        if "objective" in job.flags
        else _convert_axolotl_sft_type(job, entry)
    )
    for key in ("chosen", "rejected"):
        if (column := entry.pop(f"field_{key}", key)) != key:
            source[f"{key}_column"] = column
    if all(
        set(names) <= _AXOLOTL_ROLE_NAMES.get(role, set()) for role, names in entry.get("roles", {}).items()
    ):
        entry.pop("roles", None)
    if entry.pop("drop_system_message", False):
        source["drop_system_message"] = True
    if files and path not in _FILE_KINDS:
        source["data_files"] = files
    for key, value in entry.items():
        if value not in _AXOLOTL_DATASET_NO_OPS.get(key, ()):
            job.refuse(f"{key} {value} of {path}", _ENTRY_ADVICE.get(key, _REWRITE_DATA))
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


def convert_llama_factory_datasets(job: ConfigConversion, *, is_text: bool) -> None:
    """Translate LLaMA-Factory's `dataset` and `eval_dataset`, which name entries of its dataset_info.json."""
    given, limit = job.pop_key("dataset_dir", "data"), job.pop_key("max_samples")
    lists = {
        key: split_comma_list(job.pop_key(key)) for key in ("dataset", "eval_dataset") if key in job.remaining
    }
    # It starts from the working folder, which for its examples is the top of its clone.
    places = [Path(given), *(it / given for it in job.path.absolute().parents)]
    folder = next((it for it in places if (it / _DATASET_INFO_FILE).is_file()), None)
    if folder is None:
        job.refuse(
            "dataset_dir", f"There is no {given}/{_DATASET_INFO_FILE}. Run convert where LLaMA-Factory ran."
        )
        return
    try:
        index = load_json((folder / _DATASET_INFO_FILE).read_bytes())
    except DuplicateKeyError as twice:
        job.refuse(str(folder / _DATASET_INFO_FILE), f"In it, {twice}. Keep the one that you mean.")
        return
    media = job.pop_key("media_dir", str(folder))
    for key, names in lists.items():
        for name in (it for it in names if it not in index):
            job.refuse(f"{key} {name}", f"{folder / _DATASET_INFO_FILE} has no such entry.")
        sources = [
            _convert_dataset_info_entry(job, it, dict(index[it]), folder, media, is_text)
            for it in names
            if it in index
        ]
        job.set_flag(key, [it | {"limit": limit} if limit else it for it in sources], key, "max_samples")


def _convert_dataset_info_entry(
    job: ConfigConversion, name: str, entry: dict[str, Any], folder: Path, media: str, is_text: bool
) -> dict[str, object]:
    hub, file = entry.pop("hf_hub_url", None), entry.pop("file_name", None)
    if not (hub or file):
        job.refuse(f"dataset {name}", "It is neither a file nor on Hugging Face's hub. Download it.")
    source: dict[str, object] = {"path": hub or str(folder / (file or name))}
    source |= {own: entry.pop(key) for key, own in (("subset", "name"), ("split", "split")) if key in entry}
    names = {key: it for key, it in (entry.pop("columns", {}) | entry.pop("tags", {})).items() if it}
    is_alpaca = entry.pop("formatting", "alpaca") == "alpaca"
    if "images" in names and not hub:
        source["image_folder"] = media
    if is_text:
        source["dataset_text_field"] = names.pop("prompt", "instruction")
        if column := names.pop("query", None):
            job.refuse(f"query of {name}", f"Put the text of {column} at the end of the prompt's column.")
    else:
        for key, (flag, usual) in _DATASET_INFO_COLUMN_FLAGS.items():
            if (column := names.pop(key, usual)) != usual:
                source[flag] = column
        if is_alpaca:
            source |= {"prompt_template": "chat", "input_separator": "\\n"}
        source["ignore_columns"] = [it for it in _OPTIONAL_COLUMNS if it not in names]
    if job.remaining.get("default_system") and "system" in names:
        job.refuse(
            f"default_system, as {name} has its own", "Write it into the rows that have none, and remove it."
        )
    elif (
        job.remaining.get("default_system")
        and not is_alpaca
        and _may_have_system_prompt(Path(str(source["path"])))
    ):
        job.refuse(
            f"default_system, as {name} may have its own",
            "Write it into the rows that have none, and remove it. If none has one, give it as system_prompt.",
        )
    if "query" in names and source.keys() & {"prompt_column", "completion_column"}:
        job.refuse(f"query of {name}", "Call the columns instruction, input and output.")
    for key, column in names.items():
        if column not in _KNOWN_NAMES.get(key, ()):
            job.refuse(f"{key} {column} of {name}", _REWRITE_DATA)
    for key in sorted(entry.keys() - {"ranking", *_OTHER_HUBS}):
        job.refuse(f"{key} of {name}")
    return source


def _may_have_system_prompt(path: Path) -> bool:
    """Whether a row starts with a system message. True also of data that is not at hand."""
    has_rows = False
    for row in read_local_rows(path):
        has_rows = True
        openings = (
            cell[0] for cell in row.values() if isinstance(cell, list) and cell and is_message(cell[0])
        )
        if any("system" in (it.get("role"), it.get("from")) for it in openings):
            return True
    return not has_rows


def convert_trl_datasets(job: ConfigConversion) -> list[dict[str, str]]:
    """Translate TRL's data set keys, and return the sources of the training data."""
    keys = ("datasets", "dataset_name", "dataset_config", "dataset_train_split")
    mixture, path, name, split = map(job.pop_key, keys)
    sources = []
    for given in mixture or [{"path": path, "name": name, "split": split}] * bool(path):
        entry = {key: value for key, value in given.items() if value is not None}
        if isinstance(entry.get("data_files"), str) and entry.get("path") in ("json", "csv", "parquet"):
            entry["path"] = entry.pop("data_files")
        sources.append({key: entry.pop(key) for key in ("path", "name", "split") if key in entry})
        for key in entry:
            job.refuse(f"{key} of {given.get('path')}")
    if sources:
        job.set_flag("dataset", sources, *keys)
    test_split = job.pop_key("dataset_test_split", "test")
    if (
        job.remaining.get("eval_strategy") not in (None, "no", False)
        and "test_split_size" not in job.remaining
    ):
        job.set_flag(
            "eval_dataset",
            [it | {"split": test_split} for it in sources],
            "eval_strategy",
            "dataset_test_split",
        )
    return sources


def read_local_rows(path: Path) -> Iterator[dict[str, object]]:
    """Yields the rows of a file that is at hand, or of the first training file in a folder; else none."""
    for file in [path] if path.is_file() else sorted(path.glob("**/train*.*"))[:1]:
        if file_format(file):
            with contextlib.suppress(InputError):
                rows = read_rows(file, ReadOptions(None, "document", lambda _: True))
                yield from (row.values for row in rows if isinstance(row.values, dict))
