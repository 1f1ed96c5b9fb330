"""Everything about a model that is known before its weights are read."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.errors import InputError
from qlora_dist.model.adapters.lora import add_adapters, give_placeholders
from qlora_dist.model.quantization.quantize import find_linear_layers
from qlora_dist.model.quantization.training import as_trained
from qlora_dist.model.skeleton import ADAPTER_NAME, find_blocks
from qlora_dist.model.source import ModelSource
from qlora_dist.model.vision.tower import TowerPlan, lend_towers, take_towers_back
from qlora_dist.model.weights.load import Storage
from qlora_dist.ops.kernels import Kernel, Kernels


@dataclass(frozen=True)
class Blueprint:
    model: PeftModel | PreTrainedModel
    """With its adapters, if it has any. Loading fills this one."""
    bare: PreTrainedModel
    """The skeleton, which keeps the names and shapes that the weight files have."""
    storage: Storage
    kernels: Kernels
    """Of the fast step, as far as they passed the start-up check."""
    stored_dtype: torch.dtype | None
    """What the published config says of the weight files."""
    compile: bool = False
    quantized_training: str = "none"
    first_values: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """Of trainable tensors that start from a saved adapter."""
    frozen_values: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors of the base that a saved adapter holds too, such as an embedding that has grown."""
    tower: TowerPlan | None = None
    """None unless there are pictures to show."""

    @property
    def fast(self) -> bool:
        """Whether rows are packed and the loss is chunked, which are the parts that matter most."""
        return {Kernel.PACKING, Kernel.HEAD} <= self.kernels

    @property
    def lora_config(self) -> LoraConfig | None:
        return self.model.peft_config[ADAPTER_NAME] if isinstance(self.model, PeftModel) else None

    @property
    def vocab_size(self) -> int:
        return self.bare.config.get_text_config().vocab_size

    @functools.cached_property
    def block_layers(self) -> list[str]:
        """The linear layers inside the blocks, which quantised training applies to."""
        inside = {module for block in find_blocks(self.bare) for module in block.modules()}
        layers = find_linear_layers(self.bare).items()
        return [name for name, layer in layers if layer in inside and isinstance(layer, nn.Linear)]

    def exported(self, name: str, tensor: Tensor) -> Tensor:
        """What a stand-alone model stores for a trained tensor."""
        is_block_weight = name.removesuffix(".weight") in self.block_layers
        return (
            as_trained(tensor, self.quantized_training, self.storage.compute) if is_block_weight else tensor
        )


def draw_blueprint(
    source: ModelSource,
    bare: PreTrainedModel,
    lora_config: LoraConfig | None,
    *,
    kernels: Kernels,
    seed: int = 0,
    loadable: bool = True,
    one_type: bool = False,
    adapted_tower: TowerPlan | None = None,
) -> Blueprint:
    """Without `lora_config` every weight is trainable. One that isn't `loadable` takes no memory at all.

    With `one_type` the embedding and the head are held in the compute
    type, however they are stored.
    """
    settings = source.settings
    model = copy.deepcopy(bare)
    if lora_config is not None:
        if adapted_tower:
            lend_towers(adapted_tower, model)
        model = add_adapters(model, lora_config, seed, real=loadable)
        if adapted_tower:
            take_towers_back(adapted_tower, model)
        folder = Path(settings.base_model).expanduser()
        lora_config.base_model_name_or_path = (
            str(folder.resolve()) if folder.is_dir() else settings.base_model
        )
        lora_config.revision = settings.revision
    elif loadable:
        give_placeholders(model)
    if settings.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
    storage = Storage.of(
        bare, getattr(torch, settings.dtype), settings.quantization, Kernel.HEAD in kernels and not one_type
    )
    blueprint = Blueprint(
        model,
        bare,
        storage,
        kernels,
        source.config.dtype or source.config.get_text_config().dtype,
        settings.compile,
        settings.quantized_training,
        tower=adapted_tower,
    )
    if settings.quantized_training != "none" and (settings.dtype == "float16" or not blueprint.block_layers):
        raise InputError(
            "Quantised training needs blocks of torch's own linear layers, and bfloat16 or float32.",
            "Change --dtype; or remove --quantized_training, and train unquantised.",
        )
    return blueprint
