"""The optimizer and its schedule. transformers' tables give them, and both are tried before any weights load."""

import logging
import math
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.trainer_pt_utils import get_parameter_names

from qlora_dist.config.settings import Settings
from qlora_dist.config.training import OptimizerSettings
from qlora_dist.errors import InputError
from qlora_dist.models.quantize import use_32bit_optimizer_state
from qlora_dist.runtime.device import Device
from qlora_dist.training.intervals import Intervals

logger = logging.getLogger(__name__)

# As in transformers' trainer.
_NEVER_DECAYED = [r"bias", r"layernorm", r"rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]


@dataclass(frozen=True)
class OptimizerPlan:
    optimizer_class: type[torch.optim.Optimizer]
    arguments: dict[str, Any]
    settings: OptimizerSettings
    warmup_steps: int
    total_steps: int

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Call it once the model is sharded."""
        decayed = set(get_parameter_names(model, [nn.LayerNorm], _NEVER_DECAYED))
        groups = defaultdict(list)
        for name, tensor in model.named_parameters():
            if tensor.requires_grad:
                # A fused step can't take sharded and whole tensors together.
                groups[name in decayed, hasattr(tensor, "device_mesh")].append(tensor)
        optimizer = self.optimizer_class(
            [
                {"params": tensors, "weight_decay": self.settings.weight_decay if decays else 0.0}
                for (decays, _), tensors in sorted(groups.items(), reverse=True)
            ],
            **self.arguments,
        )
        if self.arguments.get("optim_bits") == 8:
            use_32bit_optimizer_state([it for it in model.modules() if isinstance(it, nn.Embedding)])
        return optimizer

    def make_scheduler(self, optimizer: torch.optim.Optimizer, step: int) -> LRScheduler:
        """Set to the learning rate that follows `step` finished updates."""
        name = self.settings.lr_scheduler_type
        extra = self.settings.lr_scheduler_kwargs or {}
        if extra and name.startswith("constant"):
            raise TypeError("it takes no arguments")
        scheduler = get_scheduler(name, optimizer, self.warmup_steps, self.total_steps, extra)
        if step:
            # Each of our schedules is a function of the step alone.
            scheduler.last_epoch = step - 1
            with warnings.catch_warnings(action="ignore"):  # Of a step before the optimizer's first.
                scheduler.step()
        return scheduler


def plan_optimizer(
    settings: Settings, args: TrainingArguments, intervals: Intervals, device: Device
) -> OptimizerPlan:
    """Refuse what can't be made, and say what this device does differently."""
    wanted = settings.optimizer
    optimizer_class, arguments = _choose_class(settings, args, device)
    plan = OptimizerPlan(optimizer_class, arguments, wanted, args.warmup_steps, intervals.total_steps)
    try:
        optimizer = optimizer_class([nn.Parameter(torch.zeros(1))], **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{wanted.optim} can't be made: {error}", "Correct --optim_args.") from None
    try:
        plan.make_scheduler(optimizer, 0)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The {wanted.lr_scheduler_type} schedule can't be made: {error}",
            "Correct --lr_scheduler_kwargs.",
        ) from None
    return plan


def count_warmup(settings: OptimizerSettings, intervals: Intervals) -> int:
    """In updates. At least one comes after it: the first has a learning rate of 0, and may be the only one."""
    given = settings.warmup
    if given is None:
        given = math.ceil((settings.warmup_epochs or 0) * intervals.steps_per_epoch)
    updates = int(given) if given >= 1 else math.ceil(given * intervals.total_steps)
    if updates >= intervals.total_steps:
        logger.info(
            f"The run has {intervals.total_steps} update(s), so the warm-up is cut to {intervals.total_steps - 1}."
        )
    return min(updates, intervals.total_steps - 1)


def _choose_class(settings: Settings, args: TrainingArguments, device: Device) -> tuple[Any, dict[str, Any]]:
    wanted = settings.optimizer
    if wanted.is_from_bitsandbytes and not device.has_bitsandbytes_optimizers:
        raise InputError(
            f"bitsandbytes' {wanted.optim} doesn't run on {device.type}.",
            "Use --optim adamw_torch, whose 32-bit state gives another result than an 8-bit one.",
        )
    if wanted.optim.startswith("paged") and not device.has_paged_memory:
        logger.warning(
            f"There is no paged memory on {device.type}, so {wanted.optim} takes its steps unpaged."
        )
    optimizer_class, arguments = Trainer.get_optimizer_cls_and_kwargs(args)
    if arguments.get("fused") and not device.has_fused_optimizer:
        logger.info(f"There is no fused AdamW for {device.type}, so adamw_torch takes the same steps.")
        arguments["fused"] = False
    # An int8 weight supports only the few operations that torchao gave it.
    if settings.model.quantized_training == "int8_weights" and not wanted.is_from_torchao:
        if not wanted.optim.startswith("adamw_torch") or wanted.weight_decay:
            decay = " with weight decay" if wanted.weight_decay else ""
            raise InputError(
                f"int8_weights can't be stepped by {wanted.optim}{decay}.",
                "Use --optim adamw_torch_8bit, or adamw_torch with --weight_decay 0. Either changes the result.",
            )
        logger.info("No fused AdamW steps int8 weights, so the plain one does.")
        arguments |= {"fused": False, "foreach": False}
    return optimizer_class, arguments | wanted.optimizer_arguments
