"""One process, or data parallelism: every rank holds the whole model, and gradients are averaged once an update."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from qlora_dist.parallel.strategy import Role, Strategy, TensorState

_BUFFER_ELEMENTS = 2**26


class Replicate(Strategy):
    def shard(self, unit: nn.Module, adapters: set[nn.Parameter], role: Role) -> None:
        self._move_to_device(unit.parameters())

    def _move_to_device(self, tensors: Iterable[nn.Parameter]) -> None:
        for tensor in tensors:
            tensor.data = tensor.data.to(self.ranks.device.torch)

    @property
    def _trainable(self) -> list[nn.Parameter]:
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    def finish_update(self, loss_scale: float) -> float:
        trainable = self._trainable
        for tensor in trainable:
            # An unused tensor takes a step of zero, so that its state doesn't depend on the layout.
            tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        whole = [tensor for tensor in trainable if self._local(tensor) is tensor]
        self._average(whole)
        grads = {tensor: self._local(tensor.grad) for tensor in trainable if tensor.grad is not None}
        squares = _squared_norm([grads[tensor] for tensor in whole])
        if len(whole) < len(trainable):
            sharded = _squared_norm(
                [grad for tensor, grad in grads.items() if self._local(tensor) is not tensor]
            )
            squares += self.ranks.sum(sharded) * self.layout.ranks_per_copy / self.ranks.world_size
        norm = math.sqrt(squares) / loss_scale
        if math.isfinite(norm):
            factor = min(1.0, (self.layout.max_grad_norm or math.inf) / (norm + 1e-6)) / loss_scale
            if factor != 1:
                torch._foreach_mul_(list(grads.values()), factor)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _average(self, tensors: list[nn.Parameter]) -> None:
        if self.ranks.world_size == 1:
            return
        for group in _in_buffers(tensors):
            buffer = torch.cat([tensor.grad.flatten() for tensor in group if tensor.grad is not None])
            self.ranks.sum(buffer).div_(self.ranks.world_size)
            for tensor, grad in zip(group, buffer.split([tensor.numel() for tensor in group]), strict=True):
                tensor.grad = grad.view_as(tensor)

    def gather(self, tensor: nn.Parameter) -> Tensor:
        return self._whole(tensor).detach()

    def gather_state(self, tensor: nn.Parameter) -> TensorState:
        state = self.optimizer.state.get(tensor, {})
        return {
            key: self._whole(torch.as_tensor(state[key])) for key in sorted(state) if state[key] is not None
        }

    @torch.no_grad()
    def restore(self, stored: Iterable[tuple[nn.Parameter, Tensor, TensorState]]) -> None:
        numbers = {tensor: number for number, tensor in enumerate(self._trainable)}
        states = {}
        for tensor, weight, state in stored:
            tensor.copy_(self._like(tensor, weight))
            states[numbers[tensor]] = {
                key: self._like(tensor, value) if value.shape == weight.shape else value.clone()
                for key, value in state.items()
            }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": states})

    def held_bytes(self, tensor: nn.Parameter) -> int:
        return self._local(tensor).nbytes

    # A sharding subclass changes only these three.

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _like(self, tensor: Tensor, whole: Tensor) -> Tensor:
        """A copy of `whole`, spread as `tensor` is."""
        return whole.to(tensor.device, copy=True)


def _squared_norm(grads: list[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(grads).cpu().double().square()


def _in_buffers(tensors: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    group: list[nn.Parameter] = []
    size = 0
    for tensor in tensors:
        if group and size + tensor.numel() > _BUFFER_ELEMENTS:
            yield group
            group, size = [], 0
        group.append(tensor)
        size += tensor.numel()
    if group:
        yield group
