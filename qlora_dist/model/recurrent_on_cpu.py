"""Recurrent layers that compute on a CPU although their GPU kernels are installed.

Up to 5.22 at least, transformers binds an installed kernel when it imports a model, and calls it on any device. The
start-up check's reference and the merge run on the CPU.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def use_torch_code_on_cpu(model: nn.Module) -> None:
    """While a layer runs on CPU tensors, its file's names for those kernels mean transformers' own torch code."""
    find_swaps = functools.cache(_find_swaps)
    for module in model.modules():
        file = type(module).__module__
        # Every layer that calls such a kernel begins with a convolution.
        if any(isinstance(it, nn.Conv1d) for it in module.children()) and (swaps := find_swaps(file)):
            hooks = _Hooks(file, swaps)
            module.register_forward_pre_hook(hooks.before, with_kwargs=True)
            module.register_forward_hook(hooks.after, with_kwargs=True, always_call=True)


@dataclass(frozen=True)
class _Swap:
    installed: Callable
    plain: Callable


@dataclass(frozen=True)
class _Hooks:
    file: str
    swaps: dict[str, _Swap]

    def before(self, _layer: nn.Module, args: tuple, kwargs: dict) -> None:
        if _is_on_cpu(args, kwargs):
            self._bind({name: swap.plain for name, swap in self.swaps.items()})

    def after(self, _layer: nn.Module, args: tuple, kwargs: dict, _output: object) -> None:
        if _is_on_cpu(args, kwargs):
            self._bind({name: swap.installed for name, swap in self.swaps.items()})

    @torch.compiler.disable
    def _bind(self, functions: dict[str, Callable]) -> None:
        vars(sys.modules[self.file]).update(functions)

    def __deepcopy__(self, _memo: object) -> "_Hooks":
        """A copy of the model must put back the very same functions."""
        return self


def _is_on_cpu(args: tuple, kwargs: dict) -> bool:
    """Or on the meta device, where the memory estimate runs a layer."""
    hidden = next((it for it in (*args, *kwargs.values()) if isinstance(it, Tensor)), None)
    return hidden is not None and (hidden.is_cpu or hidden.is_meta)


def _find_swaps(file: str) -> dict[str, _Swap]:
    swaps = {}
    for name, value in vars(sys.modules[file]).items():
        # With the `kernels` package, the function is inside a module.
        wrapper = _closure(type(value).forward).get("func") if isinstance(value, nn.Module) else value
        if (bound := _closure(wrapper)).get("is_new_implementation"):
            swaps[name] = _Swap(value, functools.partial(_call_with_own_keywords, bound["torch_function"]))
    return swaps


def _closure(function: object) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _call_with_own_keywords(function: Callable, /, *args: object, **kwargs: object) -> object:
    own = inspect.signature(function).parameters
    return function(*args, **{name: value for name, value in kwargs.items() if name in own})
