"""Typed flags, declared by settings classes and checked by jsonargparse."""

import dataclasses
import functools
import math
import operator
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from jsonargparse import SUPPRESS, ArgumentError, ArgumentParser, Namespace

from qlora_dist.config.fields import flags_of, refuse_url, unquoted
from qlora_dist.config.parsing.advice import advise, find_replacement
from qlora_dist.config.parsing.faults import Faults
from qlora_dist.errors import InputError

# TRL's switches for the compute type.
_DTYPE_SWITCHES = {"bf16": "bfloat16", "fp16": "float16"}
# jsonargparse reads each string in a dict[str, Any] as YAML again: "007" is 7, and "# Rules" is null.
_HOLDING_TEXT = {
    "dataset": list[str | dict] | dict | str,
    "eval_dataset": list[str | dict] | dict | str | None,
    "messages": list[dict] | None,
    "prompt_column": list[str] | str,
    "chat_template_kwargs": dict | None,
}
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


class Flags:
    """The flags of one command. Values come back under their own names, and only if they were given."""

    def __init__(self, command: str, description: str, parts: Sequence[type]) -> None:
        self._parser = ArgumentParser(
            prog=f"qlora-dist {command}",
            usage="%(prog)s [--flag VALUE ...]",
            description=description,
            exit_on_error=False,
            allow_abbrev=False,
        )
        self._fields: dict[str, dataclasses.Field[object]] = {}
        for part in parts:
            group = self._parser.add_argument_group(part.__doc__)
            for field in flags_of(part):
                self._add(group.add_argument, field)
        if "dtype" in self._fields:
            for name in _DTYPE_SWITCHES:
                self._parser.add_argument(
                    f"--{name}", type=bool, nargs="?", const=True, default=SUPPRESS, help=SUPPRESS
                )

    def _add(self, add_argument: Callable[..., object], field: dataclasses.Field[object]) -> None:
        options: dict[str, Any] = {"default": SUPPRESS, "type": field.type, "metavar": field.name.upper()}
        if field.type == str | None:
            # An optional string is first read as YAML, where "### Answer:" is a comment, and so null.
            options["type"] = str
        elif field.name in _HOLDING_TEXT:
            options["type"] = _HOLDING_TEXT[field.name]
        elif bool in _members(field.type):
            options.update(nargs="?", const=True)
        for name in (field.name, *field.metadata["aliases"]):
            self._fields[name] = field
            shown = describe_flag(field).replace("%", "%%") if name == field.name else SUPPRESS
            add_argument(f"--{name}", help=shown, **options)

    def from_argv(self, argv: Sequence[str]) -> dict[str, Any]:
        """Read a command line, or raise all its faults."""
        faults = Faults()
        values = self.read_argv(argv, faults)
        faults.raise_any()
        return values

    def read_argv(self, argv: Sequence[str], faults: Faults) -> dict[str, Any]:
        """Return the good flags of a command line, and note the others in `faults`."""
        # jsonargparse rewrites a bare --print_config for an action of its own, which we don't use.
        words = [f"{word}=true" if word == "--print_config" else word for word in argv]
        try:
            return self._settle(self._parser.parse_args(words, defaults=False).as_dict(), "", faults)
        except ArgumentError as error:
            first_fault = self._explain(str(error), "")
        # jsonargparse stops at the first fault, so it gets the flags one by one.
        starts = sorted({0, *(index for index, word in enumerate(words) if _FLAG.fullmatch(word))})
        groups = [words[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        named = [_name_and_value(group) for group in groups]
        parsed: dict[str, object] = {}
        for group, (name, _) in zip(groups, named, strict=True):
            parsed |= self._parse_one(
                name, functools.partial(self._parser.parse_args, group), dict(named), "", faults
            )
        if not faults:
            faults.add(first_fault)
        return self._settle(parsed, "", faults)

    def read_mapping(self, values: Mapping[str, object], where: str, faults: Faults) -> dict[str, Any]:
        """Return the good flags of a file or a call, and note the others in `faults`. None unsets a flag."""
        parsed: dict[str, object] = {}
        unset: dict[str, object] = {}
        for name, value in values.items():
            if value is None and name in self._fields:
                unset[self._fields[name].name] = None
            elif value is not None or name not in _DTYPE_SWITCHES:
                parse = functools.partial(self._parser.parse_object, {name: value})
                parsed |= self._parse_one(name, parse, values, where, faults)
        return unset | self._settle(parsed, where, faults)

    def _parse_one(
        self,
        name: str,
        parse: Callable[..., Namespace],
        given: Mapping[str, object],
        where: str,
        faults: Faults,
    ) -> dict[str, object]:
        is_switch = name in _DTYPE_SWITCHES and "dtype" in self._fields
        if name and name not in self._fields and not is_switch:
            cause = f"--{name}{where} is not a flag of `{self._parser.prog}`."
            meant = self._fields.get(find_replacement(name, self._fields) or "")
            faults.add(
                InputError(cause, advise(name, given, self._fields)), about=meant.name if meant else None
            )
            return {}
        try:
            return parse(defaults=False).as_dict()
        except ArgumentError as error:
            faults.add(
                self._explain(str(error), where),
                about=self._fields[name].name if name in self._fields else None,
            )
            return {}

    def _settle(self, parsed: Mapping[str, object], where: str, faults: Faults) -> dict[str, Any]:
        """Put each value under its flag's own name."""
        values: dict[str, Any] = {}
        given_as: dict[str, str] = {}
        for given, value in parsed.items():
            if isinstance(value, float) and not math.isfinite(value):
                faults.add(InputError(f"--{given}{where} is {value}.", "Give a finite number."), about=given)
                continue
            if given in _DTYPE_SWITCHES and not value:
                continue
            name, value = (
                ("dtype", _DTYPE_SWITCHES[given])
                if given in _DTYPE_SWITCHES
                else (self._fields[given].name, value)
            )
            if self._fields[name].metadata["is_path"]:
                try:
                    refuse_url(f"--{given}{where}", value)
                except InputError as error:
                    faults.add(error, about=name)
                    continue
            if name == "chat_template_kwargs" and isinstance(value, dict | None):  # null: not even a run's
                value = {variable: unquoted(it) for variable, it in (value or {}).items()}
            if values.setdefault(name, value) != value:
                cause = f"--{given_as[name]} and --{given}{where} name one setting and disagree"
                faults.add(InputError(f"{cause}: {values[name]} against {value}.", "Give only one of them."))
            given_as[name] = given
        if parsed.get("bf16") is False:
            # As in TRL: without bfloat16, and unless another type is named, the run is in float32.
            values.setdefault("dtype", "float32")
        return values

    def _explain(self, message: str, where: str) -> InputError:
        if unknown := re.match(r"unrecognized arguments: (\S+)", message, re.IGNORECASE):
            return InputError(
                f"{unknown[1]!r} follows no flag.",
                "Put its --flag before each value, quote values that have spaces or a *, and write lists as [a,b].",
            )
        key = re.search(r'key "(\w+)"', message)
        value = re.search(r".*(?:Got|Given) value: (.*)\Z", message, re.DOTALL)
        if key and value and key[1] in _DTYPE_SWITCHES and value[1] == "auto":
            return InputError(
                f"--{key[1]}{where} can't be 'auto'.", "Remove it: --dtype auto is the default."
            )
        if key and value:
            hint = self._fields[key[1]].type if key[1] in self._fields else bool
            return InputError(f"--{key[1]}{where} can't be {value[1]!r}.", f"Give {describe_type(hint)}.")
        return InputError(f"{message}{where}.", f"See `{self._parser.prog} --help`.")


def _name_and_value(words: Sequence[str]) -> tuple[str, object]:
    """Of a flag and the words after it. Words that follow no flag have an empty name."""
    found = _FLAG.fullmatch(words[0])
    if found is None:
        return "", None
    return found[1], found[2] if found[2] is not None else " ".join(words[1:]) or True


def describe_flag(field: dataclasses.Field[object]) -> str:
    """A flag's help, with its choices, default and other names."""
    text = field.metadata["help"]
    if typing.get_origin(functools.reduce(operator.or_, _members(field.type))) is Literal:
        text += f" Choices: {describe_type(field.type)}."
    if field.default is dataclasses.MISSING:
        text += " Required."
    elif field.default is not None:
        text += f" Default: {str(field.default).lower()}."
    return text + "".join(f" Also --{alias}." for alias in field.metadata["aliases"])


def describe_type(hint: object) -> str:
    words = {int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a mapping"}
    choices: list[str] = []
    for member in _members(hint):
        if typing.get_origin(member) is Literal:
            choices += typing.get_args(member)
        else:
            choices += ["true", "false"] if member is bool else [words[typing.get_origin(member) or member]]
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))


def _members(hint: object) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [member for member in (typing.get_args(hint) if is_union else [hint]) if member is not type(None)]
