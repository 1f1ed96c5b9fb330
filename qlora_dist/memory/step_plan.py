"""The plan of an update or of generation on the running ranks, and its fallback when memory runs out."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import MicroBatchLimit
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.speeds import MeasuredSpeeds
from qlora_dist.distributed.strategy import ParallelLayout
from qlora_dist.errors import ExplainedError
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.candidates import RankWorkload
from qlora_dist.memory.estimate import (
    MemoryEstimate,
    bytes_between_updates,
    bytes_in_teacher_pass,
    teacher_engine,
)
from qlora_dist.memory.network import NetworkTuner
from qlora_dist.memory.options import (
    GradientCheckpointing,
    ParallelSetup,
    describe_memory_plan,
)
from qlora_dist.memory.planner import (
    USABLE_MEMORY_FRACTION,
    DataLengths,
    Hardware,
    MemoryPlan,
    MemoryPlanner,
    fit_to_memory,
)
from qlora_dist.memory.sampling import MAX_CPU_BATCH, MAX_GPU_BATCH, SamplingPlanner
from qlora_dist.memory.sizes import ModelSizes, measure_model_sizes
from qlora_dist.memory.weights import shards_vocabulary
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.replica import ReplicaForm, can_replicate
from qlora_dist.models.skeleton import find_batching_obstacle
from qlora_dist.runtime.host_memory import format_bytes, host_memory

logger = logging.getLogger(__name__)

# The next try may take this fraction of the estimate that proved too much.
_RETRY_FRACTION = 0.8

# Of the idle memory, the most that a copy of the model for decoding may take.
_REPLICA_SHARE = 0.6
_MAX_PREFILL_TOKENS = 16384


@dataclass(frozen=True)
class StepPlan:
    """How the running ranks compute an update: the layout, the micro-batch and what is checkpointed."""

    memory_plan: MemoryPlan
    layout: ParallelLayout
    limit: MicroBatchLimit
    planner: MemoryPlanner
    """For planning again."""

    @property
    def sizes(self) -> ModelSizes:
        return self.planner.sizes

    @property
    def setup(self) -> ParallelSetup:
        return self.memory_plan.setup

    @property
    def memory(self) -> int:
        """The bytes of the smallest rank's device."""
        return self.planner.hardware.memory

    @property
    def checkpointing(self) -> GradientCheckpointing:
        blocks = self.memory_plan.choices.checkpointed_blocks
        return GradientCheckpointing(blocks, self.setup.offloads_activations, self.setup.tile_tokens)


