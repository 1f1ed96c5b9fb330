"""What every contender is asked to do. It goes to a peer's process as a JSON file."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LORA_R, LORA_ALPHA = 16, 32
LEARNING_RATE = 2e-4
SEED = 42


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    rows: str
    """A JSONL file of token ids and labels."""
    longest: int
    update_size: int
    dtype: str
    device: str
    ranks: int
    settings: dict[str, Any]
    """The contender's own, under its library's names."""
    folder: str
    checkout: str | None = None
    """Of qlora-dist, if not this one."""

    def accumulation(self, micro_batch: int) -> int:
        return self.update_size // (micro_batch * self.ranks)

    def micro_batch(self, wanted: int) -> int:
        return min(wanted, self.update_size // self.ranks)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, path: str) -> "Job":
        return cls(**json.loads(Path(path).read_text()))
