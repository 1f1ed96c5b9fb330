"""Runs fused MoE experts that are quantised or have LoRA. Their weights are dense for one call, and never kept."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qlora_dist.kernels.attention import to_device
from qlora_dist.models.patching import active_adapter
from qlora_dist.models.quant_formats import Int8State, dequantize, dequantize_experts, gathered_quant_state
from qlora_dist.models.skeleton import get_towers, strip_peft_name, unwrap_peft

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

# 256 MiB in bfloat16.
_MAX_DENSE_EXPERT_ELEMENTS = 2**27


def patch_expert_forward(model: nn.Module, quantized: frozenset[str], *, few_at_a_time: bool) -> None:
    """Take over the forward pass of quantised experts and, with `few_at_a_time`, of every tensor-level adapter.

    No trained expert is left without a token, whichever way it runs.
    """
    wrapped = {module.base_layer for module in model.modules() if isinstance(module, ParamWrapper)}
    towers = get_towers(unwrap_peft(model))
    for name, module in model.named_modules():
        if module in wrapped or towers.contains(name):
            continue
        wrappers, owner = [], module
        while isinstance(owner, ParamWrapper):
            wrappers.append(owner)
            owner = owner.base_layer
        tensors = dict(owner.named_parameters(recurse=False))
        stacked = {attribute: len(tensor) for attribute, tensor in tensors.items() if tensor.ndim == 3}
        is_quantized = any(strip_peft_name(f"{name}.{attribute}") in quantized for attribute in stacked)
        is_trained = bool(wrappers) or any(tensors[attribute].requires_grad for attribute in stacked)
        must_use_all = is_trained and bool(stacked) and hasattr(owner, "has_gate")
        if not (is_quantized or (wrappers and few_at_a_time)):
            if must_use_all:
                owner.forward = functools.partial(_use_every_expert, owner.forward, max(stacked.values()))
        elif few_at_a_time and (group_size := expert_group_size(owner)):
            count = max(stacked.values())
            names = [attribute for attribute, it in tensors.items() if it.ndim > 1 and len(it) == count]
            module.forward = _GroupedExpertRunner(owner, wrappers, names, count, group_size).forward
        else:
            # Always checkpointed: autograd would otherwise keep every block's dense experts.
            run: Callable[..., Any] = functools.partial(_run_all_experts, owner, wrappers)
            if must_use_all:
                run = functools.partial(_use_every_expert, run, max(stacked.values()))
            module.forward = functools.partial(checkpoint, run, use_reentrant=False)


def expert_group_size(module: nn.Module) -> int | None:
    """Return how many experts are dequantised at once, or None if `module` lacks transformers' experts interface.

    The module must have no weights or adapters yet.
    """
    if not hasattr(module, "has_gate"):
        return None
    tensors = [tensor for tensor in module.parameters(recurse=False) if tensor.ndim == 3]
    each = sum(tensor.shape[1:].numel() for tensor in tensors)
    # Never all, so that the start-up check's small model takes the same way.
    return max(1, min(len(tensors[0]) // 2, _MAX_DENSE_EXPERT_ELEMENTS // each))


def _use_every_expert(
    forward: Callable[..., Tensor],
    count: int,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Run `forward` with added tokens of zeros that choose each of the `count` experts, and drop their outputs.

    On Blackwell GPUs `grouped_mm` has given junk as the weight gradient of an empty group (pytorch#172439).
    """
    if not torch.is_grad_enabled():
        return forward(hidden_states, top_k_index, top_k_weights)
    tokens, each = top_k_index.shape
    added = -(-count // each)
    choices = torch.arange(added * each, dtype=top_k_index.dtype, device=top_k_index.device) % count
    hidden, weights = (F.pad(it, (0, 0, 0, added)) for it in (hidden_states, top_k_weights))
    return forward(hidden, torch.cat([top_k_index, choices.view(added, each)]), weights)[:tokens]


@dataclass(frozen=True)
class _GroupedExpertRunner:
    """Runs the experts that a micro-batch uses, a few at a time."""

    owner: nn.Module
    wrappers: list[ParamWrapper]
    names: list[str]
    """The names of the tensors that have a row for each expert."""
    count: int
    group_size: int

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sum the weighted outputs of each token's experts [tokens, k], for hidden states [tokens, width]."""
        choices, order = top_k_index.flatten().sort(stable=True)
        starts = expert_token_offsets(choices, self.count)
        used = [expert for expert in range(self.count) if starts[expert + 1] > starts[expert]]
        tokens = order // top_k_index.shape[1]
        weights = top_k_weights.flatten().index_select(0, order)
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for first in range(0, len(used), self.group_size):
            experts = used[first : first + self.group_size]
            part = slice(starts[experts[0]], starts[experts[-1] + 1])
            inputs = (hidden_states, tokens[part], choices[part], weights[part])
            total = total + checkpoint(self._run_expert_group, experts, *inputs, use_reentrant=False)
        return total.to(hidden_states.dtype)

    def _run_expert_group(
        self, experts: list[int], hidden: Tensor, tokens: Tensor, choices: Tensor, weights: Tensor
    ) -> Tensor:
        """Run some experts. The module gets each pair of a token and an expert as a token that chose only that one."""
        index = to_device(torch.tensor(experts), hidden.device)
        states = _expert_quant_states(self.owner)
        dense = {}
        for name in self.names:
            tensor = getattr(self.owner, name)
            if name in states:
                runs = [dequantize_experts(tensor, states[name], run) for run in _consecutive_ranges(experts)]
                dense[name] = torch.cat(runs) if len(runs) > 1 else runs[0]
            else:
                dense[name] = tensor.index_select(0, index)
        stand_in = _copy_with_merged_lora(self.owner, self.wrappers, dense, index)
        vars(stand_in)["num_experts"] = len(experts)
        renumbered = torch.searchsorted(index, choices)
        outputs = type(self.owner).forward(
            stand_in, hidden.index_select(0, tokens), renumbered[:, None], weights[:, None]
        )
        return torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, tokens, outputs.float())


