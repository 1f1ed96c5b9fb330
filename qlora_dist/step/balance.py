"""The balance loss of a mixture's trained routers, without which routing can collapse onto a few experts.

It is transformers' `load_balancing_loss_func` of each example alone, so no layout or micro-batch changes it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.errors import InputError
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.skeleton import causal_lm
from qlora_dist.model.towers import find_decoder
from qlora_dist.ops.segments import to_device
from qlora_dist.parallel.sequence import RowSharers

BALANCE = "router_aux_loss"


class RouterBalance:
    """Takes the routers' logits from a forward pass. Those of a recomputed block stay in the graph as any tensor."""

    def __init__(self, routers: dict[nn.Module, int], coefficient: float, chosen: int) -> None:
        """`routers` have the place of the logits among each one's outputs. A token goes to `chosen` experts."""
        self.coefficient = coefficient
        self._chosen = chosen
        self._is_watching = False
        self._logits: dict[nn.Module, list[Tensor]] = {}
        self._places: Sequence[np.ndarray] = ()
        self._shape = torch.Size()
        for router, index in routers.items():
            router.register_forward_hook(functools.partial(self._take, index))

    @classmethod
    def of(cls, blueprint: Blueprint, coefficient: float | None) -> "RouterBalance | None":
        """For a model that isn't loaded yet. None if no router is trained, or the coefficient is 0."""
        config = blueprint.bare.config.get_text_config()
        own = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None)
        dbrx = getattr(config, "ffn_config", None)
        own = own or getattr(dbrx, "moe_loss_weight", None)
        model = causal_lm(blueprint.model)
        # With an adapter, this is peft's layer around the router.
        routers = {model.get_submodule(path): index for path, index in _find_routers(blueprint.bare).items()}
        if not any(tensor.requires_grad for router in routers for tensor in router.parameters()):
            if coefficient:
                raise InputError(
                    "--router_aux_loss_coef weighs a loss of trained routers, and this run trains none that has one.",
                    "Remove it; or, in a mixture of experts, name the router in --lora_targets.",
                )
            return None
        if not (coefficient := own if coefficient is None else coefficient):
            return None
        chosen = getattr(dbrx, "moe_top_k", None) or getattr(config, "num_experts_per_tok", None)
        if not chosen or hasattr(next(iter(routers)), "num_keys"):
            raise InputError(
                f"The routers of {config.model_type} have a balance loss of another form, which isn't computed here.",
                "Give --router_aux_loss_coef 0 to train them without, or leave them out of --lora_targets.",
            )
        return cls(routers, coefficient, chosen)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around one forward pass, and not the backward pass, which may run the routers again."""
        self._is_watching = True
        try:
            yield
        except BaseException:
            self._logits = {}  # They hold the graph of a pass that may have run out of memory.
            raise
        finally:
            self._is_watching = False

    def expect(self, places: Sequence[np.ndarray], shape: torch.Size) -> None:
        """Where each example's tokens lie in a pass of [rows, tokens], counted through all rows."""
        self._places = places
        self._shape = shape

    @torch.compiler.disable
    def _take(self, index: int, router: nn.Module, _inputs: object, output: Any) -> None:
        if self._is_watching:
            self._logits.setdefault(router, []).append(
                output if isinstance(output, Tensor) else output[index]
            )

    def take_sum(self, sharers: RowSharers | None) -> Tensor:
        """The loss of the pass that was watched, summed over its examples."""
        layers, self._logits = list(self._logits.values()), {}
        rows, tokens = self._shape
        # A shared prefix counts for each of its examples, and padding for none.
        shares = np.zeros((len(self._places), rows * tokens), dtype=np.float32)
        for own, places in zip(shares, self._places, strict=True):
            own[places] = 1 / (len(places) * len(layers))
        weights = to_device(shares, layers[0][0].device)
        weights = sharers.own_part(weights.T[None])[0].T if sharers else weights
        routed = sum(self._routing(_whole(tiles, rows, weights.shape[1] // rows)) for tiles in layers)
        means = weights @ routed
        probabilities, choices = (sharers.add_up(means) if sharers else means).chunk(2, dim=1)
        return (probabilities * choices.detach()).sum() * probabilities.shape[1]

    def _routing(self, logits: Tensor) -> Tensor:
        """[tokens, 2 x experts]: each expert's probability, then whether it is among the likeliest."""
        probabilities = logits.float().softmax(dim=-1)
        likeliest = probabilities.detach().topk(self._chosen, dim=-1).indices
        return torch.cat([probabilities, torch.zeros_like(probabilities).scatter_(1, likeliest, 1.0)], dim=1)


def _whole(tiles: list[Tensor], rows: int, tokens: int) -> Tensor:
    """[rows x tokens, experts] from a router's last calls. Any before them were trials of a compiled block."""
    parts: list[Tensor] = []
    while sum(part.shape[1] for part in parts) < tokens:
        tile = tiles[-1 - len(parts)]
        parts.insert(0, tile.view(rows, -1, tile.shape[-1]))
    return (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]).flatten(0, 1)


def _find_routers(bare: PreTrainedModel) -> dict[str, int]:
    """The modules whose outputs transformers itself records as `router_logits`, and which output."""
    inside = set(find_decoder(bare).modules())
    declared = (
        it.can_record_outputs.get("router_logits") for it in inside if isinstance(it, PreTrainedModel)
    )
    recorders: Any = next(filter(None, declared), [])
    return {
        path: recorder.index
        for recorder in (recorders if isinstance(recorders, list) else [recorders])
        for path, module in bare.named_modules()
        if module in inside
        and isinstance(module, recorder.target_class)
        and (not recorder.layer_name or f".{recorder.layer_name.strip('.')}." in f".{path}.")
    }
