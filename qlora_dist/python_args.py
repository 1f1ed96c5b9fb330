"""Turns the Python API's arguments into flags: in-memory tables, metric functions, and TRL's and peft's configs."""

import dataclasses
import enum
import json
import os
import re
import tempfile
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qlora_dist.config.data import DATASET_SPEC_KEYS, PER_DATASET_FLAGS
from qlora_dist.config.flags import ErrorCollector
from qlora_dist.config.foreign_keys import find_key_rule
from qlora_dist.config.model import ModelSettings
from qlora_dist.config.parser import ParsedSettings, sections_from_keywords, settings_from_keywords
from qlora_dist.config.settings import CANONICAL_FLAG_NAMES, PYTHON_CALLABLE_MARKER
from qlora_dist.config.training import OptimizerSettings
from qlora_dist.data.cache import IN_MEMORY_FOLDER, cache_root, file_digest
from qlora_dist.data.images import images_to_data_urls, to_json_value
from qlora_dist.errors import InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import replace_durably

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import TrainingArguments

    from qlora_dist.eval.metrics import MetricFunction

_ARROW_BATCH_ROWS = 1000
_DATASET_TYPES_FIX = "Give a path, a Dataset, a DataFrame, or a list with a dict for each row."

# These make the run that the object describes, so they count even at its defaults.
_TAKEN_AT_DEFAULTS = {field.name for field in dataclasses.fields(OptimizerSettings)} | {"beta"}
_OBJECTIVE_BY_CONFIG_CLASS = {"SFTConfig": "sft", "DPOConfig": "dpo", "KTOConfig": "kto"}
_BATCH_FLAGS = {"global_batch_size", "per_device_batch_size", "gradient_accumulation_steps"}
# A keyword for one of these also sets aside what the object says of the others.
_OVERRIDDEN_TOGETHER = {
    "num_epochs": ("max_steps",),
    "warmup_epochs": ("warmup_steps",),
    "metric_for_best_model": ("greater_is_better",),
    "eval_strategy": ("eval_steps",),
    "eval_steps": ("eval_strategy",),
    "save_strategy": ("save_steps",),
    "save_steps": ("save_strategy",),
    "loss_type": ("loss_weights",),
}
_SEPARATELY_READ_FIELDS = {
    "bf16",
    "fp16",
    "use_cpu",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "local_rank",
}
_LORA_CONFIG_FLAGS = {"r": "lora_r", "modules_to_save": "lora_modules_to_save"} | {
    name: name for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")
}
_IGNORED_LORA_FIELDS = """
    task_type peft_type peft_version base_model_name_or_path revision auto_mapping
    inference_mode fan_in_fan_out runtime_config target_modules target_parameters
""".split()  # noqa: SIM905
_LEAVE_AT_DEFAULT_FIX = "Nothing here does that. Leave it at its default, and the run is made without it."

_DATA_FLAGS = ("dataset", "dataset_dir", "eval_dataset")


