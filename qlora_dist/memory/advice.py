"""What `plan` finds out: a run's needs on given hardware, the fastest settings that fit, and what else would."""

import bisect
import contextlib
import dataclasses
import functools
import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from qlora_dist.config.settings import Settings, check_strategy_support
from qlora_dist.errors import InputError
from qlora_dist.memory.options import ParallelSetup
from qlora_dist.memory.planner import USABLE_MEMORY_FRACTION, DataLengths, Hardware, MemoryPlan, MemoryPlanner
from qlora_dist.memory.sizes import ModelSizes

_GPU_COUNTS = (1, 2, 3, 4, 6, *range(8, 64, 8), *range(64, 1025, 64))
REWARD_PLACEHOLDER = "YOUR_FILE.py:YOUR_REWARD"
_LENGTH_STEP = 64
_LONGEST_TRIED = 2**24
_LEFT_TO_THE_PLAN = dict.fromkeys(
    ("gradient_checkpointing", "sequence_parallel", "offload_activations"), "auto"
)


@dataclass(frozen=True)
class HardwareFit:
    """The plan that some settings lead to, and whether the devices and the host can hold it."""

    settings: Settings
    plan: MemoryPlan
    host_bytes: int
    """For each node."""
    host_fits: bool

    @property
    def fits(self) -> bool:
        return self.plan.fits and self.host_fits


@dataclass(frozen=True)
class MinimumRequirements:
    """Values of which each alone would make the run fit, with the weights on the devices. None if none would."""

    gpus: int | None
    memory_bytes: int
    max_length: int | None
    attention_only_bytes: int | None
    """`memory_bytes` with no adapters on the experts. None unless the run has some."""
    host_bytes: int | None
    """For each node."""


class MaxExampleLength(NamedTuple):
    tokens: int
    host_bytes: int
    """What each node then needs."""


@dataclass(frozen=True)
class SettingsChange:
    """Flags with which the run fits, but which make it another run."""

    flags: dict[str, object]
    effect: str


@dataclass(frozen=True)
class HardwareAdvisor:
    """Asks the memory planner about other settings, lengths and hardware."""

    measure: Callable[[Settings], ModelSizes]
    """The model's sizes under these settings: its kernels depend on the strategy, and its adapters on their targets."""
    settings: Settings
    hardware: Hardware
    lengths: DataLengths

    def fit_settings(self, settings: Settings) -> HardwareFit:
        """Return what a run would choose with these settings."""
        hardware, on_node = self.hardware, self.hardware.ranks_per_node
        check_strategy_support(settings, settings.parallel.resolve_strategy(hardware.ranks))
        sizes = self.measure(settings)
        plan = MemoryPlanner(sizes, settings, self.lengths, hardware).fastest_plan()
        if hardware.on_cpu:
            return HardwareFit(settings, plan, on_node * plan.peak.total, host_fits=True)
        writers = on_node if sizes.is_full_finetune else 1
        host = on_node * plan.estimate.host_bytes + writers * plan.estimate.saving_bytes
        return HardwareFit(
            settings, plan, host, host <= USABLE_MEMORY_FRACTION * (hardware.host_memory or math.inf)
        )

    def fastest_fit(self) -> HardwareFit | None:
        """Find the fastest settings that fit and leave the result alone. A strategy that the user named wins a tie."""
        settings, hardware = self.settings, self.hardware
        strategies = ["auto"] if hardware.ranks == 1 else ["ddp", "fsdp"]
        if 1 < hardware.ranks_per_node < hardware.ranks:
            strategies.insert(1, "hsdp")
        candidates = [_with_strategy(settings, strategy) for strategy in strategies]
        if settings.parallel.strategy != "auto":
            candidates.insert(0, settings.replace(**_LEFT_TO_THE_PLAN))
        if not hardware.on_cpu:
            candidates.append(_with_strategy(settings, "fsdp", offload=True))
        fits = []
        for candidate in candidates:
            with contextlib.suppress(InputError):  # Not every strategy takes every setting.
                fits.append(self.fit_settings(candidate))
        return min((fit for fit in fits if fit.fits), key=lambda fit: fit.plan.slowness, default=None)

    @functools.cached_property
    def longest_example(self) -> MaxExampleLength | None:
        """The longest example that fits with the weights on the devices, whatever the model's context."""
        tried = range(_LENGTH_STEP, _LONGEST_TRIED, _LENGTH_STEP)
        fitting = bisect.bisect_left(tried, True, key=lambda length: not self._plan_one_example(length).fits)
        if not fitting:
            return None
        tokens = tried[fitting - 1]
        return MaxExampleLength(tokens, self._host_memory_needed(self._plan_one_example(tokens)))

    def minimum_requirements(self) -> MinimumRequirements:
        length, longest = self.lengths.longest, self.longest_example
        attention_only = None
        if self._may_leave_experts_out:
            with contextlib.suppress(InputError):  # Its attention may go by another name.
                attention_only = self._with_flags(lora_targets="attention").device_memory_needed()
        gpu_counts = () if self.hardware.on_cpu else _GPU_COUNTS
        on_any_host = self._plan_one_example(length, host_memory=None)
        return MinimumRequirements(
            gpus=next(
                (count for count in gpu_counts if self._plan_one_example(length, ranks=count).fits), None
            ),
            memory_bytes=self.device_memory_needed(),
            max_length=longest.tokens if longest and longest.tokens < length else None,
            attention_only_bytes=attention_only,
            host_bytes=self._host_memory_needed(on_any_host) if on_any_host.fits else None,
        )

    def cheapest_change(self, max_length: int | None) -> SettingsChange | None:
        """Find the change that fits with the weights on the devices, and gives up least of what would be learned.

        The last resort is to cut the examples to `max_length`.
        """
        changes = []
        if self.settings.optimizer.optim in ("adamw_torch_fused", "adamw_torch") and not self.hardware.on_cpu:
            changes.append(
                SettingsChange({"optim": "adamw_8bit"}, "rounds the optimizer's moments to 8 bits")
            )
        if self._may_leave_experts_out:
            changes.append(
                SettingsChange({"lora_targets": "attention"}, "leaves the experts and the MLPs unadapted")
            )
        if len(changes) == 2:
            first, second = changes
            changes.append(SettingsChange(first.flags | second.flags, f"{first.effect}, and {second.effect}"))
        for change in changes:
            with contextlib.suppress(InputError):
                best = self._with_flags(**change.flags).fastest_fit()
                if best and not best.plan.setup.offload:
                    return change
        return (
            SettingsChange({"max_length": max_length}, effect_of_max_length(self.settings))
            if max_length
            else None
        )

    def _with_flags(self, **flags: object) -> "HardwareAdvisor":
        return dataclasses.replace(self, settings=self.settings.replace(**flags))

    @property
    def _may_leave_experts_out(self) -> bool:
        return self.measure(self.settings).adapts_experts and not self.settings.adapter.init_adapter

    @functools.cached_property
    def _min_memory_settings(self) -> Settings:
        sharded = _with_strategy(self.settings, "auto").replace(gradient_checkpointing=True)
        try:
            check_strategy_support(sharded, "fsdp")
        except InputError:
            return sharded.replace(strategy="ddp")
        return sharded

    def _plan_one_example(self, length: int, **hardware_changes: Any) -> MemoryPlan:
        """Plan for examples of `length` tokens, in least memory."""
        pair = None
        if self.lengths.pair:
            # A pair's prompt stands once as far as the data shows.
            is_longer = length > self.lengths.longest
            pair = (2 * length if is_longer else min(2 * length, self.lengths.pair[0]), 2 * length)
        settings = self._min_memory_settings
        lengths = dataclasses.replace(
            DataLengths.of_max_length(settings, length),
            pair=pair,
            reward_model_bytes=self.lengths.reward_model_bytes,
            teacher=self.lengths.teacher,
        )
        hardware = dataclasses.replace(self.hardware, **hardware_changes)
        return MemoryPlanner(self.measure(settings), settings, lengths, hardware).fastest_plan()

    def device_memory_needed(self) -> int:
        plan = self._plan_one_example(self.lengths.longest, memory=0)
        return math.ceil(plan.peak.total / USABLE_MEMORY_FRACTION)

    def _host_memory_needed(self, plan: MemoryPlan) -> int:
        used = self.hardware.ranks_per_node * plan.estimate.host_bytes + plan.estimate.saving_bytes
        return math.ceil(used / USABLE_MEMORY_FRACTION)


