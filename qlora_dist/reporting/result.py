"""How a run ended: the content of result.json."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from qlora_dist.errors import ExitCode

Status = Literal["finished", "stopped", "failed_gate", "diverged"]


@dataclass(frozen=True, kw_only=True)
class RankResult:
    host: str
    base_weight_bytes: int
    peak_memory_bytes: int


@dataclass(frozen=True, kw_only=True)
class RunResult:
    status: Status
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

    @property
    def exit_code(self) -> int:
        return ExitCode[self.status.upper()].value

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "RunResult":
        return cls(**{**fields, "ranks": [RankResult(**rank) for rank in fields["ranks"]]})
