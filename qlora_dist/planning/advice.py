"""A run's needs on given hardware, the fastest settings that fit it, and the least hardware that would."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from qlora_dist.config.combinations import refuse_unsupported
from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.planning.choose import USABLE_SHARE, Lengths, MemoryPlan
from qlora_dist.planning.duration import Duration
from qlora_dist.planning.memory.estimate import Setup
from qlora_dist.planning.memory.sizes import ModelSizes
from qlora_dist.planning.stretch import stretch

_MOST_GPUS_ON_A_NODE = 8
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
        per_node = max(size for size in range(1, _MOST_GPUS_ON_A_NODE + 1) if count % size == 0)
        return cls(count, per_node, False, memory, host_memory)


@dataclass(frozen=True)
class Verdict:
    settings: Settings
    setup: Setup
    plan: MemoryPlan
    host_bytes: int
    """For each node."""
    host_fits: bool

    @property
    def fits(self) -> bool:
        return self.plan.fits and self.host_fits


def judge(measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: Lengths) -> Verdict:
    """What `sft` would choose with these settings."""
    setup = _setup(settings, hardware)
    refuse_unsupported(settings, setup.strategy)
    sizes = measure(settings)
    setup, _, plan = stretch(sizes, setup, settings, lengths, hardware.memory, hardware.host_share)
    cost, on_node = plan.estimate, hardware.ranks_per_node
    writers = on_node if sizes.trains_every_weight else 1
    host = (
        on_node * cost.total if hardware.on_cpu else on_node * cost.host_bytes + writers * cost.saving_bytes
    )
    host_fits = hardware.on_cpu or host <= USABLE_SHARE * (hardware.host_memory or math.inf)
    return Verdict(settings, setup, plan, host, host_fits)


def _setup(settings: Settings, hardware: Hardware) -> Setup:
    parallel, ranks = settings.parallel, hardware.ranks
    per_copy = parallel.ranks_per_copy(ranks, hardware.ranks_per_node)
    strategy = parallel.strategy_on(ranks)
    return Setup(strategy, ranks, per_copy, parallel.offload, hardware.on_cpu, settings.optimizer.optim)


def _spread(settings: Settings, strategy: str, *, offload: bool = False) -> Settings:
    return settings.replace(
        strategy=strategy,
        offload=offload,
        shard_group_size=None,
        deepspeed=None,
        **_LEFT_TO_THE_PLAN,
    )


def fastest(
    measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: Lengths
) -> Verdict | None:
    """Only settings that leave the result alone are tried. A strategy that the user named wins a tie."""
    strategies = ["auto"] if hardware.ranks == 1 else ["ddp", "fsdp"]
    if 1 < hardware.ranks_per_node < hardware.ranks:
        strategies.insert(1, "hsdp")
    candidates = [_spread(settings, strategy) for strategy in strategies]
    if settings.parallel.strategy != "auto":
        candidates.insert(0, settings.replace(**_LEFT_TO_THE_PLAN))
    if not hardware.on_cpu:
        candidates.append(_spread(settings, "fsdp", offload=True))
    verdicts = []
    for candidate in candidates:
        with contextlib.suppress(InputError):  # Not every strategy takes every setting.
            verdicts.append(judge(measure, candidate, hardware, lengths))
    return min((verdict for verdict in verdicts if verdict.fits), key=_slowness, default=None)


def _slowness(verdict: Verdict) -> tuple[int, ...]:
    setup, choices = verdict.setup, verdict.plan.choices
    stretches = bool(setup.tile_tokens), setup.sequence_parallel, setup.offloads_activations
    return setup.offload, *stretches, choices.recomputed_blocks, -choices.micro_batch_tokens


@dataclass(frozen=True)
class Least:
    """Each alone would make the run fit, with the weights on the devices. None if no value would."""

    gpus: int | None
    memory_bytes: int
    max_length: int | None
    attention_only_bytes: int | None
    """`memory_bytes` with no adapters on the experts. None unless the run has some."""
    host_bytes: int | None
    """For each node."""


def least_that_fits(measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: Lengths) -> Least:
    lean = _leanest_settings(settings)

    def least_memory(of: Settings) -> int:
        plan = _leanest(measure, of, dataclasses.replace(hardware, memory=0), lengths, lengths.longest)
        return math.ceil(plan.estimate.total / USABLE_SHARE)

    attention_only = None
    if measure(lean).adapts_experts and not settings.adapter.init_adapter:
        with contextlib.suppress(InputError):  # Its attention may go by another name.
            attention_only = least_memory(lean.replace(lora_targets="attention"))

    more = (dataclasses.replace(hardware, ranks=count) for count in _GPU_COUNTS if not hardware.on_cpu)
    longest = longest_example(measure, settings, hardware, lengths)
    on_any_host = _leanest(
        measure, lean, dataclasses.replace(hardware, host_memory=None), lengths, lengths.longest
    )
    return Least(
        gpus=next(
            (on.ranks for on in more if _leanest(measure, lean, on, lengths, lengths.longest).fits), None
        ),
        memory_bytes=least_memory(lean),
        max_length=longest.tokens if longest and longest.tokens < lengths.longest else None,
        attention_only_bytes=attention_only,
        host_bytes=_host_for(on_any_host, hardware) if on_any_host.fits else None,
    )


class Longest(NamedTuple):
    tokens: int
    host_bytes: int
    """What each node then needs."""


def _host_for(plan: MemoryPlan, hardware: Hardware) -> int:
    cost = plan.estimate
    return math.ceil((hardware.ranks_per_node * cost.host_bytes + cost.saving_bytes) / USABLE_SHARE)


def longest_example(
    measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: Lengths
) -> Longest | None:
    """With the weights on the devices, whatever the model's context. None if even a short one doesn't fit."""
    lean = _leanest_settings(settings)
    tried = range(_LENGTH_STEP, _LONGEST_TRIED, _LENGTH_STEP)
    fitting = bisect.bisect_left(
        tried, True, key=lambda it: not _leanest(measure, lean, hardware, lengths, it).fits
    )
    if not fitting:
        return None
    tokens = tried[fitting - 1]
    return Longest(tokens, _host_for(_leanest(measure, lean, hardware, lengths, tokens), hardware))


def _leanest_settings(settings: Settings) -> Settings:
    sharded = _spread(settings, "auto").replace(gradient_checkpointing=True)
    try:
        refuse_unsupported(sharded, "fsdp")
    except InputError:
        return sharded.replace(strategy="ddp")
    return sharded


def _leanest(
    measure: MeasureModel, lean: Settings, hardware: Hardware, lengths: Lengths, length: int
) -> MemoryPlan:
    """For examples of `length` tokens. A pair's prompt stands once as far as the data shows."""
    pair = None
    if lengths.pair:
        is_longer = length > lengths.longest
        pair = (2 * length if is_longer else min(2 * length, lengths.pair[0]), 2 * length)
    one_example = Lengths(length, length, pair=pair)
    return stretch(
        measure(lean), _setup(lean, hardware), lean, one_example, hardware.memory, hardware.host_share
    ).plan


