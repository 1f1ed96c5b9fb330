"""What `plan` says: a run's needs on given hardware, and the settings that fit it."""

import bisect
import contextlib
import dataclasses
import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from qlora_dist.config.settings import Settings, check_strategy_support
from qlora_dist.errors import InputError
from qlora_dist.memory.estimate import MemoryOptions, ParallelSetup
from qlora_dist.memory.planner import USABLE_MEMORY_FRACTION, DataLengths, MemoryPlan, stretch
from qlora_dist.memory.sizes import ModelSizes
from qlora_dist.memory.step_time import TimeEstimate
from qlora_dist.runtime.host_memory import format_bytes

_MAX_GPUS_PER_NODE = 8
_GPU_COUNTS = (1, 2, 3, 4, 6, *range(8, 64, 8), *range(64, 1025, 64))
_LENGTH_STEP = 64
_LONGEST_TRIED = 2**24
_LEFT_TO_THE_PLAN = dict.fromkeys(
    ("gradient_checkpointing", "sequence_parallel", "offload_activations"), "auto"
)

MeasureModel = Callable[[Settings], ModelSizes]
"""The model's sizes under these settings: its kernels depend on the strategy, and its adapters on their targets."""


@dataclass(frozen=True)
class Hardware:
    ranks: int
    ranks_per_node: int
    on_cpu: bool
    memory: int
    """For each rank."""
    host_memory: int | None
    """For each node, if known."""

    @property
    def host_share(self) -> int | None:
        return self.host_memory and self.host_memory // self.ranks_per_node

    @classmethod
    def of_gpus(cls, count: int, memory: int, host_memory: int | None) -> "Hardware":
        """On as few equal nodes as hold them."""
        per_node = max(size for size in range(1, _MAX_GPUS_PER_NODE + 1) if count % size == 0)
        return cls(count, per_node, False, memory, host_memory)


@dataclass(frozen=True)
class HardwareFit:
    settings: Settings
    setup: ParallelSetup
    plan: MemoryPlan
    host_bytes: int
    """For each node."""
    host_fits: bool

    @property
    def fits(self) -> bool:
        return self.plan.fits and self.host_fits


def plan_on_hardware(
    measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: DataLengths
) -> HardwareFit:
    """What `sft` would choose with these settings."""
    setup = _setup(settings, hardware)
    check_strategy_support(settings, setup.strategy)
    sizes = measure(settings)
    setup, _, plan = stretch(sizes, setup, settings, lengths, hardware.memory, hardware.host_share)
    cost, on_node = plan.estimate, hardware.ranks_per_node
    writers = on_node if sizes.is_full_finetune else 1
    host = (
        on_node * cost.total if hardware.on_cpu else on_node * cost.host_bytes + writers * cost.saving_bytes
    )
    host_fits = hardware.on_cpu or host <= USABLE_MEMORY_FRACTION * (hardware.host_memory or math.inf)
    return HardwareFit(settings, setup, plan, host, host_fits)


def _setup(settings: Settings, hardware: Hardware) -> ParallelSetup:
    parallel, ranks = settings.parallel, hardware.ranks
    per_copy = parallel.shard_degree(ranks, hardware.ranks_per_node)
    strategy = parallel.resolve_strategy(ranks)
    return ParallelSetup(
        strategy, ranks, per_copy, parallel.offload, hardware.on_cpu, settings.optimizer.optim
    )


def _with_strategy(settings: Settings, strategy: str, *, offload: bool = False) -> Settings:
    return settings.replace(
        strategy=strategy,
        offload=offload,
        shard_group_size=None,
        deepspeed=None,
        **_LEFT_TO_THE_PLAN,
    )


def fastest(
    measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: DataLengths
) -> HardwareFit | None:
    """Only settings that leave the result alone are tried. A strategy that the user named wins a tie."""
    strategies = ["auto"] if hardware.ranks == 1 else ["ddp", "fsdp"]
    if 1 < hardware.ranks_per_node < hardware.ranks:
        strategies.insert(1, "hsdp")
    candidates = [_with_strategy(settings, strategy) for strategy in strategies]
    if settings.parallel.strategy != "auto":
        candidates.insert(0, settings.replace(**_LEFT_TO_THE_PLAN))
    if not hardware.on_cpu:
        candidates.append(_with_strategy(settings, "fsdp", offload=True))
    verdicts = []
    for candidate in candidates:
        with contextlib.suppress(InputError):  # Not every strategy takes every setting.
            verdicts.append(plan_on_hardware(measure, candidate, hardware, lengths))
    return min((verdict for verdict in verdicts if verdict.fits), key=_slowness, default=None)


def _slowness(verdict: HardwareFit) -> tuple[int, ...]:
    setup, choices = verdict.setup, verdict.plan.choices
    stretches = bool(setup.tile_tokens), setup.sequence_parallel, setup.offloads_activations
    return setup.offload, *stretches, choices.recomputed_blocks, -choices.micro_batch_tokens


