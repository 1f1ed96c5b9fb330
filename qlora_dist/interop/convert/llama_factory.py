"""LLaMA-Factory's own keys, and its dataset_info.json."""

from pathlib import Path
from typing import Any

from qlora_dist.config.fields import as_names
from qlora_dist.config.parsing.documents import KeyTwice, load_json
from qlora_dist.data.rows.messages import is_message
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
    else:
        job.set("overlong", "truncate")
    _convert_start(
        job, has_reference=stage in ("dpo", "kto") and job.given.get("pref_loss") not in ("orpo", "simpo")
    )
    if job.take("enable_thinking") is False:
        job.set("chat_template_kwargs", {"enable_thinking": False}, "enable_thinking")
    common.convert_template(job, "template", str(job.left.get("model_name_or_path", "")))
    if job.take("train_on_prompt"):
        job.set("completion_only", False, "train_on_prompt")
    if job.left.get("lora_target") == "all":
        job.left["lora_target"] = "all-linear"
    if job.take("freeze_vision_tower") is False:
        job.set("train_vision", True, "freeze_vision_tower")


def _convert_start(job: Conversion, *, has_reference: bool) -> None:
    """The adapter that the run starts from. Here that is also the reference; there, only if the config says so."""
    adapters = as_names(job.left.get("adapter_name_or_path"))
    if len(adapters) > 1:
        job.refuse("several adapters", "Merge all but the last into the base, and name only that one.")
    if job.left.get("create_new_adapter") and adapters:
        job.refuse("create_new_adapter", "Merge the adapter, and name the merged model as the base instead.")
    job.drop("create_new_adapter", "a run goes on with the adapter that it starts from")
    base = job.left.get("model_name_or_path", "")
    theirs = [job.left.get("ref_model", base), *as_names(job.left.get("ref_model_adapters"))]
    if has_reference and list(map(Path, theirs)) != list(map(Path, [base, *adapters])):
        job.refuse(
            f"the reference {' with '.join(theirs)}",
            "Here it is always the model that the run starts from, with its adapter. To accept that, name those"
            " as ref_model and ref_model_adapters.",
        )
    for key in ("ref_model", "ref_model_adapters"):
        job.drop(key, "the reference is the model that the run starts from")


def _may_have_system(path: Path) -> bool:
    """True also of data that is not at hand."""
    has_rows = False
    for row in common.local_rows(path):
        has_rows = True
        openings = (
            cell[0] for cell in row.values() if isinstance(cell, list) and cell and is_message(cell[0])
        )
        if any("system" in (it.get("role"), it.get("from")) for it in openings):
            return True
    return not has_rows


def _convert_data(job: Conversion, *, is_text: bool) -> None:
    given, limit = job.take("dataset_dir", "data"), job.take("max_samples")
    lists = {key: as_names(job.take(key)) for key in ("dataset", "eval_dataset") if key in job.left}
    # It starts from the working folder, which for its examples is the top of its clone.
    places = [Path(given), *(it / given for it in job.path.absolute().parents)]
    folder = next((it for it in places if (it / _INDEX).is_file()), None)
    if folder is None:
        job.refuse("dataset_dir", f"There is no {given}/{_INDEX}. Run convert where LLaMA-Factory ran.")
        return
    try:
        index = load_json((folder / _INDEX).read_bytes())
    except KeyTwice as twice:
        job.refuse(str(folder / _INDEX), f"In it, {twice}. Keep the one that you mean.")
        return
    media = job.take("media_dir", str(folder))
    for key, names in lists.items():
        for name in (it for it in names if it not in index):
            job.refuse(f"{key} {name}", f"{folder / _INDEX} has no such entry.")
        sources = [_source(job, it, dict(index[it]), folder, media, is_text) for it in names if it in index]
        job.set(key, [it | {"limit": limit} if limit else it for it in sources], key, "max_samples")


def _source(
    job: Conversion, name: str, entry: dict[str, Any], folder: Path, media: str, is_text: bool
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
    elif job.left.get("default_system") and not is_alpaca and _may_have_system(Path(str(source["path"]))):
        job.refuse(
            f"default_system, as {name} may have its own",
            "Write it into the rows that have none, and remove it. If none has one, give it as system_prompt.",
        )
    if "query" in names and source.keys() & {"prompt_column", "completion_column"}:
        job.refuse(f"query of {name}", "Call the columns instruction, input and output.")
    for key, column in names.items():
        if column not in _KNOWN_NAMES.get(key, ()):
            job.refuse(f"{key} {column} of {name}", common.REWRITE_DATA)
    for key in sorted(entry.keys() - {"ranking", *_OTHER_HUBS}):
        job.refuse(f"{key} of {name}")
    return source
