"""The optimizer, from transformers' table and tried before any weights load, and the loss scale of float16."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import get_parameter_names
from transformers.training_args import OptimizerNames

from qlora_dist.config.settings import Settings
from qlora_dist.config.training import OptimizerSettings
from qlora_dist.errors import InputError
from qlora_dist.models.quantize import use_32bit_optimizer_state
from qlora_dist.runtime.device import Device

logger = logging.getLogger(__name__)

# As in transformers' trainer.
_NEVER_DECAYED = [r"bias", r"layernorm", r"rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]

_INITIAL_LOSS_SCALE = 2.0**16
_LOSS_SCALE_GROWTH_INTERVAL = 1000


class PassiveTrainingArguments(TrainingArguments):
    """Arguments that are only a record. transformers' own also set up accelerate from the launcher's variables."""

    def __post_init__(self) -> None:
        pass

    @classmethod
    def from_settings(cls, settings: OptimizerSettings, **others: object) -> Self:
        shared = (
            "learning_rate",
            "weight_decay",
            "adam_beta1",
            "adam_beta2",
            "adam_epsilon",
            "max_grad_norm",
            "seed",
        )
        return cls(
            **{name: getattr(settings, name) for name in shared},
            optim=OptimizerNames(settings.optim),
            **others,
        )


@dataclass(frozen=True)
class OptimizerPlan:
    """An optimizer's class with its arguments."""

    optimizer_class: type[torch.optim.Optimizer]
    arguments: dict[str, Any]
    weight_decay: float

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Builds the optimizer of a model that is sharded already."""
        decayed = set(get_parameter_names(model, [nn.LayerNorm], _NEVER_DECAYED))
        groups = defaultdict(list)
        for name, tensor in model.named_parameters():
            if tensor.requires_grad:
                # A fused step can't take sharded and whole tensors together.
                groups[name in decayed, hasattr(tensor, "device_mesh")].append(tensor)
        optimizer = self.optimizer_class(
            [
                {"params": tensors, "weight_decay": self.weight_decay if decays else 0.0}
                for (decays, _), tensors in sorted(groups.items(), reverse=True)
            ],
            **self.arguments,
        )
        if self.arguments.get("optim_bits") == 8:
            use_32bit_optimizer_state([it for it in model.modules() if isinstance(it, nn.Embedding)])
        return optimizer


def plan_optimizer(settings: Settings, device: Device) -> OptimizerPlan:
    """Chooses the optimizer. Refuses one that can't be made, and says what this device does differently."""
    wanted = settings.optimizer
    optimizer_class, arguments = _choose_optimizer_class(settings, device)
    try:
        optimizer_class([nn.Parameter(torch.zeros(1))], **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{wanted.optim} can't be made: {error}", "Correct --optim_args.") from None
    return OptimizerPlan(optimizer_class, arguments, wanted.weight_decay)


def _choose_optimizer_class(settings: Settings, device: Device) -> tuple[Any, dict[str, Any]]:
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
    optimizer_class, arguments = Trainer.get_optimizer_cls_and_kwargs(
        PassiveTrainingArguments.from_settings(wanted)
    )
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


@dataclass
class LossScale:
    """Dynamic loss scaling for float16, whose small gradients would round to zero. One rule under every strategy."""

    value: float
    good_updates: int = 0
    is_dynamic: bool = False

    @classmethod
    def for_dtype(cls, dtype: str, value: float | None = None, good_updates: int = 0) -> "LossScale":
        """The scale of a new run or, with `value` and `good_updates`, of a checkpoint."""
        is_dynamic = dtype == "float16"
        return cls((value or _INITIAL_LOSS_SCALE) if is_dynamic else 1.0, good_updates, is_dynamic)

    @property
    def can_shrink(self) -> bool:
        return self.is_dynamic and self.value > 1

    def update(self, *, overflowed: bool) -> None:
        self.good_updates = 0 if overflowed else self.good_updates + 1
        if overflowed and self.can_shrink:
            self.value /= 2
        elif self.is_dynamic and self.good_updates >= _LOSS_SCALE_GROWTH_INTERVAL:
            self.value, self.good_updates = 2 * self.value, 0
