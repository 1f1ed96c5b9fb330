"""A text that notices when a reward function takes it for a list of messages, even if a `try` hides the error."""

from collections.abc import Iterator
from typing import Any, SupportsIndex


class WatchedText(str):
    """Behaves as its text. `misuses` gets each key that is asked of a character, as in `text[0]["content"]`."""

    misuses: list[str]

    def __new__(cls, text: str, misuses: list[str] | None = None) -> "WatchedText":
        watched = super().__new__(cls, text)
        watched.misuses = [] if misuses is None else misuses
        return watched

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        return _Character(super().__getitem__(key), self.misuses)

    def __iter__(self) -> Iterator[str]:
        return (_Character(it, self.misuses) for it in super().__iter__())


class _Character(WatchedText):
    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            self.misuses.append(key)
        return super().__getitem__(key)

    @property
    def get(self) -> object:
        self.misuses.append("get")
        raise AttributeError("'str' object has no attribute 'get'")
