"""How fast these ranks multiply matrices and gather weights, measured in a fraction of a second."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from qlora_dist.runtime.ranks import Ranks

# Each test grows until it takes this long, so that starting it counts for little.
_LONG_ENOUGH_SECONDS = 0.002
_MATRIX_SIDES = [128 << shift for shift in range(7)]
_GATHERED_BYTES = [2**22, 2**24, 2**26, 2**28]
_ROUNDS = 3


@dataclass(frozen=True)
class Speeds:
    """Of the slowest rank, and the same on all."""

    matrix: float
    """Operations a second."""
    gather: float | None = None
    """Bytes a second of what all ranks put together, if that was measured."""
    gather_in_node: float | None = None
    """The same among a node's ranks. Only for several nodes, which all have as many ranks."""


def measure_matrix_rate(
    ranks: Ranks, multiply: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype
) -> float:
    """All ranks call it."""
    for side in _MATRIX_SIDES:
        # A card multiplies constant values faster, for they draw less power.
        row = torch.arange(side, device=ranks.device.torch).sin()
        matrix = (64 * torch.outer(row, row)).sin_().to(dtype)
        seconds = _time(ranks, functools.partial(multiply, matrix, matrix.T))
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return 2 * side**3 / seconds


def measure_fabric(ranks: Ranks) -> tuple[float, float | None]:
    """The two gather rates of `Speeds`. All ranks call it."""
    among_all = _measure_gather(ranks, None)
    on_node = ranks.broadcast(ranks.on_node)
    is_even = all(ranks.gather((ranks.on_node, ranks.local_rank) == (on_node, ranks.rank % on_node)))
    if not (is_even and 1 < on_node < ranks.world_size):
        return among_all, None
    node, _ = dist.new_subgroups(on_node)
    in_node = _measure_gather(ranks, node)
    dist.destroy_process_group(node)
    return among_all, in_node


def _measure_gather(ranks: Ranks, group: dist.ProcessGroup | None) -> float:
    members = dist.get_world_size(group)

    def gather(whole: Tensor, own: Tensor) -> Tensor:
        dist.all_gather(list(whole), own, group)
        return whole

    for size in _GATHERED_BYTES:
        own = torch.zeros(size // 4 // members, device=ranks.device.torch)
        seconds = _time(ranks, functools.partial(gather, own.new_empty(members, len(own)), own))
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return size / seconds


def _time(ranks: Ranks, work: Callable[[], Tensor]) -> float:
    """The slowest rank's best round. The first also sets up kernels and connections."""
    rounds = []
    for _ in range(_ROUNDS):
        started = time.perf_counter_ns()
        work()[0, 0].item()  # Waits for the device.
        rounds.append(time.perf_counter_ns() - started)
    return ranks.max(min(rounds))[0] / 1e9