@dataclass(frozen=True)
class ApiCallArguments:
    """The keywords of a Python call, on their way to settings."""

    keywords: dict[str, object]
    functions: dict[str, "MetricFunction"]
    """The metrics that were given as functions, by name."""

    @classmethod
    def from_keywords(cls, flags: Mapping[str, object], **named: object) -> "ApiCallArguments":
        """Gather a call's `**flags` and its named parameters, of which None means not given."""
        keywords = {name: value for name, value in named.items() if value is not None} | dict(flags)
        for name in ("base_model", "adapter"):
            if not isinstance(given := keywords.get(name), str | os.PathLike | None):
                raise InputError(
                    f"{name} is a {type(given).__name__}, but each rank loads its own part from files.",
                    "Give its name on the hub or its folder. A finished run has that as `run.output_dir`.",
                )
        functions = {}
        if (metrics := keywords.get("eval_metric")) is not None:
            specs = []
            for metric in metrics if isinstance(metrics, list | tuple) else [metrics]:
                if callable(metric):
                    name = re.sub(r"\W", "", getattr(metric, "__name__", type(metric).__name__))
                    functions[name] = metric
                specs.append(f"{PYTHON_CALLABLE_MARKER}:{name}" if callable(metric) else metric)
            keywords["eval_metric"] = specs if functions else metrics
        return cls(keywords, functions)

    def settings(
        self, command: str, extra: type | None = None, defaults: Mapping[str, object] | None = None
    ) -> ParsedSettings:
        """Parse the keywords as a run's settings, after saving any rows in memory to the cache."""

        def parse(keywords: Mapping[str, object]) -> ParsedSettings:
            return settings_from_keywords(keywords, command=command, extra=extra, defaults=defaults)

        # The other flags come first: they say where a table is saved.
        without_data = self.keywords | {
            name: "-" for name in _DATA_FLAGS if self.keywords.get(name) is not None
        }
        return parse(self._with_tables_saved(parse(without_data).settings.data.cache_dir))

    def training_settings(
        self, args: "TrainingArguments | None", peft_config: "LoraConfig | None"
    ) -> ParsedSettings:
        """Parse the keywords on top of what TRL's and peft's config objects ask for."""
        theirs: dict[str, object] = {}
        notes = []
        if args is not None:
            theirs |= flags_from_training_args(args, self.keywords)
            notes.append(f"From {type(args).__name__}: {_format_flag_values(theirs)}.")
        if peft_config is not None:
            model = dataclasses.replace(self, keywords=theirs | self.keywords).settings("sft").settings.model
            lora = flags_from_lora_config(peft_config, self.keywords, model)
            theirs |= lora
            notes.append(f"From {type(peft_config).__name__}: {_format_flag_values(lora)}.")
        parsed = dataclasses.replace(self, keywords=theirs | self.keywords).settings("sft")
        return dataclasses.replace(parsed, notes=notes + parsed.notes)

    def parse_sections(self, command: str, sections: Sequence[type]) -> list[Any]:
        """Parse the keywords of a command that takes only its own settings classes."""
        keywords = self._with_tables_saved(None)
        images = {"image": images_to_data_urls(keywords["image"])} if "image" in keywords else {}
        return sections_from_keywords(keywords | images, command, sections)

    def _with_tables_saved(self, cache_dir: str | None) -> dict[str, object]:
        return {
            name: save_in_memory_datasets(value, name, cache_dir) if name in _DATA_FLAGS else value
            for name, value in self.keywords.items()
        }


def _format_flag_values(flags: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in flags.items())


def save_in_memory_datasets(given: object, flag: str, cache_dir: str | None) -> object:
    """Replace each table in a data flag's value by the path of a file in the cache, named by its content.

    Every rank and a resumed run then read that file.
    """
    if given is None or isinstance(given, str | os.PathLike):
        return given
    if _is_dataset_spec(given):
        assert isinstance(given, Mapping)
        return {**given, "path": save_in_memory_datasets(given["path"], flag, cache_dir)}
    if isinstance(given, list | tuple) and all(
        _is_dataset_spec(it) or not isinstance(it, Mapping) for it in given
    ):
        return [save_in_memory_datasets(entry, flag, cache_dir) for entry in given]
    if type(given).__name__ == "DatasetDict":
        assert isinstance(given, Mapping)
        return _save_splits_to_cache(given, flag, cache_dir)
    if isinstance(given, Mapping):
        if "path" in given:
            return given  # A source with a misspelt key, which is refused by name.
        raise InputError(
            f"{flag} is a dict with no `path`.",
            f"{_DATASET_TYPES_FIX} pandas.DataFrame takes a dict of columns.",
        )
    return _save_splits_to_cache({"rows": given}, flag, cache_dir)


def _is_dataset_spec(entry: object) -> bool:
    return (
        isinstance(entry, Mapping)
        and "path" in entry
        and set(entry) <= {*DATASET_SPEC_KEYS, *PER_DATASET_FLAGS}
    )


def _save_splits_to_cache(splits: Mapping[str, object], flag: str, cache_dir: str | None) -> str:
    """Save tables in the cache. Returns the file or, of named splits, their folder."""
    root = cache_root(cache_dir).absolute() / IN_MEMORY_FOLDER
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as draft:
            files = [_write_table_file(table, Path(draft, split), flag) for split, table in splits.items()]
            contents = [(path.name, file_digest(path)) for path in files]
            folder = root / uuid.uuid5(uuid.NAMESPACE_OID, repr(contents)).hex[:16]
            folder.mkdir(exist_ok=True)
            for path in files:
                replace_durably(path, folder / path.name)
    except OSError as error:
        raise InputError(
            f"The rows can't be saved in {root}: {error}", "Give cache_dir a writable folder with room."
        ) from None
    return str(folder / files[0].name if list(splits) == ["rows"] else folder)


