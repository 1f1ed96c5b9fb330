"""From a blueprint to a loaded, sharded model: the one place that makes one, for training and for inference."""

import functools
import gc
import logging
from collections.abc import Callable

from torch import Tensor, nn
from tqdm import tqdm

from qlora_dist.model.adapters.start import AdapterStart
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.fast.compiling import CompiledBlocks
from qlora_dist.model.fast.experts import densify_on_use
from qlora_dist.model.fast.fused_layers import Arithmetic, fuse_frozen_layers
from qlora_dist.model.fast.speedups import use_fast_step
from qlora_dist.model.fast.unpacked import keep_projections_apart
from qlora_dist.model.lean.host_copies import HostCopies
from qlora_dist.model.lean.recompute import recompute_blocks, tile_blocks
from qlora_dist.model.lean.scales import scales_as_parameters
from qlora_dist.model.lean.vocabulary import use_tables
from qlora_dist.model.quantization.quantize import scale_bytes
from qlora_dist.model.quantization.training import train_quantized
from qlora_dist.model.skeleton import causal_lm, find_blocks, untied_embeddings
from qlora_dist.model.towers import ask_for_no_pictures, towers_of
from qlora_dist.model.traits import has_own_dropout
from qlora_dist.model.weights.kept import KeptBase
from qlora_dist.model.weights.load import Loader, base_tensors
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.ops.kernels import Kernel
from qlora_dist.parallel.strategy import Role, Strategy
from qlora_dist.parallel.vocabulary import ShardedTable
from qlora_dist.planning.memory.estimate import Recomputing
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.runtime.memory import format_bytes, return_freed_memory
from qlora_dist.step.check.checksums import Checksums
from qlora_dist.step.pictures.sight import Sight
from qlora_dist.step.pictures.tower import Pictures, Tower
from qlora_dist.step.scorer import Scorer

logger = logging.getLogger(__name__)


class ModelBuilder:
    """Applies the speed-ups to the blueprint's model, then loads and shards it one unit at a time."""

    def __init__(
        self,
        blueprint: Blueprint,
        reader: WeightReader,
        strategy: Strategy,
        kept: KeptBase | None = None,
        checksums: Checksums | None = None,
    ) -> None:
        self._blueprint = blueprint
        self._strategy = strategy
        self._checksums = checksums
        self._model = causal_lm(blueprint.model)
        ranks = strategy.ranks
        self.scorer = Scorer(blueprint, ranks.device.torch, strategy.row_sharers)
        self.loader = Loader(
            blueprint.model, reader, blueprint.storage, ranks.device.torch, strategy, checksums or ranks, kept
        )
        self._start = AdapterStart(blueprint.model, reader, blueprint.first_values)
        self._arithmetic = Arithmetic(blueprint.storage.compute, blueprint.kernels, self.scorer.stacks)
        use_fast_step(self._model, self._arithmetic)
        if self._model is not blueprint.model or blueprint.quantized_training != "none":
            keep_projections_apart(self._model)
        ask_for_no_pictures(self._model)
        densify_on_use(
            blueprint.model, blueprint.storage.quantized, few_at_a_time=Kernel.EXPERTS in blueprint.kernels
        )
        roles: list[Role] = ["embedding", "head"]
        adapted = blueprint.tower.paths if blueprint.tower and blueprint.tower.is_adapted else []
        self.units: list[tuple[nn.Module, Role]] = [
            *((self._model.get_submodule(path), "tower adapters") for path in adapted),
            *zip(untied_embeddings(self._model), roles, strict=False),
            *((block, "block") for block in find_blocks(self._model)),
            (self.scorer, "root"),
        ]
        if strategy.layout.slices_vocabulary:
            use_tables(self._model, self._read_table, ranks.device.torch)

    def _read_table(self, weight: Tensor) -> ShardedTable:
        read = functools.partial(self.loader.read_rows, weight)
        strategy = self._strategy
        return ShardedTable(read, weight.shape, strategy.ranks, strategy.shard_group, strategy.waits)

    def load(self, unit: nn.Module, role: Role) -> None:
        """Read, quantise and shard one of `units`. They must come in order."""
        blueprint = self._blueprint
        strategy = self._strategy
        dtype = blueprint.storage.compute
        self.loader.fill(unit)
        self._start.apply(unit)
        # bitsandbytes' layer replaces its weight with a copy, which FSDP1 would take for a change. It also keeps
        # a view of that for its backward pass, so ZeRO-3 could free no gathered block.
        traits = strategy.layout.traits
        every_one = bool(blueprint.kernels) or traits.hides_adapters or traits.frees_by_reference
        fuse_frozen_layers(unit, self._arithmetic, every_one=every_one)
        if traits.shards_weights and Kernel.LORA in blueprint.kernels and role == "block":
            scales_as_parameters(unit)
        if blueprint.quantized_training != "none" and role == "block":
            layers = {self._model.get_submodule(name) for name in blueprint.block_layers}
            train_quantized(unit, layers, blueprint.quantized_training, dtype, strategy.ranks.device.torch)
        has_adapters = self._model is not blueprint.model
        adapters = {it for it in unit.parameters() if it.requires_grad and has_adapters}
        if self._checksums:
            self._checksums.record(unit, adapters)
        strategy.shard(unit, adapters, role)
        unit.register_forward_pre_hook(strategy.ranks.watchdog.tick)


