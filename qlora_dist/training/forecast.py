"""The run that `sft` would make of these settings on given hardware, with no memory behind its tensors."""

import datetime

import torch

from qlora_dist.config.commands.hardware import HardwareSettings
from qlora_dist.config.settings import Settings
from qlora_dist.config.strategies import TRAITS
from qlora_dist.data.prepare import prepare_data
from qlora_dist.errors import InputError
from qlora_dist.model.quantization.quantize import stored_quantization
from qlora_dist.model.source import ModelSource, open_model
from qlora_dist.planning.advice import Forecast, Hardware, advise
from qlora_dist.planning.choose import Lengths
from qlora_dist.planning.sizes import measure
from qlora_dist.runtime.device import Device, claim_device
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.runtime.memory import host_memory
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.design import ModelDesigner
from qlora_dist.training.defaults import open_first_adapter
from qlora_dist.training.tokens import settle_tokenizer


def forecast_run(settings: Settings, asked: HardwareSettings) -> Forecast:
    hardware, fastest_dtype = _find_hardware(asked)
    typed = settings.replace(dtype=fastest_dtype) if settings.model.dtype == "auto" else settings
    source = open_model(typed.model)
    is_prequantized = bool(stored_quantization(source.config, settings.model))
    first_adapter = open_first_adapter(settings)
    settle_tokenizer(source, settings, first_adapter)
    lengths = _find_lengths(settings, source)
    strategy = settings.parallel.strategy_on(hardware.ranks)
    designer = ModelDesigner(source, Ranks.alone(), first_adapter, settings.adapter, TRAITS[strategy])
    sizes = measure(designer.draw(loadable=False))
    return advise(sizes, settings, hardware, lengths, is_prequantized=is_prequantized)


def _find_hardware(asked: HardwareSettings) -> tuple[Hardware, str]:
    """With the compute type that `--dtype auto` gives there."""
    host = asked.in_bytes("host_memory")
    if memory := asked.in_bytes("gpu_memory"):
        # A card without bfloat16 takes float16, which is as wide.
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
    if length := settings.data.max_length:
        return Lengths(length, length)
    data = prepare_data(
        settings.data,
        source.tokenizer,
        context_length=source.context_length,
        vocab_size=source.vocab_size,
        start_date=datetime.date.today(),
        show_progress=shows_bars(),
    )
    return Lengths.of([data.train, data.eval], data.max_length if settings.data.packing else None)
