"""How these very ranks compute an update: the layout, the micro-batch and what is recomputed."""

import logging
from dataclasses import dataclass

from qlora_dist.config.settings import Settings
from qlora_dist.config.training import BatchSettings
from qlora_dist.data.batch.split import MicroBatchLimit
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.traits import find_batching_obstacle
from qlora_dist.ops.kernels import Kernel
from qlora_dist.parallel.strategy import Layout
from qlora_dist.planning.choose import Lengths, MemoryPlan, Workload
from qlora_dist.planning.memory.estimate import Recomputing, Setup, slices_vocabulary
from qlora_dist.planning.memory.sizes import ModelSizes, measure
from qlora_dist.planning.network import NetworkPlanner
from qlora_dist.planning.pacer import Pacer
from qlora_dist.planning.stretch import stretch
from qlora_dist.runtime.memory import host_memory
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.runtime.start.speeds import Speeds

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepPlan:
    memory_plan: MemoryPlan
    layout: Layout
    limit: MicroBatchLimit
    memory: int
    """Of the smallest rank."""
    # What the plan was chosen from, for choosing again.
    sizes: ModelSizes
    setup: Setup
    batch: BatchSettings
    work: Workload
    row_tokens: int

    @property
    def recomputing(self) -> Recomputing:
        blocks = self.memory_plan.choices.recomputed_blocks
        return Recomputing(blocks, self.setup.offloads_activations, self.setup.tile_tokens)


def plan_step(
    settings: Settings,
    blueprint: Blueprint,
    lengths: Lengths,
    ranks: Ranks,
    speeds: Speeds | None = None,
    earlier: tuple[str, int] | None = None,
) -> StepPlan:
    """All ranks get the same answer. With `speeds` it suits the network too, and says what would be faster.

    `earlier` is the strategy and the micro-batch that a resumed run had on as many ranks. Measurements vary,
    so it keeps them if they are still among the options.
    """
    batch, parallel, optimizer = settings.batch, settings.parallel, settings.optimizer
    on_node = ranks.broadcast(ranks.on_node)
    on_cpu = ranks.device.is_cpu
    setup = Setup(
        parallel.strategy_on(ranks.world_size),
        ranks.world_size,
        parallel.ranks_per_copy(ranks.world_size, on_node),
        parallel.offload,
        on_cpu,
        optimizer.optim,
        ranks.device_overhead,
    )
    sizes = measure(blueprint, on_cpu=on_cpu)
    memory = min(ranks.gather(ranks.device.memory))
    asked = setup
    host = min(ranks.gather(host_memory() // ranks.on_node))
    setup, work, plan = stretch(sizes, asked, settings, lengths, memory, host)
    if on_cpu and parallel.offload_activations is True:
        logger.warning("A CPU's memory is the host's, so --offload_activations has nothing to move.")
    if speeds and setup == asked:
        planner = NetworkPlanner(sizes, speeds, batch.gradient_checkpointing, memory)
        setup, plan = Pacer(planner, settings, lengths, setup, on_node).settle(earlier)

    most_examples = None if settings.data.packing else batch.per_device_batch_size
    if obstacle := find_batching_obstacle(blueprint.bare.config, lengths.longest):
        logger.info(f"This model's {obstacle}, so each example is a micro-batch.")
        most_examples = 1
    is_mixed = settings.adapter.trains_every_weight and settings.model.dtype != "float32"
    layout = Layout(
        name=setup.strategy,
        ranks_per_copy=setup.ranks_per_copy,
        offload=parallel.offload,
        keep_gathered=plan.choices.keep_gathered,
        prefetched_blocks=plan.choices.prefetched_blocks,
        slices_vocabulary=slices_vocabulary(sizes, setup, plan.choices),
        sequence_parallel=setup.sequence_parallel,
        shard_adapters=plan.choices.shard_adapters,
        working_dtype=blueprint.storage.compute if is_mixed else None,
        max_grad_norm=optimizer.max_grad_norm,
        deepspeed_file=parallel.deepspeed,
    )
    limit = MicroBatchLimit(
        plan.choices.micro_batch_tokens * setup.sequence_parallel,
        most_examples,
        padded=Kernel.PACKING not in blueprint.kernels,
    )
    return StepPlan(plan, layout, limit, memory, sizes, setup, batch, work, lengths.row)
