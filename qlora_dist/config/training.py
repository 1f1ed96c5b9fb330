"""Settings of an update: the objective, the batch size and the optimizer."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from qlora_dist.config.data import DataSettings, parse_dataset_specs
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

ObjectiveName = Literal["sft", "dpo", "kto", "grpo", "reward", "distill"]
REFERENCE_FREE_LOSSES = ("orpo", "simpo")
LOSS_TYPES = {
    "dpo": (
        "sigmoid",
        "ipo",
        "hinge",
        "robust",
        "sigmoid_norm",
        "apo_zero",
        "apo_down",
        "sft",
        *REFERENCE_FREE_LOSSES,
    ),
    "kto": ("kto", "apo_zero_unpaired"),
    "grpo": ("dapo", "grpo", "dr_grpo"),
}
_UNSUPPORTED_TRL_LOSSES = (
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "aot",
    "aot_unpaired",
    "discopop",
    "udpo",
    "alphapo",
    "bnpo",
    "cispo",
    "sapo",
    "luspo",
    "vespo",
)
# For an adapter, and for every weight. At sft's rate a preference loss soon drives both answers down.
PREFERENCE_LEARNING_RATES = (2e-5, 1e-6)
REWARD_LEARNING_RATES = (1e-4, 1e-5)
# The objectives for which each flag has a meaning.
_OBJECTIVES_BY_FLAG = {
    "beta": ("dpo", "kto", "grpo", "distill"),
    "loss_type": ("dpo", "kto", "grpo"),
    **dict.fromkeys(("chosen_column", "rejected_column"), ("dpo", "kto", "reward")),
    "center_rewards_coefficient": ("reward",),
    **dict.fromkeys(("loss_weights", "label_smoothing", "simpo_gamma"), ("dpo",)),
    **dict.fromkeys(("desirable_weight", "undesirable_weight", "label_column"), ("kto",)),
    "completion_column": ("sft", "kto", "grpo", "distill"),
    **dict.fromkeys(("packing", "neftune_noise_alpha", "exact_context", "choices"), ("sft",)),
    **dict.fromkeys(
        ("dataset_text_field", "response_template", "instruction_template"), ("sft", "grpo", "distill")
    ),
}
_INAPPLICABLE_FLAG_FIXES = {
    "label_column": "If it names the label to learn, give it as --completion_column instead."
    " kto is only for a column that says whether each answer is good or bad.",
    "packing": "Remove it. Micro-batches are packed anyway, and --global_batch_size counts pairs, rows or prompts.",
    "completion_column": "Name the answers with --chosen_column and --rejected_column.",
}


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
        2e-4,
        "The peak learning rate. dpo and kto start from 2e-5 and grpo from 1e-4, or 1e-6 with lora_r 0;"
        " reward from 1e-4, or 1e-5.",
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


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    """Objective"""

    objective: ObjectiveName = flag(
        "sft", "For inspect, plan, evaluate and sweep. The other commands are named after theirs."
    )
    beta: float | None = flag(
        None,
        "The higher, the closer the model stays to the reference. Default: 0.1 in dpo and kto, 0 in grpo."
        " In distill, 0 is the forward KL, 1 (the default) the reverse KL, and between is the generalised JSD.",
    )
    loss_type: list[str] | str | None = flag(
        None,
        f"dpo: one or several of {', '.join(LOSS_TYPES['dpo'])}. kto: {' or '.join(LOSS_TYPES['kto'])}."
        f" grpo: one of {', '.join(LOSS_TYPES['grpo'])}. Default: the first.",
    )
    loss_weights: list[float] | None = flag(
        None, "dpo: a weight for each loss_type, such as [1,0.2]. Default: 1 each."
    )
    label_smoothing: float | None = flag(
        None, "dpo, with robust or simpo: the share of wrong labels. Default: 0."
    )
    simpo_gamma: float | None = flag(None, "dpo, with simpo: the margin that it aims for. Default: 0.5.")
    desirable_weight: float | None = flag(None, "kto: the weight of a good answer. Default: 1.")
    undesirable_weight: float | None = flag(None, "kto: the weight of a bad answer. Default: 1.")
    center_rewards_coefficient: float | None = flag(
        None, "reward: the weight of a term that keeps the rewards around 0, such as 0.01. Default: 0."
    )

    def __post_init__(self) -> None:
        reject_inapplicable_flags(self.objective, vars(self))
        require_at_least(self, 0, "center_rewards_coefficient")
        if self.objective in ("sft", "reward"):
            return
        if self.objective == "distill":
            if not 0 <= (beta := 1.0 if self.beta is None else self.beta) <= 1:
                raise InputError(
                    f"--beta is {beta}.", "Give 0 for the forward KL, 1 for the reverse, or between."
                )
            vars(self).update(beta=float(beta))
            return
        if self.objective != "grpo":
            require_positive(self, "beta")
        require_at_least(self, 0, "beta")
        require_at_least(self, 0, "label_smoothing", "simpo_gamma", "desirable_weight", "undesirable_weight")
        types = split_comma_list(self.loss_type) or [LOSS_TYPES[self.objective][0]]
        self._check_loss_types(types)
        # Filled in, so that a default and the same value typed out are one run.
        defaults: dict[str, object] = {"beta": 0.0 if self.objective == "grpo" else 0.1}
        if self.objective == "kto":
            defaults |= {"desirable_weight": 1.0, "undesirable_weight": 1.0}
        elif self.objective == "dpo":
            defaults |= {"loss_weights": [1.0] * len(types), "label_smoothing": 0.0}
            defaults |= {"simpo_gamma": 0.5} if "simpo" in types else {}
        vars(self).update(
            {name: it for name, it in defaults.items() if vars(self)[name] is None}, loss_type=types
        )

    def _check_loss_types(self, types: list[str]) -> None:
        known = LOSS_TYPES[self.objective]
        if unknown := next((name for name in types if name not in known), None):
            other = next((name for name, theirs in LOSS_TYPES.items() if unknown in theirs), None)
            why = f"is {other}'s" if other else "is unknown"
            if unknown in _UNSUPPORTED_TRL_LOSSES:
                why = "is in TRL, but not here"
            raise InputError(f"--loss_type {unknown} {why}.", f"{self.objective} has {', '.join(known)}.")
        if len(types) > (len(set(types)) if self.objective == "dpo" else 1):
            raise InputError(f"--loss_type is {types}.", "Give each once, and to kto and grpo only one.")
        weights = self.loss_weights
        if weights is not None and (
            len(weights) != len(types) or not all(0 <= it < math.inf for it in weights)
        ):
            raise InputError(
                f"--loss_weights is {weights}.", f"Give a weight of at least 0 for each of {types}."
            )
        if self.label_smoothing and {"robust", "simpo"}.isdisjoint(types):
            raise InputError(
                f"--label_smoothing would be ignored by {', '.join(types)}, as it is in TRL.",
                "Use --loss_type robust, or remove it.",
            )
        if (self.label_smoothing or 0) >= 0.5:
            raise InputError(f"--label_smoothing is {self.label_smoothing}.", "Give a share below 0.5.")
        if self.simpo_gamma is not None and "simpo" not in types:
            raise InputError("--simpo_gamma would be ignored.", "Use --loss_type simpo, or remove it.")

    @property
    def losses(self) -> dict[str, float]:
        """Each loss type, with its weight."""
        types = split_comma_list(self.loss_type)
        return dict(zip(types, self.loss_weights or [1.0] * len(types), strict=True))

    @property
    def needs_reference(self) -> bool:
        """Whether the reference's log-probabilities of the data's answers are computed first, and stored."""
        return not self.samples and any(name not in REFERENCE_FREE_LOSSES for name in self.losses)

    @property
    def samples(self) -> bool:
        """Whether the rows are prompts, and the model writes completions that it is trained on."""
        return self.objective in ("grpo", "distill")

    @property
    def has_rewards(self) -> bool:
        return self.objective == "grpo"

    @property
    def has_teacher(self) -> bool:
        return self.objective == "distill"

    def reject_inapplicable_data_flags(self, data: DataSettings, neftune_noise_alpha: float | None) -> None:
        """Refuse the data flags that have no meaning for this objective, also those that a source sets for itself."""
        sources = [
            spec
            for it in (data.dataset, data.eval_dataset)
            if it
            for spec in parse_dataset_specs(it, "dataset")
        ]
        for flags in (
            vars(data) | {"neftune_noise_alpha": neftune_noise_alpha},
            *(it.flags for it in sources),
        ):
            reject_inapplicable_flags(self.objective, flags)
            if self.objective == "sft":
                continue
            if self.samples and flags.get("overlong") in ("split", "truncate"):
                raise InputError(
                    f"--overlong {flags['overlong']} would cut a prompt, which then asks something else.",
                    "Use drop, or raise --max_length.",
                )
            if flags.get("overlong") == "split":
                raise InputError(
                    "--overlong split would part an answer from its prompt.",
                    "Use whole_answers, drop or truncate.",
                )
            if flags.get("sample_by", "document") != "document" and not self.samples:
                raise InputError(
                    f"--sample_by is for plain text, which {self.objective} can't use.", "Remove it."
                )
            if flags.get("completion_only") is False and "orpo" not in self.losses:
                raise InputError(
                    f"--completion_only is false, but {self.objective} compares only answers.", "Remove it."
                )


def flag_applies_to_objective(flag_name: str, objective: str) -> bool:
    return objective in _OBJECTIVES_BY_FLAG.get(flag_name, (objective,))


def reject_inapplicable_flags(objective: str, flags: Mapping[str, object]) -> None:
    """Refuse a flag that is set, and is for another objective."""
    for name, owners in _OBJECTIVES_BY_FLAG.items():
        value = flags.get(name)
        if objective not in owners and value is not None and value is not False:
            fix = _INAPPLICABLE_FLAG_FIXES.get(
                name, f"Remove it; or run {owners[0]}, which other commands take as --objective."
            )
            if value in ("nll", "chunked_nll"):
                fix = "Remove it: that doesn't change what is trained."
            raise InputError(
                f"--{name} is for {' and '.join(owners)}, and has no meaning for {objective}.", fix
            )