def _write_table_file(table: Any, stem: Path, flag: str) -> Path:
    import pyarrow as pa

    library = type(table).__module__.partition(".")[0]
    if library == "datasets" and not hasattr(table, "num_rows"):
        raise InputError(
            f"{flag} is a stream, and a run must know all its rows.", "Give `list(rows.take(N))`."
        )
    if library == "pandas" and hasattr(table, "columns"):
        return _write_jsonl_rows(_dataframe_to_rows(table, flag), stem, flag)
    if library == "datasets" and table.format["type"] != "custom":
        shown = table.select_columns(table.format["columns"]).with_format("arrow")
        # The features' own metadata has the names of a ClassLabel.
        schema = shown[:0].schema.with_metadata(shown.features.arrow_schema.metadata)
        batches = shown.iter(_ARROW_BATCH_ROWS)
    elif hasattr(table, "__arrow_c_stream__"):
        batches = pa.RecordBatchReader.from_stream(table)
        schema = batches.schema
    elif isinstance(table, Iterable):
        return _write_jsonl_rows(table, stem, flag)
    else:
        raise InputError(f"{flag} is a {type(table).__name__}.", _DATASET_TYPES_FIX)
    path = stem.with_name(f"{stem.name}.arrow")
    with pa.ipc.new_file(str(path), schema) as writer:
        for batch in batches:
            writer.write(batch)
    return path


