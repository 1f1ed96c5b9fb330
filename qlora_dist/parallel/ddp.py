"""One process, or data parallelism: every rank holds the whole model, and gradients are averaged once an update."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qlora_dist.parallel.strategy import Role, Strategy, TensorState

_BUFFER_ELEMENTS = 2**26


class Replicate(Strategy):
    def shard(self, unit: nn.Module, adapters: set[nn.Parameter], role: Role) -> None:
        self._move_to_device(unit.parameters())

    def _move_to_device(self, tensors: Iterable[nn.Parameter]) -> None:
        for tensor in tensors:
            if tensor.device != self.ranks.device.torch:
                tensor.data = tensor.data.to(self.ranks.device.torch)

    @property
    def _trainable(self) -> list[nn.Parameter]:
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    def _reduce(self) -> list[nn.Parameter]:
        """Average the gradients that no engine has, those of the tensors that each rank holds whole. Returns these."""
        for tensor in self._trainable:
            # An unused tensor takes a step of zero, so that its state doesn't depend on the layout.
            tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        whole = [tensor for tensor in self._trainable if not self._is_sharded(tensor)]
        self._average(whole)
        return whole

    def reduced_gradients(self, tensors: Sequence[nn.Parameter]) -> Iterator[Tensor]:
        self._reduce()
        for tensor in tensors:
            assert tensor.grad is not None
            yield self._whole(tensor, self._local(tensor.grad))

    def finish_update(self, loss_scale: float) -> float:
        trainable = self._trainable
        whole = self._reduce()
        grads = {tensor: self._local(tensor.grad) for tensor in trainable if tensor.grad is not None}
        squares = _squared_norm([grads[tensor] for tensor in whole])
        if len(whole) < len(trainable):
            sharded = _squared_norm([grad for tensor, grad in grads.items() if self._is_sharded(tensor)])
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
            with self.waits.timing():
                self.ranks.sum(buffer)
            buffer.div_(self.ranks.world_size)
            for tensor, grad in zip(group, buffer.split([tensor.numel() for tensor in group]), strict=True):
                tensor.grad = grad.view(tensor.shape).to(tensor.dtype)

    def gather(self, tensor: nn.Parameter) -> Tensor:
        return self._whole(tensor, dense_values(self._local(tensor.detach())))

    def gather_state(self, tensor: nn.Parameter) -> TensorState:
        state = {
            key: torch.as_tensor(value) for key, value in sorted(self.optimizer.state.get(tensor, {}).items())
        }
        return {
            key: self._whole(tensor, dense_values(self._local(value)))
            if value.shape == tensor.shape
            else value
            for key, value in state.items()
        }

    @torch.no_grad()
    def restore(self, stored: Iterable[tuple[nn.Parameter, Tensor, TensorState]]) -> None:
        for tensor, weight, state in stored:
            if state and not self.optimizer.state:
                self._create_state()
            own, local = self._own(tensor, weight), self._local(tensor)
            # Copying floats into torchao's int8 weight would round them at random.
            local.copy_(type(local).from_float(own.to(local.device)) if hasattr(local, "from_float") else own)
            live = self.optimizer.state[tensor] if state else {}
            for key, value in state.items():
                if isinstance(live[key], Tensor):
                    part = self._own(tensor, value) if value.shape == weight.shape else value
                    self._local(live[key]).copy_(part.to(live[key].device))
                else:
                    live[key] = value.item()

    def _create_state(self) -> None:
        """Each optimizer makes its own kind of state in its first step. What that step does is then overwritten."""
        for tensor in self._trainable:
            tensor.grad = torch.zeros_like(tensor)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def held_bytes(self, tensor: nn.Parameter) -> int:
        local: Any = self._local(tensor)
        return local.int_data.nbytes + local.scale.nbytes if hasattr(local, "int_data") else local.nbytes

    # A sharding subclass changes only these.

    def _is_sharded(self, tensor: Tensor) -> bool:
        return False

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor

    def _whole(self, tensor: Tensor, own: Tensor) -> Tensor:
        """From this rank's part of something that is spread as `tensor` is."""
        return own

    def _own(self, tensor: Tensor, whole: Tensor) -> Tensor:
        return whole


def dense_values(tensor: Tensor) -> Tensor:
    """torchao holds low-bit weights and moments in subclasses. A checkpoint has their values."""
    return tensor.dequantize().float() if type(tensor).__module__.startswith("torchao") else tensor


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