@dataclass(frozen=True)
class MinimumRequirements:
    """Each alone would make the run fit, with the weights on the devices. None if no value would."""

    gpus: int | None
    memory_bytes: int
    max_length: int | None
    attention_only_bytes: int | None
    """`memory_bytes` with no adapters on the experts. None unless the run has some."""
    host_bytes: int | None
    """For each node."""


def minimum_requirements(
    measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: DataLengths
) -> MinimumRequirements:
    lean = _min_memory_settings(settings)

    def least_memory(of: Settings) -> int:
        plan = _plan_one_example(
            measure, of, dataclasses.replace(hardware, memory=0), lengths, lengths.longest
        )
        return math.ceil(plan.estimate.total / USABLE_MEMORY_FRACTION)

    attention_only = None
    if measure(lean).adapts_experts and not settings.adapter.init_adapter:
        with contextlib.suppress(InputError):  # Its attention may go by another name.
            attention_only = least_memory(lean.replace(lora_targets="attention"))

    more = (dataclasses.replace(hardware, ranks=count) for count in _GPU_COUNTS if not hardware.on_cpu)
    longest = longest_example(measure, settings, hardware, lengths)
    on_any_host = _plan_one_example(
        measure, lean, dataclasses.replace(hardware, host_memory=None), lengths, lengths.longest
    )
    return MinimumRequirements(
        gpus=next(
            (on.ranks for on in more if _plan_one_example(measure, lean, on, lengths, lengths.longest).fits),
            None,
        ),
        memory_bytes=least_memory(lean),
        max_length=longest.tokens if longest and longest.tokens < lengths.longest else None,
        attention_only_bytes=attention_only,
        host_bytes=_host_memory_needed(on_any_host, hardware) if on_any_host.fits else None,
    )


class MaxExampleLength(NamedTuple):
    tokens: int
    host_bytes: int
    """What each node then needs."""


def _host_memory_needed(plan: MemoryPlan, hardware: Hardware) -> int:
    cost = plan.estimate
    return math.ceil((hardware.ranks_per_node * cost.host_bytes + cost.saving_bytes) / USABLE_MEMORY_FRACTION)


def longest_example(
    measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: DataLengths
) -> MaxExampleLength | None:
    """With the weights on the devices, whatever the model's context. None if even a short one doesn't fit."""
    lean = _min_memory_settings(settings)
    tried = range(_LENGTH_STEP, _LONGEST_TRIED, _LENGTH_STEP)
    fitting = bisect.bisect_left(
        tried, True, key=lambda it: not _plan_one_example(measure, lean, hardware, lengths, it).fits
    )
    if not fitting:
        return None
    tokens = tried[fitting - 1]
    return MaxExampleLength(
        tokens, _host_memory_needed(_plan_one_example(measure, lean, hardware, lengths, tokens), hardware)
    )


def _min_memory_settings(settings: Settings) -> Settings:
    sharded = _with_strategy(settings, "auto").replace(gradient_checkpointing=True)
    try:
        check_strategy_support(sharded, "fsdp")
    except InputError:
        return sharded.replace(strategy="ddp")
    return sharded


def _plan_one_example(
    measure: MeasureModel, lean: Settings, hardware: Hardware, lengths: DataLengths, length: int
) -> MemoryPlan:
    """For examples of `length` tokens. A pair's prompt stands once as far as the data shows."""
    pair = None
    if lengths.pair:
        is_longer = length > lengths.longest
        pair = (2 * length if is_longer else min(2 * length, lengths.pair[0]), 2 * length)
    one_example = DataLengths(length, length, pair=pair)
    return stretch(
        measure(lean), _setup(lean, hardware), lean, one_example, hardware.memory, hardware.host_share
    ).plan


@dataclass(frozen=True)
class SettingsChange:
    """Flags with which the run fits, but which make it another run."""

    flags: dict[str, object]
    effect: str


def cheapest_change(
    measure: MeasureModel,
    settings: Settings,
    hardware: Hardware,
    lengths: DataLengths,
    least: MinimumRequirements,
) -> SettingsChange | None:
    """Of those that fit with the weights on the devices, the one that gives up least of what would be learned."""
    changes = []
    if settings.optimizer.optim in ("adamw_torch_fused", "adamw_torch") and not hardware.on_cpu:
        changes.append(SettingsChange({"optim": "adamw_8bit"}, "rounds the optimizer's moments to 8 bits"))
    if measure(settings).adapts_experts and not settings.adapter.init_adapter:
        changes.append(
            SettingsChange({"lora_targets": "attention"}, "leaves the experts and the MLPs unadapted")
        )
    if len(changes) == 2:
        first, second = changes
        changes.append(SettingsChange(first.flags | second.flags, f"{first.effect}, and {second.effect}"))
    for change in changes:
        with contextlib.suppress(InputError):
            best = fastest(measure, settings.replace(**change.flags), hardware, lengths)
            if best and not best.setup.offload:
                return change
    return (
        SettingsChange({"max_length": least.max_length}, "cuts longer examples") if least.max_length else None
    )


