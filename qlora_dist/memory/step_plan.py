"""The plan of an update or of generation on these very ranks, and its fallback when memory runs out."""

import dataclasses
import logging
from dataclasses import dataclass

from qlora_dist.config.settings import Settings
from qlora_dist.config.training import BatchSettings
from qlora_dist.data.batch import MicroBatchLimit
from qlora_dist.distributed.ranks import MeasuredSpeeds, Ranks
from qlora_dist.distributed.strategy import ParallelLayout
from qlora_dist.errors import ExplainedError
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.advice import describe_memory_plan
from qlora_dist.memory.estimate import GradientCheckpointing, ParallelSetup, shards_vocabulary
from qlora_dist.memory.planner import (
    USABLE_MEMORY_FRACTION,
    DataLengths,
    MemoryPlan,
    RankWorkload,
    choose,
    stretch,
)
from qlora_dist.memory.sizes import ModelSizes, measure_model_sizes
from qlora_dist.memory.step_time import NetworkPlanner, Pacer
from qlora_dist.models.attention import find_recurrent_layers
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.skeleton import attention_head_shapes, find_batching_obstacle
from qlora_dist.runtime.host_memory import format_bytes, host_memory

logger = logging.getLogger(__name__)

# Beyond these, more rows are hardly faster.
_MAX_CPU_BATCH = 64
_MAX_GPU_BATCH = 256
_MAX_PREFILL_TOKENS = 16384
# A recurrent layer's state for one row, for each unit of the model's width: twice that, of 128 float32 each.
_RECURRENT_STATE_BYTES = 1024

# The next try may take this share of the estimate that proved too much.
_RETRY_FRACTION = 0.8


@dataclass(frozen=True)
class StepPlan:
    memory_plan: MemoryPlan
    layout: ParallelLayout
    limit: MicroBatchLimit
    memory: int
    """Of the smallest rank."""
    # What the plan was chosen from, for choosing again.
    sizes: ModelSizes
    setup: ParallelSetup
    batch: BatchSettings
    work: RankWorkload
    row_tokens: int

    @property
    def recomputing(self) -> GradientCheckpointing:
        blocks = self.memory_plan.choices.recomputed_blocks
        return GradientCheckpointing(blocks, self.setup.offloads_activations, self.setup.tile_tokens)


def plan_step(
    settings: Settings,
    meta_model: MetaModel,
    lengths: DataLengths,
    ranks: Ranks,
    speeds: MeasuredSpeeds | None = None,
    earlier: tuple[str, int] | None = None,
) -> StepPlan:
    """All ranks get the same answer. With `speeds` it suits the network too, and says what would be faster.

    `earlier` is the strategy and the micro-batch that a resumed run had on as many ranks. Measurements vary,
    so it keeps them if they are still among the options.
    """
    batch, parallel, optimizer = settings.batch, settings.parallel, settings.optimizer
    on_node = ranks.broadcast(ranks.on_node)
    on_cpu = ranks.device.is_cpu
    setup = ParallelSetup(
        parallel.resolve_strategy(ranks.world_size),
        ranks.world_size,
        parallel.shard_degree(ranks.world_size, on_node),
        parallel.offload,
        on_cpu,
        optimizer.optim,
        ranks.device_overhead,
    )
    sizes = measure_model_sizes(meta_model, on_cpu=on_cpu)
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
    if obstacle := find_batching_obstacle(meta_model.bare.config, lengths.longest):
        logger.info(f"This model's {obstacle}, so each example is a micro-batch.")
        most_examples = 1
    is_mixed = settings.adapter.is_full_finetune and settings.model.dtype != "float32"
    layout = ParallelLayout(
        name=setup.strategy,
        shard_degree=setup.shard_degree,
        offload=parallel.offload,
        keep_gathered=plan.choices.keep_gathered,
        prefetched_blocks=plan.choices.prefetched_blocks,
        shards_vocabulary=shards_vocabulary(sizes, setup, plan.choices),
        sequence_parallel=setup.sequence_parallel,
        shard_adapters=plan.choices.shard_adapters,
        working_dtype=meta_model.storage.compute if is_mixed else None,
        max_grad_norm=optimizer.max_grad_norm,
        deepspeed_file=parallel.deepspeed,
    )
    limit = MicroBatchLimit(
        plan.choices.micro_batch_tokens * setup.sequence_parallel,
        most_examples,
        padded=Kernel.PACKING not in meta_model.kernels,
    )
    return StepPlan(plan, layout, limit, memory, sizes, setup, batch, work, lengths.row)


@dataclass(frozen=True)
class GenerationLimits:
    rows: int
    pass_tokens: int
    """The most that one pass over the prompts reads."""
    cached_tokens: int
    state_tokens: int = 0
    """What a row's recurrent state takes, counted as cached tokens."""


