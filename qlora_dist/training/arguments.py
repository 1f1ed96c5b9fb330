"""The settings that TRL's trainer acts on, as its own arguments, checked before any weights load."""

import importlib.util
import os
from pathlib import Path

import torch
from transformers import get_scheduler
from transformers.integrations import get_available_reporting_integrations
from trl import SFTConfig

from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.runtime.device import Device


def refuse_missing_packages(settings: Settings, strategy: str) -> None:
    if strategy.startswith("zero") and importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            f"{strategy} needs DeepSpeed, which isn't installed.", "Run `pip install deepspeed`."
        )
    trackers = settings.run.trackers
    installed = get_available_reporting_integrations() if trackers else []
    if missing := [name for name in trackers if name not in installed]:
        raise InputError(
            f"--report_to {missing[0]} is not an installed tracker (installed: {', '.join(installed) or 'none'}).",
            "Check the name, and install its package, such as tensorboard, wandb or mlflow.",
        )


def trainer_arguments(settings: Settings, total_steps: int, output_dir: Path, device: Device) -> SFTConfig:
    optimizer = settings.optimizer
    if "wandb" in settings.run.trackers:
        os.environ.setdefault("WANDB_DIR", str(output_dir))
    is_unfusable = optimizer.optim == "adamw_torch_fused" and not device.has_fused_optimizer
    args = SFTConfig(
        output_dir=str(output_dir),
        max_steps=total_steps,
        optim="adamw_torch" if is_unfusable else optimizer.optim,
        learning_rate=optimizer.learning_rate,
        weight_decay=optimizer.weight_decay,
        adam_beta1=optimizer.adam_beta1,
        adam_beta2=optimizer.adam_beta2,
        adam_epsilon=optimizer.adam_epsilon,
        lr_scheduler_type=optimizer.lr_scheduler_type,
        lr_scheduler_kwargs=optimizer.lr_scheduler_kwargs or {},
        warmup_steps=optimizer.warmup,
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
    return args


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
