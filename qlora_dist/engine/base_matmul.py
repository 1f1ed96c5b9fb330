"""Resolves --base_matmul before the weights load. `checks/int8_gradient.py` has the last word on `auto`."""

import logging

import torch

from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.checks.int8 import find_int8_kernel_fault, int8_layer_shapes, measure_int8_speedup
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.kernels.int8 import ROTATION_BLOCK, Int8Kernels
from qlora_dist.kernels.registry import choose_int8_kernels
from qlora_dist.memory.planner import DataLengths
from qlora_dist.memory.step_plan import make_memory_planner
from qlora_dist.models.meta_model import MetaModel

logger = logging.getLogger(__name__)

# Of the linear layers alone. Less would gain a run under a tenth, which isn't worth any rounding.
_LEAST_SPEEDUP = 1.2
# A narrower model gains so little that the timing's noise would decide, and one command would give two runs.
_LEAST_WIDTH = 1024
_TIMED_TOKENS_ON_A_CPU, _TIMED_TOKENS = 512, 4096


def resolve_base_matmul(
    settings: Settings, meta_model: MetaModel, lengths: DataLengths, ranks: Ranks
) -> Settings:
    """Return `settings` with int8 or exact, the same on all ranks. Refuse an int8 that was asked for and can't run."""
    asked = settings.model.base_matmul
    if asked == "auto" and not _may_choose_int8(settings, meta_model):
        asked = "exact"
    if asked == "exact":
        return settings.replace(base_matmul="exact")
    kernels = choose_int8_kernels(ranks.device.torch)
    if asked == "int8":
        _require_int8(kernels, meta_model, ranks)
    elif obstacle := _find_obstacle(kernels, settings, meta_model, lengths, ranks):
        logger.info(f"The base's matmuls stay exact, since {obstacle}.")
        return settings.replace(base_matmul="exact")
    return settings.replace(base_matmul="int8")


def require_int8_layers(meta_model: MetaModel) -> None:
    """Refuse --base_matmul int8 for a model in which it would change nothing."""
    if not meta_model.storage.quantized:
        raise InputError(
            "--base_matmul int8 is for a frozen, quantised base.",
            "Remove it, or --quantization none. A full fine-tune has --quantized_training int8_mixed.",
        )
    if not int8_layer_shapes(meta_model):
        raise InputError(
            f"--base_matmul int8 needs linear layers whose two widths are multiples of {ROTATION_BLOCK}.",
            "Remove the flag, since this model has none.",
        )


def _may_choose_int8(settings: Settings, meta_model: MetaModel) -> bool:
    """Only where the base is rounded far more coarsely already, and nothing else is promised to be exact."""
    model = settings.model
    return (
        model.fast_path
        and model.quantization in ("nf4", "fp4")
        # The others go by small differences of log-probabilities, which the gradient check doesn't see.
        and settings.objective.traits.imitates
        and any(min(shape) >= _LEAST_WIDTH for shape in int8_layer_shapes(meta_model))
    )


def _require_int8(kernels: Int8Kernels, meta_model: MetaModel, ranks: Ranks) -> None:
    if fault := _find_fault_on_any_rank(kernels, meta_model, ranks):
        raise ExplainedError(
            f"The kernels of --base_matmul int8 fail their check: {fault}.",
            "Use other devices. A new run can take --base_matmul exact.",
        )
    if not all(ranks.gather(kernels.is_accelerated)):
        logger.warning(
            "Some rank has no kernel for int8 matmuls, which need an x86 CPU, or Triton and a T4 or later. It computes"
            " the same in float32, which is slower than --base_matmul exact."
        )


def _find_obstacle(
    kernels: Int8Kernels,
    settings: Settings,
    meta_model: MetaModel,
    lengths: DataLengths,
    ranks: Ranks,
) -> str | None:
    if not all(ranks.gather(kernels.is_accelerated)):
        return "int8 needs an x86 CPU, or Triton and a T4 or later"
    planners = [
        make_memory_planner(settings.replace(base_matmul=it), meta_model, lengths, ranks)
        for it in ("exact", "int8")
    ]
    exact, int8 = (it.fastest_plan() for it in planners)
    if exact.fits and not int8.fits:
        return "int8 wouldn't fit in memory"
    if fault := _find_fault_on_any_rank(kernels, meta_model, ranks):
        return f"the int8 kernels fail their check: {fault}"
    tokens = min(
        int8.choices.micro_batch_tokens,
        planners[1].workload(int8.setup.sequence_parallel).typical_tokens,
        _TIMED_TOKENS_ON_A_CPU if ranks.device.is_cpu else _TIMED_TOKENS,
    )
    kept = exact.choices.kept, int8.choices.kept
    try:
        own = measure_int8_speedup(kernels, meta_model, ranks.device.torch, max(1, int(tokens)), kept)
    except torch.OutOfMemoryError:
        own = 0.0
    if not (speedup := min(ranks.gather(own))):
        return "timing int8 ran out of memory"
    words = f"the linear layers have {speedup:.2f} times their speed in int8"
    if speedup < _LEAST_SPEEDUP:
        return f"{words}, and auto asks for {_LEAST_SPEEDUP}"
    logger.info(f"On these devices {words}.")
    return None


def _find_fault_on_any_rank(kernels: Int8Kernels, meta_model: MetaModel, ranks: Ranks) -> str | None:
    own = find_int8_kernel_fault(kernels, meta_model, ranks.device.torch)
    return next(filter(None, ranks.gather(own and f"{own} (rank {ranks.rank} on {ranks.host})")), None)
