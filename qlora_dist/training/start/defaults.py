"""Each open setting's value: from the device, the model, a first adapter, or the run's first start."""

import datetime
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qlora_dist.checkpoint.resume import ResumeState
from qlora_dist.checkpoint.saved_adapter import SavedAdapter, open_adapter
from qlora_dist.config.fields import as_names
from qlora_dist.config.model import OWN_FOUR_BITS, AdapterSettings
from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.model.quantization.quantize import stored_quantization
from qlora_dist.model.quantization.shipped import held_as, shipped_format
from qlora_dist.model.quantization.training import PADDED_MODES
from qlora_dist.model.source import ModelSource, open_model
from qlora_dist.runtime.device import Device
from qlora_dist.runtime.ranks import Ranks

logger = logging.getLogger(__name__)


def open_first_adapter(settings: Settings, own: Path | None = None) -> SavedAdapter | None:
    """That of --init_adapter or, once the run has saved its `own`, that one."""
    return open_adapter(own or Path(path)) if (path := settings.adapter.init_adapter) else None


def with_picture_size_of(settings: Settings, first_adapter: SavedAdapter | None) -> Settings:
    """An adapter goes on seeing pictures at the size at which it learned them."""
    record = first_adapter.record if first_adapter else None
    if settings.data.max_image_pixels or not (pixels := record and record.settings.get("max_image_pixels")):
        return settings
    logger.info(f"--max_image_pixels is {pixels}, as for --init_adapter.")
    return settings.replace(max_image_pixels=pixels)


def fill_in_settings(
    settings: Settings, earlier: ResumeState, first_adapter: SavedAdapter | None, ranks: Ranks
) -> tuple[Settings, ModelSource]:
    """Give each open setting its value. Those that depend on the hardware keep the one from the first start."""
    first = earlier.record.settings if earlier.record else {}
    batch, dtype = settings.batch, str(settings.model.dtype)
    if dtype == "auto":
        dtype = first.get("dtype") or ranks.broadcast(ranks.device.fastest_dtype)
    if dtype == "bfloat16" and not ranks.device.has_native_bfloat16:
        _warn_of_emulated_bfloat16(ranks.device)
    changes: dict[str, Any] = {
        "dtype": dtype,
        "global_batch_size": _update_size(settings, first, ranks.world_size),
        "gradient_accumulation_steps": None,
        "warmup_steps": settings.optimizer.warmup,
    }
    if batch.gradient_accumulation_steps and first:
        logger.info(f"The global batch size stays {changes['global_batch_size']}, as at the first start.")
    if first_adapter:
        theirs = _lora_settings_of(first_adapter, settings.adapter)
        # peft may have saved the run's own adapter with other names for the same layers.
        is_own = first and first_adapter.record == earlier.record
        changes |= {name: first[name] for name in theirs} if is_own else theirs
    elif not settings.adapter.trains_every_weight:
        changes |= {"lora_alpha": settings.adapter.alpha, "lora_targets": settings.adapter.target_names}
    with ranks.node_leader_first():
        source = open_model(settings.model)
        stored = stored_quantization(source.config, settings.model)
    if stored:
        logger.info(f"The checkpoint is {stored} already, and is used as it is.")
        changes["quantization"] = stored
    elif (held := held_as(source.config, settings)) in OWN_FOUR_BITS:
        logger.info(f"The checkpoint is {held} already, and is used as it is.")
        changes["quantization"] = held
    elif shipped := shipped_format(source.config, settings.model.base_model):
        kind = settings.model.quantization
        again = (
            "" if kind == "none" else f" and rounded again, to {kind}. --quantization none keeps its values"
        )
        logger.info(f"The checkpoint is stored as {shipped}. It is made dense while it loads{again}.")
    settings = with_picture_size_of(settings.replace(**changes), first_adapter)
    if settings.model.quantization == "fp4" and not ranks.device.has_fp4:
        raise InputError(
            f"bitsandbytes has no fp4 on {ranks.device.type}.",
            "Use --quantization nf4, which rounds the base differently.",
        )
    if settings.model.compile and not ranks.device.has_inductor:
        raise InputError(
            f"torch's compiler makes no code for {ranks.device.type}.",
            "Remove --compile: it changes only the speed.",
        )
    if settings.model.quantized_training in PADDED_MODES and any(ranks.gather(ranks.device.is_before_ampere)):
        raise InputError(
            f"--quantized_training {settings.model.quantized_training} needs Ampere GPUs or later:"
            " Triton compiles no int8 matrix product for older ones, such as a T4.",
            "Remove --quantized_training, or use newer GPUs.",
        )
    return settings, open_model(settings.model)


def _warn_of_emulated_bfloat16(device: Device) -> None:
    message = f"This device has no native bfloat16: {device.fastest_dtype} is many times faster."
    if device.is_before_ampere:
        message += (
            " No fused attention kernel takes bfloat16 here, so attention's memory grows with the square of"
            " an example's length. The memory plan doesn't count that, and long examples may not fit."
        )
    logger.warning(message)


def _lora_settings_of(adapter: SavedAdapter, given: AdapterSettings) -> dict[str, Any]:
    config = adapter.config
    targets = [
        *as_names(
            sorted(config.target_modules) if isinstance(config.target_modules, set) else config.target_modules
        ),
        *(config.target_parameters or []),
    ]
    theirs = {
        "lora_r": config.r,
        "lora_alpha": float(config.lora_alpha),
        "lora_dropout": config.lora_dropout,
        "lora_targets": sorted(targets),
        "use_rslora": config.use_rslora,
        "use_dora": config.use_dora,
        "lora_modules_to_save": sorted(config.modules_to_save or []),
    }
    ours = vars(given) | {
        "lora_targets": given.target_names,
        "lora_modules_to_save": given.saved_module_names,
    }
    for name, value in theirs.items():
        if getattr(given, name) != getattr(AdapterSettings, name) and ours[name] != value:
            raise InputError(
                f"--{name} is {getattr(given, name)}, and {adapter.folder} has {value}.",
                f"Remove --{name}: the run takes its LoRA settings from --init_adapter.",
            )
    logger.info(
        f"Starting from {adapter.folder}, with its settings: r {config.r}, alpha {config.lora_alpha}."
    )
    return theirs


def _update_size(settings: Settings, first: Mapping[str, int], world_size: int) -> int:
    batch = settings.batch
    if first and batch.per_device_batch_size:
        return batch.global_batch_size or first["global_batch_size"]
    return batch.global_batch_size if first and batch.global_batch_size else batch.update_size(world_size)


def start_date(earlier: ResumeState, ranks: Ranks) -> datetime.date:
    if earlier.record:
        return datetime.date.fromisoformat(earlier.record.start_date)
    return ranks.broadcast(datetime.date.today())
