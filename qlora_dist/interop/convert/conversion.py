"""A conversion under way. Each key of the file is taken out of it once, and ends as a flag or a comment."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from qlora_dist.config.settings import FLAGS
from qlora_dist.interop.convert.mapping import DEFAULTS

NO_EQUIVALENT = "Nothing here does that."


class Conversion:
    def __init__(self, path: Path, trainer: str, given: Mapping[str, object]) -> None:
        self.path = path
        self.trainer = trainer
        self.given = {key: value for key, value in given.items() if value is not None}
        self.left: dict[str, Any] = DEFAULTS[trainer] | self.given
        self.flags: dict[str, Any] = {}
        self.needless: dict[str, list[str]] = defaultdict(list)
        self.needless["they are empty"] = [key for key in given if key not in self.left]
        self.cautions: list[str] = []
        self.unsupported: list[str] = []
        self._origins: dict[str, str] = {}

    def take(self, key: str, default: object = None) -> Any:
        return self.left.pop(key, default)

    def set(self, flag: str, value: object, *keys: str) -> None:
        """`keys` are those that the value comes from."""
        if self.flags.setdefault(flag, value) != value:
            self.refuse(" and ".join(keys), f"Another key already makes {flag} {self.flags[flag]}. Keep one.")
        named = [key for key in keys if key in self.given]
        if named != [flag]:
            self._origins[flag] = f"from {', '.join(named)}" if named else f"{self.trainer}'s default"

    def drop(self, key: str, reason: str) -> None:
        self.take(key)
        self.needless[reason] += [key] if key in self.given else []

    def refuse(self, what: str, why: str = NO_EQUIVALENT) -> None:
        self.unsupported.append(f"{what}: {why}")

    def to_yaml(self) -> str:
        command = self.flags.get("objective", "sft")
        lines = [
            _comment(f"Converted from {self.path.name}, a config of {self.trainer}."),
            _comment(f"Run it with: qlora-dist {command} --config THIS_FILE"),
            *(_comment(f"UNSUPPORTED {it}") for it in self.unsupported),
            *(_comment(f"Check: {it}") for it in self.cautions),
            "",
        ]
        for flag in (it for it in FLAGS if it in self.flags):
            own = yaml.safe_dump({flag: self.flags[flag]}, allow_unicode=True, sort_keys=False, width=10**6)
            own, origin = own.removesuffix("\n"), self._origins.get(flag)
            if origin and "\n" not in own:
                lines.append(f"{own}  {_comment(origin)}")
            else:
                lines += [_comment(origin), own] if origin else [own]
        lines.append("")
        lines += [
            _comment(f"Needless, as {reason}: {', '.join(keys)}")
            for reason, keys in self.needless.items()
            if keys
        ]
        return "\n".join(lines).rstrip("\n") + "\n"


def _comment(text: str) -> str:
    """A line break in a user's key must not start a line of YAML."""
    return "# " + "".join(it if it.isprintable() else " " for it in text)
