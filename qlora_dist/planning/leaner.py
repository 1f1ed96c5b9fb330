"""What to do when a run takes more memory than its plan said."""

import dataclasses
import logging

from qlora_dist.errors import ExplainedError
from qlora_dist.planning.choose import USABLE_SHARE, MemoryPlan, Workload, choose
from qlora_dist.planning.describe import describe_step
from qlora_dist.planning.step_plan import StepPlan
from qlora_dist.runtime.memory import format_bytes

logger = logging.getLogger(__name__)

# The next try may take this share of the estimate that proved too much.
_NEXT_SHARE = 0.8


def leaner_step(step: StepPlan) -> StepPlan:
    """The same update in less memory, with the weights where they are. Raises if there is no such way."""
    before = step.memory_plan
    recompute = step.batch.gradient_checkpointing or False
    work = dataclasses.replace(step.work, most_tokens=before.choices.micro_batch_tokens)
    plan = choose(step.sizes, step.setup, work, recompute, _next_budget(before))
    if plan.estimate.total >= before.estimate.total:
        raise explain_out_of_memory(step, "A rank ran out of memory.")
    recomputed = max(plan.choices.recomputed_blocks, before.choices.recomputed_blocks)
    plan = dataclasses.replace(plan, choices=dataclasses.replace(plan.choices, recomputed_blocks=recomputed))
    logger.warning(
        "A rank ran out of memory, so all ranks repeat the update and go on leaner:"
        f" {describe_step(step.setup, plan.choices)}."
    )
    limit = dataclasses.replace(step.limit, tokens=plan.choices.micro_batch_tokens)
    return dataclasses.replace(step, memory_plan=plan, limit=limit)


def explain_out_of_memory(step: StepPlan, cause: str) -> ExplainedError:
    """Name the flags with which the same run takes clearly less, or else as little as it can."""
    before = step.memory_plan
    budget = _next_budget(before)
    longest = step.work.longest
    flags = "--gradient_checkpointing true --per_device_batch_size {} --global_batch_size {}"
    row_tokens = -(-step.row_tokens // step.setup.sequence_parallel)
    rows = max(1, before.choices.micro_batch_tokens // row_tokens)
    options = []
    for count in (rows >> shift for shift in range(rows.bit_length())):
        plan = choose(step.sizes, step.setup, Workload(longest, count * row_tokens), True, step.memory)
        options.append((flags.format(count, step.batch.update_size(step.setup.world_size)), plan))
    if not (step.setup.on_cpu or step.setup.offloads_activations):
        on_host = dataclasses.replace(step.setup, offloads_activations=True)
        plan = choose(step.sizes, on_host, Workload(longest, longest), True, step.memory)
        options.append((f"{options[-1][0]} --offload_activations true", plan))
        step = dataclasses.replace(step, setup=on_host)
    if not step.setup.offload:
        size = step.setup.world_size
        offloaded = dataclasses.replace(step.setup, strategy="fsdp", ranks_per_copy=size, offload=True)
        plan = choose(step.sizes, offloaded, Workload(longest, row_tokens), True, step.memory)
        options.append((f"{options[-1][0]} --strategy fsdp --offload true", plan))
    enough = (option for option in options if option[1].estimate.total <= USABLE_SHARE * budget)
    words, plan = next(enough, min(options, key=lambda option: option[1].estimate.total))
    if plan.estimate.total >= before.estimate.total:
        fix = (
            "The run can't be leaner. Use more or larger cards, or a lower --max_length, which cuts examples."
        )
    else:
        fix = (
            f"Add {words}, and leave out any --gradient_accumulation_steps. That is the same run, in about"
            f" {format_bytes(plan.estimate.total)} for each rank instead of {format_bytes(before.estimate.total)}."
        )
    return ExplainedError(cause, fix)


def _next_budget(plan: MemoryPlan) -> int:
    return int(_NEXT_SHARE * plan.estimate.total / USABLE_SHARE)
