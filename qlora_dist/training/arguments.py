"""The settings that TRL's trainer acts on, as its own arguments, checked before any weights load."""

import importlib.util
import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import get_scheduler
from transformers.integrations import get_available_reporting_integrations
from trl import SFTConfig

from qlora_dist.config.settings import Settings
from qlora_dist.config.training import OptimizerSettings
from qlora_dist.errors import InputError
from qlora_dist.runtime.device import Device
from qlora_dist.training.cadence import Cadence
from qlora_dist.training.optimizers import choose_optimizer

logger = logging.getLogger(__name__)


def refuse_missing_packages(settings: Settings, strategy: str) -> None:
    if strategy.startswith("zero") and importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            f"{strategy} needs DeepSpeed, which isn't installed.", "Run `pip install deepspeed`."
        )
    needs_torchao = settings.optimizer.is_from_torchao or settings.model.quantized_training != "none"
    if needs_torchao and importlib.util.find_spec("torchao") is None:
        raise InputError("This optimizer or quantised training needs torchao.", "Run `pip install torchao`.")
    trackers = settings.run.trackers
    installed = get_available_reporting_integrations() if trackers else []
    if missing := [name for name in trackers if name not in installed]:
        raise InputError(
            f"--report_to {missing[0]} is not an installed tracker (installed: {', '.join(installed) or 'none'}).",
            "Check the name, and install its package, such as tensorboard, wandb or mlflow.",
        )


@dataclass(frozen=True)
class TrainerArguments:
    config: SFTConfig
    optimizer: tuple[Any, dict[str, Any]]


def trainer_arguments(
    settings: Settings, cadence: Cadence, output_dir: Path, device: Device
) -> TrainerArguments:
    optimizer = settings.optimizer
    if "wandb" in settings.run.trackers:
        os.environ.setdefault("WANDB_DIR", str(output_dir))
    args = SFTConfig(
        output_dir=str(output_dir),
        max_steps=cadence.total_steps,
        optim=optimizer.optim,
        learning_rate=optimizer.learning_rate,
        weight_decay=optimizer.weight_decay,
        adam_beta1=optimizer.adam_beta1,
        adam_beta2=optimizer.adam_beta2,
        adam_epsilon=optimizer.adam_epsilon,
        lr_scheduler_type=optimizer.lr_scheduler_type,
        lr_scheduler_kwargs=optimizer.lr_scheduler_kwargs or {},
        warmup_steps=_warmup_updates(optimizer, cadence),
        seed=optimizer.seed,
        report_to=settings.run.trackers or "none",
        run_name=settings.run.run_name,
        # The rest turns off what the run does itself. The trainer touches no tensor of the model,
        # so on any device it sees a CPU job, and the code tested on CPUs is the code that runs.
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        max_grad_norm=0.0,
        logging_strategy="no",
        save_strategy="no",
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    _try_schedule(args)
    return TrainerArguments(args, choose_optimizer(settings, args, device))


def _warmup_updates(optimizer: OptimizerSettings, cadence: Cadence) -> int:
    """At least one update comes after the warm-up: the first has a learning rate of 0, and may be the only one."""
    given = optimizer.warmup
    if given is None:
        given = math.ceil((optimizer.warmup_epochs or 0) * cadence.steps_per_epoch)
    updates = int(given) if given >= 1 else math.ceil(given * cadence.total_steps)
    if updates >= cadence.total_steps:
        logger.info(
            f"The run has {cadence.total_steps} update(s), so the warm-up is cut to {cadence.total_steps - 1}."
        )
    return min(updates, cadence.total_steps - 1)


def _try_schedule(args: SFTConfig) -> None:
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    warmup = args.get_warmup_steps(args.max_steps)
    name, extra = args.lr_scheduler_type.value, args.lr_scheduler_kwargs
    try:
        if extra and name.startswith("constant"):
            raise TypeError("it takes no arguments")
        get_scheduler(name, optimizer, warmup, args.max_steps, extra)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The {name} schedule can't be made: {error}", "Correct --lr_scheduler_kwargs."
        ) from None
