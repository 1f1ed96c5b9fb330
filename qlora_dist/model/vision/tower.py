"""The vision tower and its projector. They stand beside the sharded model, whole on every rank.

So no collective depends on a rank's pictures. Only their adapters are in the model, which trains and saves them.
"""

import copy
import functools
import math
from dataclasses import dataclass

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.errors import InputError
from qlora_dist.model.adapters.lora import shortest_names
from qlora_dist.model.skeleton import build_skeleton, is_adapter_tensor
from qlora_dist.model.source import ModelSource
from qlora_dist.model.towers import towers_of


@dataclass(frozen=True)
class TowerPlan:
    model: PreTrainedModel
    """A skeleton of its own, of which only the towers will be loaded."""
    bare: PreTrainedModel
    """The same with no adapters, which keeps the names that the weight files have."""
    is_adapted: bool = False
    most_pixel_values: int = 0
    """Of one picture."""
    pixel_values_per_token: float = 0.0

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype) -> "TowerPlan":
        bare = build_skeleton(source.config, dtype, source.settings.trust_remote_code, with_towers=True)
        return cls(copy.deepcopy(bare), bare)

    @property
    def paths(self) -> list[str]:
        return [path for path in towers_of(self.bare).paths if "audio" not in path]

    @property
    def blocks(self) -> list[nn.Module]:
        modules = (it for path in self.paths for it in self.model.get_submodule(path).modules())
        largest: nn.Module = max((it for it in modules if isinstance(it, nn.ModuleList)), key=_count)
        return list(largest.children())

    @property
    def elements(self) -> int:
        return sum(_count(self.bare.get_submodule(path)) for path in self.paths)

    def patches(self, pixel_values: float) -> int:
        config = self.bare.config.vision_config
        return math.ceil(
            pixel_values / (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
        )


def _count(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def with_tower_targets(config: LoraConfig, tower: TowerPlan) -> LoraConfig:
    """Also target each linear layer of the tower and its projector. Gemma 3's projector is a bare matrix."""
    modules = dict(tower.bare.named_modules())
    in_tower = [name for name in modules if any(f"{name}.".startswith(f"{path}.") for path in tower.paths)]
    endings = tuple(f".{name}" for name in config.target_modules)
    chosen = {
        name for name in modules if f".{name}".endswith(endings) and not towers_of(tower.bare).hold(name)
    }
    # A pooling head, as SigLIP may have, gives nothing to the decoder.
    chosen |= {name for name in in_tower if isinstance(modules[name], nn.Linear) and ".head." not in name}
    matrices = [
        f"{path}.{name}"
        for path in tower.paths
        for name, tensor in modules[path].named_parameters(recurse=False)
        if tensor.ndim == 2
    ]
    if config.use_dora or (matrices and config.lora_dropout):
        flag = "use_dora" if config.use_dora else "lora_dropout"
        raise InputError(
            f"--train_vision doesn't take --{flag} on this model.",
            "Leave one of them out. Either changes the run.",
        )
    config = copy.deepcopy(config)
    config.target_modules = set(shortest_names(chosen, list(modules)))
    config.target_parameters = [*(config.target_parameters or []), *matrices] or None
    config.exclude_modules = None
    return config


def lend_towers(tower: TowerPlan, model: PreTrainedModel) -> None:
    """Put the towers into a skeleton that has none, so that peft adapts both together."""
    for path in tower.paths:
        model.set_submodule(path, tower.model.get_submodule(path))


def take_towers_back(tower: TowerPlan, adapted: PeftModel) -> None:
    """The model keeps a hollow copy of each, which has only the adapters, and gives them as one flat tensor."""
    model = adapted.get_base_model()
    for path in tower.paths:
        whole = model.get_submodule(path)
        base = {name: it for name, it in whole.named_parameters() if not is_adapter_tensor(f".{name}")}
        if any(tensor.requires_grad for tensor in base.values()) or any(map(_is_dora, whole.modules())):
            raise InputError(
                f"The adapter has DoRA or a module that is trained whole in {path}.",
                "Merge it with `qlora-dist merge`, and give the result as --base_model.",
            )
        hollow = copy.deepcopy(whole, dict.fromkeys(map(id, (*base.values(), *whole.buffers()))))
        for owner, _, attribute in (name.rpartition(".") for name in base):
            # No longer a parameter, but still there for a module's repr, which DeepSpeed asks for.
            delattr(hollow.get_submodule(owner), attribute)
            setattr(hollow.get_submodule(owner), attribute, torch.empty(0))
        hollow.forward = functools.partial(_flat_adapters, hollow)
        model.set_submodule(path, hollow)
        tower.model.set_submodule(path, whole)


def _is_dora(module: nn.Module) -> bool:
    return any(getattr(module, "use_dora", {}).values())


def _flat_adapters(hollow: nn.Module, empty: Tensor) -> Tensor:
    """ZeRO-3 gathers a unit when it is called, and needs an input to tell when its backward pass has ended."""
    return torch.cat([empty, *(tensor.flatten() for tensor in hollow.parameters())])
