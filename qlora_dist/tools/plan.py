"""`plan`: the memory, disk and time that a run would take on given hardware, with no weight loaded."""

import dataclasses
import datetime
import functools
import logging
import math
import tempfile
from dataclasses import dataclass
from typing import NamedTuple

import torch

from qlora_dist.config.commands import DATASET_PLACEHOLDER, HardwareSettings
from qlora_dist.config.data import DataSettings, parse_dataset_specs
from qlora_dist.config.model import STRATEGY_TRAITS
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.prepare import PreparedData, check_max_length, prepare_data
from qlora_dist.data.read.sources import is_local_source
from qlora_dist.data.render.prompt_format import PromptDefaults
from qlora_dist.distributed.ranks import Ranks, measure_matmul_flops
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import open_init_adapter
from qlora_dist.engine.tokenizer import inherited_framing, prepare_tokenizer
from qlora_dist.errors import InputError
from qlora_dist.kernels.layers import matmul
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.advice import (
    HardwareAdvisor,
    HardwareFit,
    MaxExampleLength,
    MinimumRequirements,
    SettingsChange,
    disk_bytes,
    training_command,
)
from qlora_dist.memory.planner import USABLE_MEMORY_FRACTION, DataLengths, Hardware, describe_memory_plan
from qlora_dist.memory.sizes import ModelSizes, UpdateTokens, count_flops, measure_model_sizes
from qlora_dist.models.quantize import stored_bnb_quant_type
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.models.weight_files import resolve_quantization
from qlora_dist.runtime.device import Device, claim_device
from qlora_dist.runtime.host_memory import format_bytes, host_memory
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.training.schedule import Intervals
from qlora_dist.vision.processor import load_image_processor

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 64
# Dense 16-bit TFLOP/s in the makers' data sheets, of common GPUs with up to this many GiB.
_GPU_PEAK_TFLOPS: tuple[tuple[float, tuple[float, float], str], ...] = (
    (17, (65, 125), "a T4 to a V100"),
    (33, (70, 210), "an RTX 3090 to an RTX 5090"),
    (49, (150, 362), "an A40 to an L40S"),
    (float("inf"), (312, 989), "an A100 to an H100"),
)
# The MFU that a whole run reaches. A CPU's is measured, and a GPU's is assumed.
_CPU_MFU_RANGE = (0.3, 0.75)
_GPU_MFU_RANGE = (0.2, 0.5)


@dataclass(frozen=True)
class TimeEstimate:
    """The least and the most seconds that the updates may take."""

    updates: int | None
    seconds: tuple[float, float] | None
    seconds_per_update: tuple[float, float]
    assumptions: list[str]


class PlanReport(NamedTuple):
    """All that `plan` reports."""

    hardware: Hardware
    requested: HardwareFit
    best: HardwareFit | None
    least: MinimumRequirements | None
    change: SettingsChange | None
    longest_example: MaxExampleLength | None
    context_length: int | None
    disk: dict[str, int]
    time: TimeEstimate


class _DataSample(NamedTuple):
    store: TokenizedDataset
    scale: float
    """How many times as many the run has."""


