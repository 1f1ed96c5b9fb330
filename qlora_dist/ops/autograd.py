"""The type of an autograd function's `ctx`."""

from typing import Any, Protocol

from torch import Tensor


class Context(Protocol):
    """torch's own `FunctionCtx` declares neither the saved tensors nor the attributes that a function adds."""

    saved_tensors: tuple[Any, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...
