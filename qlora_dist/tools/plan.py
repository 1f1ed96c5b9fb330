"""`plan`: the memory, disk and time that a run would take on given hardware, with no weight loaded."""

import dataclasses
import datetime
import functools
import logging
import math
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch

from qlora_dist.config.commands import DATASET_PLACEHOLDER, HardwareSettings
from qlora_dist.config.data import DataSettings, parse_dataset_specs
from qlora_dist.config.model import STRATEGY_TRAITS
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.prepare import PreparedData, check_max_length, prepare_data
from qlora_dist.data.read.sources import is_local_source
from qlora_dist.data.render.prompt_format import PromptDefaults, PromptFormat
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_init_adapter
from qlora_dist.engine.teacher import TeacherPlan, has_same_files
from qlora_dist.engine.tokenizer import inherited_framing, prepare_tokenizer, read_retained_set
from qlora_dist.errors import InputError
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.advice import (
    HardwareAdvisor,
    HardwareFit,
    MaxExampleLength,
    MinimumRequirements,
    SettingsChange,
    disk_bytes,
    effect_of_max_length,
    training_command,
    weight_file_bytes,
)
from qlora_dist.memory.options import describe_memory_plan
from qlora_dist.memory.planner import USABLE_MEMORY_FRACTION, DataLengths, Hardware, MemoryPlan
from qlora_dist.memory.sizes import ModelSizes, UpdateTokens, measure_model_sizes
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.quantize import stored_bnb_quant_type
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.models.weight_files import resolve_quantization
from qlora_dist.rl.distillation import find_teacher, with_teacher
from qlora_dist.rl.retention import initial_model, plan_reference, with_reference
from qlora_dist.rl.reward_model import longest_scored_text, open_reward_model
from qlora_dist.rl.teacher_prompts import TeacherPrompts, require_same_tokens
from qlora_dist.rl.tools import rollout_options
from qlora_dist.runtime.device import Device, claim_device
from qlora_dist.runtime.host_memory import format_bytes, host_memory
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.tools.plan_time import (
    SAMPLED_ROWS,
    DataSample,
    TimeEstimate,
    average_update_tokens,
    estimate_time,
    flop_rate,
)
from qlora_dist.training.retain import retained_batch_size
from qlora_dist.vision.processor import load_image_processor

logger = logging.getLogger(__name__)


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