def build_model(
    blueprint: Blueprint,
    reader: WeightReader,
    strategy: Strategy,
    *,
    recomputing: Recomputing = Recomputing(),  # noqa: B008
    between_units: Callable[[], object] = lambda: None,
    kept: KeptBase | None = None,
    pictures: Pictures | None = None,
    checksums: Checksums | None = None,
) -> Scorer:
    """The run's model, loaded and sharded. Its strategy has yet to be started."""
    builder = ModelBuilder(blueprint, reader, strategy, kept, checksums)
    blocks = find_blocks(causal_lm(blueprint.model))
    if recomputing.tile_tokens:
        tile_blocks(blocks, recomputing.tile_tokens)
    if blueprint.compile:
        builder.scorer.compiled = CompiledBlocks(
            blocks, blueprint.storage.compute, has_dropout=has_own_dropout(blueprint.bare.config)
        )
    host = HostCopies(strategy.ranks.device.torch) if recomputing.from_host else None
    recompute_blocks(blocks[: recomputing.blocks], host)
    layout = strategy.layout
    if layout.traits.shards_weights and not (layout.keep_gathered and blueprint.lora_config):
        strategy.waits.watch_gaps(blocks)

    gc.collect()  # The small models of the start-up checks.
    for unit, role in tqdm(builder.units, desc="Loading", unit="unit", leave=False, disable=not shows_bars()):
        between_units()
        # For each unit: building the skeleton left holes in the heap, where freed tensors would stay resident.
        return_freed_memory()
        builder.load(unit, role)
    if plan := blueprint.tower:
        assert pictures
        between_units()
        tower = Tower(plan, pictures, reader.files, blueprint.storage.compute, strategy.ranks)
        packs = Kernel.PACKING in blueprint.kernels
        builder.scorer.sight = Sight(causal_lm(blueprint.model), tower, strategy.row_sharers, packs=packs)
        state = "with adapters" if plan.is_adapted else "frozen"
        logger.info(f"Each rank holds the vision tower's {plan.elements:,} weights, {state}.")
    elif left_out := towers_of(blueprint.bare).elements_left_out:
        logger.info(f"Text needs only the decoder, so the towers' {left_out:,} weights are not loaded.")
    if quantized := builder.loader.quantized_elements:
        elements = builder.loader.elements
        kind = blueprint.storage.quantization
        logger.info(f"{quantized / elements:.1%} of the {elements:,} base weights are quantised to {kind}.")
    return builder.scorer


def confirm_layout(scorer: Scorer, strategy: Strategy) -> list[int]:
    """Check that the strategy asked for is the one running. Returns, and logs, each rank's bytes of base weights."""
    layout = strategy.layout
    ranks = strategy.ranks
    if not strategy.is_running(find_blocks(causal_lm(scorer.model))):
        raise RuntimeError(f"The model is not wrapped as {layout.name} requires.")
    held = sum(strategy.held_bytes(tensor) for tensor in base_tensors(scorer.model)) + scale_bytes(scorer)
    tables = {vars(module)["table"] for module in scorer.modules() if "table" in vars(module)}
    held += sum(table.own.nbytes for table in tables if isinstance(table, ShardedTable))
    holdings = ranks.gather((ranks.host, held))
    logger.info(
        f"Running {layout.name} on {ranks.world_size} rank(s){', offloaded' if layout.offload else ''}"
        f"{f', each row shared by {layout.sequence_parallel}' if strategy.row_sharers else ''}:"
    )
    for rank, (host, size) in enumerate(holdings):
        level = logging.INFO if rank < 8 else logging.DEBUG
        logger.log(level, f"  rank {rank} on {host} holds {format_bytes(size)} of base weights")
    return [size for _, size in holdings]
