"""Loads an engine from its plan, for training and for inference alike, and checks it on its devices."""

import functools
import logging
from collections.abc import Callable, Sequence

from qlora_dist.data.cache import Example, TokenizedDataset
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.strategy import ParallelLayout, Strategy, VocabShardedWeight
from qlora_dist.engine.build import build_model
from qlora_dist.engine.checks.checksums import ModelCheckError, WeightChecksums
from qlora_dist.engine.checks.decoding import check_decoding_for_inference
from qlora_dist.engine.checks.real_model import LoadedModelCheck
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.forward import LogProbModel
from qlora_dist.engine.optimizer import LossScale
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.losses.base import Objective
from qlora_dist.memory.options import GradientCheckpointing
from qlora_dist.models.load import BaseWeightCache, base_model_parameters
from qlora_dist.models.lora import trainable_tensors
from qlora_dist.models.quant_formats import quant_scale_bytes
from qlora_dist.models.skeleton import find_decoder_blocks, unwrap_peft
from qlora_dist.runtime.host_memory import (
    format_bytes,
    grow_heap_in_huge_pages,
    return_freed_memory,
    reuse_freed_memory,
)

logger = logging.getLogger(__name__)


def load_engine(
    plan: EnginePlan,
    check_examples: Sequence[Example] | TokenizedDataset = (),
    objective: Objective | None = None,
    *,
    between_units: Callable[[], object] = lambda: None,
    base_cache: BaseWeightCache | None = None,
) -> EngineCore:
    """Loads, quantises and shards the model. If it fails its check, it is loaded again with fewer kernels.

    An engine that trains is checked by a dry run on tokens of `check_examples`, as `objective` would run it.
    """
    while True:
        try:
            return _load_and_check(plan, check_examples, objective, between_units, base_cache)
        except ModelCheckError as failure:
            plan.drop_kernels(failure)


def _load_and_check(
    plan: EnginePlan,
    check_examples: Sequence[Example] | TokenizedDataset,
    objective: Objective | None,
    between_units: Callable[[], object],
    base_cache: BaseWeightCache | None,
) -> EngineCore:
    engine = _load(plan, between_units, base_cache)
    engine.uses_dropout = plan.has_dropout and plan.settings.objective.traits.imitates
    try:
        if plan.optimizer:
            uniform = bool(objective and objective.has_uniform_token_weights)
            with engine.model.base_matmul.exact():
                plan.decoding = LoadedModelCheck(engine, uniform).run(check_examples)
        else:
            engine.checksums.finish_loading()
            engine.verify_weights()
            plan.decoding = plan.decoding and check_decoding_for_inference(engine, plan.decoding)
    except ModelCheckError:
        engine.close()
        raise
    # Not before the check: its reference reads the LM head in slices, each of which would leave a hole in the heap.
    tune_host_allocator(plan)
    return engine


def _load(
    plan: EnginePlan, between_units: Callable[[], object], base_cache: BaseWeightCache | None
) -> EngineCore:
    meta_model, ranks, optimizer = plan.meta_model, plan.planner.ranks, plan.optimizer
    settings = plan.source.settings
    checkpointing = plan.step.checkpointing
    if not optimizer:
        checkpointing = GradientCheckpointing(tile_tokens=checkpointing.tile_tokens)
        adapted = f" with {plan.planner.saved.folder}" if plan.planner.saved else ""
        form = "unquantised" if settings.quantization == "none" else f"as {settings.quantization}"
        logger.info(f"Loading {settings.base_model} {form}{adapted}, to compute in {settings.dtype}.")
    strategy = make_strategy(plan.step.layout, ranks)
    ranks.disable_timeouts()
    checksums = WeightChecksums(unwrap_peft(meta_model.model), strategy)
    model = build_model(
        meta_model,
        plan.reader,
        strategy,
        checkpointing=checkpointing,
        between_units=between_units,
        base_cache=None if base_cache is None else _reusable_base(plan, base_cache),
        images=plan.images,
        checksums=checksums,
        uses_int8=plan.settings.model.base_matmul == "int8",
    )
    model.router_loss = plan.router_loss
    # Before the strategy starts, since FSDP1 changes the names.
    trainable = trainable_tensors(meta_model.model) if optimizer else {}
    strategy.start(
        model, functools.partial(optimizer.make_optimizer, meta_model.model) if optimizer else None
    )
    base_weight_bytes = _verify_sharding(model, strategy)
    if optimizer:
        trained = sum(strategy.shape(tensor).numel() for tensor in trainable.values())
        base = sum(tensor.numel() for tensor in meta_model.bare.parameters())
        total = base + trained if meta_model.lora_config else max(base, trained)
        logger.info(f"Trainable parameters: {trained:,} of {total:,} ({trained / total:.2%}).")
    loss_scale = LossScale.for_dtype(settings.dtype)
    return EngineCore(plan, model, strategy, checksums, trainable, loss_scale, base_weight_bytes)