def plan_run(settings: Settings, asked: HardwareSettings) -> PlanReport:
    """Evaluate the settings on the hardware asked for, and look for better ones."""
    hardware, fastest_dtype = _find_hardware(asked)
    typed = settings.replace(dtype=fastest_dtype) if settings.model.dtype == "auto" else settings
    typed = typed.replace(quantization=resolve_quantization(open_model(typed.model).config, typed))
    source = open_model(typed.model)
    is_prequantized = bool(stored_bnb_quant_type(source.config, settings.model))
    first_adapter = open_init_adapter(settings)
    # A template's few new tokens are no reason to need more of the model than its config.
    has_tokenizer = not settings.data.chat_template or source.file("tokenizer_config.json")
    prepare_tokenizer(
        source, settings if has_tokenizer else settings.replace(chat_template=None), first_adapter
    )
    lengths, examples = _find_lengths(settings, source, inherited_framing(source, first_adapter))
    if examples is None and (settings.adapter.train_vision or settings.data.max_image_pixels):
        logger.warning(
            "This plan leaves the vision encoder out. Give a local --dataset, which tells its images' sizes."
        )
    if settings.objective.objective == "dpo" and settings.data.max_length:
        lengths = dataclasses.replace(lengths, pair=(2 * lengths.longest, 2 * lengths.longest))
    # The GPUs that lack this kernel are those that lack bfloat16.
    has_varlen = not hardware.on_cpu and typed.model.dtype == fastest_dtype == "bfloat16"

    @functools.cache
    def measure_with(targets: str, hides_adapters: bool) -> ModelSizes:
        adapter = dataclasses.replace(settings.adapter, lora_targets=targets)
        traits = STRATEGY_TRAITS["fsdp1" if hides_adapters else "single"]
        model_planner = ModelPlanner(source, Ranks.alone(), first_adapter, adapter, traits)
        meta_model = model_planner.build(loadable=False)
        if examples:
            meta_model = model_planner.with_images(meta_model, examples.store.image_store, loadable=False)
        if has_varlen and Kernel.PACKING in meta_model.kernels:
            meta_model = dataclasses.replace(
                meta_model, kernels=meta_model.kernels | {Kernel.VARLEN_ATTENTION}
            )
        return measure_model_sizes(meta_model, on_cpu=hardware.on_cpu)

    def measure_model(tried: Settings) -> ModelSizes:
        traits = STRATEGY_TRAITS[tried.parallel.resolve_strategy(hardware.ranks)]
        return measure_with(",".join(tried.adapter.target_names), traits.hides_adapters)

    advisor = HardwareAdvisor(measure_model, settings, hardware, lengths)
    requested, best = advisor.fit_settings(settings), advisor.fastest_fit()
    least = advisor.minimum_requirements() if best is None or best.plan.setup.offload else None
    timed = requested if requested.fits or not best else best
    sizes = measure_model(timed.settings)
    work = _average_update_tokens(settings, examples, lengths, hardware.ranks, shares=sizes.shares_prefixes)
    flops = count_flops(sizes, work, timed.plan.choices.checkpointed_blocks)
    return PlanReport(
        hardware=hardware,
        requested=requested,
        best=best,
        least=least,
        change=advisor.cheapest_change(least.max_length) if least else None,
        longest_example=advisor.longest_example,
        context_length=source.context_length,
        disk=disk_bytes(
            measure_model(settings), settings, requested.plan.setup, is_prequantized=is_prequantized
        ),
        time=_estimate_time(flops, work, hardware, typed.model.dtype, asked.gpu_tflops),
    )


def _estimate_time(
    flops: float, work: UpdateTokens, hardware: Hardware, dtype: str, gpu_tflops: float | None
) -> TimeEstimate:
    """Divide an update's `flops` by the lowest and the highest rate that the hardware may reach."""
    if hardware.on_cpu:
        low_mfu, high_mfu = _CPU_MFU_RANGE
        slow = fast = measure_matmul_flops(Ranks.alone(), matmul, getattr(torch, dtype)) / hardware.ranks
        rate = (
            f"each rank multiplies at the {fast / 1e9:,.0f} GFLOP/s just measured here, at an MFU of"
            f" {low_mfu:.0%} to {high_mfu:.0%}"
        )
    else:
        low_mfu, high_mfu = _GPU_MFU_RANGE
        _, (slow, fast), gpus = next(it for it in _GPU_PEAK_TFLOPS if hardware.memory <= it[0] * 2**30)
        peak = (
            f"{gpu_tflops:g} TFLOP/s"
            if gpu_tflops
            else f"{slow} to {fast} TFLOP/s ({gpus}; --gpu_tflops narrows it)"
        )
        slow, fast = 1e12 * (gpu_tflops or slow), 1e12 * (gpu_tflops or fast)
        rate = f"each GPU does {peak} at an MFU of {low_mfu:.0%} to {high_mfu:.0%}, which no real GPU has confirmed"
    update = (flops / hardware.ranks / (high_mfu * fast), flops / hardware.ranks / (low_mfu * slow))
    whole = (update[0] * work.updates, update[1] * work.updates) if work.updates else None
    assumptions = [rate, *filter(None, [work.assumption])]
    assumptions += ["the ranks never wait for the network"] if hardware.ranks > 1 else []
    assumptions.append("loading, evaluating, saving and any offloading come on top")
    return TimeEstimate(work.updates, whole, update, assumptions)


