"""A subject's weights and adapter, loaded as training loads them."""

import logging

from qlora_dist.model.blueprint import Blueprint
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.runtime.memory import reuse_freed_memory
from qlora_dist.step.build import build_model
from qlora_dist.step.design import ModelDesigner
from qlora_dist.step.scorer import Scorer

logger = logging.getLogger(__name__)


def load_for_inference(designer: ModelDesigner, blueprint: Blueprint, strategy: Strategy) -> Scorer:
    settings = designer.source.settings
    reader = designer.open_weights(blueprint)
    adapted = f" with {designer.saved.folder}" if designer.saved else ""
    form = "unquantised" if settings.quantization == "none" else f"as {settings.quantization}"
    logger.info(f"Loading {settings.base_model} {form}{adapted}, to compute in {settings.dtype}.")
    scorer = build_model(blueprint, reader, strategy)
    strategy.start(scorer, None)
    reuse_freed_memory()
    return scorer.eval()
