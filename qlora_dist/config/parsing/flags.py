"""Typed flags, declared by settings classes and checked by jsonargparse."""

import dataclasses
import difflib
import functools
import math
import operator
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jsonargparse import SUPPRESS, ArgumentError, ArgumentParser

from qlora_dist.errors import InputError

# TRL's switches for the compute type.
_DTYPE_SWITCHES = {"bf16": "bfloat16", "fp16": "float16"}
_REPLACED = {
    "max_seq_length": "Use --max_length.",
    "load_in_4bit": "Use --quantization nf4, which is the default.",
    "load_in_8bit": "Use --quantization int8.",
    "torch_dtype": "Use --dtype.",
    "use_peft": "LoRA is on unless --lora_r is 0.",
    "dataset_name": "Use --dataset.",
    "fsdp": "Use --strategy fsdp.",
    "logging_dir": "Remove it: trackers write under --output_dir.",
    "overwrite_output_dir": "Use --resume never, which moves the earlier run aside.",
    "per_device_eval_batch_size": "Remove it: evaluation uses the training micro-batch.",
    "padding_free": "Remove it: the fast step has no padding.",
    "hub_token": "Set HF_TOKEN, or run `hf auth login`, so that no token is stored with the run.",
}
# What people guess, and what Axolotl says.
_OTHER_WORDS = {
    "model": "base_model",
    "data": "dataset",
    "datasets": "dataset",
    "output": "output_dir",
    "lr": "learning_rate",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
    "batch_size": "global_batch_size",
    "micro_batch_size": "per_device_batch_size",
    "sequence_len": "max_length",
    "sample_packing": "packing",
    "val_set_size": "eval_fraction",
}


class Flags:
    """The flags of one command. Values come back under their own names, and only if they were given."""

    def __init__(self, command: str, description: str, parts: Sequence[Any]) -> None:
        self._parser = ArgumentParser(
            prog=f"qlora-dist {command}",
            usage="%(prog)s [--flag VALUE ...]",
            description=description,
            exit_on_error=False,
            allow_abbrev=False,
        )
        self._fields: dict[str, dataclasses.Field[Any]] = {}
        for part in parts:
            group = self._parser.add_argument_group(part.__doc__)
            for field in dataclasses.fields(part):
                self._add(group, field)
        if "dtype" in self._fields:
            for name in _DTYPE_SWITCHES:
                self._parser.add_argument(
                    f"--{name}", type=bool, nargs="?", const=True, default=SUPPRESS, help=SUPPRESS
                )

    def _add(self, group: Any, field: dataclasses.Field[Any]) -> None:
        options: dict[str, Any] = {"default": SUPPRESS, "type": field.type, "metavar": field.name.upper()}
        if field.type == str | None:
            # An optional string is first read as YAML, where "### Answer:" is a comment, and so null.
            options["type"] = str
        elif bool in _members(field.type):
            options.update(nargs="?", const=True)
        for name in (field.name, *field.metadata["aliases"]):
            self._fields[name] = field
            shown = describe_flag(field).replace("%", "%%") if name == field.name else SUPPRESS
            group.add_argument(f"--{name}", help=shown, **options)

    def from_argv(self, argv: Sequence[str]) -> dict[str, Any]:
        # jsonargparse rewrites a bare --print_config for an action of its own, which we don't use.
        words = [f"{word}=true" if word == "--print_config" else word for word in argv]
        return self._checked(functools.partial(self._parser.parse_args, words), "")

    def from_mapping(self, values: Mapping[str, Any], where: str) -> dict[str, Any]:
        for name in values:
            if name not in self._fields and name not in _DTYPE_SWITCHES:
                raise self._unknown(name, where)
        given = {name: value for name, value in values.items() if value is not None}
        unset = {
            self._fields[name].name: None for name in values if name not in given and name in self._fields
        }
        return unset | self._checked(functools.partial(self._parser.parse_object, given), where)

    def _checked(self, parse: Any, where: str) -> dict[str, Any]:
        try:
            parsed = parse(defaults=False)
        except ArgumentError as error:
            raise self._explain(str(error), where) from None
        values: dict[str, Any] = {}
        given_as: dict[str, str] = {}
        for given, value in parsed.as_dict().items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"--{given}{where} is {value}.", "Give a finite number.")
            if given in _DTYPE_SWITCHES and not value:
                continue
            name, value = (
                ("dtype", _DTYPE_SWITCHES[given])
                if given in _DTYPE_SWITCHES
                else (self._fields[given].name, value)
            )
            if values.setdefault(name, value) != value:
                raise InputError(
                    f"--{given_as[name]} and --{given}{where} name one setting and disagree:"
                    f" {values[name]} against {value}.",
                    "Give only one of them.",
                )
            given_as[name] = given
        if parsed.get("bf16") is False:
            # As in TRL: without bfloat16, and unless another type is named, the run is in float32.
            values.setdefault("dtype", "float32")
        return values

    def _explain(self, message: str, where: str) -> InputError:
        if unknown := re.match(r"unrecognized arguments: (\S+)", message, re.IGNORECASE):
            if unknown[1].startswith("-"):
                return self._unknown(unknown[1].lstrip("-").partition("=")[0], where)
            return InputError(
                f"{unknown[1]!r} follows no flag.",
                "Put its --flag before each value, quote values that have spaces or a *, and write lists as [a,b].",
            )
        key = re.search(r'key "(\w+)"', message)
        value = re.search(r"(?:Got|Given) value: (.*)\Z", message, re.DOTALL)
        if key and value:
            hint = self._fields[key[1]].type if key[1] in self._fields else bool
            return InputError(f"--{key[1]}{where} can't be {value[1]!r}.", f"Give {describe_type(hint)}.")
        return InputError(f"{message}{where}.", f"See `{self._parser.prog} --help`.")

    def _unknown(self, name: str, where: str) -> InputError:
        meant = _OTHER_WORDS.get(name, name.replace("-", "_"))
        close = difflib.get_close_matches(meant, self._fields, n=1, cutoff=0.75)
        guess = f"Did you mean --{close[0]}? " if close else "Remove it. "
        fix = _REPLACED.get(name, f"{guess}`{self._parser.prog} --help` lists the flags.")
        return InputError(f"--{name}{where} is not a flag of `{self._parser.prog}`.", fix)


def describe_flag(field: dataclasses.Field[Any]) -> str:
    """A flag's help, with its choices, default and other names."""
    text = field.metadata["help"]
    if typing.get_origin(functools.reduce(operator.or_, _members(field.type))) is Literal:
        text += f" Choices: {describe_type(field.type)}."
    if field.default is dataclasses.MISSING:
        text += " Required."
    elif field.default is not None:
        text += f" Default: {str(field.default).lower()}."
    return text + "".join(f" Also --{alias}." for alias in field.metadata["aliases"])


def describe_type(hint: Any) -> str:
    words = {int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a mapping"}
    choices: list[str] = []
    for member in _members(hint):
        if typing.get_origin(member) is Literal:
            choices += typing.get_args(member)
        else:
            choices += ["true", "false"] if member is bool else [words[typing.get_origin(member) or member]]
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))


def _members(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [member for member in (typing.get_args(hint) if is_union else [hint]) if member is not type(None)]