def disk_bytes(
    sizes: ModelSizes, settings: Settings, setup: ParallelSetup, *, is_prequantized: bool
) -> dict[str, int]:
    trainable = sizes.trainable
    packed = sum(unit.base_bytes + unit.scale_bytes for unit in sizes.units)
    # The oldest checkpoint goes only once the newest is whole. With no limit, this counts one.
    checkpoints = settings.run.save_total_limit + 1
    result = trainable * (sizes.compute_bytes if sizes.is_full_finetune else 4)
    is_held_out = settings.data.eval_dataset or settings.data.eval_fraction
    return {
        "base_model": packed if is_prequantized else sizes.file_bytes,
        "checkpoints": checkpoints * trainable * (4 + setup.state_bytes * (not settings.run.save_only_model)),
        "result": result,
        # Beside best/, the next one as it is written, and those that the checkpoints still count on.
        "best": (1 + checkpoints) * result if is_held_out else 0,
        "merged": sizes.file_bytes if settings.run.merge else 0,
    }


class PlanReport(NamedTuple):
    asked: HardwareFit
    best: HardwareFit | None
    least: MinimumRequirements | None
    hardware: Hardware
    disk: dict[str, int]
    change: SettingsChange | None
    longest_example: MaxExampleLength | None
    duration: TimeEstimate | None = None
    context_length: int | None = None


def build_plan_report(
    measure: MeasureModel,
    settings: Settings,
    hardware: Hardware,
    lengths: DataLengths,
    *,
    is_prequantized: bool = False,
) -> PlanReport:
    asked = plan_on_hardware(measure, settings, hardware, lengths)
    best = fastest(measure, settings, hardware, lengths)
    is_short = best is None or best.setup.offload
    least = minimum_requirements(measure, settings, hardware, lengths) if is_short else None
    disk = disk_bytes(measure(settings), settings, asked.setup, is_prequantized=is_prequantized)
    change = cheapest_change(measure, settings, hardware, lengths, least) if least else None
    return PlanReport(
        asked, best, least, hardware, disk, change, longest_example(measure, settings, hardware, lengths)
    )


def plan_as_json(forecast: PlanReport) -> dict[str, object]:
    verdict, best, least, hardware, disk, change, longest, duration, _context = forecast
    cost, choices = verdict.plan.estimate, verdict.plan.choices
    return {
        "fits": verdict.fits,
        "strategy": verdict.setup.strategy,
        "world_size": hardware.ranks,
        "memory_bytes": hardware.memory,
        "micro_batch_tokens": choices.micro_batch_tokens * verdict.setup.sequence_parallel,
        "recomputed_blocks": choices.recomputed_blocks,
        "sequence_parallel": verdict.setup.sequence_parallel,
        "offload_activations": verdict.setup.offloads_activations,
        "tile_tokens": verdict.setup.tile_tokens,
        "longest_example": longest and longest.tokens,
        "per_rank_bytes": cost.parts | {"total": cost.total},
        "host_bytes": verdict.host_bytes,
        "disk_bytes": disk | {"total": sum(disk.values())},
        "command": best and training_command(best.settings, hardware),
        "would_fit": least and vars(least),
        "cheapest_change": change and vars(change),
        "time": duration
        and {
            "updates": duration.updates,
            "seconds": duration.whole,
            "seconds_per_update": duration.update,
            "assumptions": duration.assumptions,
        },
    }