def effect_of_max_length(settings: Settings) -> str:
    return (
        "cuts completions and drops longer prompts" if settings.objective.samples else "cuts longer examples"
    )


def _with_strategy(settings: Settings, strategy: str, *, offload: bool = False) -> Settings:
    return settings.replace(
        strategy=strategy, offload=offload, shard_group_size=None, deepspeed=None, **_LEFT_TO_THE_PLAN
    )


def weight_file_bytes(sizes: ModelSizes, *, is_prequantized: bool) -> int:
    return (
        sum(unit.base_bytes + unit.scale_bytes for unit in sizes.units)
        if is_prequantized
        else sizes.file_bytes
    )


def disk_bytes(
    sizes: ModelSizes,
    settings: Settings,
    setup: ParallelSetup,
    *,
    is_prequantized: bool,
    teacher_bytes: int = 0,
) -> dict[str, int]:
    """Estimate what a run takes on disk, part by part."""
    trainable = sizes.trainable
    # The oldest checkpoint goes only once the newest is whole. With no limit, this counts one.
    checkpoints = settings.run.save_total_limit + 1
    result = trainable * (sizes.compute_bytes if sizes.is_full_finetune else 4)
    is_held_out = settings.data.eval_dataset or settings.data.eval_fraction
    each = 4 + setup.state_bytes * (not settings.run.save_only_model) + 4 * setup.has_reference_adapter
    return {
        "base_model": weight_file_bytes(sizes, is_prequantized=is_prequantized),
        "teacher": teacher_bytes,
        "checkpoints": checkpoints * trainable * each,
        "result": result,
        # Beside best/, the next one as it is written, and those that the checkpoints still count on.
        "best": (1 + checkpoints) * result if is_held_out else 0,
        "merged": sizes.file_bytes if settings.run.merge else 0,
    }


def training_command(settings: Settings, hardware: Hardware) -> str:
    """Write the whole training command, with every setting that isn't its default."""
    objective = settings.objective.objective
    bare = {"base_model": "", "dataset": "\0", "objective": objective}
    defaults = Settings.from_flat(bare).to_flat()
    if settings.adapter.is_full_finetune:  # It has a default learning rate of its own.
        defaults["learning_rate"] = Settings.from_flat(bare | {"lora_r": 0}).optimizer.learning_rate
    if settings.objective.has_rewards and not settings.grpo.reward_funcs:
        settings = settings.replace(
            reward_funcs=[REWARD_PLACEHOLDER] * len(settings.grpo.reward_weights or [1])
        )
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
