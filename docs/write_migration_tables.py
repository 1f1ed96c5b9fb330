"""Writes the tables at the end of docs/migrating.md from the mapping that `convert` uses."""

import json
from collections.abc import Iterable
from pathlib import Path

from qlora_dist.config.parsing.foreign_keys import ALREADY_SO
from qlora_dist.interop.convert import mapping

_MARK = "<!-- `make docs` writes the rest of this page from qlora_dist/interop/convert/mapping.py. -->\n"


def tables() -> str:
    read_together = {key for keys in mapping.READ_TOGETHER for key in keys.split()}
    needless = {key for keys in mapping.NEEDLESS.values() for key in keys.split()}
    renamed: dict[str, list[str]] = {}
    for key, flag in mapping.RENAMED.items():
        if key not in {*read_together, *needless, *mapping.UNSUPPORTED}:
            renamed.setdefault(flag, []).append(key)
    sections = [
        _table(
            "Their defaults, which are written out",
            ("trainer", "where the file says nothing"),
            (
                (name, _code(f"{key}: {_value(it)}" for key, it in own.items()))
                for name, own in mapping.DEFAULTS.items()
            ),
        ),
        _table(
            "Keys that are translated",
            ("theirs", "ours"),
            [(_code(keys.split()), ours) for keys, ours in mapping.READ_TOGETHER.items()]
            + [(_code(keys), f"`{flag}`") for flag, keys in renamed.items()],
        ),
        _table(
            "Templates that have a twin here",
            ("trainer", "theirs: ours"),
            (
                (name, _code(f"{key}: {it}" for key, it in own.items()))
                for name, own in mapping.SAME_TEMPLATES.items()
            ),
        ),
        _table(
            "Keys that are needless",
            ("because", "keys"),
            [(reason, _code(keys.split())) for reason, keys in mapping.NEEDLESS.items()]
            + [("it is so already", _code(f"{key}: {_value(it[0])}" for key, it in ALREADY_SO.items()))],
        ),
        _table(
            "Keys that are unsupported",
            ("key", "the way on"),
            (
                (f"`{key}`", why)
                for key, why in mapping.UNSUPPORTED.items()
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
