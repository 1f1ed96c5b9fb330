"""The meta-device model with its adapters: all that is known of a model before its weights are read."""

import copy
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.errors import InputError
from qlora_dist.kernels.registry import Kernel, Kernels
from qlora_dist.models.load import WeightStoragePolicy
from qlora_dist.models.lora import add_adapters, replace_meta_parameters, shortest_unique_suffixes
from qlora_dist.models.quantize import effective_trained_weight
from qlora_dist.models.skeleton import (
    ADAPTER_NAME,
    build_empty_model,
    count_parameters,
    find_block_linear_layers,
    get_towers,
    is_adapter_tensor,
)
from qlora_dist.models.source import ModelSource


@dataclass(frozen=True)
class VisionEncoderPlan:
    """The meta-device vision encoder and projector, which each rank holds unsharded, apart from the model.

    So no collective depends on a rank's images. Only their adapters are in the model, which trains and saves them.
    """

    model: PreTrainedModel
    """A meta-device model of its own, of which only the towers will be loaded."""
    bare: PreTrainedModel
    """The same with no adapters, which keeps the names that the weight files have."""
    is_adapted: bool = False
    most_pixel_values: int = 0
    """The most that one image has."""
    pixel_values_per_token: float = 0.0

    @classmethod
    def for_source(cls, source: ModelSource, dtype: torch.dtype) -> "VisionEncoderPlan":
        bare = build_empty_model(source.config, dtype, source.settings.trust_remote_code, with_towers=True)
        return cls(copy.deepcopy(bare), bare)

    @property
    def paths(self) -> list[str]:
        return [path for path in get_towers(self.bare).paths if "audio" not in path]

    @property
    def blocks(self) -> list[nn.Module]:
        modules = (it for path in self.paths for it in self.model.get_submodule(path).modules())
        largest: nn.Module = max(
            (it for it in modules if isinstance(it, nn.ModuleList)), key=count_parameters
        )
        return list(largest.children())

    @property
    def elements(self) -> int:
        return sum(count_parameters(self.bare.get_submodule(path)) for path in self.paths)

    def count_patches(self, pixel_values: float) -> int:
        config = self.bare.config.vision_config
        return math.ceil(
            pixel_values / (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
        )


def with_vision_lora_targets(config: LoraConfig, tower: VisionEncoderPlan) -> LoraConfig:
    """Add each linear layer of the vision encoder and projector to the targets. Gemma 3's projector is a matrix."""
    modules = dict(tower.bare.named_modules())
    in_tower = [name for name in modules if any(f"{name}.".startswith(f"{path}.") for path in tower.paths)]
    endings = tuple(f".{name}" for name in config.target_modules)
    chosen = {
        name for name in modules if f".{name}".endswith(endings) and not get_towers(tower.bare).contains(name)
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
    config.target_modules = set(shortest_unique_suffixes(chosen, list(modules)))
    config.target_parameters = [*(config.target_parameters or []), *matrices] or None
    config.exclude_modules = None
    return config


def attach_vision_encoder(tower: VisionEncoderPlan, model: PreTrainedModel) -> None:
    """Put the vision encoder into a meta-device model that has none, so that peft adapts both together."""
    for path in tower.paths:
        model.set_submodule(path, tower.model.get_submodule(path))


def detach_vision_encoder(tower: VisionEncoderPlan, adapted: PeftModel) -> None:
    """Take the vision encoder out again, and leave a copy that has only the adapters and returns them flattened."""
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
    """Return the adapters as one flat tensor.

    ZeRO-3 gathers a unit when it is called, and needs an input to tell when its backward pass has ended.
    """
    return torch.cat([empty, *(tensor.flatten() for tensor in hollow.parameters())])


@dataclass(frozen=True)
class MetaModel:
    """A model on the meta device, with its adapters, its kernels and how its weights will be stored."""

    model: PeftModel | PreTrainedModel
    """With its adapters, if it has any. Loading fills this one."""
    bare: PreTrainedModel
    """The model without adapters, which keeps the names and shapes that the weight files have."""
    storage: WeightStoragePolicy
    kernels: Kernels
    """Those of the fast path that passed the start-up check."""
    stored_dtype: torch.dtype | None
    """What the published config says of the weight files."""
    compile: bool = False
    quantized_training: str = "none"
    first_values: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """The initial values of trainable tensors that start from a saved adapter."""
    frozen_values: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors of the base that a saved adapter holds too, such as an embedding that has grown."""
    tower: VisionEncoderPlan | None = None
    """None unless there are images in the data."""

    @property
    def uses_fast_path(self) -> bool:
        """Whether sequences are packed and the loss is chunked, which are the kernels that matter most."""
        return {Kernel.PACKING, Kernel.HEAD} <= self.kernels

    @property
    def lora_config(self) -> LoraConfig | None:
        return self.model.peft_config[ADAPTER_NAME] if isinstance(self.model, PeftModel) else None

    @property
    def vocab_size(self) -> int:
        return self.bare.config.get_text_config().vocab_size

    @functools.cached_property
    def block_linear_names(self) -> list[str]:
        """The names of the linear layers inside the blocks, which quantised training applies to."""
        layers = find_block_linear_layers(self.bare).items()
        return [name for name, layer in layers if isinstance(layer, nn.Linear)]

    def tensor_for_export(self, name: str, tensor: Tensor) -> Tensor:
        """Return what a stand-alone model stores for a trained tensor."""
        if name.removesuffix(".weight") not in self.block_linear_names:
            return tensor
        return effective_trained_weight(tensor, self.quantized_training, self.storage.compute)


def build_meta_model(
    source: ModelSource,
    bare: PreTrainedModel,
    lora_config: LoraConfig | None,
    *,
    kernels: Kernels,
    seed: int = 0,
    loadable: bool = True,
    one_type: bool = False,
    adapted_tower: VisionEncoderPlan | None = None,
) -> MetaModel:
    """Copy the empty model `bare` and add its adapters. Without `lora_config` every weight is trainable.

    One that isn't `loadable` takes no memory at all. With `one_type` the embedding and the LM head are held in the
    compute dtype, however they are stored.
    """
    settings = source.settings
    model = copy.deepcopy(bare)
    if lora_config is not None:
        if adapted_tower:
            attach_vision_encoder(adapted_tower, model)
        model = add_adapters(model, lora_config, seed, real=loadable)
        if adapted_tower:
            detach_vision_encoder(adapted_tower, model)
        folder = Path(settings.base_model).expanduser()
        lora_config.base_model_name_or_path = (
            str(folder.resolve()) if folder.is_dir() else settings.base_model
        )
        lora_config.revision = settings.revision
    elif loadable:
        replace_meta_parameters(model)
    if settings.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
    storage = WeightStoragePolicy.for_model(
        bare, getattr(torch, settings.dtype), settings.quantization, Kernel.HEAD in kernels and not one_type
    )
    meta_model = MetaModel(
        model,
        bare,
        storage,
        kernels,
        source.config.dtype or source.config.get_text_config().dtype,
        settings.compile,
        settings.quantized_training,
        tower=adapted_tower,
    )
    if settings.quantized_training != "none" and (
        settings.dtype == "float16" or not meta_model.block_linear_names
    ):
        raise InputError(
            "Quantised training needs blocks of torch's own linear layers, and bfloat16 or float32.",
            "Change --dtype; or remove --quantized_training, and train unquantised.",
        )
    return meta_model
