"""metrics.jsonl. Each checkpoint carries a copy, so after a resume each step still stands once."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qlora_dist.runtime.files import write_atomically

METRICS_FILE = "metrics.jsonl"


class MetricsFile:
    def __init__(self, folder: Path | None, history: bytes) -> None:
        """`folder` is None on the ranks that write nothing."""
        self._path = folder and folder / METRICS_FILE
        if self._path:
            write_atomically(self._path, history)

    def append(self, line: Mapping[str, object]) -> None:
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps(finite(line)) + "\n")

    def content(self) -> bytes:
        return self._path.read_bytes() if self._path else b""


def finite(line: Mapping[str, object]) -> dict[str, object]:
    """JSON has no NaN."""
    return {key: None if isinstance(it, float) and not math.isfinite(it) else it for key, it in line.items()}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / METRICS_FILE).read_bytes().splitlines()]
