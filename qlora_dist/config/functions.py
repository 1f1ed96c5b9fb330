"""How a flag names a Python function: a metric, a reward or a tool. A reward may also be a model."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from qlora_dist.config.flags import is_url

BUILT_IN_METRICS = ("exact_match", "final_number", "json_match", "chrf")
LABEL_METRICS = ("accuracy", "macro_f1")
"""The scores of a classification. A run with --choices always has them."""
PYTHON_CALLABLE_MARKER = "<python>"
"""Stands for the file of a function that was given to a Python call."""


class FunctionSpec(NamedTuple):
    """Where a function is found."""

    origin: str | None
    """A file, a module or `PYTHON_CALLABLE_MARKER`. None for one of ours."""
    name: str
    is_model: bool = False
    """Then it is a reward model, and `origin` is its folder or hub name."""

    @classmethod
    def parse(cls, text: str) -> "FunctionSpec | None":
        """Reads FILE.py:FUNCTION, MODULE:FUNCTION or, as TRL spells it, MODULE.FUNCTION."""
        origin, _, name = text.rpartition(":" if ":" in text else ".")
        is_module = all(map(str.isidentifier, origin.split("."))) and not text.endswith(".py")
        is_known = is_module or origin.endswith(".py") or origin == PYTHON_CALLABLE_MARKER
        return cls(origin, name) if is_known and name.isidentifier() else None

    @classmethod
    def parse_model(cls, text: str) -> "FunctionSpec | None":
        """Reads a reward model's folder or hub name. As in TRL, its metrics are named after the last part."""
        path = Path(os.path.expanduser(text))  # noqa: PTH111
        is_folder = any(os.path.isfile(path / it) for it in ("config.json", "adapter_config.json"))  # noqa: PTH113
        if not (is_folder or is_url(text) or ("/" in text and ":" not in text and not text.endswith(".py"))):
            return None
        return cls(text, re.sub(r"[^\w.-]", "_", path.absolute().name), is_model=True)

    @property
    def file(self) -> str | None:
        """The file or folder that it is read from, if it has one."""
        return self.origin if self.origin and (self.is_model or self.origin.endswith(".py")) else None
