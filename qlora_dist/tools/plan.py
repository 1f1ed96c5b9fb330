"""The run that `sft` would make of these settings on given hardware, with no memory behind its tensors."""

import dataclasses
import datetime
import functools
import logging
import math
import tempfile
import timeit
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
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.plan import ModelPlanner
from qlora_dist.errors import InputError
from qlora_dist.kernels.layers import matmul
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.advice import Hardware, PlanReport, build_plan_report
from qlora_dist.memory.planner import DataLengths
from qlora_dist.memory.sizes import ModelSizes, measure_model_sizes
from qlora_dist.memory.step_time import FlopsRange, UpdateTokens, estimate_training_time
from qlora_dist.models.quantize import stored_bnb_quant_type
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.models.weight_files import resolve_quantization
from qlora_dist.runtime.device import Device, claim_device
from qlora_dist.runtime.host_memory import host_memory
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.training.defaults import open_init_adapter
from qlora_dist.training.intervals import Intervals
from qlora_dist.training.tokenizer import inherited_framing, prepare_tokenizer
from qlora_dist.vision.processor import load_image_processor

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 64


class _DataSample(NamedTuple):
    store: TokenizedDataset
    scale: float
    """How many times as many the run has."""


def plan_run(settings: Settings, asked: HardwareSettings) -> PlanReport:
    """Judge the settings on the hardware asked for, and look for better ones."""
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
            "This plan leaves the vision tower out. Give a local --dataset, which tells its images' sizes."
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
        meta_model = model_planner.draw(loadable=False)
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

    forecast = build_plan_report(measure_model, settings, hardware, lengths, is_prequantized=is_prequantized)
    verdict = forecast.asked if forecast.asked.fits or not forecast.best else forecast.best
    sizes = measure_model(verdict.settings)
    if hardware.on_cpu:
        rate = FlopsRange.of_cpu(_measure_cpu_flops(getattr(torch, typed.model.dtype)) / hardware.ranks)
    else:
        rate = FlopsRange.of_gpu(hardware.memory, asked.gpu_tflops)
    work = _average_update_tokens(settings, examples, lengths, hardware.ranks, shares=sizes.shares_prefixes)
    return forecast._replace(
        duration=estimate_training_time(sizes, verdict.plan.choices, work, rate, hardware.ranks),
        context_length=source.context_length,
    )


def _measure_cpu_flops(dtype: torch.dtype) -> float:
    """Operations a second in a large product, on all the threads that this process has."""
    size = 1024 if dtype == torch.float32 else 512  # An emulated type is very slow.
    left, right = torch.ones(2, size, size, dtype=dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: matmul(left, right.T), number=1, repeat=5))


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
    """In one epoch. A frozen tower sees each image once in all, if its outputs find room."""
    tokens = sum(image.tokens for image in store.image_store.values())
    return tokens if settings.adapter.train_vision else tokens / max(1, epochs)


def _extra_forward_passes(settings: Settings, epochs: float) -> float:
    has_baseline = "kto" in settings.objective.losses
    return settings.objective.needs_reference * (1 + has_baseline) / max(1, epochs) + has_baseline


def _find_hardware(asked: HardwareSettings) -> tuple[Hardware, str]:
    """With the compute type that `--dtype auto` gives there."""
    host = asked.in_bytes("host_memory")
    if memory := asked.in_bytes("gpu_memory"):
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
    """The first rows of each source. Nothing is downloaded, and nothing stays in the cache."""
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
