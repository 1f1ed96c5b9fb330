"""A subject's weights and adapter, loaded and spread as training does it."""

import dataclasses
import logging

from qlora_dist.config.settings import Settings
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.skeleton import causal_lm
from qlora_dist.objectives.base import Objective
from qlora_dist.parallel.factory import make_strategy
from qlora_dist.planning.memory.estimate import Recomputing
from qlora_dist.planning.step_plan import StepPlan
from qlora_dist.runtime.memory import reuse_freed_memory
from qlora_dist.step.build import build_model, confirm_layout
from qlora_dist.step.check.checksums import Checksums
from qlora_dist.step.check.real_model import check_weights
from qlora_dist.step.design import ModelDesigner
from qlora_dist.step.engine import StepEngine
from qlora_dist.step.pictures.tower import Pictures

logger = logging.getLogger(__name__)


def without_fsdp1(settings: Settings) -> Settings:
    if settings.parallel.strategy != "fsdp1":
        return settings
    logger.info("Running under fsdp, which gives the result of fsdp1 in less memory.")
    return settings.replace(strategy="fsdp")


def load_engine(
    designer: ModelDesigner,
    blueprint: Blueprint,
    step: StepPlan,
    objective: Objective,
    pictures: Pictures | None = None,
) -> StepEngine:
    """`step` is by training's estimate, which leaves room to spare."""
    settings = designer.source.settings
    strategy = make_strategy(dataclasses.replace(step.layout, working_dtype=None), designer.ranks)
    reader = designer.open_weights(blueprint)
    adapted = f" with {designer.saved.folder}" if designer.saved else ""
    form = "unquantised" if settings.quantization == "none" else f"as {settings.quantization}"
    logger.info(f"Loading {settings.base_model} {form}{adapted}, to compute in {settings.dtype}.")
    checksums = Checksums(causal_lm(blueprint.model), strategy)
    scorer = build_model(
        blueprint,
        reader,
        strategy,
        recomputing=Recomputing(tile_tokens=step.setup.tile_tokens),
        pictures=pictures,
        checksums=checksums,
    )
    strategy.start(scorer, None)
    confirm_layout(scorer, strategy)
    checksums.settle()
    scorer.eval()
    check_weights(checksums, strategy)
    reuse_freed_memory()
    choices = step.memory_plan.choices
    engine = StepEngine(scorer, strategy, objective, step.limit, choices.head_chunk_tokens)
    engine.keep(choices.kept)
    return engine
