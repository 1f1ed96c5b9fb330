"""Translates the keys and data set indexes of LLaMA-Factory and of its v1 trainer."""

from pathlib import Path
from typing import Any

from qlora_dist.config.flags import DuplicateKeyError, load_json, load_yaml, split_comma_list
from qlora_dist.config.foreign_keys import LAYOUT_IS_CHOSEN_HERE
from qlora_dist.data.parse.messages import is_message
from qlora_dist.data.parse.shapes import CONVERSATION_COLUMNS
from qlora_dist.errors import InputError
from qlora_dist.tools.convert.job import (
    REWRITE_DATA,
    ConfigConversion,
    convert_chat_template,
    convert_eval_fraction,
    convert_objective,
    convert_rank_groups,
    read_first_row,
    read_local_rows,
)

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

# A key of a config that trains nothing, and our command for its job.
_OTHER_COMMANDS = {"export_dir": "merge", "do_predict": "evaluate", "infer_backend": "chat"}
_MEGATRON_GROUP_KEYS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
_V1_LORA_DEFAULTS = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05, "target_modules": "all"}
_V1_CONVERTER_FLAGS: dict[str | None, dict[str, object]] = {
    "alpaca": {"prompt_template": "chat", "input_separator": "", "ignore_columns": "history,tools"},
    "sharegpt": {"ignore_columns": "system"},
    "pair": {},
    None: {},
}


def convert_llama_factory(job: ConfigConversion) -> None:
    """Translate what only LLaMA-Factory's keys say."""
    if "dataset" not in job.given and (key := next(filter(job.given.get, _OTHER_COMMANDS), None)):
        raise InputError(f"{job.path} trains nothing.", f"Run `qlora-dist {_OTHER_COMMANDS[key]}` instead.")
    stage = job.pop_key("stage", "sft")
    _convert_stage(job, "stage", {"pt": "sft", "rm": "reward"}.get(stage, stage))
    _convert_datasets(job, is_text=stage == "pt")
    convert_eval_fraction(job, "val_size")
    if stage == "pt":
        job.remaining.setdefault("packing", True)
        job.drop_keys("template", why="plain text takes no template")
    else:
        job.set_flag("overlong", "truncate")
    if job.remaining.get("packing") and not job.remaining.get("neat_packing"):
        job.caution("There packed rows attend to each other. Here each sees only itself.")
    _convert_initial_adapter(
        job, has_reference=stage in ("dpo", "kto") and job.given.get("pref_loss") not in ("orpo", "simpo")
    )
    if job.pop_key("enable_thinking") is False:
        job.set_flag("chat_template_kwargs", {"enable_thinking": False}, "enable_thinking")
    convert_chat_template(job, "template", str(job.remaining.get("model_name_or_path", "")))
    if job.pop_key("train_on_prompt"):
        job.set_flag("completion_only", False, "train_on_prompt")
    if job.remaining.get("lora_target") == "all":
        job.remaining["lora_target"] = "all-linear"
    if job.pop_key("freeze_vision_tower") is False:
        job.set_flag("train_vision", True, "freeze_vision_tower")
        job.pop_key("freeze_multi_modal_projector")
        job.caution("train_vision also adapts the projector, which their `lora_target: all` leaves out.")
    if not job.given.keys().isdisjoint(_MEGATRON_GROUP_KEYS):
        _convert_megatron(job)


def _convert_stage(job: ConfigConversion, key: str, objective: str) -> None:
    if objective == "dpo" and "pref_loss" in job.remaining:
        job.set_flag("loss_type", job.pop_key("pref_loss"), "pref_loss")
    if objective == "reward":
        job.caution(
            f"The result is a sequence classifier, for grpo and transformers. {job.trainer}'s PPO loads only its"
            " own value head."
        )
    convert_objective(job, key, objective)


def _convert_megatron(job: ConfigConversion) -> None:
    job.drop_keys("sequence_parallel", why=LAYOUT_IS_CHOSEN_HERE)
    convert_rank_groups(job, "per_device_train_batch_size", _MEGATRON_GROUP_KEYS)
    job.caution(
        "Megatron has its own model code. It may weigh micro-batches and the routers' loss otherwise, and its LoRA"
        " has one adapter for projections that it fuses. Megatron Bridge also divides the update by"
        " expert_model_parallel_size."
    )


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


def _find_working_folder(job: ConfigConversion, file: Path) -> Path | None:
    """The folder from which `file` is found. For their examples that is the top of their clone."""
    return next((it for it in (Path(), *job.path.absolute().parents) if (it / file).is_file()), None)


def _convert_datasets(job: ConfigConversion, *, is_text: bool) -> None:
    """Translate LLaMA-Factory's `dataset` and `eval_dataset`, which name entries of its dataset_info.json."""
    given, limit = job.pop_key("dataset_dir", "data"), job.pop_key("max_samples")
    lists = {
        key: split_comma_list(job.pop_key(key)) for key in ("dataset", "eval_dataset") if key in job.remaining
    }
    if (top := _find_working_folder(job, Path(given, _DATASET_INFO_FILE))) is None:
        job.refuse(
            "dataset_dir",
            f"There is no {given}/{_DATASET_INFO_FILE}. Run convert where LLaMA-Factory ran; a REMOTE folder must"
            " be downloaded.",
        )
        return
    folder = top / given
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
            job.refuse(f"{key} {column} of {name}", REWRITE_DATA)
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


