"""Fills in a run's open settings: from the device, the model, a first adapter, or the run's first start."""

import dataclasses
import datetime
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qlora_dist.checkpoint.adapter import SavedAdapter, open_adapter
from qlora_dist.checkpoint.format import RunRecord
from qlora_dist.checkpoint.resume import RUN_LENGTH_FLAGS, ResumeState
from qlora_dist.config.flags import split_comma_list
from qlora_dist.config.model import PREQUANTIZED_FORMATS, AdapterSettings
from qlora_dist.config.settings import FLAG_FIELDS, Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.optimizer import OptimizerPlan, count_warmup
from qlora_dist.errors import InputError
from qlora_dist.models.quantize import PADDED_MODES, stored_bnb_quant_type
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.models.weight_files import checkpoint_quant_method, resolve_quantization
from qlora_dist.runtime.device import Device
from qlora_dist.training.intervals import BestMetricState, Intervals

logger = logging.getLogger(__name__)


def open_init_adapter(settings: Settings, own: Path | None = None) -> SavedAdapter | None:
    """That of --init_adapter or, once the run has saved its `own`, that one."""
    return open_adapter(own or Path(path)) if (path := settings.adapter.init_adapter) else None


def with_image_size_of(settings: Settings, first_adapter: SavedAdapter | None) -> Settings:
    """An adapter goes on seeing images at the size at which it learned them."""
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
    elif not settings.adapter.is_full_finetune:
        changes |= {"lora_alpha": settings.adapter.alpha, "lora_targets": settings.adapter.target_names}
    with ranks.local_main_first():
        source = open_model(settings.model)
        stored = stored_bnb_quant_type(source.config, settings.model)
    if stored:
        logger.info(f"The checkpoint is {stored} already, and is used as it is.")
        changes["quantization"] = stored
    elif (held := resolve_quantization(source.config, settings)) in PREQUANTIZED_FORMATS:
        logger.info(f"The checkpoint is {held} already, and is used as it is.")
        changes["quantization"] = held
    elif shipped := checkpoint_quant_method(source.config, settings.model.base_model):
        kind = settings.model.quantization
        again = (
            "" if kind == "none" else f" and rounded again, to {kind}. --quantization none keeps its values"
        )
        logger.info(f"The checkpoint is stored as {shipped}. It is made dense while it loads{again}.")
    settings = with_image_size_of(settings.replace(**changes), first_adapter)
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
        *split_comma_list(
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


def asks_for_extension(settings: Settings, record: RunRecord | None) -> bool:
    now = settings.to_flat()
    return bool(
        settings.run.extend and record and any(now[name] != it for name, it in _length_of(record).items())
    )


def check_extension(
    settings: Settings, earlier: ResumeState, intervals: Intervals, optimizer: OptimizerPlan
) -> None:
    """Refuse one that would train nothing more, and say what becomes of the learning rate."""
    assert earlier.record
    planned = settings.replace(**_length_of(earlier.record))
    old = Intervals.of(planned, intervals.steps_per_epoch, has_eval=False)
    step = earlier.progress.step if earlier.progress else 0
    if intervals.total_steps < old.total_steps or intervals.total_steps <= step:
        raise InputError(
            f"--extend makes a run longer, but it was planned for {old.total_steps:,} updates, has taken {step:,},"
            f" and these settings give {intervals.total_steps:,}.",
            "Raise --num_epochs, or --max_steps if the run has that.",
        )
    if BestMetricState.read(earlier.checkpoint).has_run_out(settings.evaluation):
        raise InputError(
            f"The run stopped early, after {step:,} updates, and would stop there again.",
            "Raise --early_stopping_patience too, or remove it.",
        )
    former = dataclasses.replace(
        optimizer, warmup_steps=count_warmup(planned.optimizer, old), total_steps=old.total_steps
    )
    taken = _learning_rates(former, step)
    *as_if_planned, upcoming = _learning_rates(optimizer, step + 1)
    schedule = "The schedule is unchanged so far, so this gives the run that was planned that long."
    if taken != as_if_planned:
        schedule = (
            f"From here the learning rate is that of a {settings.optimizer.lr_scheduler_type} schedule of"
            f" {intervals.total_steps:,} updates: it goes from {taken[-1]:.3g} to {upcoming:.3g}. The earlier updates"
            " had other rates, so this is not the run that was planned that long."
        )
    logger.info(
        f"Extending the run from update {step:,} to {intervals.total_steps:,}, with its optimizer's state"
        f" and its order of the data. {schedule}"
    )


def _length_of(record: RunRecord) -> dict[str, object]:
    return {name: record.settings.get(name, FLAG_FIELDS[name].default) for name in RUN_LENGTH_FLAGS}


def _learning_rates(plan: OptimizerPlan, updates: int) -> list[float]:
    stand_in = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=plan.settings.learning_rate)
    scheduler = plan.make_scheduler(stand_in, 0)
    stand_in.step()  # Or the scheduler warns.
    rates = []
    for _ in range(updates):
        rates.append(float(scheduler.get_last_lr()[0]))
        scheduler.step()
    return rates
