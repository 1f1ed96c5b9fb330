"""A plan as one JSON object, and as text for people."""

import json
import math
import shlex

from qlora_dist.config.settings import Settings
from qlora_dist.planning.advice import Forecast, Hardware, Verdict
from qlora_dist.planning.choose import USABLE_SHARE
from qlora_dist.planning.duration import Duration
from qlora_dist.planning.memory.estimate import Choices, Setup
from qlora_dist.runtime.memory import format_bytes


def as_json(forecast: Forecast) -> dict[str, object]:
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
        "command": best and command_line(best.settings, hardware),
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


def as_text(forecast: Forecast) -> str:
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
        usable = format_bytes(USABLE_SHARE * hardware.memory)
        lines.append(f"It doesn't fit: a run may count on {usable}, {USABLE_SHARE:.0%} of a rank's memory.")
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
        lines.append(f"  {command_line(best.settings, hardware)}")
    return "\n".join(lines)


def _time_lines(duration: Duration) -> list[str]:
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


def describe_step(setup: Setup, choices: Choices) -> str:
    sharers = setup.sequence_parallel
    return (
        f"{setup.strategy}{' offloaded' if setup.offload else ''},"
        f" micro-batches of up to {choices.micro_batch_tokens * sharers:,} tokens"
        f"{f' shared by {sharers} ranks (--sequence_parallel)' if sharers > 1 else ''},"
        f" {choices.recomputed_blocks} blocks recomputed"
        f"{' from inputs on the host (--offload_activations)' if setup.offloads_activations else ''}"
        f"{f', the MLP and the norms in tiles of {setup.tile_tokens:,} tokens' if setup.tile_tokens else ''}"
        f"{', gathered blocks kept beside the shards' if choices.keep_gathered else ''}"
        f"{', the base kept dequantised' if choices.kept == 'weights' else ''}"
        f"{f', {choices.prefetched_blocks} blocks fetched ahead' if choices.prefetched_blocks > 1 else ''}"
        f"{', adapters sharded' if choices.shard_adapters else ''}"
    )


def _summary(verdict: Verdict) -> str:
    return describe_step(verdict.setup, verdict.plan.choices)


def command_line(settings: Settings, hardware: Hardware) -> str:
    """The whole training command, with every setting that isn't its default."""
    objective = settings.objective.objective
    defaults = Settings.from_flat({"base_model": "", "dataset": "\0", "objective": objective}).to_flat()
    if settings.adapter.trains_every_weight and objective != "sft":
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
