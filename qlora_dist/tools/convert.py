"""`convert`: translates a config of Axolotl, LLaMA-Factory or TRL."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from qlora_dist.config.flags import (
    DuplicateKeyError,
    ErrorCollector,
    FlagParser,
    MultipleInputErrors,
    load_json,
    load_yaml,
    split_comma_list,
)
from qlora_dist.config.foreign_keys import (
    ALPACA_STYLES,
    AXOLOTL,
    CONVERTED_NAMES,
    DEFAULTS,
    LLAMA_FACTORY,
    NEEDLESS_PLUGINS,
    TRL,
    detect_config_trainer,
)
from qlora_dist.config.settings import CANONICAL_FLAG_NAMES, SETTINGS_SECTIONS, Settings
from qlora_dist.data.parse.messages import is_message
from qlora_dist.data.parse.shapes import CONVERSATION_COLUMNS
from qlora_dist.errors import InputError
from qlora_dist.tools.convert_common import (
    REWRITE_DATA,
    ConfigConversion,
    convert_dtype,
    convert_held_out_share,
    convert_method,
    convert_objective,
    convert_rest,
    convert_template,
    convert_trl,
    local_rows,
    settle_switches,
)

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
_OWN_FORMAT_KEYS = """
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

_MAX_CONFIG_BYTES = 2**20


def convert_axolotl(job: ConfigConversion) -> None:
    convert_objective(job, "rl", job.take("rl") or "sft")
    listed = job.left.get("datasets") or ()
    for key, flag in (("datasets", "dataset"), ("test_datasets", "eval_dataset")):
        if entries := job.take(key):
            if not (
                isinstance(entries, list) and all(isinstance(it, dict) and "path" in it for it in entries)
            ):
                raise ValueError(f"{key} must be a list of entries, each with a path")
            job.set(
                flag, [source for entry in entries for source in _convert_axolotl_dataset(job, entry)], key
            )
    kinds = {str(it.get("type")).partition(".")[0] for it in listed}
    if (
        "chat_template" in job.flags
        and "chat_template" in kinds
        and job.left.get("chat_template") != job.flags["chat_template"]
    ):
        job.refuse(f"the types {sorted(kinds)} together", "A run has one chat template. Give all one type.")
    convert_held_out_share(job, "val_set_size")
    if job.take("train_on_inputs"):
        job.set("completion_only", False, "train_on_inputs")
    _convert_axolotl_template(job)
    if "adapter" in job.left and "lora_model_dir" not in job.left:
        _convert_lora_targets(job)
    elif "adapter" in job.left:
        job.drop("lora_target_linear", "the adapter that the run starts from has its own")
    job.left |= job.take("bnb_config_kwargs", {})
    if job.left.get("model_quantization_config") == "Mxfp4Config":
        for key in ("model_quantization_config", "model_quantization_config_kwargs"):
            job.drop(key, "a base that ships in MXFP4 is read as it is")
    _convert_schedule(job)
    _convert_plugins_and_trackers(job)
    if "objective" in job.flags:
        job.drop("sample_packing", "pairs are counted, and packed anyway")


def _convert_axolotl_dataset(job: ConfigConversion, given: Mapping[str, Any]) -> list[dict[str, object]]:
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
            job.refuse(f"{key} {value} of {path}", _ENTRY_ADVICE.get(key, REWRITE_DATA))
    paths = ([files] if isinstance(files, str) else files) if files and path in _FILE_KINDS else [path]
    return [{"path": it, **source} for it in paths]


def _convert_axolotl_sft_type(job: ConfigConversion, entry: dict[str, Any]) -> dict[str, object]:
    kind = entry.pop("type", None)
    if kind is None or kind in _CHAT_TYPES:
        return {}
    unread = {"drop_system_message": True}  # Its Alpaca forms read no system column.
    if kind in ("alpaca", "alpaca:instruct"):
        return {"prompt_template": "alpaca", **unread}
    if isinstance(kind, str) and kind in ALPACA_STYLES:
        with_input, without = ALPACA_STYLES[kind]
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
    kind = entry.get("type")
    if isinstance(kind, dict) or kind in ("user_defined", "user_defined.default"):
        own = {key: entry.pop(key) for key in _OWN_FORMAT_KEYS if key in entry}
        del entry["type"]
        return _convert_user_defined_type(job, own | kind if isinstance(kind, dict) else own)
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
    return source | _convert_axolotl_sft_type(job, entry)


