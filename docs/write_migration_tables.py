"""Writes the tables at the end of docs/migrating.md from the mapping that `convert` uses."""

import json
from collections.abc import Iterable
from pathlib import Path

from qlora_dist.config import foreign_keys
from qlora_dist.config.foreign_keys import ALREADY_SO

_MARK = "<!-- `make docs` writes the rest of this page from qlora_dist/config/foreign_keys.py. -->\n"


def tables() -> str:
    read_together = {key for keys in foreign_keys.READ_TOGETHER for key in keys.split()}
    needless = {key for keys in foreign_keys.NEEDLESS.values() for key in keys.split()}
    renamed: dict[str, list[str]] = {}
    for key, flag in foreign_keys.CONVERTED_NAMES.items():
        if key not in {*read_together, *needless, *foreign_keys.UNSUPPORTED}:
            renamed.setdefault(flag, []).append(key)
    sections = [
        _table(
            "Their defaults, which are written out",
            ("trainer", "where the file says nothing"),
            (
                (name, _code(f"{key}: {_value(it)}" for key, it in own.items()))
                for name, own in foreign_keys.DEFAULTS.items()
            ),
        ),
        _table(
            "Keys that are translated",
            ("theirs", "ours"),
            [(_code(keys.split()), ours) for keys, ours in foreign_keys.READ_TOGETHER.items()]
            + [(_code(keys), f"`{flag}`") for flag, keys in renamed.items()],
        ),
        _table(
            "Templates that have a twin here",
            ("trainer", "theirs: ours"),
            (
                (name, _code(f"{key}: {it}" for key, it in own.items()))
                for name, own in foreign_keys.SAME_TEMPLATES.items()
            ),
        ),
        _table(
            "Keys that are needless",
            ("because", "keys"),
            [(reason, _code(keys.split())) for reason, keys in foreign_keys.NEEDLESS.items()]
            + [("it is so already", _code(f"{key}: {_value(it[0])}" for key, it in ALREADY_SO.items()))],
        ),
        _table(
            "Keys that are unsupported",
            ("key", "the way on"),
            (
                (f"`{key}`", why)
                for key, why in foreign_keys.UNSUPPORTED.items()
                if key not in read_together | needless
            ),
        ),
    ]
    return _MARK + "".join(sections)


def _table(title: str, heads: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = [heads, ("---", "---"), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {left} | {right} |\n" for left, right in lines)


def _code(texts: Iterable[str]) -> str:
    return ", ".join(f"`{it}`" for it in texts)


def _value(value: object) -> str:
    return json.dumps(value).replace('"', "")


if __name__ == "__main__":
    page = Path(__file__).with_name("migrating.md")
    page.write_text(page.read_text().partition(_MARK)[0] + tables())
