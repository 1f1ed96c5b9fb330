"""The reference model, as all that is needed of it: each answer's log-probability under the run's first weights."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from qlora_dist.data.cache.store import Example
from qlora_dist.objectives.base import Group, Score, count_supervised

REFERENCE_FILE = "reference.npz"


@dataclass
class Reference:
    """An example is found by its content, so no order, weight or layout matters."""

    log_probs: dict[int, float] = field(default_factory=dict)
    seconds: float = 0.0
    """That scoring has taken."""

    def __getitem__(self, example: Example) -> float:
        return self.log_probs[_digest(example)]

    def lacking(self, groups: Iterable[Group]) -> list[Group]:
        return [it for it in groups if any(_digest(example) not in self.log_probs for example in it.examples)]

    def add(self, groups: list[Group], score: Score) -> None:
        """The live model must be the reference."""
        for group, log_probs in zip(groups, score(groups), strict=True):
            parts = log_probs.split(list(map(count_supervised, group.examples)))
            for example, part in zip(group.examples, parts, strict=True):
                self.log_probs.setdefault(_digest(example), part.sum().item())

    def to_bytes(self, model: str) -> bytes:
        """`model` tells this reference from others."""
        buffer = io.BytesIO()
        digests = np.fromiter(self.log_probs, np.uint64)
        values = np.fromiter(self.log_probs.values(), np.float32)
        np.savez(buffer, model=model, seconds=self.seconds, digests=digests, log_probs=values)
        return buffer.getvalue()

    @classmethod
    def read(cls, path: Path, model: str | None) -> "Reference":
        """Empty if there is no file, or if it is of another `model`."""
        if not path.is_file():
            return cls()
        with np.load(path, allow_pickle=False) as stored:
            if model not in (None, str(stored["model"])):
                return cls()
            pairs = zip(stored["digests"].tolist(), stored["log_probs"].tolist(), strict=True)
            return cls(dict(pairs), float(stored["seconds"]))


def _digest(example: Example) -> int:
    return xxhash.xxh3_64_intdigest(np.stack(example).astype("<i8").tobytes())
