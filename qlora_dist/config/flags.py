"""Typed flags on jsonargparse, read from a command line, YAML or JSON, with all errors in one message."""

import contextlib
import dataclasses
import functools
import json
import math
import operator
import re
import types
import typing
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import yaml
from jsonargparse import SUPPRESS, ArgumentError, ArgumentParser, Namespace

from qlora_dist.config.choices import choices_as_typed
from qlora_dist.config.foreign_keys import advise_on_unknown_key, find_equivalent_flag
from qlora_dist.errors import InputError

REQUIRED: Any = dataclasses.MISSING
_URL_SCHEME_PATTERN = re.compile(r"\s*([A-Za-z][A-Za-z0-9+._-]+):/")
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+._-]+://.")
_CHAINED_URL = re.compile(r"\w+(://.*)?::(?=\w+://)")
_CREDENTIAL_IN_URL = re.compile(r"://[^/@]*:.*@|^https?://[^/]*@|\?.*=")
_COPY_ADVICE = "Give a local or mounted folder or file, and copy it to or from there yourself."
_REMOTE_DIR_ADVICE = "Give the URL as --remote_dir, and a local folder as --output_dir."

T = TypeVar("T")

# TRL's switches for the compute dtype.
DTYPE_SWITCHES = {"bf16": "bfloat16", "fp16": "float16"}
# jsonargparse reads each string in a dict[str, Any] as YAML again: "007" is 7, and "# Rules" is null.
_VERBATIM_TEXT_FLAG_TYPES = {
    "dataset": list[str | dict] | dict | str,
    "eval_dataset": list[str | dict] | dict | str | None,
    "retain_dataset": list[str | dict] | dict | str | None,
    "messages": list[dict] | None,
    "prompt_column": list[str] | str,
    "chat_template_kwargs": dict | None,
    "json_schema": dict | str | None,
    "choices": choices_as_typed,
}
_FLAG_PATTERN = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def flag(
    default: object,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    may_change: bool = False,
    is_path: bool = False,
    takes_url: bool = False,
) -> Any:
    """A dataclass field that is also the flag `--<field name>`.

    `aliases` are other tools' names for it. `may_change` marks a flag whose value a resumed run may
    change, because it leaves the result alone or because the content it points to is compared instead.
    `is_path` marks one that may name a local file or folder, and a URL only with `takes_url`.
    """
    metadata = {
        "help": help,
        "aliases": aliases,
        "may_change": may_change,
        "is_path": is_path,
        "takes_url": takes_url,
    }
    return dataclasses.field(default=default, metadata=metadata)


def get_flag_fields(section: type) -> list[dataclasses.Field[Any]]:
    """The fields of a settings class that `flag` made."""
    return [field for field in dataclasses.fields(section) if "help" in field.metadata]


def require_local_path(name: str, value: object, advice: str = _COPY_ADVICE) -> None:
    """Refuse a URL where a local path is expected. `Path` has by now turned a caller's `s3://` into `s3:/`."""
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and (scheme := _URL_SCHEME_PATTERN.match(text)):
            raise InputError(
                f"{name} takes a local path, and is a URL that starts with {scheme[1]}://.",
                f"{advice} For a path that really starts so, put ./ in front.",
            )


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(_URL_PATTERN.match(value))


def local_path_of(url: str) -> str | None:
    """The path that a file:// URL stands for. None for any other."""
    return urllib.parse.unquote(url.removeprefix("file://")) if url.startswith("file://") else None


def check_path_or_url(name: str, value: object) -> None:
    """Refuse a mistyped URL, and one with a credential, which would be saved with the run's settings."""
    if not (isinstance(value, str) and (_URL_SCHEME_PATTERN.match(value) or _CHAINED_URL.match(value))):
        return
    if not is_url(value) or _CHAINED_URL.match(value):
        raise InputError(
            f"{name} looks like a URL, and is not of the form s3://bucket/folder.",
            "Write it so, as text and not as a Path. For a path that really starts so, put ./ in front.",
        )
    if _CREDENTIAL_IN_URL.search(value):
        raise InputError(
            f"The URL in {name} holds a password, a token or a query, which would be saved with the run.",
            "Remove it, and give the credentials as the store's own tools take them, such as in AWS_ACCESS_KEY_ID.",
        )