def _dataframe_to_rows(frame: Any, flag: str) -> list[dict[str, object]]:
    """A DataFrame's rows as dicts. Arrow would refuse a column of mixed types."""
    if not frame.columns.is_unique:
        raise InputError(f"Two columns of {flag} have one name.", "Rename one of them.")
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    # Whole numbers stay whole beside a gap, and 0.1 in float32 stays 0.1.
    frame = frame.copy()
    for name in frame.select_dtypes("floating"):
        column = frame[name]
        is_whole = (
            column.hasnans and (column.dropna().abs() < 2**53).all() and not (column.dropna() % 1).any()
        )
        frame[name] = column.astype("Int64") if is_whole else column.astype("string").astype("Float64")
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _write_jsonl_rows(rows: Iterable[object], stem: Path, flag: str) -> Path:
    path = stem.with_name(f"{stem.name}.jsonl")
    with path.open("w") as file:
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise InputError(
                    f"Row {number} of {flag} is a {type(row).__name__}, not a dict.", _DATASET_TYPES_FIX
                )
            try:
                file.write(json.dumps(dict(row), default=to_json_value) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                odd = [name for name, it in row.items() if not isinstance(it, str | int | float | None)]
                raise InputError(
                    f"Row {number} of {flag} can't be saved: {error}, in one of the columns {odd}.",
                    "Drop that column, or keep it to text, numbers, images, lists and dicts.",
                ) from None
    return path


def flags_from_training_args(args: "TrainingArguments", keywords: Mapping[str, object]) -> dict[str, object]:
    """Translate an SFTConfig or the like into flags, but for those that `keywords` give."""
    import torch
    from transformers import TrainingArguments

    if not isinstance(args, TrainingArguments):
        raise InputError(
            f"args is a {type(args).__name__}.", "Give TRL's config object, or each flag as a keyword."
        )
    classes = [kind.__name__ for kind in type(args).__mro__]
    objective = next(
        (_OBJECTIVE_BY_CONFIG_CLASS[name] for name in classes if name in _OBJECTIVE_BY_CONFIG_CLASS), None
    )
    if objective is None and type(args) is not TrainingArguments:
        raise InputError(
            f"args is a {classes[0]}.",
            f"Give one of {', '.join(_OBJECTIVE_BY_CONFIG_CLASS)}, or each flag as a keyword.",
        )
    if objective and keywords.get("objective", objective) != objective:
        raise InputError(
            f"args is a {classes[0]}, and objective is {keywords['objective']}.", "Remove one of them."
        )
    if args.use_cpu and torch.cuda.is_available():
        raise InputError("args has use_cpu, and there is a GPU.", str(find_key_rule("use_cpu").advice))
    defaults = type(args)(use_cpu=args.use_cpu, bf16=args.bf16, fp16=args.fp16)
    flags: dict[str, object] = {"dtype": "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"}
    faults = ErrorCollector()
    for field in dataclasses.fields(args):
        if not field.init or field.name in _SEPARATELY_READ_FIELDS:
            continue
        name, value = field.name, getattr(args, field.name)
        is_changed = value != getattr(defaults, name)
        value = value.value if isinstance(value, enum.Enum) else value
        if name == "loss_type" and objective == "sft" and value in ("nll", "chunked_nll"):
            continue
        if name == "dataset_kwargs" and isinstance(value, Mapping) and not value.get("skip_prepare_dataset"):
            continue  # TRL reads no other key of it.
        rule = find_key_rule(name)
        own = CANONICAL_FLAG_NAMES.get(name) or rule.flag
        if own and value is not None and (is_changed or own in _TAKEN_AT_DEFAULTS):
            flags[own] = value
        elif is_changed and not own and not rule.is_ignorable(value):
            fix = rule.advice or _LEAVE_AT_DEFAULT_FIX
            faults.add(InputError(f"args sets {name}, which is no flag here.", fix))
    faults.raise_any()
    flags |= {"objective": objective} if objective else {}

    return _drop_overridden_flags(flags, args, keywords)


def _drop_overridden_flags(
    flags: dict[str, object], args: "TrainingArguments", keywords: Collection[str]
) -> dict[str, object]:
    """Leave out what a keyword gives, and what would undo a keyword."""
    given = {
        CANONICAL_FLAG_NAMES.get(name, "dtype" if name in ("bf16", "fp16") else name) for name in keywords
    }
    if given.isdisjoint(_BATCH_FLAGS):
        # Only the product changes the run. The micro-batch is left to what memory allows.
        size = args.per_device_train_batch_size * args.gradient_accumulation_steps
        flags["global_batch_size"] = size * launch.world_size()
    elif "global_batch_size" not in given:
        flags["per_device_batch_size"] = args.per_device_train_batch_size
        flags["gradient_accumulation_steps"] = args.gradient_accumulation_steps
    given |= {other for name in given for other in _OVERRIDDEN_TOGETHER.get(name, ())}
    if flags.get("lr_scheduler_type") == "constant" and "lr_scheduler_type" not in given:
        given.add("warmup_steps")  # transformers' constant schedule has none, whatever this says.
    return {name: value for name, value in flags.items() if name not in given}


def flags_from_lora_config(
    config: "LoraConfig", keywords: Collection[str], model: ModelSettings
) -> dict[str, object]:
    """Translate a LoraConfig into flags, but for those that `keywords` give."""
    from peft import LoraConfig

    if type(config) is not LoraConfig:
        raise InputError(
            f"peft_config is a {type(config).__name__}.", "Give a LoraConfig: only LoRA and DoRA are trained."
        )
    defaults = LoraConfig()
    faults = ErrorCollector()
    for name in (field.name for field in dataclasses.fields(config)):
        if name not in (*_LORA_CONFIG_FLAGS, *_IGNORED_LORA_FIELDS) and getattr(config, name) != getattr(
            defaults, name
        ):
            advice = (
                "Name those tokens in train_tokens."
                if name == "trainable_token_indices"
                else _LEAVE_AT_DEFAULT_FIX
            )
            faults.add(InputError(f"peft_config sets {name}, which is no flag here.", advice))
    faults.raise_any()
    flags = {
        own: getattr(config, name)
        for name, own in _LORA_CONFIG_FLAGS.items()
        if getattr(config, name) is not None
    }
    if "lora_targets" not in keywords:
        flags["lora_targets"] = _lora_config_targets(config, model)
    return {name: value for name, value in flags.items() if name not in keywords}


def _lora_config_targets(config: "LoraConfig", model: ModelSettings) -> list[str]:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    from qlora_dist.models.source import open_model

    modules = config.target_modules
    if modules is None:
        kind = open_model(model).config.model_type
        if (
            not (modules := TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind))
            and not config.target_parameters
        ):
            raise InputError(
                f"peft has no default target_modules for {kind}.", 'Give target_modules="all-linear".'
            )
    names = [modules] if isinstance(modules, str) else sorted(modules or ())
    return names + list(config.target_parameters or ())
