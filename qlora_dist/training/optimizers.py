"""The optimizer that a name stands for, with the user's arguments, tried on one tensor before any weights load."""

import logging
from typing import Any

import torch
from transformers import Trainer

from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.runtime.device import Device

logger = logging.getLogger(__name__)


def choose_optimizer(settings: Settings, args: Any, device: Device) -> tuple[Any, dict[str, Any]]:
    """Its class and arguments."""
    wanted = settings.optimizer
    if wanted.is_from_bitsandbytes and not device.has_bitsandbytes_optimizers:
        raise InputError(
            f"bitsandbytes' {wanted.optim} doesn't run on {device.type}.", "Use --optim adamw_torch."
        )
    if wanted.optim.startswith("paged") and not device.has_paged_memory:
        logger.warning(
            f"There is no paged memory on {device.type}, so {wanted.optim} takes its steps unpaged."
        )
    optimizer_class, arguments = Trainer.get_optimizer_cls_and_kwargs(args)
    if arguments.get("fused") and not device.has_fused_optimizer:
        logger.info(f"There is no fused AdamW for {device.type}, so adamw_torch takes the same steps.")
        arguments["fused"] = False
    if settings.model.quantized_training == "int8_weights":
        arguments = _for_int8_weights(settings, arguments)
    arguments |= wanted.optimizer_arguments
    try:
        optimizer_class([torch.nn.Parameter(torch.zeros(1))], **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{wanted.optim} can't be made: {error}", "Correct --optim_args.") from None
    return optimizer_class, arguments


def _for_int8_weights(settings: Settings, arguments: dict[str, Any]) -> dict[str, Any]:
    """An int8 weight supports only the few operations that torchao gave it."""
    wanted = settings.optimizer
    if wanted.is_from_torchao:
        return arguments
    if not wanted.optim.startswith("adamw_torch") or wanted.weight_decay:
        raise InputError(
            f"int8_weights can't be stepped by {wanted.optim}{' with weight decay' if wanted.weight_decay else ''}.",
            "Use --optim adamw_torch_8bit, or adamw_torch with --weight_decay 0.",
        )
    logger.info("No fused AdamW steps int8 weights, so the plain one does.")
    return arguments | {"fused": False, "foreach": False}