def make_memory_planner(
    settings: Settings, meta_model: MetaModel, lengths: DataLengths, ranks: Ranks
) -> MemoryPlanner:
    """The planner for these ranks, by the smallest of their devices and hosts. All of them call it."""
    on_node = ranks.broadcast(ranks.on_node)
    on_cpu = ranks.device.is_cpu
    sizes = measure_model_sizes(meta_model, on_cpu=on_cpu).under(settings.model.base_matmul)
    memory = min(ranks.gather(ranks.device.memory))
    host = on_node * min(ranks.gather(host_memory() // ranks.on_node))
    hardware = Hardware(ranks.world_size, on_node, on_cpu, memory, host, ranks.device_overhead)
    return MemoryPlanner(sizes, settings, lengths, hardware)


def plan_step(
    settings: Settings,
    meta_model: MetaModel,
    lengths: DataLengths,
    ranks: Ranks,
    speeds: MeasuredSpeeds | None = None,
    earlier: tuple[str, int] | None = None,
) -> StepPlan:
    """Plan an update on these ranks. All of them call it, and get the same plan.

    With `speeds` the plan suits the network too, and the log says what would be faster. `earlier` is the
    strategy and the micro-batch that a resumed run had on as many ranks. Measurements vary, so it keeps them
    if they are still among the options.
    """
    batch, parallel, optimizer = settings.batch, settings.parallel, settings.optimizer
    planner = make_memory_planner(settings, meta_model, lengths, ranks)
    plan = planner.fastest_plan()
    if ranks.device.is_cpu and parallel.offload_activations is True:
        logger.warning("A CPU's memory is the host's, so --offload_activations has nothing to move.")
    if speeds:
        plan = NetworkTuner(planner, speeds, plan.setup).tune_plan(earlier)
    setup = plan.setup

    max_examples = None if settings.data.packing else batch.per_device_batch_size
    if obstacle := find_batching_obstacle(meta_model.bare.config, lengths.longest):
        logger.info(f"This model's {obstacle}, so each example is a micro-batch.")
        max_examples = 1
    if lengths.teacher and not lengths.teacher.takes_batches:
        max_examples = 1
    is_mixed = settings.adapter.is_full_finetune and settings.model.dtype != "float32"
    layout = ParallelLayout(
        name=setup.strategy,
        shard_degree=setup.shard_degree,
        offload=parallel.offload,
        keep_gathered=plan.choices.keep_gathered,
        prefetched_blocks=plan.choices.prefetched_blocks,
        shards_vocabulary=shards_vocabulary(planner.sizes, setup, plan.choices),
        sequence_parallel=setup.sequence_parallel,
        shard_adapters=plan.choices.shard_adapters,
        working_dtype=meta_model.storage.compute if is_mixed else None,
        max_grad_norm=optimizer.max_grad_norm,
        deepspeed_file=parallel.deepspeed,
    )
    limit = MicroBatchLimit(
        plan.micro_batch_tokens, max_examples, padded=Kernel.PACKING not in meta_model.kernels
    )
    return StepPlan(plan, layout, limit, planner)


def plan_teacher_step(student: StepPlan) -> StepPlan:
    """Plan the passes of a teacher with weights of its own, beside what its student holds between two updates."""
    both = student.sizes, student.setup, student.memory_plan.choices
    sizes, setup, choices = teacher_engine(*both)
    # Its pass counts any blocks that the student keeps gathered.
    held, added = bytes_between_updates(*both) | {"gathered_blocks": 0}, bytes_in_teacher_pass(*both)
    parts = {name: size + added.get(name, 0) for name, size in held.items()}
    estimate = MemoryEstimate(parts, "the teacher's pass", 0, 0)
    layout = ParallelLayout(
        name=setup.strategy,
        shard_degree=setup.shard_degree,
        offload=setup.offload,
        shards_vocabulary=shards_vocabulary(sizes, setup, choices),
        sequence_parallel=setup.sequence_parallel,
        deepspeed_file=student.layout.deepspeed_file,
    )
    plan = MemoryPlan(setup, choices, estimate, estimate.total <= USABLE_MEMORY_FRACTION * student.memory)
    return StepPlan(plan, layout, student.limit, dataclasses.replace(student.planner, sizes=sizes))


def plan_after_oom(step: StepPlan) -> StepPlan:
    """Plan the same pass, with or without gradients, in less memory. Raises if there is no such way.

    The weights stay where they are, and no block stops being checkpointed.
    """
    before, setup = step.memory_plan, step.setup
    work = step.planner.workload(setup.sequence_parallel)
    work = dataclasses.replace(work, max_tokens=before.choices.micro_batch_tokens, sampling=None)
    checkpointing = step.planner.settings.batch.gradient_checkpointing
    budget = int(_RETRY_FRACTION * before.estimate.total / USABLE_MEMORY_FRACTION)
    plan = fit_to_memory(step.sizes, setup, work, checkpointing, budget)
    if plan.estimate.total >= before.estimate.total:
        raise explain_out_of_memory(step, "A rank ran out of memory.")
    blocks = max(plan.choices.checkpointed_blocks, before.choices.checkpointed_blocks)
    choices = dataclasses.replace(plan.choices, checkpointed_blocks=blocks)
    plan = dataclasses.replace(plan, choices=choices, sampling=before.sampling)
    logger.warning(
        f"A rank ran out of memory, so all ranks retry with less: {describe_memory_plan(setup, plan.choices)}."
    )
    limit = dataclasses.replace(step.limit, tokens=plan.micro_batch_tokens)
    return dataclasses.replace(step, memory_plan=plan, limit=limit)


def explain_out_of_memory(step: StepPlan, cause: str) -> ExplainedError:
    """Name the flags with which the same run takes clearly less memory, or else as little as it can."""
    before = step.memory_plan.estimate.total
    totals = {
        flags: fit_to_memory(step.sizes, setup, work, True, step.memory).estimate.total
        for flags, setup, work in _memory_saving_flags(step)
    }
    enough = (flags for flags, total in totals.items() if total <= _RETRY_FRACTION * before)
    flags = next(enough, min(totals, key=totals.__getitem__))
    samples = bool(step.planner.lengths.completion)
    if totals[flags] >= before:
        shorter = (
            "--max_completion_length, which cuts completions"
            if samples
            else "--max_length, which cuts examples"
        )
        fix = f"The run can't take less memory. Use more or larger GPUs, or a lower {shorter}."
    else:
        fix = (
            f"Add {flags}, and leave out any --gradient_accumulation_steps. That is the same run, in about"
            f" {format_bytes(totals[flags])} for each rank instead of {format_bytes(before)}"
            f"{' while it trains' if samples else ''}."
        )
    return ExplainedError(cause, fix)


def _memory_saving_flags(step: StepPlan) -> Iterator[tuple[str, ParallelSetup, RankWorkload]]:
    """Yield the flags that force a run further and further down the planner's list, with what they lead to."""
    setup, planner = step.setup, step.planner
    longest = planner.workload(setup.sequence_parallel).longest
    sequence = math.ceil(planner.lengths.row / setup.sequence_parallel)
    batch_size = max(1, step.memory_plan.choices.micro_batch_tokens // sequence)
    for count in (batch_size >> shift for shift in range(batch_size.bit_length())):
        flags = (
            f"--gradient_checkpointing true --per_device_batch_size {count}"
            f" --global_batch_size {planner.update_size}"
        )
        yield flags, setup, RankWorkload(longest, count * sequence)
    if not (setup.on_cpu or setup.offloads_activations):
        flags += " --offload_activations true"
        setup = dataclasses.replace(setup, offloads_activations=True)
        yield flags, setup, RankWorkload(longest, longest)
    if not setup.offload:
        setup = dataclasses.replace(setup, strategy="fsdp", shard_degree=setup.world_size, offload=True)
        yield f"{flags} --strategy fsdp --offload true", setup, RankWorkload(longest, sequence)


@dataclass(frozen=True)
class GenerationLimits:
    """How much a rank generates at once, in the memory that lies idle between two updates."""

    rows: int
    """The most sequences in a batch."""
    pass_tokens: int
    """The most that one prefill pass reads."""
    cached_tokens: int
    """The most that the KV cache holds."""
    state_tokens: int = 0
    """What a sequence's recurrent state takes, counted as cached tokens."""
    graph_bytes: int | None = None
    """Once the CUDA graphs' pool has more, it is made anew. Default: a share of the KV cache's budget."""


def plan_rollouts(step: StepPlan, *, is_paged: bool) -> tuple[ReplicaForm | None, GenerationLimits]:
    """The replica and the limits of a run that samples: as planned, unless the paged KV cache has failed its trial."""
    plan, decoding = step.memory_plan, step.sizes.decoding
    assert plan.sampling
    sizes = dataclasses.replace(step.sizes, decoding=dataclasses.replace(decoding, is_paged=is_paged))
    planner = SamplingPlanner(sizes, plan.setup, plan.choices, plan.sampling.work)
    own = planner.fastest_plan(USABLE_MEMORY_FRACTION * step.memory)
    state_tokens = decoding.state_bytes // decoding.token_bytes
    return own.replica, GenerationLimits(
        own.rows, own.pass_tokens, own.cached_tokens, state_tokens, own.graph_bytes
    )


def plan_replica(step: StepPlan, meta_model: MetaModel) -> ReplicaForm | None:
    """The fastest form of a rank's own copy for decoding that leaves room for a KV cache. None if none does."""
    forms: list[ReplicaForm] = ["dense", "stored"] if can_replicate(meta_model) else []
    room = _REPLICA_SHARE * _idle_bytes(step)
    return next((form for form in forms if _replica_bytes(step, form) <= room), None)


def _replica_bytes(step: StepPlan, form: ReplicaForm | None) -> float:
    sizes = step.sizes
    adapters = 0 if sizes.is_full_finetune else sum(unit.trainable for unit in sizes.units) * 8
    table = sizes.vocabulary * sizes.width * sizes.compute_bytes
    if form == "dense":
        # A tied LM head gets a copy, and each weight is held twice while it is laid out.
        return adapters + sizes.decoding.dense_bytes + 3 * table
    is_gathered = form == "stored" and step.layout.traits.shards_weights
    return bool(form) * (adapters + table) + is_gathered * sum(
        it.base_bytes + it.scale_bytes for it in sizes.units
    )


def _idle_bytes(step: StepPlan) -> float:
    """What lies idle between two updates."""
    cost = step.memory_plan.estimate
    return cost.parts["activations"] + max(0, USABLE_MEMORY_FRACTION * step.memory - cost.total)


def plan_generation(
    step: StepPlan, meta_model: MetaModel, longest: int, replica: ReplicaForm | None = None
) -> GenerationLimits:
    """Size the generation batch, for prompts that have up to `longest` tokens with their completions."""
    config = meta_model.bare.config
    token_bytes, state_bytes = step.sizes.decoding.token_bytes, step.sizes.decoding.state_bytes

    # The other half is for the pass itself, and for the logits.
    idle = (_idle_bytes(step) - _replica_bytes(step, replica)) / 2
    rows = MAX_CPU_BATCH if step.setup.on_cpu else MAX_GPU_BATCH
    rows = min(rows, step.memory_plan.choices.loss_chunk_tokens)
    return GenerationLimits(
        rows=1 if find_batching_obstacle(config, longest) else rows,
        # With no backward pass to come, a token takes far less memory than in training.
        pass_tokens=2 * max(min(step.memory_plan.choices.micro_batch_tokens, _MAX_PREFILL_TOKENS), 512),
        cached_tokens=int(idle / token_bytes),
        state_tokens=state_bytes // token_bytes,
    )
