"""Attention over a tree by a kernel that knows no trees, with each key kept once for the backward pass.

Such a kernel needs a copy of a shared prefix for each example. Those copies are made for one run of segments at a
time and dropped, and the backward pass makes them again.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qlora_dist.ops.autograd import Context
from qlora_dist.ops.segments import SegmentRun

AttendRun = Callable[[Tensor, Tensor, Tensor, SegmentRun], Tensor]


def attend_gathered(
    query: Tensor, key: Tensor, value: Tensor, runs: Sequence[SegmentRun], attend: AttendRun
) -> Tensor:
    """Call `attend` on each run's queries and the keys that they see. All tensors are [tokens, heads, dim]."""
    return _Gathered.apply(query, key, value, runs, attend)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, query: Tensor, key: Tensor, value: Tensor, runs: Sequence[SegmentRun], attend: AttendRun
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.runs = runs
        ctx.attend = attend
        return torch.cat([attend(*_gather(query, key, value, run), run) for run in runs])

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        # In bfloat16, a sum over many examples would lose the later ones.
        key_grad, value_grad = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for run in ctx.runs:
            inputs = [tensor.detach().requires_grad_() for tensor in _gather(query, key, value, run)]
            with torch.enable_grad():
                output = ctx.attend(*inputs, run)
            grads = torch.autograd.grad(output, inputs, output_grads[0][run.queries])
            query_grad[run.queries] = grads[0]
            key_grad.index_add_(0, run.key_index, grads[1].float())
            value_grad.index_add_(0, run.key_index, grads[2].float())
        return query_grad, key_grad, value_grad, None, None


def _gather(query: Tensor, key: Tensor, value: Tensor, run: SegmentRun) -> tuple[Tensor, Tensor, Tensor]:
    return query[run.queries], key.index_select(0, run.key_index), value.index_select(0, run.key_index)