def plan_generation(step: StepPlan, meta_model: MetaModel, longest: int) -> GenerationLimits:
    """For prompts that, with their answers, have up to `longest` tokens."""
    config = meta_model.bare.config
    text = config.get_text_config()
    widths = [2 * shape.key_heads * shape.size for shape in attention_head_shapes(config)]
    if latent := getattr(text, "qk_nope_head_dim", None):
        widths.append(text.num_attention_heads * (latent + text.qk_rope_head_dim + text.v_head_dim))
    token_bytes = max(widths, default=1) * len(step.sizes.blocks) * step.sizes.compute_bytes
    state_bytes = len(find_recurrent_layers(meta_model.bare)) * text.hidden_size * _RECURRENT_STATE_BYTES

    # The other half is for the pass itself, and for the logits.
    cost = step.memory_plan.estimate
    idle = (cost.parts["activations"] + max(0, USABLE_MEMORY_FRACTION * step.memory - cost.total)) / 2
    rows = _MAX_CPU_BATCH if step.setup.on_cpu else _MAX_GPU_BATCH
    rows = min(rows, step.memory_plan.choices.loss_chunk_tokens)
    return GenerationLimits(
        rows=1 if find_batching_obstacle(config, longest) else rows,
        # With no backward pass to come, a token takes far less memory than in training.
        pass_tokens=2 * max(min(step.memory_plan.choices.micro_batch_tokens, _MAX_PREFILL_TOKENS), 512),
        cached_tokens=int(idle / token_bytes),
        state_tokens=state_bytes // token_bytes,
    )


def plan_after_oom(step: StepPlan) -> StepPlan:
    """The same update in less memory, with the weights where they are. Raises if there is no such way."""
    before = step.memory_plan
    recompute = step.batch.gradient_checkpointing or False
    work = dataclasses.replace(step.work, most_tokens=before.choices.micro_batch_tokens)
    plan = choose(step.sizes, step.setup, work, recompute, _retry_budget(before))
    if plan.estimate.total >= before.estimate.total:
        raise explain_out_of_memory(step, "A rank ran out of memory.")
    recomputed = max(plan.choices.recomputed_blocks, before.choices.recomputed_blocks)
    plan = dataclasses.replace(plan, choices=dataclasses.replace(plan.choices, recomputed_blocks=recomputed))
    logger.warning(
        "A rank ran out of memory, so all ranks repeat the update and go on leaner:"
        f" {describe_memory_plan(step.setup, plan.choices)}."
    )
    limit = dataclasses.replace(step.limit, tokens=plan.choices.micro_batch_tokens)
    return dataclasses.replace(step, memory_plan=plan, limit=limit)


def explain_out_of_memory(step: StepPlan, cause: str) -> ExplainedError:
    """Name the flags with which the same run takes clearly less, or else as little as it can."""
    before = step.memory_plan
    budget = _retry_budget(before)
    longest = step.work.longest
    flags = "--gradient_checkpointing true --per_device_batch_size {} --global_batch_size {}"
    row_tokens = -(-step.row_tokens // step.setup.sequence_parallel)
    rows = max(1, before.choices.micro_batch_tokens // row_tokens)
    options = []
    for count in (rows >> shift for shift in range(rows.bit_length())):
        plan = choose(step.sizes, step.setup, RankWorkload(longest, count * row_tokens), True, step.memory)
        options.append((flags.format(count, step.batch.update_size(step.setup.world_size)), plan))
    if not (step.setup.on_cpu or step.setup.offloads_activations):
        on_host = dataclasses.replace(step.setup, offloads_activations=True)
        plan = choose(step.sizes, on_host, RankWorkload(longest, longest), True, step.memory)
        options.append((f"{options[-1][0]} --offload_activations true", plan))
        step = dataclasses.replace(step, setup=on_host)
    if not step.setup.offload:
        size = step.setup.world_size
        offloaded = dataclasses.replace(step.setup, strategy="fsdp", shard_degree=size, offload=True)
        plan = choose(step.sizes, offloaded, RankWorkload(longest, row_tokens), True, step.memory)
        options.append((f"{options[-1][0]} --strategy fsdp --offload true", plan))
    enough = (option for option in options if option[1].estimate.total <= USABLE_MEMORY_FRACTION * budget)
    words, plan = next(enough, min(options, key=lambda option: option[1].estimate.total))
    if plan.estimate.total >= before.estimate.total:
        fix = (
            "The run can't be leaner. Use more or larger GPUs, or a lower --max_length, which cuts examples."
        )
    else:
        fix = (
            f"Add {words}, and leave out any --gradient_accumulation_steps. That is the same run, in about"
            f" {format_bytes(plan.estimate.total)} for each rank instead of {format_bytes(before.estimate.total)}."
        )
    return ExplainedError(cause, fix)


def _retry_budget(plan: MemoryPlan) -> int:
    return int(_RETRY_FRACTION * plan.estimate.total / USABLE_MEMORY_FRACTION)