def _average_update_tokens(
    settings: Settings, examples: _DataSample | None, lengths: DataLengths, ranks: int, *, shares: bool
) -> UpdateTokens:
    size = settings.batch.update_size(ranks)
    fixed = settings.optimizer.max_steps if settings.optimizer.max_steps > 0 else None
    if examples is None:
        full = "every example fills --max_length and is all supervised; a local --dataset tells more"
        tokens = size * lengths.row * (2 if lengths.pair else 1)
        return UpdateTokens(
            tokens, tokens, lengths.row, fixed, full, _extra_forward_passes(settings, epochs=1)
        )
    store, scale = examples
    groups = int((~store.continues).sum())
    rows = scale * (store.lengths.sum() / lengths.row if settings.data.packing else groups)
    per_epoch = math.ceil(rows / size)
    share = scale / per_epoch  # Of the store, in one update.
    saved = max(0, share * len(store) - ranks) * lengths.prefix if shares else 0
    if store.has_pairs and shares:
        prompts = (store.lengths - store.supervised)[::2] - lengths.prefix
        saved += share * max(0, prompts.sum())
    updates = Intervals.of(settings, per_epoch, has_eval=False).total_steps
    return UpdateTokens(
        extra_forward_passes=_extra_forward_passes(settings, updates / per_epoch),
        tokens=float(max(share * store.lengths.sum() - saved, store.lengths.mean())),
        supervised=float(share * store.supervised.sum()),
        length=float(store.lengths.mean()),
        updates=updates,
        image_tokens=share * _vision_encoder_tokens(store, settings, updates / per_epoch),
        assumption=None if scale == 1 else f"the first {_SAMPLED_ROWS} rows of each source are typical",
    )


def _vision_encoder_tokens(store: TokenizedDataset, settings: Settings, epochs: float) -> float:
    """Count the image tokens that are encoded in one epoch. A frozen encoder's outputs are cached."""
    tokens = sum(image.tokens for image in store.image_store.values())
    return tokens if settings.adapter.train_vision else tokens / max(1, epochs)


def _extra_forward_passes(settings: Settings, epochs: float) -> float:
    has_baseline = "kto" in settings.objective.losses
    return settings.objective.needs_reference * (1 + has_baseline) / max(1, epochs) + has_baseline


