"""Frozen base weights that outlive one run, so that the next run of a sweep needn't read and quantise them."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class KeptBase:
    def __init__(self) -> None:
        self._form: Hashable = None
        self._tensors: dict[tuple[str, str], Any] = {}

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def expect(self, form: Hashable) -> None:
        """Forget all unless it is of this `form`: which weights they are, and how they are held."""
        if form != self._form:
            self._tensors.clear()
        self._form = form

    def get(self, name: str, kind: str, load: Callable[[], T]) -> T:
        if (name, kind) not in self._tensors:
            self._tensors[name, kind] = load()
        return self._tensors[name, kind]
