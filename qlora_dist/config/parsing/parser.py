"""From a command line to settings: a flag beats the config file, which beats the launcher's config."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from qlora_dist.config.fields import flag
from qlora_dist.config.parsing.deepspeed_file import read_deepspeed_file
from qlora_dist.config.parsing.documents import KeyTwice, load_yaml
from qlora_dist.config.parsing.faults import Faults
from qlora_dist.config.parsing.flags import Flags
from qlora_dist.config.parsing.foreign_keys import trainer_of
from qlora_dist.config.parsing.launcher import read_launcher
from qlora_dist.config.settings import PARTS, Settings, build_part
from qlora_dist.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ConfigFlags:
    """Config file"""

    config: str | None = flag(
        None, "A YAML file of these flags. Flags on the command line beat it.", is_path=True
    )
    print_config: bool = flag(False, "Print the resulting settings as YAML, and exit. It takes no value.")


@dataclass(frozen=True)
class ParsedSettings:
    settings: Settings
    extra: Any
    notes: list[str]
    """What was overridden, for the log."""
    config_file: str | None = None
    given: frozenset[str] = frozenset()
    """The flags that are not left to a default."""


def parse_settings(
    argv: Sequence[str],
    *,
    command: str,
    description: str,
    extra: type | None = None,
    defaults: Mapping[str, object] | None = None,
    overrides: Mapping[str, object] | None = None,
) -> ParsedSettings:
    """Parse the flags of `sft`, and those of the command's own settings class `extra`.

    `defaults` stand below everything that the user gave, and so can make a required flag optional. `overrides` are
    one point of a sweep's grid.
    """
    flags = Flags(command, description, [ConfigFlags, *([extra] if extra else []), *PARTS.values()])
    faults = Faults()
    given = flags.read_argv(argv, faults) | flags.read_mapping(overrides or {}, " in --grid", faults)
    return _resolve(flags, given, "the command line", extra, defaults or {}, faults)


def settings_from_keywords(
    keywords: Mapping[str, object],
    *,
    command: str = "sft",
    extra: type | None = None,
    defaults: Mapping[str, object] | None = None,
) -> ParsedSettings:
    """The same for a Python call, whose keywords are the flags' names."""
    flags = Flags(command, "", [ConfigFlags, *([extra] if extra else []), *PARTS.values()])
    faults = Faults()
    given = flags.read_mapping(_plain(keywords), "", faults)
    return _resolve(flags, given | {"print_config": None}, "the call", extra, defaults or {}, faults)


def parts_from_keywords(keywords: Mapping[str, object], command: str, parts: Sequence[type]) -> list[Any]:
    """For a Python call whose command has only settings classes of its own."""
    faults = Faults()
    given = Flags(command, "", parts).read_mapping(_plain(keywords), "", faults)
    faults.raise_any()
    return [build_part(part, {name: it for name, it in given.items() if it is not None}) for part in parts]


def _plain(value: object) -> Any:
    """As a config file would give it. A sweep passes NumPy's numbers, which YAML can't store."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _resolve(
    flags: Flags,
    given: Mapping[str, object],
    origin: str,
    extra: type | None,
    defaults: Mapping[str, object],
    faults: Faults,
) -> ParsedSettings:
    layers = [(origin, given)]
    if path := str(given.get("config") or ""):
        try:
            in_file = _read_config_file(path, faults)
        except InputError as unreadable:
            faults.add(unreadable)
            faults.raise_any()
        if trainer := trainer_of(in_file):
            fix = f"Run `qlora-dist convert {shlex.quote(path)} > converted.yaml`, and give that file."
            faults.add(
                InputError(f"{path} is a config of {trainer}, whose keys and defaults are not ours.", fix)
            )
        layers.insert(0, (path, flags.read_mapping(in_file, f" in {path}", faults)))
    asked, _ = _merge(layers)
    launcher = read_launcher(os.environ, faults)
    if path := str(asked.get("deepspeed") or launcher.get("deepspeed") or ""):
        with faults.collecting(about="strategy"):
            layers.insert(
                0, (path, flags.read_mapping(read_deepspeed_file(path).flags, f" from {path}", faults))
            )
    layers.insert(0, ("the launcher's config", launcher))
    values, notes = _merge(layers)
    notes += _drop_superseded(values, asked)
    names = frozenset(values)
    values = {**defaults, **values}
    required = {"base_model": "-", "dataset": "-", "objective": values.get("objective", "sft")}
    settings = faults.build(Settings.from_flat, values, required)
    if values.get("print_config"):
        print(settings.to_yaml(), end="")
        raise SystemExit(0)
    return ParsedSettings(
        settings, build_part(extra, values) if extra else None, notes, values.get("config"), names
    )


def _merge(layers: Sequence[tuple[str, Mapping[str, object]]]) -> tuple[dict[str, Any], list[str]]:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    notes = []
    for origin, layer in layers:
        for name, value in layer.items():
            if name in values and values[name] not in (value, None):
                if (
                    value == "auto"
                    and name in ("strategy", "dtype")
                    and origins[name].startswith("the launcher")
                ):
                    continue
                notes.append(f"{name}: {value} from {origin} overrides {values[name]} from {origins[name]}.")
            values[name], origins[name] = value, origin
    return {name: value for name, value in values.items() if value is not None}, notes


def _drop_superseded(values: dict[str, object], asked: Mapping[str, object]) -> list[str]:
    """Remove what the launcher's files set only for the sake of something that the user has overridden."""
    strategy = str(values.get("strategy", "auto"))
    superseded = {
        "gradient_accumulation_steps": "global_batch_size" in asked,
        "shard_group_size": strategy != "hsdp",
        "offload": strategy == "ddp",
        "deepspeed": not strategy.startswith("zero"),
    }
    return [
        f"{name}: {values.pop(name)} from the launcher's config no longer applies."
        for name, is_superseded in superseded.items()
        if is_superseded and values.get(name) and name not in asked
    ]


def _read_config_file(path: str, faults: Faults) -> dict[str, Any]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        document = yaml.compose(text)
        try:
            loaded = load_yaml(text)
        except KeyTwice as twice:
            faults.add(InputError(f"{path}, {twice}.", "Keep the line that you mean."))
            loaded = load_yaml(text, last_wins=True)  # So that its other faults are found too.
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Can't read --config {path}: {error}", "Give a YAML file in UTF-8.") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} is not a mapping of flags.", "Write one `flag: value` on each line.")
    values: dict[str, Any] = {}
    for key, node in document.value:
        name = str(key.value)
        if name == "config":
            cause = f"{path}, line {key.start_mark.line + 1}: config names another config file."
            faults.add(InputError(cause, "Copy that file's lines here instead."))
            continue
        # A scalar is taken as typed, like a flag's value: YAML would turn `no` into false and `007` into 7.
        is_text = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        values[name] = node.value if is_text else loaded.get(name)
    return values
