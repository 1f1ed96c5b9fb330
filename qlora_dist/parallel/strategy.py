"""What every strategy offers: place, shard, finish an update, gather, restore."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qlora_dist.config.strategies import TRAITS, StrategyTraits
from qlora_dist.parallel.sequence import RowSharers
from qlora_dist.parallel.waits import Waits
from qlora_dist.runtime.ranks import Ranks

Role = Literal["embedding", "head", "block", "tower adapters", "root"]
TensorState = dict[str, Tensor]
"""An optimizer's state for one tensor, whole: `exp_avg`, `step` and so on."""


@dataclass(frozen=True)
class Layout:
    """The choices that a strategy is built from. All ranks make the same."""

    name: str
    ranks_per_copy: int = 1
    offload: bool = False
    keep_gathered: bool = False
    """A gathered block stays for as long as its weights don't change."""
    prefetched_blocks: int = 1
    """How many are fetched while one runs."""
    slices_vocabulary: bool = False
    """A frozen embedding and head are never gathered whole."""
    sequence_parallel: int = 1
    shard_adapters: bool = False
    working_dtype: torch.dtype | None = None
    """An engine may gather the weights in this type. Only for runs in which every weight is trained."""
    max_grad_norm: float = 0.0
    deepspeed_file: str | None = None

    @property
    def traits(self) -> StrategyTraits:
        return TRAITS[self.name]


class Strategy(abc.ABC):
    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        self.layout, self.ranks = layout, ranks
        self.waits = Waits(ranks)
        count = layout.sequence_parallel
        self.row_sharers = RowSharers(ranks, count) if count > 1 else None
        self.root: nn.Module
        self.optimizer: torch.optim.Optimizer

    @property
    def can_retry_update(self) -> bool:
        """Whether a rank can give up a pass and leave no peer waiting: an engine's passes hold collectives."""
        return self.layout.traits.engine == "none" and not self.row_sharers

    @property
    def shard_group(self) -> dist.ProcessGroup | None:
        """The ranks that hold one copy of the base between them. None if each holds all of it."""
        return dist.group.WORLD if self.layout.ranks_per_copy > 1 else None

    def own_range(self, shape: torch.Size) -> tuple[int, int]:
        """The elements of a flattened base tensor that `shard` keeps on this rank."""
        return 0, shape.numel()

    @abc.abstractmethod
    def shard(self, unit: nn.Module, adapters: set[nn.Parameter], role: Role) -> None:
        """Make a loaded module a shard unit. The root comes last, and takes whatever is left."""

    def start(self, root: nn.Module, make_optimizer: Callable[[], torch.optim.Optimizer] | None) -> None:
        """Get ready to train or, without an optimizer, only to evaluate."""
        self.root = root
        if make_optimizer is not None:
            self.optimizer = make_optimizer()

    def begin_micro_batch(self, *, is_last: bool) -> None:  # noqa: B027
        pass

    def forward(self, batch: object) -> Tensor:
        return self.root(batch)

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        (loss * loss_scale).backward()

    @abc.abstractmethod
    def finish_update(self, loss_scale: float) -> float:
        """Average, clip and step; return the gradient's norm. If that isn't finite, no rank steps."""

    @abc.abstractmethod
    def reduced_gradients(self, tensors: Sequence[nn.Parameter]) -> Iterator[Tensor]:
        """Between the last backward pass and `finish_update`: each one's whole gradient, averaged over the ranks."""

    def finish_update_without_step(self, loss_scale: float) -> float:
        """Do all that `finish_update` does, but leave the weights and the optimizer's state as they are."""
        step = self.optimizer.step
        vars(self.optimizer)["step"] = lambda *_, **__: None
        try:
            return self.finish_update(loss_scale)
        finally:
            vars(self.optimizer)["step"] = step

    def release(self) -> None:  # noqa: B027
        """Drop whatever forward passes with no backward pass have left gathered."""

    def close(self) -> None:  # noqa: B027
        """Let go of the model, so that the process can train another."""

    @abc.abstractmethod
    def gather(self, tensor: nn.Parameter) -> Tensor:
        """A trainable tensor's whole master copy. All ranks must call this, in the same order."""

    @abc.abstractmethod
    def gather_state(self, tensor: nn.Parameter) -> TensorState:
        """Likewise its optimizer state."""

    @abc.abstractmethod
    def restore(self, stored: Iterable[tuple[nn.Parameter, Tensor, TensorState]]) -> None:
        """Take what `gather` and `gather_state` gave, under any strategy and number of ranks."""

    def shape(self, tensor: nn.Parameter) -> torch.Size:
        """Of the whole tensor."""
        return tensor.shape

    def held_bytes(self, tensor: nn.Parameter) -> int:
        return tensor.nbytes

    def is_running(self, blocks: list[nn.Module]) -> bool:
        """Whether the wrapped model really is what was asked for."""
        return True