def plan_run(settings: Settings, asked: HardwareSettings) -> PlanReport:
    """Evaluate the settings on the hardware asked for, and look for better ones."""
    hardware, fastest_dtype = _find_hardware(asked)
    teacher = find_teacher(settings) if settings.objective.has_teacher else None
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
    if teacher and all(it.file("tokenizer_config.json") for it in (source, teacher.source)):
        require_same_tokens(source.tokenizer, teacher.tokenizer(), settings.distill.teacher)
    lengths, examples = _find_lengths(settings, source, inherited_framing(source, first_adapter), teacher)
    if examples is None and (settings.adapter.train_vision or settings.data.max_image_pixels):
        logger.warning(
            "This plan leaves the vision encoder out. Give a local --dataset, which tells its images' sizes."
        )
    if settings.objective.traits.has_pairs and settings.data.max_length:
        lengths = dataclasses.replace(lengths, pair=(2 * lengths.longest, 2 * lengths.longest))
    rewarding = [
        open_reward_model(str(it.origin), typed, Ranks.alone())
        for it in settings.grpo.reward_specs
        if it.is_model
    ]
    lengths = lengths.with_reward_models(
        it.memory_bytes(longest_scored_text(it, lengths.longest), on_cpu=hardware.on_cpu) for it in rewarding
    )
    # The GPUs that lack this kernel are those that lack bfloat16.
    has_varlen = not hardware.on_cpu and typed.model.dtype == fastest_dtype == "bfloat16"

    def as_on_devices(meta_model: MetaModel) -> MetaModel:
        if has_varlen and Kernel.PACKING in meta_model.kernels:
            return dataclasses.replace(meta_model, kernels=meta_model.kernels | {Kernel.VARLEN_ATTENTION})
        return meta_model

    @functools.cache
    def build(targets: str, hides_adapters: bool) -> tuple[ModelPlanner, MetaModel, ModelSizes]:
        adapter = dataclasses.replace(settings.adapter, lora_targets=targets)
        traits = STRATEGY_TRAITS["fsdp1" if hides_adapters else "single"]
        model_planner = ModelPlanner(source, Ranks.alone(), first_adapter, adapter, traits)
        meta_model = model_planner.build(loadable=False)
        if examples:
            meta_model = model_planner.with_images(meta_model, examples.store.image_store, loadable=False)
        return (
            model_planner,
            meta_model,
            measure_model_sizes(as_on_devices(meta_model), on_cpu=hardware.on_cpu),
        )

    def build_for(tried: Settings) -> tuple[ModelPlanner, MetaModel, ModelSizes]:
        traits = STRATEGY_TRAITS[tried.parallel.resolve_strategy(hardware.ranks)]
        return build(",".join(tried.adapter.target_names), traits.hides_adapters)

    def measure_model(tried: Settings) -> ModelSizes:
        return build_for(tried)[2].under(tried.model.base_matmul)

    context, teacher_bytes = source.context_length, 0
    if teacher:
        quantization = settings.distill.teacher_quantization or teacher.quantization
        held = TeacherPlan.of(teacher, quantization, *build_for(settings)[:2], loadable=False)
        held.meta_model = as_on_devices(held.meta_model)
        extra_tokens = examples.teacher_extra_tokens if examples else 0
        lengths = with_teacher(lengths, settings, held, extra_tokens, on_cpu=hardware.on_cpu)
        context = min(filter(None, (context, teacher.source.context_length)), default=None)
        teacher_bytes = _teacher_file_bytes(teacher.source, source, lengths)

    own_lengths, retained = lengths, None
    if settings.retain.retain_dataset:
        lengths, retained = _plan_retained_set(
            settings, lengths, *build_for(settings)[:2], hardware, as_on_devices
        )

    advisor = HardwareAdvisor(measure_model, settings, hardware, lengths)
    requested, best = advisor.fit_settings(settings), advisor.fastest_fit()
    least = advisor.minimum_requirements() if best is None or best.plan.setup.offload else None
    timed = requested if requested.fits or not best else best
    sizes = measure_model(timed.settings)
    work = average_update_tokens(
        settings, examples, own_lengths, hardware.ranks, shares=sizes.shares_prefixes
    )
    rate = flop_rate(hardware, typed.model.dtype, asked.gpu_tflops)
    return PlanReport(
        hardware=hardware,
        requested=requested,
        best=best,
        least=least,
        change=advisor.cheapest_change(least.max_length) if least else None,
        longest_example=advisor.longest_example,
        context_length=context,
        disk=disk_bytes(
            measure_model(settings),
            settings,
            requested.plan.setup,
            is_prequantized=is_prequantized,
            teacher_bytes=teacher_bytes,
        ),
        time=estimate_time(settings, sizes, timed.plan, work, hardware, rate, asked.link_gb_per_s, retained),
    )


def _plan_retained_set(
    settings: Settings,
    lengths: DataLengths,
    planner: ModelPlanner,
    meta_model: MetaModel,
    hardware: Hardware,
    as_on_devices: Callable[[MetaModel], MetaModel],
) -> tuple[DataLengths, UpdateTokens | None]:
    """The `lengths` with it, and the retained tokens of an update. Given --max_length, its rows aren't read."""
    source, wanted = planner.source, settings.retain
    assumption = None
    if settings.data.max_length:
        longest = supervised = min(
            wanted.retain_max_length, source.context_length or wanted.retain_max_length
        )
        count, row_tokens, answer_tokens = None, float(longest), float(longest)
        assumption = "every retained row fills --retain_max_length"
    else:
        run = PromptFormat.from_settings(settings.data, source.tokenizer, datetime.date.today())
        run = dataclasses.replace(run, inherited=inherited_framing(source, planner.saved))
        rows = read_retained_set(settings, source, run)
        longest, supervised = int(rows.lengths.max()), int(rows.answer_lengths.max())
        count, row_tokens = rows.count_rows(rows.trained), rows.mean_row_tokens
        answer_tokens = float(rows.answer_lengths[rows.trained].sum()) / count
        if rows.longest_written:
            assumption = (
                "the reference's answers to retained prompts have their full length, and take no time"
            )
    own_tokens = settings.batch.update_size(hardware.ranks) * (lengths.mean or lengths.row)
    size = retained_batch_size(wanted, own_tokens, row_tokens, count)
    reference = plan_reference(initial_model(source, planner.saved), planner, meta_model, loadable=False)
    reference.meta_model = as_on_devices(reference.meta_model)
    is_trained = bool(wanted.retain_weight)
    lengths = with_reference(
        lengths, reference, longest, supervised, on_cpu=hardware.on_cpu, is_trained=is_trained
    )
    work = UpdateTokens(size * row_tokens, size * answer_tokens, row_tokens, assumption=assumption)
    return lengths, work if is_trained else None


