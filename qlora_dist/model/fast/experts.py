"""Fused expert weights that are quantised or adapted: made dense for one call, and never kept."""

import copy
import functools

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qlora_dist.model.fast.peft_state import active_adapter
from qlora_dist.model.quantization.quantize import dequantize
from qlora_dist.model.skeleton import base_name


def densify_on_use(model: nn.Module, quantized: frozenset[str], *, adapted_too: bool) -> None:
    """Take over the forward pass of quantised experts and, with `adapted_too`, of every tensor-level adapter."""
    wrapped = {module.base_layer for module in model.modules() if isinstance(module, ParamWrapper)}
    for name, module in model.named_modules():
        if module in wrapped:
            continue
        wrappers, owner = [], module
        while isinstance(owner, ParamWrapper):
            wrappers.append(owner)
            owner = owner.base_layer
        is_quantized = any(
            tensor.ndim == 3 and base_name(f"{name}.{attribute}") in quantized
            for attribute, tensor in owner.named_parameters(recurse=False)
        )
        if is_quantized or (wrappers and adapted_too):
            # Recomputed always: autograd would otherwise keep every block's dense experts.
            run = functools.partial(_run_dense, owner, wrappers)
            module.forward = functools.partial(checkpoint, run, use_reentrant=False)


def _run_dense(owner: nn.Module, wrappers: list[ParamWrapper], *args: object, **kwargs: object) -> object:
    states = getattr(owner, "expert_states", {})
    dense: dict[str, Tensor] = {
        name: dequantize(getattr(owner, name), state) for name, state in states.items()
    }
    for wrapper in wrappers:
        if (adapter := active_adapter(wrapper)) is None:
            continue
        name = wrapper.parameter_name
        weight = dense[name] if name in dense else getattr(owner, name)
        left, right, scale = wrapper.get_delta_factors(adapter)
        if weight.ndim == 2:
            dense[name] = weight + scale * (left @ right)[0].T
        else:
            dense[name] = torch.baddbmm(weight, left, right, alpha=scale)
    # A shallow copy whose own attributes hide the parameters, so that the real module is never changed.
    stand_in = copy.copy(owner)
    vars(stand_in).update(dense)
    return type(owner).forward(stand_in, *args, **kwargs)
