"""FSDP1, wrapped as peft advises, for those whose accelerate file asks for it."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy

from qlora_dist.parallel.ddp import Replicate
from qlora_dist.parallel.strategy import Layout, Role
from qlora_dist.runtime.ranks import Ranks

logger = logging.getLogger(__name__)


class FlatShard(Replicate):
    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        super().__init__(layout, ranks)
        self._units: set[nn.Module] = set()
        self._shapes: dict[Tensor, torch.Size] = {}
        self._left_whole: set[nn.Parameter] = set()
        logger.warning(
            "Beside FSDP2, fsdp1 costs memory and speed: every rank holds the whole base in host memory while"
            " loading, each adapter matrix is gathered on its own, and LoRA isn't fused. --strategy fsdp gives"
            " the same run without that."
        )

    def shard(self, unit: nn.Module, adapters: set[nn.Parameter], role: Role) -> None:
        """FSDP1 wraps the whole model at once, so until then each unit waits on the host."""
        if role == "block":
            self._units.add(unit)
        # As in peft's policy: a flat unit can't mix an adapter's float32 with the frozen weights' type.
        self._units |= {it for it in unit.modules() if adapters.intersection(it.parameters(recurse=False))}
        new = [it for it in unit.parameters() if it not in self._shapes and it not in self._left_whole]
        flat_dtype = _flat_dtype([tensor for tensor in new if tensor not in adapters])
        for tensor in new:
            if tensor in adapters or tensor.dtype == flat_dtype:
                tensor.data = tensor.data.cpu()
                self._shapes[tensor] = tensor.shape
            else:
                self._left_whole.add(tensor)

    def start(self, root: nn.Module, make_optimizer: Callable[[], torch.optim.Optimizer] | None) -> None:
        working = self.layout.working_dtype
        self._move_to_device(self._left_whole)
        wrapped = FullyShardedDataParallel(
            root,
            auto_wrap_policy=CustomPolicy(self._units.__contains__),
            mixed_precision=MixedPrecision(working, torch.float32) if working else None,
            device_id=self.ranks.device.torch,
            use_orig_params=True,
            ignored_states=list(self._left_whole) or None,
        )
        super().start(wrapped, make_optimizer)
        # Each rank holds a run of each tensor's elements, perhaps an empty one.
        counts = self.ranks.gather([tensor.numel() for tensor in self._shapes])
        self._counts = dict(zip(self._shapes, zip(*counts, strict=True), strict=True))

    def release(self) -> None:
        """FSDP1 keeps the root's gathered weights until a backward pass, and uses them even after a `restore`."""
        root: Any = self.root
        # `_is_root` is None until the first pass.
        handle = root._handle if root._is_root else None
        if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(free_unsharded_flat_param=True)

    def close(self) -> None:
        # A flat parameter keeps views of itself, a cycle that Python's collector can't see.
        for unit in FullyShardedDataParallel.fsdp_modules(self.root):
            if unit._handle:
                vars(unit._handle.flat_param).clear()

    def shape(self, tensor: nn.Parameter) -> torch.Size:
        return self._shapes.get(tensor, tensor.shape)

    def is_running(self, blocks: list[nn.Module]) -> bool:
        is_split = all(sum(self._counts[tensor]) == shape.numel() for tensor, shape in self._shapes.items())
        return is_split and all(isinstance(block, FullyShardedDataParallel) for block in blocks)

    def _is_sharded(self, tensor: Tensor) -> bool:
        return True

    def _whole(self, tensor: Tensor, own: Tensor) -> Tensor:
        counts = self._counts[tensor]
        pieces = self.ranks.concatenate(F.pad(own, (0, max(counts) - len(own)))).view(len(counts), -1)
        return torch.cat([piece[:count] for piece, count in zip(pieces, counts, strict=True)]).view(
            self._shapes[tensor]
        )

    def _own(self, tensor: Tensor, whole: Tensor) -> Tensor:
        return whole.flatten().split(self._counts[tensor])[self.ranks.rank]


def _flat_dtype(tensors: list[nn.Parameter]) -> torch.dtype | None:
    """The one type that a flat unit holds: that of its trained tensors, or else of most of its bytes.

    Beside packed weights, the norms and biases in 16 bits thus stay whole on every rank.
    """
    sizes: Counter[torch.dtype] = Counter()
    for tensor in [it for it in tensors if it.requires_grad] or tensors:
        sizes[tensor.dtype] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)
