"""The run that `sft` would make of these settings on given hardware, with no memory behind its tensors."""

import dataclasses
import datetime
import functools
import logging
import tempfile

import torch

from qlora_dist.config.commands.hardware import NO_DATASET, HardwareSettings
from qlora_dist.config.data import DataSettings, parse_sources
from qlora_dist.config.settings import Settings
from qlora_dist.config.strategies import TRAITS
from qlora_dist.data.prepare import PreparedData, prepare_data, refuse_beyond_context
from qlora_dist.data.read.sources import is_local
from qlora_dist.errors import InputError
from qlora_dist.model.quantization.quantize import stored_quantization
from qlora_dist.model.source import ModelSource, open_model
from qlora_dist.ops.kernels import Kernel
from qlora_dist.planning.advice import Forecast, Hardware, advise
from qlora_dist.planning.choose import Lengths
from qlora_dist.planning.sizes import ModelSizes, measure
from qlora_dist.runtime.device import Device, claim_device
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.runtime.memory import host_memory
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.design import ModelDesigner
from qlora_dist.training.defaults import open_first_adapter
from qlora_dist.training.tokens import settle_tokenizer

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 64


def forecast_run(settings: Settings, asked: HardwareSettings) -> Forecast:
    """Judge the settings on the hardware asked for, and look for better ones."""
    hardware, fastest_dtype = _find_hardware(asked)
    typed = settings.replace(dtype=fastest_dtype) if settings.model.dtype == "auto" else settings
    source = open_model(typed.model)
    is_prequantized = bool(stored_quantization(source.config, settings.model))
    first_adapter = open_first_adapter(settings)
    settle_tokenizer(source, settings, first_adapter)
    lengths = _find_lengths(settings, source)
    # The cards that lack this kernel are those that lack bfloat16.
    has_varlen = not hardware.on_cpu and typed.model.dtype == fastest_dtype == "bfloat16"

    @functools.cache
    def measure_with(targets: str, hides_adapters: bool) -> ModelSizes:
        adapter = dataclasses.replace(settings.adapter, lora_targets=targets)
        traits = TRAITS["fsdp1" if hides_adapters else "single"]
        blueprint = ModelDesigner(source, Ranks.alone(), first_adapter, adapter, traits).draw(loadable=False)
        if has_varlen and Kernel.PACKING in blueprint.kernels:
            blueprint = dataclasses.replace(blueprint, kernels=blueprint.kernels | {Kernel.VARLEN_ATTENTION})
        return measure(blueprint, on_cpu=hardware.on_cpu)

    def measure_model(tried: Settings) -> ModelSizes:
        traits = TRAITS[tried.parallel.strategy_on(hardware.ranks)]
        return measure_with(",".join(tried.adapter.target_names), traits.hides_adapters)

    return advise(measure_model, settings, hardware, lengths, is_prequantized=is_prequantized)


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


def _find_lengths(settings: Settings, source: ModelSource) -> Lengths:
    if not (length := settings.data.max_length):
        data = _tokenise(settings.data, source)
        return Lengths.of([data.train, data.eval], data.max_length if settings.data.packing else None)
    refuse_beyond_context(length, source.context_length)
    try:
        return dataclasses.replace(
            _sample(settings.data, source), longest=length, row=length, supervised=None
        )
    except InputError as error:
        if settings.data.dataset != NO_DATASET:
            logger.info(f"This plan takes it that the examples share no prefix. {error.cause}")
        return Lengths(length, length)


def _sample(settings: DataSettings, source: ModelSource) -> Lengths:
    """Of the first rows of each source. Nothing is downloaded, and nothing stays in the cache."""
    sources: list[str | dict[str, object]] = []
    for spec in parse_sources(settings.dataset, "dataset"):
        if not is_local(spec):
            raise InputError(f"{spec.path} isn't on this machine.", "Leave out --max_length to read it.")
        own = {"path": spec.path, "name": spec.name, "split": spec.split, **spec.flags}
        sources.append(own | {"limit": min(_SAMPLED_ROWS, spec.limit or _SAMPLED_ROWS)})
    with tempfile.TemporaryDirectory() as cache:
        few = dataclasses.replace(
            settings, dataset=sources, eval_dataset=None, eval_fraction=0.0, cache_dir=cache
        )
        return Lengths.of([_tokenise(few, source).train])


def _tokenise(settings: DataSettings, source: ModelSource) -> PreparedData:
    return prepare_data(
        settings,
        source.tokenizer,
        context_length=source.context_length,
        vocab_size=source.vocab_size,
        start_date=datetime.date.today(),
        show_progress=shows_bars(),
        for_training=False,
    )
