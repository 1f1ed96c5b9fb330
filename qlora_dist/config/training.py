"""Settings of an update: the batch size and the optimizer."""

import json
import math
from dataclasses import dataclass
from typing import Any, Literal

from qlora_dist.config.flags import (
    flag,
    require_at_least,
    require_fraction,
    require_positive,
    split_comma_list,
)
from qlora_dist.errors import InputError

DEFAULT_GLOBAL_BATCH_SIZE = 16

OptimizerName = Literal[
    "adamw_torch_fused",
    "adamw_torch",
    "adamw_torch_8bit",
    "adamw_torch_4bit",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "adafactor",
    "sgd",
]


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """Batches and memory"""

    global_batch_size: int | None = flag(
        None,
        "Examples (or packed sequences, pairs or prompts) per update, on any number of ranks. Default: 16, or, given"
        " per_device_batch_size, that x accumulation x ranks, fixed at the first start.",
    )
    per_device_batch_size: int | None = flag(
        None,
        "The most examples (or packed sequences, or completions) in a rank's micro-batch. Default: what memory allows.",
        aliases=("per_device_train_batch_size",),
        may_change=True,
    )
    gradient_accumulation_steps: int | None = flag(
        None, "Micro-batches per rank in an update; needs per_device_batch_size.", may_change=True
    )
    gradient_checkpointing: bool | Literal["auto"] = flag(
        "auto",
        "auto checkpoints only the blocks that memory demands. true takes the least: it also keeps no gathered block.",
        aliases=("activation_checkpointing",),
        may_change=True,
    )
    completions_per_prompt: int = 1
    """No flag: in grpo the global batch counts prompts, and a micro-batch completions, as in TRL."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "global_batch_size", "per_device_batch_size", "gradient_accumulation_steps")
        if self.gradient_accumulation_steps is not None and self.per_device_batch_size is None:
            raise InputError(
                "--gradient_accumulation_steps needs --per_device_batch_size.",
                "Give both, or only --global_batch_size, and the accumulation follows from memory.",
            )

    def update_size(self, world_size: int) -> int:
        """The global batch size of a run that starts on `world_size` ranks."""
        if self.per_device_batch_size is None:
            return self.global_batch_size or DEFAULT_GLOBAL_BATCH_SIZE
        product = self.per_device_batch_size * (self.gradient_accumulation_steps or 1) * world_size
        product = math.ceil(product / self.completions_per_prompt)
        per_prompt = " / --num_generations" * (self.completions_per_prompt > 1)
        if self.gradient_accumulation_steps and self.global_batch_size not in (None, product):
            raise InputError(
                f"--global_batch_size is {self.global_batch_size}, but --per_device_batch_size"
                f" x --gradient_accumulation_steps x {world_size} rank(s){per_prompt} is {product}.",
                f"Remove --gradient_accumulation_steps for updates of {self.global_batch_size} examples,"
                f" or --global_batch_size for updates of {product}.",
            )
        return self.global_batch_size or product


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimizer and schedule"""

    num_epochs: float = flag(3.0, "Passes over the data.", aliases=("num_train_epochs",))
    max_steps: int = flag(-1, "Updates in the run. Above 0, it replaces num_epochs.")
    learning_rate: float = flag(
        3e-4,
        "The peak learning rate. dpo and kto start from 2e-5, and grpo and reward from 1e-4. With lora_r 0, sft and"
        " distill start from 3e-5, reward from 1e-5, and the others from 1e-6.",
    )
    lr_scheduler_type: Literal[
        "linear",
        "cosine",
        "cosine_with_restarts",
        "cosine_with_min_lr",
        "polynomial",
        "constant",
        "constant_with_warmup",
        "inverse_sqrt",
        "warmup_stable_decay",
    ] = flag("linear", "The shape of the learning rate over the run.")
    lr_scheduler_kwargs: dict[str, Any] | None = flag(None, "Arguments of the schedule, such as min_lr.")
    warmup_steps: float | None = flag(
        None,
        "Updates of warm-up or, below 1, their share of the run. Default: 0.03; none if the schedule is constant.",
        aliases=("warmup_ratio",),
    )
    warmup_epochs: float | None = flag(None, "The warm-up in epochs, instead of warmup_steps.")
    optim: OptimizerName = flag(
        "adamw_torch_fused", "The optimizer. adamw_torch_8bit and adamw_torch_4bit are torchao's."
    )
    optim_args: dict[str, Any] | str | None = flag(
        None, "Arguments of the optimizer's class, as a mapping or as key=value,key=value."
    )
    weight_decay: float = flag(0.0, "Decoupled weight decay; norms and biases are exempt.")
    adam_beta1: float = flag(0.9, "Adam's first decay rate.")
    adam_beta2: float = flag(0.999, "Adam's second decay rate.")
    adam_epsilon: float = flag(1e-8, "Adam's epsilon.")
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm. 0 turns clipping off.")
    router_aux_loss_coef: float | None = flag(
        None, "Weight of the load-balancing loss, where MoE routers are trained. Default: the model's own."
    )
    neftune_noise_alpha: float | None = flag(None, "Strength of NEFTune's noise on the embeddings.")
    seed: int = flag(42, "Fixes the order of the data, the adapters' start, dropout and noise.")

    def __post_init__(self) -> None:
        require_positive(self, "num_epochs", "adam_epsilon")
        require_at_least(
            self,
            0,
            "learning_rate",
            "warmup_steps",
            "warmup_epochs",
            "weight_decay",
            "max_grad_norm",
            "router_aux_loss_coef",
            "neftune_noise_alpha",
        )
        require_fraction(self, "adam_beta1", "adam_beta2")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed is {self.seed}.", f"Give a value from 0 to {2**32 - 1}.")
        if self.max_steps != -1:
            require_positive(self, "max_steps")
        if self.warmup_steps is not None and self.warmup_epochs is not None:
            raise InputError(
                "--warmup_steps and --warmup_epochs both set the warm-up.", "Give only one of them."
            )
        if taken := sorted(self.optimizer_arguments.keys() & {"lr", "weight_decay", "betas", "eps"}):
            raise InputError(
                f"--optim_args sets {taken[0]}, which has a flag of its own.",
                "Use --learning_rate, --weight_decay, --adam_beta1, --adam_beta2 or --adam_epsilon.",
            )
        if self.lr_scheduler_type == "constant" and (self.warmup_steps or self.warmup_epochs):
            raise InputError(
                "The constant schedule has no warm-up, but --warmup_steps asks for one.",
                "Use --lr_scheduler_type constant_with_warmup; or remove --warmup_steps, and train with none.",
            )

    @property
    def warmup(self) -> float | None:
        """--warmup_steps, with its default filled in."""
        if self.warmup_steps is None and self.warmup_epochs is None:
            return 0.0 if self.lr_scheduler_type == "constant" else 0.03
        return self.warmup_steps

    @property
    def optimizer_arguments(self) -> dict[str, Any]:
        if not isinstance(self.optim_args, str):
            return self.optim_args or {}
        pairs = [name.partition("=") for name in split_comma_list(self.optim_args)]
        try:
            return {key.strip(): json.loads(value.lower()) for key, _, value in pairs}
        except ValueError:
            raise InputError(
                f"Can't read --optim_args {self.optim_args}.",
                "Write key=value,key=value with numbers, true or false.",
            ) from None

    @property
    def is_low_bit(self) -> bool:
        return self.optim.endswith(("8bit", "4bit"))

    @property
    def is_from_torchao(self) -> bool:
        return self.is_low_bit and self.optim.startswith("adamw_torch")

    @property
    def is_from_bitsandbytes(self) -> bool:
        return self.optim.endswith("bit") and not self.is_from_torchao

    @property
    def is_elementwise(self) -> bool:
        """Whether the optimizer's state for a tensor can be sharded wherever the tensor is."""
        return not self.is_low_bit and self.optim != "adafactor"

    @property
    def needs_whole_tensors(self) -> bool:
        return self.is_from_bitsandbytes or self.optim == "adafactor"
