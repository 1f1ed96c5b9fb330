"""Settings of the data: where it is, how it becomes tokens, and which of them are supervised."""

import dataclasses
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

from qlora_dist.config.choices import ChoicesFlag, parse_choices
from qlora_dist.config.flags import (
    REQUIRED,
    check_path_or_url,
    flag,
    get_flag_fields,
    parse_json_or_keep,
    require_at_least,
    require_fraction,
    split_comma_list,
)
from qlora_dist.errors import InputError

DatasetSources = list[str | dict[str, Any]] | dict[str, Any] | str

DATA_RULES_VERSION = 3
"""Goes up with each release that changes a default, or reads some files into other tokens than before."""

_NAMED_PROMPT_TEMPLATES = ("auto", "chat", "alpaca", "alpaca_no_preamble", "raw")
# Arguments of transformers' renderer, which a template's variable must not set.
RESERVED_TEMPLATE_VARIABLES = {"messages", "conversations", "tools", "chat_template", "add_generation_prompt"}
RESERVED_TEMPLATE_VARIABLES |= {"conversation", "continue_final_message", "return_assistant_tokens_mask"}
_MAX_SOURCE_WEIGHT = 1000
_COLUMN_FLAGS = ({"prompt_column", "completion_column"}, {"dataset_text_field"})
# The flags that hold for the whole run. A source may set each of the others for itself.
_RUN_WIDE_DATA_FLAGS = {
    "dataset",
    "eval_dataset",
    "eval_fraction",
    "deduplicate",
    "choices",
    "cache_dir",
    "chat_template",
    "max_length",
    "packing",
    "max_image_pixels",
    "fetch_images",
    "image_cache_gib",
}


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Data"""

    dataset: DatasetSources = flag(
        REQUIRED,
        "File, folder, glob, save_to_disk folder, URL or hub name; "
        "or a list of {path, name, split, data_files, weight, limit}, each with its own columns and templates.",
        aliases=("dataset_dir",),
        may_change=True,
    )
    eval_dataset: DatasetSources | None = flag(
        None, "Held-out data. Default: the source's test or validation split, if any.", may_change=True
    )
    eval_fraction: float | None = flag(
        None, "Hold out this share of the rows. Those with one prompt stay together."
    )
    deduplicate: bool = flag(False, "Keep only the first of the rows that give the same tokens.")
    choices: list[str] | str | None = flag(
        None,
        "Classify: each answer is one of this list, of a column's list for each row, or with auto of the training"
        " data's answers. It stratifies eval_fraction. Default: none; in evaluate, the run's.",
    )
    cache_dir: str | None = flag(
        None, "Where tokens are cached. Default: beside Hugging Face's cache.", may_change=True, is_path=True
    )
    prompt_column: list[str] | str | None = flag(
        None,
        "The prompt's column, when the shape isn't a known one; or a list of columns, joined in that order.",
    )
    completion_column: str | None = flag(None, "The answer's column, when the shape isn't a known one.")
    option_index_base: int | None = flag(
        None,
        "The number of the first option, 0 or 1, where answers are indices. Default: what the answers show.",
    )
    chosen_column: str | None = flag(
        None, "dpo and kto: the better answer's column, when it isn't a known one."
    )
    rejected_column: str | None = flag(
        None, "dpo and kto: the worse answer's column, when it isn't a known one."
    )
    label_column: str | None = flag(
        None, "kto: the column that says whether an answer is good, when it isn't a known one."
    )
    dataset_text_field: str | None = flag(None, "The column of plain text, when it isn't `text`.")
    ignore_columns: list[str] | str | None = flag(
        None, "Columns and keys that are left out on purpose.", may_change=True
    )
    sample_by: Literal["document", "paragraph", "line"] = flag("document", "What one row of a .txt file is.")
    txt_format: Literal["text", "jsonl", "csv", "tsv"] | None = flag(
        None,
        "What a .txt file holds. Default: text, unless it looks like rows, which is refused.",
        may_change=True,
    )
    tsv_quotes: Literal["csv", "text"] | None = flag(
        None,
        "Whether quotes in a TSV file enclose cells or are text. Default: as the file shows.",
        may_change=True,
    )
    column_names: list[str] | str | None = flag(
        None, "Names for the columns of a table that has no header. Line 1 is then a row.", may_change=True
    )
    record_path: str | None = flag(
        None, "In nested data, the keys under which the rows stand, such as data.questions.", may_change=True
    )
    roles: list[str] | str | None = flag(
        None,
        "The role of each speaker in conversations, such as client:user,agent:assistant.",
        may_change=True,
    )
    prompt_template: str = flag(
        "auto",
        "How a prompt and an answer are joined: auto, chat, alpaca, alpaca_no_preamble, raw, "
        "or a format string.",
    )
    no_input_template: str | None = flag(
        None,
        "The format string for rows whose further columns in --prompt_template, such as input, are empty.",
    )
    system_prompt: str | None = flag(
        None,
        "The system prompt, in place of the rows' own; null for none. Default: that of init_adapter, if any.",
    )
    drop_system_message: bool = flag(False, "Leave out the system prompts that the rows have.")
    input_separator: str | None = flag(
        None,
        "In a chat, what stands between the columns of a prompt. Default: an empty line.",
    )
    chat_template: str | None = flag(
        None,
        "A Jinja chat template, its file, or a name: chatml, or one that TRL ships. Default: the model's.",
        may_change=True,
        is_path=True,
    )
    chat_template_kwargs: dict[str, Any] | None = flag(None, "Variables for the chat template.")
    exact_context: bool | None = flag(
        None,
        "Learn each answer in the context that inference gives it. false learns earlier turns as the template "
        "rewrites them, as without their reasoning. Default: true.",
    )
    completion_only: bool | None = flag(
        None,
        "Supervise answers only. Default: true where examples have answers, false for plain text.",
        aliases=("completion_only_loss", "assistant_only_loss"),
    )
    response_template: str | None = flag(None, "In plain text, the marker after which an answer starts.")
    instruction_template: str | None = flag(None, "In plain text, the marker that starts the next prompt.")
    max_length: int | None = flag(
        None,
        "Tokens in an example or packed sequence. Default: the longest example, within the model's context.",
    )
    overlong: Literal["whole_answers", "drop", "truncate", "split"] | None = flag(
        None,
        "What becomes of a longer example. Default: split for plain text; else whole_answers, "
        "unless over a fifth of the rows would lose an answer.",
    )
    encoding: str | None = flag(
        None, "Of text files. Default: UTF-8, with or without a byte-order mark.", may_change=True
    )
    bad_rows: Literal["error", "drop"] = flag("error", "Refuse a bad row, or drop and list it.")
    packing: bool = flag(
        False, "Count the batch size in packed sequences of max_length tokens instead of examples."
    )
    max_image_pixels: int | None = flag(
        None, "Scale larger images down to this many pixels. Default: the processor's limit."
    )
    fetch_images: bool = flag(False, "Download the images that rows name by a web address.", may_change=True)
    image_folder: str | None = flag(
        None,
        "Where the relative paths of images start. Default: the data file's folder.",
        may_change=True,
        is_path=True,
    )
    box_units: Literal["pixels", "as_typed"] | None = flag(
        None,
        "Convert bounding boxes from the image file's pixels, or leave them unchecked. Default: they must fit"
        " the model's coordinates.",
    )
    image_cache_gib: float = flag(
        8.0,
        "Room in cache_dir for a frozen vision encoder's outputs, so that it encodes each image once.",
        may_change=True,
    )
    rules: int = DATA_RULES_VERSION
    """No flag: a stored run goes on under the number that it began with. See `checkpoint/migrate.py`."""

    def __post_init__(self) -> None:
        require_at_least(self, 2, "max_length")
        require_fraction(self, "eval_fraction")
        require_at_least(self, 1024, "max_image_pixels")
        require_at_least(self, 0, "image_cache_gib")
        if self.option_index_base not in (None, 0, 1):
            raise InputError(f"--option_index_base is {self.option_index_base}.", "Give 0 or 1.")
        specs = parse_dataset_specs(self.dataset, "dataset")
        if self.eval_dataset is not None:
            if self.eval_fraction:
                raise InputError("--eval_dataset and --eval_fraction are both given.", "Keep one of them.")
            held_out = parse_dataset_specs(self.eval_dataset, "eval_dataset")
            specs += held_out
            if any(spec.weight != 1 for spec in held_out):
                raise InputError("--eval_dataset has a weight.", "Use `limit` to evaluate on fewer rows.")
        self._check_templates()
        parse_roles(self.roles)
        parse_choices(self.choices)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is no text encoding.",
                "Name one such as utf-8, utf-16 or cp1252.",
            ) from None
        for spec in (it for it in specs if it.flags):
            try:
                self.with_source_flags(spec.flags)
            except InputError as error:
                raise InputError(f"In the source {spec.path}: {error.cause}", error.fix) from None

    @property
    def has_legacy_rules(self) -> bool:
        """Whether an older release began the run, so that its data must be read as that release read it."""
        return self.rules < 3

    @property
    def asked_choices(self) -> ChoicesFlag | None:
        return parse_choices(self.choices)

    def with_source_flags(self, flags: Mapping[str, object]) -> "DataSettings":
        """Returns the settings for reading one source. They name no data, so that equal ones can be shared."""
        changes: dict[str, Any] = {**flags, "dataset": "-", "eval_dataset": None}
        if isinstance(variables := flags.get("chat_template_kwargs"), dict) and not self.has_legacy_rules:
            changes["chat_template_kwargs"] = {name: parse_json_or_keep(it) for name, it in variables.items()}
        return dataclasses.replace(self, **changes)

    def _check_templates(self) -> None:
        has_fields = any(field for _, field in parse_format_string(self.prompt_template))
        if not has_fields and self.prompt_template not in _NAMED_PROMPT_TEMPLATES:
            raise InputError(
                f"--prompt_template {self.prompt_template!r} is no known name and has no {{column}} in it.",
                f"Use {', '.join(_NAMED_PROMPT_TEMPLATES)}, or a format string like 'Q: "
                f"{{question}} A: {{answer}}'.",
            )
        if self.no_input_template is not None:
            full, bare = (
                {it for _, it in parse_format_string(text) if it}
                for text in (self.prompt_template, self.no_input_template)
            )
            if not bare or not full - bare - {"system", "prompt", "completion"}:
                raise InputError(
                    "--no_input_template must be a format string that lacks a column of --prompt_template.",
                    "Write them like 'Q: {instruction} A: ' and 'Q: {instruction} {input} A: '.",
                )
        for name in ("response_template", "instruction_template", "chat_template"):
            if getattr(self, name) == "":
                raise InputError(f"--{name} is empty.", "Give it a value, or leave it out.")
        if self.instruction_template and not self.response_template:
            raise InputError("--instruction_template is given alone.", "Give --response_template as well.")
        if self.exact_context and self.completion_only is False:
            raise InputError(
                "--exact_context learns only answers, but --completion_only is false.", "Keep one of them."
            )
        if reserved := RESERVED_TEMPLATE_VARIABLES.intersection(self.chat_template_kwargs or ()):
            raise InputError(f"--chat_template_kwargs sets {sorted(reserved)}.", "Leave those to the data.")


@dataclass(frozen=True)
class DatasetSpec:
    """One entry of `--dataset` or `--eval_dataset`."""

    path: str
    name: str | None = None
    split: str | None = None
    data_files: list[str] | str | None = None  # patterns within a folder or a hub data set
    weight: float = 1.0
    limit: int | None = None
    flags: Mapping[str, object] = dataclasses.field(default_factory=dict)  # in place of the run's

    @property
    def place(self) -> dict[str, object]:
        """The keys that say which rows it has."""
        return {key: getattr(self, key) for key in DATASET_SPEC_KEYS if key != "weight"}


# These describe one source's files, and say nothing about another's with the same columns.
FILE_READING_FLAGS = (
    "encoding",
    "txt_format",
    "tsv_quotes",
    "column_names",
    "record_path",
    "roles",
    "image_folder",
)
DATASET_SPEC_KEYS = ("path", "name", "split", "data_files", "weight", "limit")
PER_DATASET_FLAGS = tuple(
    it.name for it in get_flag_fields(DataSettings) if it.name not in _RUN_WIDE_DATA_FLAGS
)


def parse_dataset_specs(sources: DatasetSources, flag_name: str) -> list[DatasetSpec]:
    """Returns the checked entries of `--dataset` or `--eval_dataset`."""
    entries = sources if isinstance(sources, list) else [sources]
    if not entries:
        raise InputError(f"--{flag_name} is an empty list.", "Name at least one source.")
    return [
        _parse_dataset_spec(it if isinstance(it, dict) else {"path": it}, f"--{flag_name}") for it in entries
    ]


def _parse_dataset_spec(entry: Mapping[str, object], flag_name: str) -> DatasetSpec:
    keys = DATASET_SPEC_KEYS
    if unknown := [key for key in entry if key not in (*keys, *PER_DATASET_FLAGS)]:
        raise InputError(
            f"{flag_name} has the unknown keys {unknown}.",
            f"A source takes {', '.join((*keys, *PER_DATASET_FLAGS))}. Other flags hold for the whole run.",
        )
    given: dict[str, Any] = {key: entry[key] for key in keys if entry.get(key) is not None}
    given |= {key: parse_json_or_keep(given[key]) for key in ("weight", "limit") if key in given}
    spec = DatasetSpec(**{"path": "", **given}, flags=_parse_per_dataset_flags(entry, flag_name))
    weight_fits = type(spec.weight) in (int, float) and 0 < spec.weight <= _MAX_SOURCE_WEIGHT
    for key, fits, wanted in (
        ("path", isinstance(spec.path, str) and spec.path, "a file, folder, glob or hub name"),
        ("name", isinstance(spec.name, str | None), "a subset's name, in quotes if it is a number"),
        ("split", isinstance(spec.split, str | None), "a split such as train or 'train[:1000]'"),
        (
            "data_files",
            spec.data_files is None
            or (_matches_type_hint(spec.data_files, list[str] | str) and not spec.name),
            "a file's name or pattern, or a list of them, and no subset's `name` beside it",
        ),
        ("weight", weight_fits, f"a number above 0, up to {_MAX_SOURCE_WEIGHT}"),
        (
            "limit",
            spec.limit is None or (type(spec.limit) is int and spec.limit > 0),
            "a whole number above 0",
        ),
    ):
        if not fits:
            raise InputError(f"In {flag_name}, `{key}` is {getattr(spec, key)!r}.", f"Give {wanted}.")
    check_path_or_url(flag_name, spec.path)
    return dataclasses.replace(spec, weight=float(spec.weight))


def _parse_per_dataset_flags(entry: Mapping[str, object], flag_name: str) -> dict[str, object]:
    """The flags that a source sets for itself, checked.

    Null stands for a flag's default. Naming columns of one kind sets the run's of the other kind aside.
    """
    flags = {name: entry[name] for name in PER_DATASET_FLAGS if name in entry}
    for name, value in flags.items():
        if value is None:
            flags[name] = getattr(DataSettings, name)
        elif not _matches_type_hint(value, kind := get_type_hints(DataSettings)[name]):
            wanted = kind.__name__ if isinstance(kind, type) else str(kind)
            raise InputError(
                f"In {flag_name}, `{name}` is {value!r}.",
                f"Give what --{name} takes: {wanted.replace('typing.', '')}. Put text with braces in quotes.",
            )
    for own, other in (_COLUMN_FLAGS, _COLUMN_FLAGS[::-1]):
        if any(entry.get(name) is not None for name in own):
            flags = dict.fromkeys(sorted(other)) | flags
    return flags


def _matches_type_hint(value: object, kind: object) -> bool:
    origin = get_origin(kind)
    if origin is Literal:
        return value in get_args(kind)
    if origin is list:
        return isinstance(value, list) and all(_matches_type_hint(it, *get_args(kind)) for it in value)
    if origin in (None, dict):
        return type(value) is (origin or kind)
    return any(_matches_type_hint(value, option) for option in get_args(kind))


def parse_roles(typed: list[str] | str | None) -> dict[str, str]:
    """Returns `--roles` as the role of each speaker's name, in lower case."""
    roles: dict[str, str] = {}
    for pair in split_comma_list(typed):
        name, _, role = (it.strip() for it in pair.lower().rpartition(":"))
        if (
            not name
            or role not in ("system", "user", "assistant", "tool")
            or roles.setdefault(name, role) != role
        ):
            raise InputError(
                f"--roles has {pair!r}.",
                "Give each name one of system, user, assistant and tool, like client:user,agent:assistant.",
            )
    return roles


def is_null_string(typed: str | None) -> bool:
    """Whether a flag's text is the word for no value. Unlike a flag left out, that sets an inherited one aside."""
    return typed is not None and typed.strip().lower() in ("null", "none")


def unescape_newlines(typed: str) -> str:
    """Turn each \\n, which a shell passes as two characters, into a line break, unless the value has a real one."""
    return typed if "\n" in typed else typed.replace("\\n", "\n")


def parse_format_string(template: str) -> list[tuple[str, str | None]]:
    """A format string as pairs of literal text and the column that follows it."""
    fix = "Write a column as {name}, and braces that are text as {{ and }}."
    try:
        parts = list(string.Formatter().parse(unescape_newlines(template)))
    except ValueError as error:
        raise InputError(f"--prompt_template is not a valid format string: {error}.", fix) from None
    if any(field == "" or spec or conversion for _, field, spec, conversion in parts):
        raise InputError("--prompt_template has a field that is not just a column's name.", fix)
    return [(literal, field) for literal, field, _, _ in parts]
