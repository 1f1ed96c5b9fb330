"""Ulysses sequence parallelism: ranks split each sequence, and exchange heads for positions around attention.

Each holds a run of the sequence's tokens in every layer but attention, where it holds all tokens of some heads.
DeepSpeed's exchange would need DeepSpeed, and heads and lengths that divide, so this one calls torch's all-to-all.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.waits import CommWaitTimer
from qlora_dist.kernels.layers import AutogradContext


class SequenceParallelGroup:
    """The ranks that split one packed sequence. They are neighbours, since those have the fastest links."""

    def __init__(self, ranks: Ranks, count: int, waits: CommWaitTimer) -> None:
        mesh = init_device_mesh(
            ranks.device.type, (ranks.world_size // count, count), mesh_dim_names=("data", "sequence")
        )
        self.count = count
        self._waits = waits
        self._group = mesh.get_group("sequence")
        self._member = mesh.get_local_rank("sequence")

    def local_span(self, tokens: int) -> slice:
        """Return this rank's positions in a sequence of `tokens`. The last ranks' may reach past its end."""
        each = -(-tokens // self.count)
        return slice(self._member * each, (self._member + 1) * each)

    def local_shard(self, sequence: Tensor) -> Tensor:
        """Cut out this rank's part: [1, tokens, ...] -> [1, own tokens, ...], padded with zeros."""
        span = self.local_span(sequence.shape[1])
        part = sequence[:, span]
        missing = span.stop - span.start - part.shape[1]
        return torch.cat([part, part.new_zeros(1, missing, *sequence.shape[2:])], dim=1)

    def concatenate(self, own: Tensor) -> Tensor:
        """All-gather the members' tensors, which have one shape, along the first dimension."""
        parts = [torch.empty_like(own, memory_format=torch.contiguous_format) for _ in range(self.count)]
        dist.all_gather(parts, own.contiguous(), self._group)
        return torch.cat(parts)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tokens: int,
        kernel: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Run attention across the ranks. `kernel` does it for a whole sequence.

        [1, heads, own tokens, dim] each -> [1, own tokens, heads, dim].
        """
        heads = query.shape[1]
        repeats = count_kv_head_repeats(heads, key.shape[1], self.count)
        key, value = (it if repeats == 1 else it.repeat_interleave(repeats, dim=1) for it in (key, value))
        query, key, value = (self._scatter_heads(it)[:, :, :tokens] for it in (query, key, value))
        mixed = kernel(query, key, value)[0]
        if filling := -tokens % self.count:
            mixed = F.pad(mixed, (0, 0, 0, 0, 0, filling))
        # [ranks, own tokens, a rank's heads, dim]
        mixed = _AllToAll.apply(mixed.unflatten(0, (self.count, -1)), self._group, self._waits)
        return mixed.transpose(0, 1).flatten(1, 2)[None, :, :heads].contiguous()

    def join(self, own: Tensor, places: Tensor, count: int) -> Tensor:
        """Merge all ranks' values, each at its place among `count`. Only this rank's own get a gradient here."""
        spread = own.new_zeros(count, *own.shape[1:]).index_copy(0, places, own)
        total = spread.detach().clone()
        if count:
            with self._waits.timing():
                dist.all_reduce(total, group=self._group)
        return spread + total.index_fill(0, places, 0)

    def all_reduce_sum(self, own: Tensor) -> Tensor:
        """Sum over these ranks. Only this rank's term gets a gradient here."""
        total = own.detach().clone()
        with self._waits.timing():
            dist.all_reduce(total, group=self._group)
        return total + (own - own.detach())

    def _scatter_heads(self, states: Tensor) -> Tensor:
        """Exchange positions for heads. Heads of zeros even out the ranks.

        [1, heads, own tokens, dim] -> [1, own heads, tokens, dim].
        """
        if filling := -states.shape[1] % self.count:
            states = F.pad(states, (0, 0, 0, 0, 0, filling))
        by_rank = states.squeeze(0).unflatten(0, (self.count, -1)).transpose(1, 2)
        return _AllToAll.apply(by_rank, self._group, self._waits).flatten(0, 1).transpose(0, 1)[None]


def count_kv_head_repeats(heads: int, key_heads: int, ranks: int) -> int:
    """How often each key head is repeated, so that every rank's query heads find theirs."""
    group = heads // key_heads
    return next(
        (times for times in range(1, group) if group % times == 0 and key_heads * times % ranks == 0), group
    )


class _AllToAll(torch.autograd.Function):
    """A differentiable all-to-all along the first dimension. It is its own transpose."""

    @staticmethod
    def forward(ctx: AutogradContext, sent: Tensor, group: dist.ProcessGroup, waits: CommWaitTimer) -> Tensor:
        ctx.group, ctx.waits = group, waits
        sent = sent.contiguous()
        received = torch.empty_like(sent)
        with waits.timing():
            dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: AutogradContext, *output_grads: Tensor) -> tuple[Tensor, None, None]:
        return _AllToAll.apply(output_grads[0], ctx.group, ctx.waits), None, None