def _teacher_file_bytes(teacher: ModelSource, student: ModelSource, lengths: DataLengths) -> int:
    assert lengths.teacher
    if has_same_files(teacher, student):
        return 0
    is_prequantized = bool(stored_bnb_quant_type(teacher.config, teacher.settings))
    return weight_file_bytes(lengths.teacher.model, is_prequantized=is_prequantized)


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
    settings: Settings, source: ModelSource, inherited: PromptDefaults, teacher: InferenceModel | None
) -> tuple[DataLengths, DataSample | None]:
    """The lengths to plan for, and the examples that they come from, if any were read."""
    rollouts = rollout_options(settings, FunctionLoader({}))

    def tokenize(asked: DataSettings) -> tuple[PreparedData, DataSample]:
        data = prepare_data(
            asked,
            source.tokenizer,
            context_length=source.context_length,
            vocab_size=source.vocab_size,
            start_date=datetime.date.today(),
            show_progress=shows_progress_bars(),
            objective=settings.objective.objective,
            inherited=inherited,
            rollouts=rollouts,
            for_training=False,
            processor=load_image_processor(source, source.tokenizer, asked.max_image_pixels),
        )
        prompts = TeacherPrompts.prepare(teacher, asked, data) if teacher else None
        return data, DataSample(data.train, 1, prompts.extra_tokens(prompts.places) if prompts else 0)

    if length := settings.data.max_length:
        check_max_length(length, source.context_length)
        try:
            sample = _sample_dataset(settings.data, tokenize)
        except InputError as error:
            if settings.data.dataset != DATASET_PLACEHOLDER:
                logger.info(f"This plan takes it that the examples share no prefix. {error.cause}")
            return DataLengths.of_max_length(settings, length), None
        stores: list[TokenizedDataset] = []
        lengths = dataclasses.replace(
            DataLengths.of([sample.store]), longest=length, row=length, supervised=None
        )
    else:
        data, sample = tokenize(settings.data)
        stores, length = [it for it in (data.train, data.eval) if it is not None], data.max_length
        lengths = DataLengths.of(stores, length if settings.data.packing else None)
    if teacher:
        return lengths.with_answers(settings, length, stores), sample
    return lengths.with_completions(settings.grpo, length) if rollouts else lengths, sample


def _sample_dataset(
    settings: DataSettings, tokenize: Callable[[DataSettings], tuple[PreparedData, DataSample]]
) -> DataSample:
    """Tokenise the first rows of each source. Nothing is downloaded, and nothing stays in the cache."""
    specs = parse_dataset_specs(settings.dataset, "dataset")
    sources: list[str | dict[str, object]] = []
    for spec in specs:
        if not is_local_source(spec):
            raise InputError(f"{spec.path} isn't on this machine.", "Leave out --max_length to read it.")
        own = {**spec.place, **spec.flags}
        sources.append(own | {"limit": min(SAMPLED_ROWS, spec.limit or SAMPLED_ROWS)})
    with tempfile.TemporaryDirectory() as cache:
        # The first rows of a sorted file say nothing of its labels.
        choices = ((asked := settings.asked_choices) and asked.column) or "none"
        few = dataclasses.replace(
            settings, dataset=sources, eval_dataset=None, eval_fraction=0.0, cache_dir=cache, choices=choices
        )
        data, sample = tokenize(few)
    rows = 0.0
    for spec, plan in zip(specs, data.sources, strict=True):
        rows += spec.weight * sum(1 for _ in dataclasses.replace(plan.source, spec=spec).rows(plan.options))
    return sample._replace(scale=rows * (1 - (settings.eval_fraction or 0)) / data.summary["rows"])


