"""`qlora-dist plan`: whether a run fits given hardware, and with which settings."""

import datetime
import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qlora_dist.config.fields import flag
from qlora_dist.config.hardware import HardwareSettings
from qlora_dist.config.parser import parse_settings
from qlora_dist.config.settings import Settings
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime.logs import quiet_imports

if TYPE_CHECKING:
    from qlora_dist.model.source import ModelSource
    from qlora_dist.planning.advice import Hardware, Lengths
    from qlora_dist.planning.sizes import ModelSizes

logger = logging.getLogger(__name__)

# Stands in the printed command when the data isn't named.
_NO_DATASET = "YOUR_DATA"


@dataclass(frozen=True, kw_only=True)
class PlanFlags(HardwareSettings):
    """Plan"""

    json: bool = flag(False, "Print one JSON object.")


def main(argv: list[str]) -> int:
    description = "Estimate a run's memory and disk. Given --max_length, it needs only the model's config."
    parsed = parse_settings(
        argv, command="plan", description=description, extra=PlanFlags, defaults={"dataset": _NO_DATASET}
    )
    settings = parsed.settings
    if settings.data.max_length is None and settings.data.dataset == _NO_DATASET:
        raise InputError("The plan depends on the examples' length.", "Add --max_length, or --dataset.")

    with quiet_imports():
        from qlora_dist.model.quantize import stored_quantization
        from qlora_dist.model.source import open_model
        from qlora_dist.planning import advice, describe

    for note in parsed.notes:
        logger.info(note)
    hardware, fastest_dtype = _find_hardware(parsed.extra)
    source = open_model(settings.model)
    stored = stored_quantization(source.config, settings.model)
    lengths = _find_lengths(settings, source)
    dtype = fastest_dtype if settings.model.dtype == "auto" else settings.model.dtype
    sizes = _measure_model(settings.replace(dtype=dtype), hardware)

    verdict = advice.judge(sizes, settings, hardware, lengths)
    best = advice.fastest(sizes, settings, hardware, lengths)
    is_short = best is None or best.setup.offload
    least = advice.least_that_fits(sizes, settings, hardware, lengths) if is_short else None
    disk = advice.disk_bytes(sizes, settings, verdict.setup, is_prequantized=bool(stored))
    plan = (verdict, best, least, hardware, disk)
    print(json.dumps(describe.as_json(*plan)) if parsed.extra.json else describe.as_text(*plan))
    return ExitCode.FINISHED


def _find_hardware(asked: HardwareSettings) -> tuple["Hardware", str]:
    """With the compute type that `--dtype auto` gives there."""
    import torch

    from qlora_dist.planning.advice import Hardware
    from qlora_dist.runtime.device import Device, claim_device
    from qlora_dist.runtime.memory import host_memory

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


def _find_lengths(settings: Settings, source: "ModelSource") -> "Lengths":
    from qlora_dist.planning.advice import Lengths

    if length := settings.data.max_length:
        return Lengths(length, length)
    with quiet_imports():
        from qlora_dist.data.prepare import prepare_data

    data = prepare_data(
        settings.data,
        source.tokenizer,
        context_length=source.context_length,
        vocab_size=source.vocab_size,
        start_date=datetime.date.today(),
        show_progress=sys.stderr.isatty(),
    )
    longest = max(int(store.lengths.max()) for store in (data.train, data.eval) if store is not None)
    return Lengths(longest, data.max_length if settings.data.packing else longest)


def _measure_model(settings: Settings, hardware: "Hardware") -> "ModelSizes":
    """The model that `sft` would build, with no memory behind its tensors."""
    with quiet_imports():
        import torch

        from qlora_dist.checkpoint.saved_adapter import open_adapter
        from qlora_dist.model.adapters import lora_config, with_trained_tokens
        from qlora_dist.model.blueprint import draw_blueprint
        from qlora_dist.model.new_tokens import grown_config
        from qlora_dist.model.skeleton import build_skeleton
        from qlora_dist.model.source import open_model
        from qlora_dist.planning.sizes import measure
        from qlora_dist.step.probe import fast_step_obstacle

    source = open_model(settings.model)

    def make_lora_config(model: Any) -> Any:
        if settings.adapter.trains_every_weight:
            return None
        if settings.adapter.init_adapter:
            return open_adapter(Path(settings.adapter.init_adapter)).lora_config()
        return with_trained_tokens(lora_config(model, settings.adapter), model, source.named_token_ids)

    trusted, fast = settings.model.trust_remote_code, settings.model.fast_path
    config = grown_config(source.config, source.vocab_size)
    bare = build_skeleton(config, getattr(torch, settings.model.dtype), trusted)
    adapters = make_lora_config(bare)
    if fast and (obstacle := fast_step_obstacle(source.config, make_lora_config, trusted)):
        logger.warning(f"Planning for the plain path. The fast step doesn't fit this model: {obstacle}.")
        fast = False
    is_fsdp1 = settings.parallel.strategy_on(hardware.ranks) == "fsdp1"
    return measure(draw_blueprint(source, bare, adapters, fast=fast, loadable=False, one_type=is_fsdp1))
