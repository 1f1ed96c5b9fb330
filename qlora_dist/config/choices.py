"""The value of --choices: a list of answers, a column, `auto` or `none`."""

import json
from typing import NamedTuple

import yaml

from qlora_dist.errors import InputError

_FIX = "Give two answers or more, such as [billing,refund]; the column that lists each row's; auto; or none."


class ChoicesFlag(NamedTuple):
    """What --choices asks for. With neither labels nor a column, it is `auto`."""

    labels: tuple[str, ...] = ()
    column: str | None = None


def parse_choices(given: list[str] | str | None) -> ChoicesFlag | None:
    """Checks the flag's value. None if answers are free text."""
    if isinstance(given, str) and (word := given.strip()):
        if word.startswith("["):
            raise InputError(
                f"--choices {word:.200} can't be read as a list.", "Put each answer in double quotes."
            )
        if word.lower() in ("none", "null"):
            return None
        return ChoicesFlag() if word == "auto" else ChoicesFlag(column=word)
    if given is None:
        return None
    if len(given) < 2 or not all(isinstance(it, str) and it.strip() for it in given):
        raise InputError(f"--choices is {given!r:.200}.", _FIX)
    if len(set(map(str.strip, given))) < len(given):
        stripped = [it.strip() for it in given]
        twice = next(it for it in stripped if stripped.count(it) > 1)
        raise InputError(f"--choices has {twice!r} twice.", "Give each once.")
    return ChoicesFlag(tuple(given))


def splits_by_label(given: list[str] | str | None) -> bool:
    """Whether a run with this --choices stratifies its held-out rows. No run from before the flag does."""
    return bool((asked := parse_choices(given)) and not asked.column)


def choices_as_typed(given: object) -> object:
    """Reads the flag so that each answer stays text. YAML would turn `no` into false, and `007` into 7."""
    if isinstance(given, str) and given.lstrip().startswith("["):
        try:
            return yaml.load(given, yaml.BaseLoader)
        except yaml.YAMLError:
            return given  # `parse_choices` refuses it.
    if isinstance(given, str):
        return [it.strip() for it in given.split(",")] if "," in given else given
    if not isinstance(given, list):
        return [given]
    return [json.dumps(it) if isinstance(it, int | float) else it for it in given]