def _convert_user_defined_type(job: ConfigConversion, given: dict[str, Any]) -> dict[str, object]:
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


def _convert_axolotl_template(job: ConfigConversion) -> None:
    name = job.left.get("chat_template", "")
    if "chat_template_jinja" in job.left or name.startswith("tokenizer_default"):
        job.drop("chat_template", "it is so already")
    convert_template(job, "chat_template", str(job.left.get("base_model", "")))
    roles = {role: it for role, it in job.take("special_tokens", {}).items() if role != "pad_token"}
    if roles:
        job.cautions.append(f"The tokenizer's own special tokens are used. They should be {roles}.")
    else:
        job.drop("special_tokens", "nothing is padded")


def _convert_lora_targets(job: ConfigConversion) -> None:
    keys = ("lora_target_linear", "lora_target_modules", "lora_target_parameters")
    is_all, modules, tensors = map(job.take, keys)
    names = [modules] if isinstance(modules, str) else modules or []
    if is_all:  # It adds the two. A projection is in all-linear already, if the model has it.
        names = ["all-linear", *(it for it in names if not it.endswith("_proj"))]
    if targets := names + (tensors or []):
        job.set("lora_targets", targets, *keys)
    else:
        job.set("lora_targets", DEFAULTS[TRL]["lora_target_modules"], *keys)