def plan_as_text(forecast: PlanReport) -> str:
    verdict, best, least, hardware, disk, change, longest, duration, context = forecast
    cost, kind = verdict.plan.estimate, "CPU rank" if hardware.on_cpu else "GPU"
    rows = {name.replace("_", " "): size for name, size in cost.parts.items() if size} | {"total": cost.total}
    host = f" of {format_bytes(hardware.host_memory)}" if hardware.host_memory else ""
    lines = [
        f"{hardware.ranks} {kind}(s) of {format_bytes(hardware.memory)}: {_summary(verdict)}.",
        f"Estimated for each rank, at its peak, which comes with {cost.moment}:",
        *(f"  {name:<16}{format_bytes(size):>12}" for name, size in rows.items()),
        f"Host memory for each node: {format_bytes(verdict.host_bytes)}{host}",
        "Disk: "
        + ", ".join(f"{name.replace('_', ' ')} {format_bytes(size)}" for name, size in disk.items() if size),
        *(_time_lines(duration) if duration else []),
        "",
    ]
    if verdict.fits:
        lines.append("It fits.")
    elif verdict.plan.fits:
        lines.append("It doesn't fit in the host's memory.")
    else:
        usable = format_bytes(USABLE_MEMORY_FRACTION * hardware.memory)
        lines.append(
            f"It doesn't fit: a run may count on {usable}, {USABLE_MEMORY_FRACTION:.0%} of a rank's memory."
        )
    if longest:
        line = f"With the weights on the {kind}s and lean settings, an example may have {longest.tokens:,} tokens"
        line += (
            ""
            if hardware.on_cpu
            else f", given {format_bytes(longest.host_bytes)} of host memory on each node"
        )
        lines.append(
            line + (f". The model's context is {context:,}." if context and context < longest.tokens else ".")
        )
    if least:
        ways = [f"{math.ceil(least.memory_bytes / 2**30)} GiB for each {kind}"]
        ways += [f"{least.gpus} such GPUs"] if least.gpus else []
        ways += [f"{math.ceil(least.host_bytes / 2**30)} GiB of host memory"] if least.host_bytes else []
        ways += [f"--max_length {least.max_length}, which cuts longer examples"] if least.max_length else []
        lines.append(f"With the weights on the {kind}s, it would fit with {', or with '.join(ways)}.")
        if least.attention_only_bytes:
            lines.append(
                "With --lora_targets attention, which trains no experts, it would need"
                f" {math.ceil(least.attention_only_bytes / 2**30)} GiB for each {kind}."
            )
    if change and "max_length" not in change.flags:
        flags = " ".join(f"--{name} {value}" for name, value in change.flags.items())
        lines.append(f"The cheapest change that fits is {flags}. That is another run: it {change.effect}.")
    if best:
        lines.append(
            f"The fastest settings that fit ({_summary(best)}; {format_bytes(best.plan.estimate.total)}):"
        )
        lines.append(f"  {training_command(best.settings, hardware)}")
    return "\n".join(lines)


def _time_lines(duration: TimeEstimate) -> list[str]:
    def between(least: float, most: float) -> str:
        unit, size = next(
            it for it in (("days", 86400), ("hours", 3600), ("minutes", 60), ("s", 0)) if most >= 2 * it[1]
        )
        return f"{_two_digits(least / (size or 1))} to {_two_digits(most / (size or 1))} {unit}"

    whole = f"{between(*duration.whole)} for {duration.updates:,} updates, at " if duration.whole else ""
    return [
        f"Time: {whole}{between(*duration.update)} an update. That assumes:",
        *(f"  {it}" for it in duration.assumptions),
    ]


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"


def describe_memory_plan(setup: ParallelSetup, choices: MemoryOptions) -> str:
    sp_size = setup.sequence_parallel
    return (
        f"{setup.strategy}{' offloaded' if setup.offload else ''},"
        f" micro-batches of up to {choices.micro_batch_tokens * sp_size:,} tokens"
        f"{f' shared by {sp_size} ranks (--sequence_parallel)' if sp_size > 1 else ''},"
        f" {choices.recomputed_blocks} blocks recomputed"
        f"{' from inputs on the host (--offload_activations)' if setup.offloads_activations else ''}"
        f"{f', the MLP and the norms in tiles of {setup.tile_tokens:,} tokens' if setup.tile_tokens else ''}"
        f"{', gathered blocks kept beside the shards' if choices.keep_gathered else ''}"
        f"{', the base kept dequantised' if choices.kept == 'weights' else ''}"
        f"{f', {choices.prefetched_blocks} blocks fetched ahead' if choices.prefetched_blocks > 1 else ''}"
        f"{', adapters sharded' if choices.shard_adapters else ''}"
    )


def _summary(verdict: HardwareFit) -> str:
    return describe_memory_plan(verdict.setup, verdict.plan.choices)


def training_command(settings: Settings, hardware: Hardware) -> str:
    """The whole training command, with every setting that isn't its default."""
    objective = settings.objective.objective
    defaults = Settings.from_flat({"base_model": "", "dataset": "\0", "objective": objective}).to_flat()
    if settings.adapter.is_full_finetune and objective != "sft":
        del defaults["learning_rate"]
    words = ["qlora-dist", objective]
    if hardware.ranks > 1:
        nodes = hardware.ranks // hardware.ranks_per_node
        meeting = ["--nnodes", str(nodes), "--rdzv_backend", "c10d", "--rdzv_endpoint", "FIRST_NODE:29500"]
        words = ["torchrun", *(meeting if nodes > 1 else ["--standalone"])]
        words += ["--nproc_per_node", str(hardware.ranks_per_node), "-m", f"qlora_dist.{objective}"]
    for name, value in settings.to_flat().items():
        if name not in defaults or value != defaults[name]:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return shlex.join(words)
