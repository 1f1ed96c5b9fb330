"""The products of layers that share an input, forward and backward, outside autograd."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qlora_dist.ops.lora.adapters import Layer, Stacks, adapter_scales
from qlora_dist.ops.matmul import matmul, sum_of_products


@dataclass(frozen=True)
class LayerGroup:
    layers: Sequence[Layer]
    stacks: Stacks

    def project(self, rows: Tensor, dropped: Tensor | None = None) -> tuple[list[Tensor], Tensor | None]:
        """The layers' outputs, and their low-rank activations side by side if any has an adapter."""
        outputs = []
        low_rank = None
        thin: list[tuple[Tensor, Tensor]] = []
        for layer in self.layers:
            weight = layer.weight()
            rows = rows.to(weight.dtype)
            if layer.up is not None and low_rank is None:
                stack = self.stacks.of(self.layers, rows.dtype)
                low_rank = matmul(rows if dropped is None else dropped.to(rows.dtype), stack.downs.T)
                parts = low_rank.split([up.shape[1] for up in stack.ups], dim=1)
                thin = [(own, up.T) for own, up in zip(parts, stack.ups, strict=True)]
            outputs.append(sum_of_products([(rows, weight.T)], None if layer.up is None else thin.pop(0)))
            del weight
            if layer.bias is not None:
                outputs[-1] += layer.bias
        return outputs, low_rank

    def through_adapters(
        self, grads: Sequence[Tensor], rows: Tensor | None, low_rank: Tensor | None
    ) -> tuple[tuple[Tensor, Tensor] | None, list[Tensor]]:
        """Two factors of the adapters' share in the input's gradient, and the gradients of `adapter_tensors`."""
        if rows is None or low_rank is None:
            return None, []
        downs, ups = self.stacks.of(self.layers, low_rank.dtype)
        ranks = [up.shape[1] for up in ups]
        sizes = [downs.numel(), *(up.numel() for up in ups)]
        # All in one buffer, so that one launch widens them.
        narrow = downs.new_empty(sum(sizes))
        downs_grad, *up_grads = narrow.split(sizes)
        low_rank_grad = torch.empty_like(low_rank)
        adapted = [grad for grad, layer in zip(grads, self.layers, strict=True) if layer.up is not None]
        for grad, up, up_grad, own, own_grad in zip(
            adapted, ups, up_grads, low_rank.split(ranks, 1), low_rank_grad.split(ranks, 1), strict=True
        ):
            matmul(grad, up, out=own_grad)
            matmul(own.T, grad, out=up_grad.view(up.shape).T)
        matmul(low_rank_grad.T, rows.to(downs.dtype), out=downs_grad.view(downs.shape))

        downs_grad, *up_grads = narrow.float().split(sizes)
        down_grads = downs_grad.view(downs.shape).split(ranks)
        torch._foreach_mul_(down_grads, adapter_scales(self.layers))
        pairs = zip(down_grads, up_grads, ups, strict=True)
        return (low_rank_grad, downs), [it for down, flat, up in pairs for it in (down, flat.view(up.shape))]

    def input_gradient(self, grads: Sequence[Tensor], thin: tuple[Tensor, Tensor] | None) -> Tensor:
        large = ((grad, layer.weight()) for grad, layer in zip(grads, self.layers, strict=True))
        return sum_of_products(large, thin)
