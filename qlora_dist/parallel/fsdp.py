"""FSDP2 and HSDP. Unless memory demands otherwise the adapters stay whole, and are averaged as under DDP."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from qlora_dist.parallel.ddp import Replicate
from qlora_dist.parallel.strategy import Layout, Role
from qlora_dist.runtime.ranks import Ranks


class FullyShard(Replicate):
    """accelerate would turn FSDP into DDP on a CPU, and wrap no block of a peft model, so we shard directly."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        super().__init__(layout, ranks)
        size = layout.ranks_per_copy
        dims = (
            {"replicate": ranks.world_size // size, "shard": size}
            if layout.traits.has_shard_groups
            else {"shard": size}
        )
        self._mesh = init_device_mesh(ranks.device.type, tuple(dims.values()), mesh_dim_names=tuple(dims))
        self._units: list[FSDPModule] = []
        self._blocks: list[FSDPModule] = []
        self._whole_adapters: set[nn.Parameter] = set()
        self._has_trainable_shards = False

    @property
    def shard_group(self) -> ProcessGroup:
        return self._mesh.get_group("shard")

    def _own_rows(self, rows: int) -> slice:
        each = math.ceil(rows / self.layout.ranks_per_copy)
        start = each * self._mesh.get_local_rank("shard")
        return slice(min(start, rows), min(start + each, rows))

    def own_range(self, shape: torch.Size) -> tuple[int, int]:
        rows, width = self._own_rows(shape[0]), shape[1:].numel()
        return rows.start * width, rows.stop * width

    def shard(self, unit: nn.Module, adapters: set[nn.Parameter], role: Role) -> None:
        layout = self.layout
        if role == "tower adapters":
            return  # The root takes them.
        if not layout.shard_adapters:
            self._whole_adapters |= adapters
            self._move_to_device(adapters)
        # Pinning fails where there is no accelerator.
        offload = (
            CPUOffloadPolicy(pin_memory=not self.ranks.device.is_cpu) if layout.offload else OffloadPolicy()
        )
        sharded = fully_shard(
            unit,
            mesh=self._mesh,
            # The head's backward pass follows at once.
            reshard_after_forward=not (layout.keep_gathered or role == "head"),
            # With no working type nothing is cast, and a cast would destroy packed weights.
            mp_policy=MixedPrecisionPolicy(layout.working_dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params=self._whole_adapters & set(unit.parameters()),
        )
        self._units.append(sharded)
        if role == "block":
            self._blocks.append(sharded)
        elif role == "root" and layout.prefetched_blocks > 1:
            self._prefetch(layout.prefetched_blocks)
        self._has_trainable_shards |= any(t.requires_grad and self._is_sharded(t) for t in unit.parameters())

    def _prefetch(self, count: int) -> None:
        """By itself, FSDP2 fetches one block ahead, and going forward only if the host is ahead of the device."""
        for index, block in enumerate(self._blocks):
            block.set_modules_to_forward_prefetch(self._blocks[index + 1 : index + 1 + count])
            block.set_modules_to_backward_prefetch(self._blocks[max(0, index - count) : index][::-1])

    def begin_micro_batch(self, *, is_last: bool) -> None:
        if self.layout.keep_gathered:
            self._units[-1].set_reshard_after_backward(is_last and self._has_trainable_shards)

    def finish_update(self, loss_scale: float) -> float:
        self.release()
        return super().finish_update(loss_scale)

    def release(self) -> None:
        # A gathered copy of frozen weights never goes stale, and keeping it raises no peak.
        if self._has_trainable_shards or not self.layout.keep_gathered:
            for unit in self._units:
                unit.reshard()

    def is_running(self, blocks: list[nn.Module]) -> bool:
        return all(
            isinstance(block, FSDPModule)
            and all(isinstance(tensor, DTensor) for tensor in set(block.parameters()) - self._whole_adapters)
            for block in blocks
        )

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def _is_sharded(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def _whole(self, tensor: Tensor, own: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return own
        # Not by `full_tensor`: ranks that share a GPU talk by gloo, which crashes in that coalesced all-gather.
        size = self.layout.ranks_per_copy
        padded = own.new_zeros(
            math.ceil(len(tensor) / size), *tensor.shape[1:], device=self.ranks.device.torch
        )
        padded[: len(own)] = own.view(-1, *tensor.shape[1:])
        whole = padded.new_empty(size * len(padded), *tensor.shape[1:])
        dist.all_gather(list(whole.chunk(size)), padded, self.shard_group)
        return whole[: len(tensor)]

    def _own(self, tensor: Tensor, whole: Tensor) -> Tensor:
        return whole[self._own_rows(len(whole))] if isinstance(tensor, DTensor) else whole
