"""Settings of the hardware that `qlora-dist plan` plans for."""

import re
from dataclasses import dataclass

from qlora_dist.config.fields import flag, require_at_least, require_positive
from qlora_dist.errors import InputError

NO_DATASET = "YOUR_DATA"
"""Stands in the command that `plan` prints, if the data isn't named."""
_SIZE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(i?)B", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class HardwareSettings:
    """Hardware"""

    gpus: int | None = flag(None, "GPUs in the job, up to 8 on a node. Default: this machine's.")
    gpu_memory: str | None = flag(None, "Of each GPU, such as 24GiB. Default: that of this machine's.")
    gpu_tflops: float | None = flag(
        None, "Each GPU's dense 16-bit rate, for the time. Default: that of common cards of its size."
    )
    cpu_ranks: int | None = flag(None, "Plan for this many ranks on one node's CPU instead.")
    host_memory: str | None = flag(
        None, "Of each node, such as 256GiB. Default: this machine's; with gpu_memory, not checked."
    )

    def __post_init__(self) -> None:
        require_at_least(self, 1, "gpus", "cpu_ranks")
        require_positive(self, "gpu_tflops")
        if self.cpu_ranks and (self.gpus or self.gpu_memory or self.gpu_tflops):
            raise InputError(
                "--cpu_ranks plans for a run without GPUs.", "Remove it, or --gpus and --gpu_memory."
            )
        self.in_bytes("gpu_memory")
        self.in_bytes("host_memory")

    def in_bytes(self, name: str) -> int | None:
        if (text := getattr(self, name)) is None:
            return None
        match = _SIZE.fullmatch(text.strip())
        size = match and int(
            float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2].upper()))
        )
        if not size:
            raise InputError(
                f"--{name} can't be {text!r}.", "Give a size with its unit, such as 24GiB or 80GB."
            )
        return size