def convert_llama_factory_v1(job: ConfigConversion, objective: str | None) -> None:
    """Translate the keys of the v1 trainer. Its file doesn't say which command it is for."""
    has_pairs = _convert_v1_datasets(job)
    _convert_stage(job, "train_dataset", objective or ("dpo" if has_pairs else "sft"))
    _lift_v1_plugins(job)
    if "objective" in job.flags and job.remaining.get("lora_dropout"):
        job.caution("There the adapter trains with its dropout. Here only sft has any.")
    job.set_flag("eval_fraction", 0)
    job.set_flag("overlong", "truncate")
    job.drop_keys("sample_backend", "max_new_tokens", why="only its chat reads it")
    convert_rank_groups(job, "micro_batch_size", ["cp_size"], ["dp_size"])
    if (strategy := job.pop_key("batching_strategy", "normal")).startswith("dynamic"):
        job.set_flag("packing", True, "batching_strategy")
        job.caution(f"packing stands for {strategy}: as many tokens at most, but other rows in each update.")
    else:
        job.drop_keys("batching_strategy", why="nothing is padded")
    job.caution(
        "There each answer of a conversation counts as a row, weight decay also takes the norms, and an answer"
        " with no reasoning gets enable_thinking: false. For a model that thinks, add that to chat_template_kwargs."
    )


def _lift_v1_plugins(job: ConfigConversion) -> None:
    """Put what the blocks of its plugins say beside the other keys, by the names of the first trainer."""
    if peft := job.pop_key("peft_config"):
        kind = peft.pop("name")
        job.remaining |= _V1_LORA_DEFAULTS if kind == "lora" else {}
        job.lift_block({"finetuning_type": kind, **peft})
        if job.remaining.get("target_modules") == "all":
            job.remaining["target_modules"] = "all-linear"
    if quant := job.pop_key("quant_config"):
        bits = quant.pop("quantization_bit", None) or (4 if quant["name"] == "bnb" else None)
        dtype = {"bnb_4bit_compute_dtype": quant.pop("compute_dtype", None)}
        method = quant.pop("name").replace("auto", "bnb")
        job.lift_block({"quantization_method": method, "quantization_bit": bits, **dtype, **quant})
    layout = job.remaining.get("dist_config", {})
    job.drop_keys("dist_config", why=LAYOUT_IS_CHOSEN_HERE)
    names = {"config_file": "deepspeed", "offload_params": "offload", "dcp_path": "dcp_path"}
    job.lift_block({own: layout.get(key) for key, own in names.items()})


def _convert_v1_datasets(job: ConfigConversion) -> bool:
    """Translate `train_dataset`, which is data or a YAML index of data. Returns whether the rows are pairs."""
    given = job.pop_key("train_dataset")
    top = _find_working_folder(job, Path(given))
    if not given.endswith(".yaml"):
        index = {given: {"path": given, "source": "local" if top else "hf_hub"}}
    elif top:
        index = load_yaml((top / given).read_bytes())
    else:
        job.refuse(
            "train_dataset", f"There is no {given}. Download it, or run convert where {job.trainer} ran."
        )
        return False
    has_pairs = any(it.get("converter") == "pair" for it in index.values())
    sources = [_convert_v1_entry(job, name, dict(entry), top or Path()) for name, entry in index.items()]
    job.set_flag("dataset", sources, "train_dataset")
    return has_pairs or any("chosen_column" in it for it in sources)


def _convert_v1_entry(
    job: ConfigConversion, name: str, entry: dict[str, Any], top: Path
) -> dict[str, object]:
    path = entry.pop("path")
    source: dict[str, object] = {
        "path": path if entry.pop("source", "hf_hub") == "hf_hub" else str(top / path)
    }
    if entry.get("converter") in _V1_CONVERTER_FLAGS:
        source |= _V1_CONVERTER_FLAGS[entry.pop("converter", None)]
    row = read_first_row(source["path"])
    if "chosen_messages" in row:
        source |= {"chosen_column": "chosen_messages", "rejected_column": "rejected_messages"}
    if kind := _first_media_part(row):
        job.refuse(f"the {kind} parts of {name}", REWRITE_DATA)
    if "images" in row:
        source["image_folder"] = str(top)
    if entry.keys() & {"size", "weight"}:
        job.caution(
            f"There the size and weight of {name} draw rows at random, with repeats. Here limit takes the first"
            " rows, and never more than there are."
        )
    names = {"split": "split", "size": "limit", "weight": "weight"}
    source |= {own: entry.pop(key) for key, own in names.items() if key in entry}
    for key in filter(entry.get, entry):
        job.refuse(f"{key} {entry[key]} of {name}")
    return source


def _first_media_part(row: dict[str, Any]) -> str | None:
    """The type of a part that names its file under `value`, which isn't read here."""
    contents = (it["content"] for it in row.get("messages", ()) if isinstance(it.get("content"), list))
    return next((it["type"] for parts in contents for it in parts if it["type"].endswith("_url")), None)
