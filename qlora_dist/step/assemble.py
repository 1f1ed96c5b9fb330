"""From a blueprint to a loaded, sharded model: speed-ups, recomputation, then each unit's weights and its shard."""

import gc
import logging
from collections.abc import Callable

from tqdm import tqdm

from qlora_dist.model.adapters.start import AdapterStart
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.fast import speedups
from qlora_dist.model.fast.attention import varlen_kernel_works
from qlora_dist.model.fast.experts import densify_on_use
from qlora_dist.model.fast.fused_layers import fuse_frozen_layers
from qlora_dist.model.quantization.quantize import scale_bytes
from qlora_dist.model.quantization.training import train_quantized
from qlora_dist.model.skeleton import causal_lm, find_blocks, untied_embeddings
from qlora_dist.model.weights.load import Loader, base_tensors
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.parallel.strategy import Role, Strategy
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.runtime.memory import format_bytes, return_freed_memory
from qlora_dist.step.loss_model import LossModel

logger = logging.getLogger(__name__)


def assemble(
    blueprint: Blueprint,
    reader: WeightReader,
    strategy: Strategy,
    *,
    head_chunk_tokens: int = 0,
    recomputed_blocks: int = 0,
    between_units: Callable[[], object] = lambda: None,
) -> LossModel:
    model, storage, ranks = blueprint.model, blueprint.storage, strategy.ranks
    core = causal_lm(model)
    blocks = find_blocks(core)
    root = LossModel(model, storage.compute, ranks.device.torch, fast=blueprint.fast)
    loader = Loader(model, reader, storage, ranks.device.torch, strategy, ranks)
    start = AdapterStart(model, reader, blueprint.first_values)

    if blueprint.fast:
        varlen = all(ranks.gather(varlen_kernel_works(ranks.device, storage.compute)))
        speedups.use_fast_step(
            model,
            storage.compute,
            head_chunk_tokens=head_chunk_tokens,
            varlen=varlen,
            fuse_lora=not strategy.hides_adapters,
        )
    densify_on_use(model, storage.quantized, adapted_too=blueprint.fast)
    if blueprint.compile:
        speedups.compile_blocks(core)
    reentrant = strategy.needs_reentrant_plain_path and not blueprint.fast
    speedups.recompute_blocks(core, recomputed_blocks, reentrant=reentrant)

    gc.collect()  # The small models of the start-up checks.
    roles: list[Role] = ["embedding", "head"]
    units = [
        *zip(untied_embeddings(core), roles, strict=False),
        *((block, "block") for block in blocks),
        (root, "root"),
    ]
    for unit, role in tqdm(units, desc="Loading", unit="unit", leave=False, disable=not shows_bars()):
        between_units()
        # For each unit: building the skeleton left holes in the heap, where freed tensors would stay resident.
        return_freed_memory()
        loader.fill(unit)
        start.apply(unit)
        # bitsandbytes' layer replaces its weight with a copy of its own, which FSDP1 would take for a change.
        fuse_frozen_layers(unit, storage.compute, every_one=blueprint.fast or strategy.hides_adapters)
        if blueprint.quantized_training != "none" and role == "block":
            layers = {core.get_submodule(name) for name in blueprint.block_layers}
            train_quantized(unit, layers, blueprint.quantized_training, storage.compute, ranks.device.torch)
        adapters = {tensor for tensor in unit.parameters() if tensor.requires_grad and core is not model}
        strategy.shard(unit, adapters, role)
        unit.register_forward_pre_hook(ranks.watchdog.tick)
    if loader.quantized_elements:
        share = loader.quantized_elements / loader.elements
        logger.info(
            f"{share:.1%} of the {loader.elements:,} base weights are quantised to {storage.quantization}."
        )
    return root


def confirm_layout(root: LossModel, strategy: Strategy) -> list[int]:
    """Check that the strategy asked for is the one running. Returns, and logs, each rank's bytes of base weights."""
    name, ranks = strategy.layout.name, strategy.ranks
    if not strategy.is_running(find_blocks(causal_lm(root.model))):
        raise RuntimeError(f"The model is not wrapped as {name} requires.")
    held = sum(strategy.held_bytes(tensor) for tensor in base_tensors(root.model)) + scale_bytes(root)
    holdings = ranks.gather((ranks.host, held))
    logger.info(
        f"Running {name} on {ranks.world_size} rank(s){', offloaded' if strategy.layout.offload else ''}:"
    )
    for rank, (host, size) in enumerate(holdings):
        level = logging.INFO if rank < 8 else logging.DEBUG
        logger.log(level, f"  rank {rank} on {host} holds {format_bytes(size)} of base weights")
    return [size for _, size in holdings]
