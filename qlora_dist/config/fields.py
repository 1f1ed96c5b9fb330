"""How a settings class declares a flag."""

import dataclasses
import json
from typing import Any

from qlora_dist.errors import InputError

REQUIRED: Any = dataclasses.MISSING


def flag(default: object, help: str, *, aliases: tuple[str, ...] = (), may_change: bool = False) -> Any:
    """A dataclass field that is also the flag `--<field name>`.

    `aliases` are other tools' names for it. `may_change` marks a flag whose value a resumed run may
    change, because it leaves the result alone or because the content it points to is compared instead.
    """
    metadata = {"help": help, "aliases": aliases, "may_change": may_change}
    return dataclasses.field(default=default, metadata=metadata)


def flags_of(part: type) -> list[dataclasses.Field[Any]]:
    """The fields of a settings class that `flag` made."""
    return [field for field in dataclasses.fields(part) if "help" in field.metadata]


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


def as_names(value: list[str] | str | None) -> list[str]:
    """A list, or names with commas between them."""
    names = value.split(",") if isinstance(value, str) else value or []
    return [name.strip() for name in names if name.strip()]


def unquoted(value: object) -> object:
    """A string that spells a JSON value, such as "false" or "5e-1", as that value. Any other stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return value