def expert_token_offsets(choices: Tensor, count: int) -> list[int]:
    """Return where each expert begins among the sorted `choices`, and where the last ends. The host waits for it."""
    return torch.searchsorted(choices, torch.arange(count + 1, device=choices.device)).tolist()


def _expert_quant_states(owner: nn.Module) -> "dict[str, QuantState | Int8State]":
    return {
        name: gathered_quant_state(owner, name, it)
        for name, it in getattr(owner, "expert_states", {}).items()
    }


def _consecutive_ranges(numbers: Sequence[int]) -> list[range]:
    """Split ascending numbers into ranges without gaps."""
    groups = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return [range(run[0], run[-1] + 1) for run in runs]


def _run_all_experts(
    owner: nn.Module, wrappers: list[ParamWrapper], *args: object, **kwargs: object
) -> object:
    states = _expert_quant_states(owner)
    dense = {name: dequantize(getattr(owner, name), state) for name, state in states.items()}
    return type(owner).forward(_copy_with_merged_lora(owner, wrappers, dense), *args, **kwargs)


def _copy_with_merged_lora(
    owner: nn.Module, wrappers: list[ParamWrapper], dense: dict[str, Tensor], experts: Tensor | None = None
) -> nn.Module:
    """Return a shallow copy of `owner` with the `dense` weights plus LoRA, so that the real one is never changed."""
    for wrapper in wrappers:
        if (adapter := active_adapter(wrapper)) is None:
            continue
        name = wrapper.parameter_name
        weight = dense[name] if name in dense else getattr(owner, name)
        left, right, scale = wrapper.get_delta_factors(adapter)
        if experts is not None:
            left, right = left.index_select(0, experts), right.index_select(0, experts)
        if weight.ndim == 2:
            dense[name] = weight + scale * (left @ right)[0].T
        else:
            dense[name] = torch.baddbmm(weight, left, right, alpha=scale)
    stand_in = copy.copy(owner)
    vars(stand_in).update(dense)
    return stand_in
