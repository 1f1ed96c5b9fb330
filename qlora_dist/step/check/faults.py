"""A fault that the check on the real model found, and how the ranks agree on it."""

from dataclasses import dataclass

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime.ranks import Ranks


@dataclass(frozen=True)
class Fault:
    """Where the real model went wrong, and how."""

    place: str
    """A block, the embedding or the head."""
    stage: str
    detail: str
    is_arithmetic: bool = False
    """Other kernels may get it right. Otherwise data changed on its way, which no kernel of ours mends."""

    def __str__(self) -> str:
        return f"{self.place}, in {self.stage}: {self.detail}"


class CheckFailed(ExplainedError):
    """Raised on all ranks together."""

    def __init__(self, fault: Fault, where: str) -> None:
        self.fault = fault
        self.summary = f"on {where}, at {fault}"
        super().__init__(
            f"The model fails its check {self.summary}. No checkpoint is written from this state.",
            "Run the same command on other devices, or with other releases of torch and the driver;"
            " `qlora-dist doctor` tests a node and its links."
            + (" If 16 bits overflow or round too much, try another --dtype." if fault.is_arithmetic else "")
            + " If it fails alike everywhere, report it with that rank's log, from `logs/` in the run's folder.",
        )


def raise_together(fault: Fault | None, ranks: Ranks) -> None:
    """All ranks call this. If any found a fault, all raise the first one's."""
    for rank, (host, found) in enumerate(ranks.gather((ranks.host, fault))):
        if found:
            raise CheckFailed(found, f"rank {rank} ({host})")
