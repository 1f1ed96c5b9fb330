"""Switches a loaded model's adapter off for a while, or puts another, frozen one in its place."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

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

    peft's own `disable_adapter` would reshard FSDP's gathered blocks, and walks the whole model several times.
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
        replaced = {self._model.get_submodule(name): it for name, it in frozen.items()}
        others = [layer for layer in self._layers if layer not in replaced]
        try:
            with self._keeping_requires_grad():
                for layer in others:
                    layer.enable_adapters(False)
                for layer, weights in replaced.items():
                    _add_frozen_adapter(layer, weights)
            self.is_switched = True
            yield
        finally:
            self.is_switched = False
            with self._keeping_requires_grad():
                for layer in others:
                    layer.enable_adapters(True)
                for layer in replaced:
                    _remove_frozen_adapter(layer)

    @contextlib.contextmanager
    def _keeping_requires_grad(self) -> Iterator[None]:
        """peft freezes an idle adapter, which FSDP and DeepSpeed would take for a change of the model."""
        before = {tensor: tensor.requires_grad for tensor in self._model.parameters()}
        yield
        for tensor, is_trained in before.items():
            tensor.requires_grad_(is_trained)


def _add_frozen_adapter(layer: lora.Linear, weights: FrozenLora) -> None:
    for modules, weight in ((layer.lora_A, weights.down), (layer.lora_B, weights.up)):
        modules[_FROZEN_NAME] = linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        # No parameter, which ZeRO-3 would try to gather.
        del linear.weight
        vars(linear)["weight"] = weight
    layer.lora_dropout[_FROZEN_NAME] = nn.Identity()
    layer.scaling[_FROZEN_NAME], layer.use_dora[_FROZEN_NAME] = weights.scale, False
    layer.set_adapter(_FROZEN_NAME)


def _remove_frozen_adapter(layer: lora.Linear) -> None:
    layer.set_adapter(ADAPTER_NAME)
    for by_adapter in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling, layer.use_dora):
        if _FROZEN_NAME in by_adapter:
            del by_adapter[_FROZEN_NAME]
