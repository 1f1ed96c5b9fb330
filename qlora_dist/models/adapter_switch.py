"""Switches a loaded model's adapter off for a while, or puts another, frozen one in its place."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.skeleton import ADAPTER_NAME, unwrap_peft

_FROZEN_NAME = "frozen"


class FrozenLora(NamedTuple):
    """One layer's LoRA matrices, which each rank holds whole."""

    down: Tensor
    up: Tensor
    scale: float


def plain_lora_layers(model: nn.Module) -> dict[str, lora.Linear]:
    """The linear layers whose adapter is two matrices and no more, by name."""
    return {
        name: it
        for name, it in unwrap_peft(model).named_modules()
        if type(it) is lora.Linear and not (it.lora_variant or any(it.lora_bias.values()))
    }


def as_frozen_loras(meta_model: MetaModel) -> dict[str, FrozenLora] | None:
    """A meta-device model's saved adapter, by layer. None if it is more than plain LoRA on linear layers."""
    values = meta_model.first_values
    layers = {
        name: FrozenLora(
            values[it.lora_A[ADAPTER_NAME].weight],
            values[it.lora_B[ADAPTER_NAME].weight],
            it.scaling[ADAPTER_NAME],
        )
        for name, it in plain_lora_layers(meta_model.model).items()
    }
    return layers if 2 * len(layers) == len(values) and not meta_model.frozen_values else None


class AdapterSwitch:
    """For passes with no gradient, which may come between two micro-batches of an update.

    It sets peft's two flags of each layer itself. peft's calls would also freeze the idle adapter, which FSDP and
    DeepSpeed take for a change of the model, reshard gathered blocks, and walk the whole model several times.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = unwrap_peft(model)
        self._layers = [
            it for it in model.modules() if isinstance(it, BaseTunerLayer | AuxiliaryTrainingWrapper)
        ]
        self.is_switched = False

    @contextlib.contextmanager
    def replaced_by(self, frozen: Mapping[str, FrozenLora]) -> Iterator[None]:
        """With no layers, the base runs alone. Each of those named must be among `plain_lora_layers`."""
        replaced = {cast(lora.Linear, self._model.get_submodule(name)): it for name, it in frozen.items()}
        others = [layer for layer in self._layers if layer not in replaced]
        for layer, weights in replaced.items():
            _add_frozen_adapter(layer, weights)
        for other in others:
            other._disable_adapters = True
        self.is_switched = True
        try:
            yield
        finally:
            self.is_switched = False
            for other in others:
                other._disable_adapters = False
            for layer in replaced:
                _remove_frozen_adapter(layer)


class _FrozenLinear(nn.Module):
    """Its weight is no parameter, which ZeRO-3 would try to gather."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight)


def _add_frozen_adapter(layer: lora.Linear, weights: FrozenLora) -> None:
    layer.lora_A[_FROZEN_NAME], layer.lora_B[_FROZEN_NAME] = map(_FrozenLinear, (weights.down, weights.up))
    layer.lora_dropout[_FROZEN_NAME] = nn.Identity()
    layer.scaling[_FROZEN_NAME], layer.use_dora[_FROZEN_NAME] = weights.scale, False
    layer._active_adapter = [_FROZEN_NAME]


def _remove_frozen_adapter(layer: lora.Linear) -> None:
    layer._active_adapter = [ADAPTER_NAME]
    for by_adapter in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling, layer.use_dora):
        del by_adapter[_FROZEN_NAME]