def require_at_least(settings: object, lowest: float, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not value >= lowest:
            raise InputError(f"--{name} is {value}.", f"Give a value of at least {lowest}.")


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not value > 0:
            raise InputError(f"--{name} is {value}.", "Give a value above 0.")


def require_fraction(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not 0 <= value < 1:
            raise InputError(f"--{name} is {value}.", "Give a value from 0 up to, but not including, 1.")


def split_comma_list(value: list[str] | str | None) -> list[str]:
    """Return the names in a list, or in a string with commas between them."""
    names = value.split(",") if isinstance(value, str) else value or []
    return [name.strip() for name in names if name.strip()]


def parse_json_or_keep(value: object) -> object:
    """Parse a string that spells a JSON value, such as "false" or "5e-1". Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return value


class _DatesAsTextYamlLoader(yaml.SafeLoader):
    """A YAML loader that keeps dates as text: a run's name may look like a date, even an impossible one."""


_DatesAsTextYamlLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _UniqueKeyYamlLoader(_DatesAsTextYamlLoader):
    """A YAML loader that refuses a key which is given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Before any `<<` is merged in, whose keys may be overridden on purpose.
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    raise DuplicateKeyError(f"line {key.start_mark.line + 1}: {key.value} is set twice")
                seen.add(key.value)
        return node


class DuplicateKeyError(ValueError):
    """A mapping has one key twice. The parsers would take the last, with no word."""


def load_yaml(content: str | bytes, *, last_wins: bool = False) -> Any:
    """Parse a YAML config. Raises a `yaml.YAMLError` or a `ValueError`, such as `DuplicateKeyError`."""
    return yaml.load(content, _DatesAsTextYamlLoader if last_wins else _UniqueKeyYamlLoader)


def load_json(content: str | bytes) -> Any:
    """Parse a JSON config. Raises a `ValueError`, such as `DuplicateKeyError`."""
    return json.loads(content, object_pairs_hook=_reject_duplicate_keys)


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values:
            raise DuplicateKeyError(f"{key} is set twice")
        values[key] = value
    return values


class MultipleInputErrors(InputError):
    """Several input errors in one message, each with its own fix."""

    def __init__(self, faults: list[InputError]) -> None:
        listed = [f"The settings have {len(faults)} faults.", *map(str, faults[:-1]), faults[-1].cause]
        super().__init__("\n\n".join(listed), faults[-1].fix)
        self.faults = faults

    def __reduce__(self) -> tuple[type, tuple[list[InputError]]]:
        return MultipleInputErrors, (self.faults,)


class ErrorCollector:
    """Collects a config's faults, so that a user needn't start again for each."""

    def __init__(self) -> None:
        self._found: dict[str, InputError] = {}
        self._unresolved_flags: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, fault: InputError, about: str | None = None) -> None:
        """Note a fault. `about` is the flag whose value is therefore not known."""
        for one in fault.faults if isinstance(fault, MultipleInputErrors) else [fault]:
            self._found.setdefault(str(one), one)
        if about:
            self._unresolved_flags.add(about)

    @contextlib.contextmanager
    def catch_input_error(self, about: str | None = None) -> Iterator[None]:
        """Note the body's InputError, and go on after the body."""
        try:
            yield
        except InputError as fault:
            self.add(fault, about)

    def raise_any(self) -> None:
        if found := list(self._found.values()):
            raise found[0] if len(found) == 1 else MultipleInputErrors(found) from None

    def build_or_raise_all(
        self,
        make: Callable[[Mapping[str, object]], T],
        values: Mapping[str, object],
        required: Mapping[str, object],
    ) -> T:
        """Return `make(values)` if there is no fault at all, else raise every fault that can be found.

        `make` raises only its first fault. The next shows once the flag behind that one is set aside: left
        out or, if it is among `required`, given the harmless value that stands there.
        """
        while fault := _first_input_error(make, values):
            named = set(re.findall(r"--(\w+)", str(fault)))
            # A fault that names a flag which is set aside may be only a consequence of that.
            if named.isdisjoint(self._unresolved_flags):
                self.add(fault)
            for name in sorted({**values, **required}, key=lambda name: name not in named):
                rest = {key: value for key, value in values.items() if key != name}
                if name in required:
                    rest[name] = required[name]
                if str(_first_input_error(make, rest)) != str(fault):
                    self._unresolved_flags.add(name)
                    values = rest
                    break
            else:
                break
        self.raise_any()
        return make(values)


def _first_input_error(
    make: Callable[[Mapping[str, object]], object], values: Mapping[str, object]
) -> InputError | None:
    try:
        make(values)
    except InputError as fault:
        return fault
    return None


class FlagParser:
    """Parses the flags of one command. Values come back under their own names, and only if they were given."""

    def __init__(self, command: str, description: str, sections: Sequence[type]) -> None:
        self._parser = ArgumentParser(
            prog=f"qlora-dist {command}",
            usage="%(prog)s [--flag VALUE ...]",
            description=description,
            exit_on_error=False,
            allow_abbrev=False,
        )
        self._fields: dict[str, dataclasses.Field[object]] = {}
        for section in sections:
            group = self._parser.add_argument_group(section.__doc__)
            for field in get_flag_fields(section):
                self._add_flag(group.add_argument, field)
        if "dtype" in self._fields:
            for name in DTYPE_SWITCHES:
                self._parser.add_argument(
                    f"--{name}", type=bool, nargs="?", const=True, default=SUPPRESS, help=SUPPRESS
                )

    def _add_flag(self, add_argument: Callable[..., object], field: dataclasses.Field[object]) -> None:
        options: dict[str, Any] = {"default": SUPPRESS, "type": field.type, "metavar": field.name.upper()}
        if field.type == str | None:
            # An optional string is first read as YAML, where "### Answer:" is a comment, and so null.
            options["type"] = str
        elif field.name in _VERBATIM_TEXT_FLAG_TYPES:
            options["type"] = _VERBATIM_TEXT_FLAG_TYPES[field.name]
        elif bool in _union_members(field.type):
            options.update(nargs="?", const=True)
        for name in (field.name, *field.metadata["aliases"]):
            self._fields[name] = field
            shown = format_flag_help(field).replace("%", "%%") if name == field.name else SUPPRESS
            add_argument(f"--{name}", help=shown, **options)

    def from_argv(self, argv: Sequence[str]) -> dict[str, Any]:
        """Read a command line, or raise all its faults."""
        faults = ErrorCollector()
        values = self.read_argv(argv, faults)
        faults.raise_any()
        return values

    def read_argv(self, argv: Sequence[str], faults: ErrorCollector) -> dict[str, Any]:
        """Return the good flags of a command line, and note the others in `faults`."""
        # jsonargparse rewrites a bare --print_config for an action of its own, which we don't use.
        words = [f"{word}=true" if word == "--print_config" else word for word in argv]
        try:
            return self._canonicalize_flags(
                self._parser.parse_args(words, defaults=False).as_dict(), "", faults
            )
        except ArgumentError as error:
            first_fault = self._explain_parse_error(str(error), "")
        # jsonargparse stops at the first fault, so it gets the flags one by one.
        starts = sorted({0, *(index for index, word in enumerate(words) if _FLAG_PATTERN.fullmatch(word))})
        groups = [words[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        named = [_split_flag_and_value(group) for group in groups]
        parsed: dict[str, object] = {}
        for group, (name, _) in zip(groups, named, strict=True):
            parsed |= self._parse_single_flag(
                name, functools.partial(self._parser.parse_args, group), dict(named), "", faults
            )
        if not faults:
            faults.add(first_fault)
        return self._canonicalize_flags(parsed, "", faults)

    def read_mapping(
        self, values: Mapping[str, object], where: str, faults: ErrorCollector
    ) -> dict[str, Any]:
        """Return the good flags of a file or a call, and note the others in `faults`. None unsets a flag."""
        parsed: dict[str, object] = {}
        unset: dict[str, object] = {}
        for name, value in values.items():
            if value is None and name in self._fields:
                unset[self._fields[name].name] = None
            elif value is not None or name not in DTYPE_SWITCHES:
                parse = functools.partial(self._parser.parse_object, {name: value})
                parsed |= self._parse_single_flag(name, parse, values, where, faults)
        return unset | self._canonicalize_flags(parsed, where, faults)

    def _parse_single_flag(
        self,
        name: str,
        parse: Callable[..., Namespace],
        given: Mapping[str, object],
        where: str,
        faults: ErrorCollector,
    ) -> dict[str, object]:
        is_switch = name in DTYPE_SWITCHES and "dtype" in self._fields
        if name and name not in self._fields and not is_switch:
            cause = f"--{name}{where} is not a flag of `{self._parser.prog}`."
            meant = self._fields.get(find_equivalent_flag(name, self._fields) or "")
            faults.add(
                InputError(cause, advise_on_unknown_key(name, given, self._fields)),
                about=meant.name if meant else None,
            )
            return {}
        try:
            return parse(defaults=False).as_dict()
        except ArgumentError as error:
            faults.add(
                self._explain_parse_error(str(error), where),
                about=self._fields[name].name if name in self._fields else None,
            )
            return {}

    def _canonicalize_flags(
        self, parsed: Mapping[str, object], where: str, faults: ErrorCollector
    ) -> dict[str, Any]:
        """Put each value under its flag's own name."""
        values: dict[str, Any] = {}
        given_as: dict[str, str] = {}
        for given, value in parsed.items():
            if isinstance(value, float) and not math.isfinite(value):
                faults.add(InputError(f"--{given}{where} is {value}.", "Give a finite number."), about=given)
                continue
            if given in DTYPE_SWITCHES and not value:
                continue
            name, value = (
                ("dtype", DTYPE_SWITCHES[given])
                if given in DTYPE_SWITCHES
                else (self._fields[given].name, value)
            )
            try:
                self._check_location(name, f"--{given}{where}", value)
            except InputError as error:
                faults.add(error, about=name)
                continue
            if name == "chat_template_kwargs" and isinstance(value, dict | None):  # null: not even a run's
                value = {variable: parse_json_or_keep(it) for variable, it in (value or {}).items()}
            if values.setdefault(name, value) != value:
                cause = f"--{given_as[name]} and --{given}{where} name one setting and disagree"
                faults.add(InputError(f"{cause}: {values[name]} against {value}.", "Give only one of them."))
            given_as[name] = given
        if parsed.get("bf16") is False:
            # As in TRL: without bfloat16, and unless another dtype is named, the run is in float32.
            values.setdefault("dtype", "float32")
        return values

    def _check_location(self, name: str, label: str, value: object) -> None:
        if self._fields[name].metadata["takes_url"]:
            check_path_or_url(label, value)
        elif self._fields[name].metadata["is_path"]:
            has_remote_dir = name == "output_dir" and "remote_dir" in self._fields
            require_local_path(label, value, _REMOTE_DIR_ADVICE if has_remote_dir else _COPY_ADVICE)

    def _explain_parse_error(self, message: str, where: str) -> InputError:
        if unknown := re.match(r"unrecognized arguments: (\S+)", message, re.IGNORECASE):
            return InputError(
                f"{unknown[1]!r} follows no flag.",
                "Put its --flag before each value, quote values that have spaces or a *, and write lists as [a,b].",
            )
        key = re.search(r'key "(\w+)"', message)
        value = re.search(r".*(?:Got|Given) value: (.*)\Z", message, re.DOTALL)
        if key and value and key[1] in DTYPE_SWITCHES and value[1] == "auto":
            return InputError(
                f"--{key[1]}{where} can't be 'auto'.", "Remove it: --dtype auto is the default."
            )
        if key and value:
            hint = self._fields[key[1]].type if key[1] in self._fields else bool
            return InputError(f"--{key[1]}{where} can't be {value[1]!r}.", f"Give {format_type_hint(hint)}.")
        return InputError(f"{message}{where}.", f"See `{self._parser.prog} --help`.")


def _split_flag_and_value(words: Sequence[str]) -> tuple[str, object]:
    """Split a flag and the words after it into name and value. Words that follow no flag have an empty name."""
    found = _FLAG_PATTERN.fullmatch(words[0])
    if found is None:
        return "", None
    return found[1], found[2] if found[2] is not None else " ".join(words[1:]) or True


def format_flag_help(field: dataclasses.Field[object]) -> str:
    """A flag's help, with its choices, default and other names."""
    text = field.metadata["help"]
    if typing.get_origin(functools.reduce(operator.or_, _union_members(field.type))) is Literal:
        text += f" Choices: {format_type_hint(field.type)}."
    if field.default is dataclasses.MISSING:
        text += " Required."
    elif field.default is not None:
        text += f" Default: {str(field.default).lower()}."
    return text + "".join(f" Also --{alias}." for alias in field.metadata["aliases"])


def format_type_hint(hint: object) -> str:
    """A flag's type in words, such as "a number or auto"."""
    words = {int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a mapping"}
    choices: list[str] = []
    for member in _union_members(hint):
        if typing.get_origin(member) is Literal:
            choices += typing.get_args(member)
        else:
            choices += ["true", "false"] if member is bool else [words[typing.get_origin(member) or member]]
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))


def _union_members(hint: object) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [member for member in (typing.get_args(hint) if is_union else [hint]) if member is not type(None)]


def parse_duration(text: str) -> float:
    """Parse `1h30m` and the like into seconds, or one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    number = r"\d+(?:\.\d+)?"
    text = text.strip().lower()
    seconds = 0.0
    if re.fullmatch(rf"(?:{number} ?[dhms] ?)+", text):
        seconds = sum(float(count) * units[unit] for count, unit in re.findall(rf"({number}) ?(\w)", text))
    elif re.fullmatch(rf"(?:\d+-)?{number}(?::\d+){{0,2}}", text):
        counts = re.split("[-:]", text)
        order = "dhms" if "-" in text else "hms" if len(counts) == 3 else "ms"
        seconds = sum(float(count) * units[unit] for count, unit in zip(counts, order, strict=False))
    if seconds <= 0:
        raise InputError(
            f"--time_limit {text} is not a length of time.",
            "Write it as 45s, 90m, 12h, 1-12:00:00 or minutes.",
        )
    return seconds
