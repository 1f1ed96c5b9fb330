"""The middle of a gated MLP, activation(gate) * value, in torch's own operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "gelu_tanh"]
GateGradients = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From the output's gradient to those of gate and value. It may overwrite all three tensors."""


class Gate(Protocol):
    """Outside autograd. All tensors are [tokens, width], with no gaps."""

    def forward(self, gate: Tensor, value: Tensor) -> Tensor: ...

    def backward(
        self, gate: Tensor, value: Tensor, *, with_output: bool
    ) -> tuple[Tensor | None, GateGradients]:
        """The output again, if it is asked for, and what finishes the pass once its gradient is known."""


@dataclass(frozen=True)
class TorchGate:
    activation: Activation = "silu"

    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        return self._activate(gate).mul_(value)

    def backward(
        self, gate: Tensor, value: Tensor, *, with_output: bool
    ) -> tuple[Tensor | None, GateGradients]:
        active = self._activate(gate)

        def gradients(grad: Tensor) -> tuple[Tensor, Tensor]:
            value_grad = active.mul_(grad)
            grad.mul_(value)
            if self.activation == "silu":
                return torch.ops.aten.silu_backward(grad, gate, grad_input=grad), value_grad
            return torch.ops.aten.gelu_backward(grad, gate, approximate="tanh", grad_input=grad), value_grad

        return active * value if with_output else None, gradients

    def _activate(self, gate: Tensor) -> Tensor:
        return F.silu(gate) if self.activation == "silu" else F.gelu(gate, approximate="tanh")
