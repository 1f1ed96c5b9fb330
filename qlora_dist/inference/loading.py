"""A subject's weights and adapter, loaded as training loads them."""

import dataclasses
import logging
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qlora_dist.checkpoint.saved_adapter import SavedAdapter
from qlora_dist.config.model import ModelSettings
from qlora_dist.inference.subject import Subject
from qlora_dist.model.blueprint import Blueprint, draw_blueprint
from qlora_dist.model.skeleton import base_name, build_skeleton
from qlora_dist.model.source import ModelSource, open_model
from qlora_dist.model.weights.new_tokens import GrownReader
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.runtime.memory import reuse_freed_memory
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.assemble import assemble
from qlora_dist.step.loss_model import LossModel
from qlora_dist.step.probe import takes_fast_step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Design:
    """A subject whose parts are known to fit together. No weights are loaded."""

    source: ModelSource
    adapter: SavedAdapter | None
    published: Any
    """The base's skeleton, before an adapter grew its vocabulary."""
    blueprint: Blueprint
    saved_layers: dict[str, Tensor]
    """Frozen tensors of the base that the adapter holds too, such as an embedding that has grown."""

    @property
    def vocab_size(self) -> int:
        return self.blueprint.bare.config.get_text_config().vocab_size


def design(subject: Subject, settings: ModelSettings, ranks: Ranks) -> Design:
    source, adapter, dtype = open_model(settings), subject.adapter, getattr(torch, settings.dtype)
    bare = published = build_skeleton(source.config, dtype, settings.trust_remote_code)
    tensors = {}
    if adapter:
        config = adapter.model_config(source, bare)
        bare, trial = (build_skeleton(config, dtype, settings.trust_remote_code) for _ in range(2))
        tensors = adapter.tensors_for(adapter.attach(trial))

    def lora_config(_model: Any = None) -> Any:
        # As in training, since a saved module stays unquantised only if it is trainable.
        return adapter and dataclasses.replace(adapter.lora_config(), inference_mode=False)

    with warnings.catch_warnings(action="ignore"):
        fast = takes_fast_step(source, lora_config, ranks)
        blueprint = draw_blueprint(source, bare, lora_config(), fast=fast)
    if not adapter:
        blueprint.model.requires_grad_(False)
    own = dict(blueprint.model.named_parameters(remove_duplicate=False))
    values = {
        own[name]: tensor for name, tensor in tensors.items() if name in own and own[name].requires_grad
    }
    frozen = {base_name(name): it for name, it in tensors.items() if name in own and own[name] not in values}
    return Design(source, adapter, published, dataclasses.replace(blueprint, first_values=values), frozen)


def load(plan: Design, strategy: Strategy, head_chunk_tokens: int = 0) -> LossModel:
    settings, ranks = plan.source.settings, strategy.ranks
    with ranks.node_leader_first():
        files = plan.source.weight_files()
    reader = WeightReader(files, plan.published)
    if plan.adapter and ranks.local_rank == 0:
        plan.adapter.refuse_wrong_base(plan.source, reader)
    ranks.barrier()
    adapted = f" with {plan.adapter.folder}" if plan.adapter else ""
    form = "unquantised" if settings.quantization == "none" else f"as {settings.quantization}"
    logger.info(f"Loading {settings.base_model} {form}{adapted}, to compute in {settings.dtype}.")
    reader = _WithSavedLayers(GrownReader(reader, plan.published, plan.vocab_size), plan.saved_layers)
    root = assemble(plan.blueprint, reader, strategy, head_chunk_tokens=head_chunk_tokens)
    strategy.start(root, None)
    reuse_freed_memory()
    return root.eval()


class _WithSavedLayers(WeightReader):
    """Gives the `saved` tensors in place of those in the files."""

    def __init__(self, reader: WeightReader, saved: dict[str, Tensor]) -> None:
        vars(self).update(vars(reader))
        self._inner, self._saved = reader, saved

    def __contains__(self, name: str) -> bool:
        return name in self._saved or name in self._inner

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._saved:
            return self._saved[name].view(-1)[start:stop]
        return self._inner.read(name, start, stop)
