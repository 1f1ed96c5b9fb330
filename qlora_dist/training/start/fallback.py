"""The plans of a run whose real model failed the start-up check, drawn again with fewer kernels."""

import dataclasses
import logging

from qlora_dist.errors import InputError
from qlora_dist.ops.kernels import BY_DEVICE, Kernels
from qlora_dist.planning.step_plan import plan_step
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.check.faults import CheckFailed
from qlora_dist.training.prepare import DataPlan, ModelPlan, RunPlan

logger = logging.getLogger(__name__)


def safer_plans(
    failure: CheckFailed, model: ModelPlan, data: DataPlan, run: RunPlan, ranks: Ranks
) -> tuple[ModelPlan, DataPlan, RunPlan]:
    """First without the kernels that are made for the device, then on the plain path. After that, raise `failure`."""
    before = model.blueprint.kernels
    if not (failure.fault.is_arithmetic and before):
        raise failure
    kernels: Kernels = before - BY_DEVICE if before & BY_DEVICE else frozenset()
    blueprint = model.designer.draw(model.untrained_tokens, gallery=data.examples.gallery, kernels=kernels)
    way = f"without {', '.join(sorted(before - kernels))}" if kernels else "on the plain path"
    try:
        step = plan_step(run.settings, blueprint, data.lengths, ranks, run.speeds)
    except InputError as refusal:
        logger.warning(f"Training {way} might pass the check, but isn't possible: {refusal}")
        raise failure from None
    if run.step.memory_plan.fits and not step.memory_plan.fits:
        logger.warning(
            f"Training {way} might pass the check, but wouldn't fit in memory."
            "\nFix: Give it more ranks or a lower --max_length."
        )
        raise failure
    logger.warning(
        f"The model fails its check {failure.summary}. Loading it again to train {way}, which is slower."
    )
    if data.decoding:
        stops = data.examples.prompt_format.stop_token_ids
        decoding = model.designer.choose_decoding(blueprint, step, stops, data.longest_decoded)
        data = dataclasses.replace(data, decoding=decoding)
    # Any earlier run has been moved aside by now.
    resume = dataclasses.replace(run.resume, displaces_run=False)
    return (
        dataclasses.replace(model, blueprint=blueprint),
        data,
        dataclasses.replace(run, step=step, resume=resume),
    )