def _convert_schedule(job: ConfigConversion) -> None:
    if (size := job.take("batch_size")) and "gradient_accumulation_steps" not in job.left:
        job.set("gradient_accumulation_steps", size // job.left["micro_batch_size"], "batch_size")
    if (sp_size := job.take("context_parallel_size", 1)) > 1:
        _convert_context_parallel(job, sp_size)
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


def _convert_context_parallel(job: ConfigConversion, sp_size: int) -> None:
    """There, ranks that share a row count as one. Here, every rank counts."""
    for key in ("gradient_accumulation_steps", "micro_batch_size"):
        if job.left.get(key, 1) % sp_size == 0:
            job.set(
                CANONICAL_FLAG_NAMES.get(key) or CONVERTED_NAMES[key],
                job.take(key) // sp_size,
                key,
                "context_parallel_size",
            )
            return
    job.refuse("context_parallel_size", "Remove it, and give --global_batch_size, which counts no ranks.")


def _convert_plugins_and_trackers(job: ConfigConversion) -> None:
    for plugin in job.left.get("plugins", []):
        if plugin.rpartition(".")[2].removesuffix("Plugin") not in NEEDLESS_PLUGINS:
            job.refuse(f"the plugin {plugin}")
    job.drop("plugins", "those that only save time or log aren't needed")
    switches = {
        "wandb": job.take("use_wandb", "wandb_project" in job.left),
        "tensorboard": job.take("use_tensorboard"),
    }
    if trackers := [name for name, is_on in switches.items() if is_on]:
        job.set("report_to", trackers, "use_wandb", "wandb_project", "use_tensorboard")


def convert_llama_factory(job: ConfigConversion) -> None:
    stage = job.take("stage", "sft")
    if stage == "dpo" and "pref_loss" in job.left:
        job.set("loss_type", job.take("pref_loss"), "pref_loss")
    convert_objective(job, "stage", "sft" if stage == "pt" else stage)
    _convert_dataset_info(job, is_text=stage == "pt")
    convert_held_out_share(job, "val_size")
    if stage == "pt":
        job.left.setdefault("packing", True)
        job.drop("template", "plain text takes no template")
    else:
        job.set("overlong", "truncate")
    _convert_initial_adapter(
        job, has_reference=stage in ("dpo", "kto") and job.given.get("pref_loss") not in ("orpo", "simpo")
    )
    if job.take("enable_thinking") is False:
        job.set("chat_template_kwargs", {"enable_thinking": False}, "enable_thinking")
    convert_template(job, "template", str(job.left.get("model_name_or_path", "")))
    if job.take("train_on_prompt"):
        job.set("completion_only", False, "train_on_prompt")
    if job.left.get("lora_target") == "all":
        job.left["lora_target"] = "all-linear"
    if job.take("freeze_vision_tower") is False:
        job.set("train_vision", True, "freeze_vision_tower")


def _convert_initial_adapter(job: ConfigConversion, *, has_reference: bool) -> None:
    """The adapter that the run starts from. Here that is also the reference; there, only if the config says so."""
    adapters = split_comma_list(job.left.get("adapter_name_or_path"))
    if len(adapters) > 1:
        job.refuse("several adapters", "Merge all but the last into the base, and name only that one.")
    if job.left.get("create_new_adapter") and adapters:
        job.refuse("create_new_adapter", "Merge the adapter, and name the merged model as the base instead.")
    job.drop("create_new_adapter", "a run goes on with the adapter that it starts from")
    base = job.left.get("model_name_or_path", "")
    theirs = [job.left.get("ref_model", base), *split_comma_list(job.left.get("ref_model_adapters"))]
    if has_reference and list(map(Path, theirs)) != list(map(Path, [base, *adapters])):
        job.refuse(
            f"the reference {' with '.join(theirs)}",
            "Here it is always the model that the run starts from, with its adapter. To accept that, name those"
            " as ref_model and ref_model_adapters.",
        )
    for key in ("ref_model", "ref_model_adapters"):
        job.drop(key, "the reference is the model that the run starts from")


def _may_have_system_prompt(path: Path) -> bool:
    """True also of data that is not at hand."""
    has_rows = False
    for row in local_rows(path):
        has_rows = True
        openings = (
            cell[0] for cell in row.values() if isinstance(cell, list) and cell and is_message(cell[0])
        )
        if any("system" in (it.get("role"), it.get("from")) for it in openings):
            return True
    return not has_rows


def _convert_dataset_info(job: ConfigConversion, *, is_text: bool) -> None:
    given, limit = job.take("dataset_dir", "data"), job.take("max_samples")
    lists = {key: split_comma_list(job.take(key)) for key in ("dataset", "eval_dataset") if key in job.left}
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
    media = job.take("media_dir", str(folder))
    for key, names in lists.items():
        for name in (it for it in names if it not in index):
            job.refuse(f"{key} {name}", f"{folder / _DATASET_INFO_FILE} has no such entry.")
        sources = [
            _convert_dataset_info_entry(job, it, dict(index[it]), folder, media, is_text)
            for it in names
            if it in index
        ]
        job.set(key, [it | {"limit": limit} if limit else it for it in sources], key, "max_samples")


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
    if job.left.get("default_system") and "system" in names:
        job.refuse(
            f"default_system, as {name} has its own", "Write it into the rows that have none, and remove it."
        )
    elif (
        job.left.get("default_system")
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


def convert_config_file(path: Path, objective: str | None = None) -> ConfigConversion:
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
        settle_switches(job)
        if trainer == AXOLOTL:
            convert_axolotl(job)
        elif trainer == LLAMA_FACTORY:
            convert_llama_factory(job)
        else:
            convert_trl(job, objective)
        convert_method(job)
        convert_dtype(job)
        convert_rest(job)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{path} has a value that {trainer} doesn't take ({type(error).__name__}: {error}).",
            f"Check that {trainer} runs it.",
        ) from None
    _validate_conversion(job)
    return job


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


def _validate_conversion(job: ConfigConversion) -> None:
    """A value or a combination that a run would refuse is unsupported. DeepSpeed's file is read by the run."""
    faults = ErrorCollector()
    flags = {name: value for name, value in job.flags.items() if name != "deepspeed"}
    values = FlagParser("sft", "", list(SETTINGS_SECTIONS.values())).read_mapping(flags, "", faults)
    required = {"base_model": "-", "dataset": "-", "objective": values.get("objective", "sft")}
    try:
        faults.build(Settings.from_flat, values, required)
    except InputError as error:
        for fault in error.faults if isinstance(error, MultipleInputErrors) else [error]:
            job.refuse(fault.cause.removesuffix("."), fault.fix)