def plan_as_json(report: PlanReport) -> dict[str, object]:
    hardware, fit, best, least, change, longest, _context, disk, duration = report
    cost, choices, sampling = fit.plan.peak, fit.plan.choices, fit.plan.sampling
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
        "peak": _peak_phase(fit.plan),
        "training_bytes": fit.plan.estimate.total,
        "sampling": sampling
        and {
            "bytes": sampling.estimate.total,
            "replica": sampling.replica,
            "sequences": sampling.work.sequences,
            "sequences_at_once": min(sampling.rows, sampling.work.sequences),
            "cached_tokens": sampling.cached_tokens,
        },
        "host_bytes": fit.host_bytes,
        "disk_bytes": disk | {"total": sum(disk.values())},
        "command": best and training_command(best.settings, hardware),
        "would_fit": least and vars(least),
        "cheapest_change": change and vars(change),
        "time": vars(duration),
    }


def plan_as_text(report: PlanReport) -> str:
    hardware, fit, best, least, change, longest, context, disk, duration = report
    cost, kind = fit.plan.peak, "CPU rank" if hardware.on_cpu else "GPU"
    rows = {name.replace("_", " "): size for name, size in cost.parts.items() if size} | {"total": cost.total}
    host = f" of {format_bytes(hardware.host_memory)}" if hardware.host_memory else ""
    lines = [
        f"{hardware.ranks} {kind}(s) of {format_bytes(hardware.memory)}: {_describe_fit(fit)}.",
        f"Estimated for each rank, at its peak, which comes with {cost.moment}:",
        *(f"  {name:<16}{format_bytes(size):>12}" for name, size in rows.items()),
        *_phase_lines(fit.plan),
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
        if (sampling := fit.plan.sampling) and not sampling.fits:
            lines.append(f"There is no room to sample even one sequence of {sampling.work.longest:,} tokens.")
    if longest:
        example = "a prompt and its completion" if fit.plan.sampling else "an example"
        line = (
            f"With the weights on the {kind}s and memory-efficient settings,"
            f" {example} may have {longest.tokens:,} tokens"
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
        ways += (
            [f"--max_length {least.max_length}, which {effect_of_max_length(fit.settings)}"]
            if least.max_length
            else []
        )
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
            f"The fastest settings that fit ({_describe_fit(best)}; {format_bytes(best.plan.peak.total)}):"
        )
        lines.append(f"  {training_command(best.settings, hardware)}")
    return "\n".join(lines)


def _peak_phase(plan: MemoryPlan) -> str:
    return "training" if plan.peak is plan.estimate else "sampling"


def _phase_lines(plan: MemoryPlan) -> list[str]:
    if not plan.sampling:
        return []
    training, sampling = (format_bytes(it.total) for it in (plan.estimate, plan.sampling.estimate))
    return [
        f"The peak is {_peak_phase(plan)}'s. Training takes {training}, and sampling {sampling},"
        f" with a KV cache of {plan.sampling.cached_tokens:,} tokens."
    ]


def _time_lines(duration: TimeEstimate) -> list[str]:
    def format_range(least: float, most: float) -> str:
        unit, size = next(
            it for it in (("days", 86400), ("hours", 3600), ("minutes", 60), ("s", 0)) if most >= 2 * it[1]
        )
        return f"{_two_digits(least / (size or 1))} to {_two_digits(most / (size or 1))} {unit}"

    whole = (
        f"{format_range(*duration.seconds)} for {duration.updates:,} updates, at " if duration.seconds else ""
    )
    sampling = duration.sampling_seconds_per_update
    part = f", of which {format_range(*sampling)} are sampling" if sampling else ""
    return [
        f"Time: {whole}{format_range(*duration.seconds_per_update)} an update{part}. That assumes:",
        *(f"  {it}" for it in duration.assumptions),
    ]


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"


def _describe_fit(fit: HardwareFit) -> str:
    sampling = f", {fit.plan.sampling.description}" if fit.plan.sampling else ""
    return describe_memory_plan(fit.plan.setup, fit.plan.choices) + sampling
