"""Everything about a model that is known before its weights are read."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qlora_dist.model.adapters import add_adapters, give_placeholders
from qlora_dist.model.load import Storage
from qlora_dist.model.source import ModelSource


@dataclass(frozen=True)
class Blueprint:
    model: Any
    """With its adapters, if it has any. Loading fills this one."""
    bare: Any
    """The skeleton, which keeps the names and shapes that the weight files have."""
    storage: Storage
    fast: bool
    stored_dtype: torch.dtype | None
    """What the published config says of the weight files."""


def draw_blueprint(
    source: ModelSource, bare: Any, lora_config: Any, *, fast: bool, seed: int = 0, loadable: bool = True
) -> Blueprint:
    """Without `lora_config` every weight is trainable. One that isn't `loadable` takes no memory at all."""
    settings = source.settings
    model = copy.deepcopy(bare)
    if lora_config is not None:
        model = add_adapters(model, lora_config, seed, real=loadable)
        folder = Path(settings.base_model).expanduser()
        lora_config.base_model_name_or_path = (
            str(folder.resolve()) if folder.is_dir() else settings.base_model
        )
        lora_config.revision = settings.revision
    elif loadable:
        give_placeholders(model)
    storage = Storage.of(bare, getattr(torch, settings.dtype), settings.quantization, fast)
    return Blueprint(model, bare, storage, fast, source.config.dtype)