@dataclass(frozen=True)
class Change:
    """Flags with which the run fits, but which make it another run."""

    flags: dict[str, object]
    effect: str


def cheapest_change(
    measure: MeasureModel, settings: Settings, hardware: Hardware, lengths: Lengths, least: Least
) -> Change | None:
    """Of those that fit with the weights on the devices, the one that gives up least of what would be learned."""
    changes = []
    if settings.optimizer.optim in ("adamw_torch_fused", "adamw_torch") and not hardware.on_cpu:
        changes.append(Change({"optim": "adamw_8bit"}, "rounds the optimizer's moments to 8 bits"))
    if measure(settings).adapts_experts and not settings.adapter.init_adapter:
        changes.append(Change({"lora_targets": "attention"}, "leaves the experts and the MLPs unadapted"))
    if len(changes) == 2:
        first, second = changes
        changes.append(Change(first.flags | second.flags, f"{first.effect}, and {second.effect}"))
    for change in changes:
        with contextlib.suppress(InputError):
            best = fastest(measure, settings.replace(**change.flags), hardware, lengths)
            if best and not best.setup.offload:
                return change
    return Change({"max_length": least.max_length}, "cuts longer examples") if least.max_length else None


def disk_bytes(
    sizes: ModelSizes, settings: Settings, setup: Setup, *, is_prequantized: bool
) -> dict[str, int]:
    trainable = sizes.trainable
    packed = sum(unit.base_bytes + unit.scale_bytes for unit in sizes.units)
    # The oldest checkpoint goes only once the newest is whole. With no limit, this counts one.
    checkpoints = settings.run.save_total_limit + 1
    result = trainable * (sizes.compute_bytes if sizes.trains_every_weight else 4)
    is_held_out = settings.data.eval_dataset or settings.data.eval_fraction
    return {
        "base_model": packed if is_prequantized else sizes.file_bytes,
        "checkpoints": checkpoints * trainable * (4 + setup.state_bytes * (not settings.run.save_only_model)),
        "result": result,
        # Beside best/, the next one as it is written, and those that the checkpoints still count on.
        "best": (1 + checkpoints) * result if is_held_out else 0,
        "merged": sizes.file_bytes if settings.run.merge else 0,
    }


class Forecast(NamedTuple):
    asked: Verdict
    best: Verdict | None
    least: Least | None
    hardware: Hardware
    disk: dict[str, int]
    change: Change | None
    longest_example: Longest | None
    duration: Duration | None = None
    context_length: int | None = None


def advise(
    measure: MeasureModel,
    settings: Settings,
    hardware: Hardware,
    lengths: Lengths,
    *,
    is_prequantized: bool = False,
) -> Forecast:
    asked = judge(measure, settings, hardware, lengths)
    best = fastest(measure, settings, hardware, lengths)
    is_short = best is None or best.setup.offload
    least = least_that_fits(measure, settings, hardware, lengths) if is_short else None
    disk = disk_bytes(measure(settings), settings, asked.setup, is_prequantized=is_prequantized)
    change = cheapest_change(measure, settings, hardware, lengths, least) if least else None
    return Forecast(
        asked, best, least, hardware, disk, change, longest_example(measure, settings, hardware, lengths)
    )
