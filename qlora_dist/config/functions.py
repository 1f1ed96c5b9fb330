"""How a flag names a Python function: a metric, a reward or a tool."""

from typing import NamedTuple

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

    @classmethod
    def parse(cls, text: str) -> "FunctionSpec | None":
        """Reads FILE.py:FUNCTION, MODULE:FUNCTION or, as TRL spells it, MODULE.FUNCTION."""
        origin, _, name = text.rpartition(":" if ":" in text else ".")
        is_module = all(map(str.isidentifier, origin.split("."))) and not text.endswith(".py")
        is_known = is_module or origin.endswith(".py") or origin == PYTHON_CALLABLE_MARKER
        return cls(origin, name) if is_known and name.isidentifier() else None

    @property
    def file(self) -> str | None:
        return self.origin if self.origin and self.origin.endswith(".py") else None
