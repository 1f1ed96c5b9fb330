"""How a settings class declares a flag."""

import dataclasses
import json
import re
from typing import Any

from qlora_dist.errors import InputError

REQUIRED: Any = dataclasses.MISSING
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+._-]+):/")


def flag(
    default: object,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    may_change: bool = False,
    is_path: bool = False,
) -> Any:
    """A dataclass field that is also the flag `--<field name>`.

    `aliases` are other tools' names for it. `may_change` marks a flag whose value a resumed run may
    change, because it leaves the result alone or because the content it points to is compared instead.
    `is_path` marks one that may name a local file or folder, and takes no URL.
    """
    metadata = {"help": help, "aliases": aliases, "may_change": may_change, "is_path": is_path}
    return dataclasses.field(default=default, metadata=metadata)


def flags_of(part: type) -> list[dataclasses.Field[Any]]:
    """The fields of a settings class that `flag` made."""
    return [field for field in dataclasses.fields(part) if "help" in field.metadata]


def refuse_url(name: str, value: object) -> None:
    """A path would be made of it. `Path` has by now turned a caller's `s3://` into `s3:/`."""
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and (scheme := _URL.match(text)):
            raise InputError(
                f"{name} takes a local path, and is a URL that starts with {scheme[1]}://.",
                "Give a local or mounted folder or file, and copy it to or from there yourself."
                " For a path that really starts so, put ./ in front.",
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