def _find_hardware(asked: HardwareSettings) -> tuple[Hardware, str]:
    """Return the hardware asked for, and the dtype that `--dtype auto` gives there."""
    host = asked.memory_in_bytes("host_memory")
    if memory := asked.memory_in_bytes("gpu_memory"):
        return Hardware.of_gpus(asked.gpus or 1, memory, host), "bfloat16"
    host = host or host_memory()
    device = Device(torch.device("cpu"), 0, 1) if asked.cpu_ranks else claim_device(0, 1)
    if device.is_cpu and asked.gpus:
        raise InputError("This machine has no GPU to take the size from.", "Add --gpu_memory, such as 24GiB.")
    if device.is_cpu:
        ranks = asked.cpu_ranks or 1
        return Hardware(ranks, ranks, True, host // ranks, host), device.fastest_dtype
    if asked.gpus:
        return Hardware.of_gpus(asked.gpus, device.memory, host), device.fastest_dtype
    return Hardware(device.count, device.count, False, device.memory, host), device.fastest_dtype


def _find_lengths(
    settings: Settings, source: ModelSource, inherited: PromptDefaults
) -> tuple[DataLengths, _DataSample | None]:
    if not (length := settings.data.max_length):
        data = _tokenize_dataset(settings.data, source, settings.objective.objective, inherited)
        pack_to = data.max_length if settings.data.packing else None
        return DataLengths.of([data.train, data.eval], pack_to), _DataSample(data.train, 1)
    check_max_length(length, source.context_length)
    try:
        sample = _sample_dataset(settings.data, source, settings.objective.objective, inherited)
    except InputError as error:
        if settings.data.dataset != DATASET_PLACEHOLDER:
            logger.info(f"This plan takes it that the examples share no prefix. {error.cause}")
        return DataLengths(length, length), None
    return dataclasses.replace(
        DataLengths.of([sample.store]), longest=length, row=length, supervised=None
    ), sample


def _sample_dataset(
    settings: DataSettings, source: ModelSource, objective: str, inherited: PromptDefaults
) -> _DataSample:
    """Tokenise the first rows of each source. Nothing is downloaded, and nothing stays in the cache."""
    specs = parse_dataset_specs(settings.dataset, "dataset")
    sources: list[str | dict[str, object]] = []
    for spec in specs:
        if not is_local_source(spec):
            raise InputError(f"{spec.path} isn't on this machine.", "Leave out --max_length to read it.")
        own = {**spec.place, **spec.flags}
        sources.append(own | {"limit": min(_SAMPLED_ROWS, spec.limit or _SAMPLED_ROWS)})
    with tempfile.TemporaryDirectory() as cache:
        few = dataclasses.replace(
            settings, dataset=sources, eval_dataset=None, eval_fraction=0.0, cache_dir=cache
        )
        data = _tokenize_dataset(few, source, objective, inherited)
    rows = 0.0
    for spec, plan in zip(specs, data.sources, strict=True):
        rows += spec.weight * sum(1 for _ in dataclasses.replace(plan.source, spec=spec).rows(plan.options))
    return _DataSample(data.train, rows * (1 - (settings.eval_fraction or 0)) / data.summary["rows"])


def _tokenize_dataset(
    settings: DataSettings, source: ModelSource, objective: str, inherited: PromptDefaults
) -> PreparedData:
    return prepare_data(
        settings,
        source.tokenizer,
        context_length=source.context_length,
        vocab_size=source.vocab_size,
        start_date=datetime.date.today(),
        show_progress=shows_progress_bars(),
        objective=objective,
        inherited=inherited,
        for_training=False,
        processor=load_image_processor(source, source.tokenizer, settings.max_image_pixels),
    )


def plan_as_json(report: PlanReport) -> dict[str, object]:
    hardware, fit, best, least, change, longest, _context, disk, duration = report
    cost, choices = fit.plan.estimate, fit.plan.choices
    return {
        "fits": fit.fits,
        "strategy": fit.plan.setup.strategy,
        "world_size": hardware.ranks,
        "memory_bytes": hardware.memory,
        "micro_batch_tokens": fit.plan.micro_batch_tokens,
        "recomputed_blocks": choices.checkpointed_blocks,
        "sequence_parallel": fit.plan.setup.sequence_parallel,
        "offload_activations": fit.plan.setup.offloads_activations,
        "tile_tokens": fit.plan.setup.tile_tokens,
        "longest_example": longest and longest.tokens,
        "per_rank_bytes": cost.parts | {"total": cost.total},
        "host_bytes": fit.host_bytes,
        "disk_bytes": disk | {"total": sum(disk.values())},
        "command": best and training_command(best.settings, hardware),
        "would_fit": least and vars(least),
        "cheapest_change": change and vars(change),
        "time": vars(duration),
    }


def plan_as_text(report: PlanReport) -> str:
    hardware, fit, best, least, change, longest, context, disk, duration = report
    cost, kind = fit.plan.estimate, "CPU rank" if hardware.on_cpu else "GPU"
    rows = {name.replace("_", " "): size for name, size in cost.parts.items() if size} | {"total": cost.total}
    host = f" of {format_bytes(hardware.host_memory)}" if hardware.host_memory else ""
    lines = [
        f"{hardware.ranks} {kind}(s) of {format_bytes(hardware.memory)}: {_describe_fit(fit)}.",
        f"Estimated for each rank, at its peak, which comes with {cost.moment}:",
        *(f"  {name:<16}{format_bytes(size):>12}" for name, size in rows.items()),
        f"Host memory for each node: {format_bytes(fit.host_bytes)}{host}",
        "Disk: "
        + ", ".join(f"{name.replace('_', ' ')} {format_bytes(size)}" for name, size in disk.items() if size),
        *_time_lines(duration),
        "",
    ]
    if fit.fits:
        lines.append("It fits.")
    elif fit.plan.fits:
        lines.append("It doesn't fit in the host's memory.")
    else:
        usable = format_bytes(USABLE_MEMORY_FRACTION * hardware.memory)
        lines.append(
            f"It doesn't fit: a run may count on {usable}, {USABLE_MEMORY_FRACTION:.0%} of a rank's memory."
        )
    if longest:
        line = (
            f"With the weights on the {kind}s and memory-efficient settings,"
            f" an example may have {longest.tokens:,} tokens"
        )
        if not hardware.on_cpu:
            line += f", given {format_bytes(longest.host_bytes)} of host memory on each node"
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
            f"The fastest settings that fit ({_describe_fit(best)}; {format_bytes(best.plan.estimate.total)}):"
        )
        lines.append(f"  {training_command(best.settings, hardware)}")
    return "\n".join(lines)


def _time_lines(duration: TimeEstimate) -> list[str]:
    def format_range(least: float, most: float) -> str:
        unit, size = next(
            it for it in (("days", 86400), ("hours", 3600), ("minutes", 60), ("s", 0)) if most >= 2 * it[1]
        )
        return f"{_two_digits(least / (size or 1))} to {_two_digits(most / (size or 1))} {unit}"

    whole = (
        f"{format_range(*duration.seconds)} for {duration.updates:,} updates, at " if duration.seconds else ""
    )
    return [
        f"Time: {whole}{format_range(*duration.seconds_per_update)} an update. That assumes:",
        *(f"  {it}" for it in duration.assumptions),
    ]


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"


def _describe_fit(fit: HardwareFit) -> str:
    return describe_memory_plan(fit.plan.setup, fit.plan.choices)
