"""LLaMA-Factory's own keys, and its dataset_info.json."""

import json
from pathlib import Path
from typing import Any

from qlora_dist.config.fields import as_names
from qlora_dist.data.rows.shapes import CONVERSATION_COLUMNS
from qlora_dist.interop.convert import common
from qlora_dist.interop.convert.conversion import Conversion

_INDEX = "dataset_info.json"
_COLUMN_FLAGS = {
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


def convert_llama_factory(job: Conversion) -> None:
    stage = job.take("stage", "sft")
    if stage == "dpo" and "pref_loss" in job.left:
        job.set("loss_type", job.take("pref_loss"), "pref_loss")
    common.convert_objective(job, "stage", "sft" if stage == "pt" else stage)
    _convert_data(job, is_text=stage == "pt")
    common.convert_held_out_share(job, "val_size")
    if stage == "pt":
        job.left.setdefault("packing", True)
        job.drop("template", "plain text takes no template")
    elif "template" not in job.left:
        job.cautions.append("No template is named, so the model must have a chat template of its own.")
    if "," in job.left.get("adapter_name_or_path", ""):
        job.refuse("several adapters", "Merge all but the last into the base, and name only that one.")
    if job.take("enable_thinking") is False:
        job.set("chat_template_kwargs", {"enable_thinking": False}, "enable_thinking")
    common.convert_template(job, "template", str(job.left.get("model_name_or_path", "")))
    if job.take("train_on_prompt"):
        job.set("completion_only", False, "train_on_prompt")
    if job.left.get("lora_target") == "all":
        job.left["lora_target"] = "all-linear"
    if job.take("freeze_vision_tower") is False:
        job.set("train_vision", True, "freeze_vision_tower")


def _convert_data(job: Conversion, *, is_text: bool) -> None:
    given, limit = job.take("dataset_dir", "data"), job.take("max_samples")
    lists = {key: as_names(job.take(key)) for key in ("dataset", "eval_dataset") if key in job.left}
    # It starts from the working folder, which for its examples is the top of its clone.
    places = [Path(given), *(it / given for it in job.path.absolute().parents)]
    folder = next((it for it in places if (it / _INDEX).is_file()), None)
    if folder is None:
        job.refuse("dataset_dir", f"There is no {given}/{_INDEX}. Run convert where LLaMA-Factory ran.")
        return
    index = json.loads((folder / _INDEX).read_bytes())
    for key, names in lists.items():
        for name in (it for it in names if it not in index):
            job.refuse(f"{key} {name}", f"{folder / _INDEX} has no such entry.")
        sources = [_source(job, name, dict(index[name]), folder, is_text) for name in names if name in index]
        job.set(key, [it | {"limit": limit} if limit else it for it in sources], key, "max_samples")


def _source(
    job: Conversion, name: str, entry: dict[str, Any], folder: Path, is_text: bool
) -> dict[str, object]:
    hub, file = entry.pop("hf_hub_url", None), entry.pop("file_name", None)
    if not (hub or file):
        job.refuse(f"dataset {name}", "It is neither a file nor on Hugging Face's hub. Download it.")
    source: dict[str, object] = {"path": hub or str(folder / (file or name))}
    source |= {own: entry.pop(key) for key, own in (("subset", "name"), ("split", "split")) if key in entry}
    names = {key: it for key, it in (entry.pop("columns", {}) | entry.pop("tags", {})).items() if it}
    is_alpaca = entry.pop("formatting", "alpaca") == "alpaca"
    if is_text:
        source["dataset_text_field"] = column = names.pop("prompt", "instruction")
        if names.pop("query", None) or column == "instruction":
            job.cautions.append(
                f"Of {name}, only the column {column} is learned, without any input after it."
            )
    else:
        for key, (flag, usual) in _COLUMN_FLAGS.items():
            if (column := names.pop(key, usual)) != usual:
                source[flag] = column
        if is_alpaca:
            source |= {"prompt_template": "chat", "input_separator": "\\n"}
        source["ignore_columns"] = [it for it in _OPTIONAL_COLUMNS if it not in names]
    if job.left.get("default_system") and "system" in names:
        job.refuse(
            f"default_system, as {name} has its own", "Write it into the rows that have none, and remove it."
        )
    elif job.left.get("default_system") and not is_alpaca:
        job.cautions.append(
            f"No conversation of {name} may have a system message, which system_prompt would replace."
        )
    if "query" in names and source.keys() & {"prompt_column", "completion_column"}:
        job.refuse(f"query of {name}", "Call the columns instruction, input and output.")
    for key, column in names.items():
        if column not in _KNOWN_NAMES.get(key, ()):
            job.refuse(f"{key} {column} of {name}", common.REWRITE_DATA)
    for key in sorted(entry.keys() - {"ranking", *_OTHER_HUBS}):
        job.refuse(f"{key} of {name}")
    return source
