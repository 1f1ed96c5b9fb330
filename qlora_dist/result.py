"""The records of a run that programs read: metrics.jsonl and result.json."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from qlora_dist.errors import ExitCode
from qlora_dist.runtime.files import write_atomically

METRICS_FILE = "metrics.jsonl"

RunStatus = Literal["finished", "stopped", "failed_gate", "diverged", "no_signal"]
STATUSES_WITHOUT_MODEL = ("diverged", "no_signal")
"""Of the runs that have ended for good, and have left no model."""


class MetricsFile:
    """Appends to metrics.jsonl. Each checkpoint carries a copy, so after a resume each step stands once."""

    def __init__(self, folder: Path | None, history: bytes) -> None:
        """`folder` is None on the ranks that write nothing."""
        self._path = folder and folder / METRICS_FILE
        if self._path:
            write_atomically(self._path, history)

    def append(self, line: Mapping[str, object]) -> None:
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps(replace_non_finite(line)) + "\n")

    def content(self) -> bytes:
        return self._path.read_bytes() if self._path else b""


def replace_non_finite(line: Mapping[str, object]) -> dict[str, object]:
    """Replace NaN and infinities by None, since JSON has neither."""
    return {key: None if isinstance(it, float) and not math.isfinite(it) else it for key, it in line.items()}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / METRICS_FILE).read_bytes().splitlines()]


@dataclass(frozen=True, kw_only=True)
class RankResult:
    """One rank's host and memory in a run."""

    host: str
    base_weight_bytes: int
    peak_memory_bytes: int


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """How a run ended: the content of result.json."""

    status: RunStatus
    stop_reason: str | None
    strategy: str
    world_size: int
    device: str
    device_name: str
    dtype: str
    fast_path: bool
    steps: int
    skipped_updates: int
    train_loss: float | None
    eval_loss: float | None
    best_eval_loss: float | None
    tokens: int
    train_seconds: float
    tokens_per_s: float
    ranks: list[RankResult]
    objective: str = "sft"
    base_matmul: str = "exact"
    best_step: int | None = None
    base_eval_loss: float | None = None
    base_metrics: dict[str, float] = field(default_factory=dict)
    eval_metrics: dict[str, float] = field(default_factory=dict)
    change_intervals: dict[str, list[float]] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)
    """The 95% intervals of accuracy and macro_f1 in `eval_metrics`."""
    teacher_metrics: dict[str, float] = field(default_factory=dict)
    """In distill: the teacher's scores on the held-out rows."""
    no_signal: str | None = None
    """In grpo: why the last updates had nothing to learn from, if that ended the run or held all through it."""

    def found_in(self, folder: Path) -> "RunResult":
        """Return a copy that also knows its `output_dir` and `history`. result.json holds neither."""
        located = dataclasses.replace(self)
        history = read_metrics(folder) if (folder / METRICS_FILE).exists() else []
        vars(located).update(_output_dir=folder.absolute(), _history=history)
        return located

    @property
    def output_dir(self) -> Path | None:
        return vars(self).get("_output_dir")

    @property
    def history(self) -> list[dict[str, float | None]]:
        """The lines of metrics.jsonl. Empty on a node whose disk has no copy of the run."""
        return vars(self).get("_history", [])

    @property
    def exit_code(self) -> int:
        return ExitCode[self.status.upper()].value

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "RunResult":
        return cls(**{**fields, "ranks": [RankResult(**rank) for rank in fields["ranks"]]})