def tune_host_allocator(plan: EnginePlan) -> None:
    """Once a model is loaded, freed memory is kept for reuse, unless the run is short of it."""
    if plan.optimizer and plan.step.memory_plan.choices.lean:
        return_freed_memory()
        return
    reuse_freed_memory()
    # Not where units are gathered: each large buffer would leave a hole of its size.
    if plan.optimizer and plan.planner.ranks.device.is_cpu and plan.step.layout.shard_degree == 1:
        grow_heap_in_huge_pages()


def make_strategy(layout: ParallelLayout, ranks: Ranks) -> Strategy:
    """Builds the layout's strategy, and imports only the library that it needs."""
    match layout.traits.engine:
        case "deepspeed":
            from qlora_dist.distributed.zero import Zero3Strategy, ZeroStrategy

            return (Zero3Strategy if layout.traits.shards_weights else ZeroStrategy)(layout, ranks)
        case "fsdp2":
            from qlora_dist.distributed.fsdp import FSDP2Strategy

            return FSDP2Strategy(layout, ranks)
        case "fsdp1":
            from qlora_dist.distributed.fsdp import FSDP1Strategy

            return FSDP1Strategy(layout, ranks)
    from qlora_dist.distributed.strategy import DDPStrategy

    return DDPStrategy(layout, ranks)


def _reusable_base(plan: EnginePlan, cache: BaseWeightCache) -> BaseWeightCache | None:
    """Only a frozen base that each rank holds whole can pass from one run of a sweep to the next."""
    meta_model = plan.meta_model
    is_whole = not plan.step.layout.traits.shards_weights
    if not (is_whole and meta_model.lora_config and not meta_model.frozen_values):
        cache.clear_if_changed(None)
        logger.info(f"Each trial loads the base again, since it is {'changed' if is_whole else 'sharded'}.")
        return None
    cache.clear_if_changed(
        (plan.base_fingerprint, meta_model.storage, meta_model.vocab_size, plan.source.new_stop_token_ids)
    )
    if cache:
        logger.info("The base is loaded already.")
    return cache


def _verify_sharding(model: LogProbModel, strategy: Strategy) -> int:
    """Checks that the strategy asked for is the one running. Returns this rank's bytes of base weights."""
    layout = strategy.layout
    ranks = strategy.ranks
    if not strategy.is_applied(find_decoder_blocks(unwrap_peft(model.model))):
        raise RuntimeError(f"The model is not wrapped as {layout.name} requires.")
    held = sum(
        strategy.local_bytes(tensor) for tensor in base_model_parameters(model.model)
    ) + quant_scale_bytes(model)
    tables = {vars(module)["table"] for module in model.modules() if "table" in vars(module)}
    held += sum(table.own.nbytes for table in tables if isinstance(table, VocabShardedWeight))
    holdings = ranks.gather((ranks.host, held))
    where = "in one process" if layout.name == "single" else f"{layout.name} on {ranks.world_size} rank(s)"
    logger.info(
        f"Running {where}{', offloaded' if layout.offload else ''}"
        f"{f', sequence parallel over {layout.sequence_parallel}' if strategy.sp_group else ''}:"
    )
    for rank, (host, size) in enumerate(holdings):
        level = logging.INFO if rank < 8 else logging.DEBUG
        logger.log(level, f"  rank {rank} on {host} holds {format_bytes(size)} of base weights")
    return held
