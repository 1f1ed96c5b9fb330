"""The objectives: the traits of each, and the settings of its loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from qlora_dist.config.data import DataSettings, parse_dataset_specs
from qlora_dist.config.distill import DISTILL_FLAGS
from qlora_dist.config.flags import flag, require_at_least, require_positive, split_comma_list
from qlora_dist.config.grpo import GRPO_FLAGS, SAMPLING_FLAGS
from qlora_dist.config.retain import RETAIN_FLAGS
from qlora_dist.config.training import OptimizerSettings
from qlora_dist.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ObjectiveTraits:
    """What the rest of the package may know of an objective, so that only `losses/` compares their names."""

    name: str
    summary: str
    """Its command's line in `qlora-dist --help`."""
    description: str
    """The start of that command's own help."""
    title: str
    """What its report calls the run."""
    rows: Literal["examples", "pairs", "answers", "prompts"]
    """What the data holds. Answers are labelled good or bad."""
    flags: tuple[str, ...]
    """A flag that any objective lists here is refused by those that don't."""
    defaults: Mapping[str, float] = field(default_factory=dict)
    """Of its flags in `ObjectiveSettings`."""
    loss_types: tuple[str, ...] = ()
    """The first is the default."""
    learning_rates: tuple[float, float] = (OptimizerSettings.learning_rate, 3e-5)
    """The defaults for an adapter, and for every weight. docs/benchmarks.md has the evidence for sft's."""
    exact_context: bool | None = None
    """The default of --exact_context. See `PromptFormat`."""
    accuracy_metrics: tuple[str, ...] = ()
    """The names of its accuracy and its margin, if it has those."""
    trl_configs: tuple[str, ...] = ()
    """TRL's classes that ask for it."""
    has_rewards: bool = False
    has_teacher: bool = False
    has_score_head: bool = False

    @property
    def imitates(self) -> bool:
        """Whether the loss is the data's cross-entropy. The others go by small differences of log-probabilities."""
        return self.rows == "examples"

    @property
    def compares_answers(self) -> bool:
        return self.rows in ("pairs", "answers")

    @property
    def has_pairs(self) -> bool:
        return self.rows == "pairs"


# At sft's rate a preference loss soon drives both answers down.
_PREFERENCE_LEARNING_RATES = (2e-5, 1e-6)
_REFERENCE_FREE_LOSSES = ("orpo", "simpo")
_TEXT_FLAGS = ("completion_column", "dataset_text_field", "response_template", "instruction_template")
_PAIR_FLAGS = ("chosen_column", "rejected_column")

_ALL_TRAITS = (
    ObjectiveTraits(
        name="sft",
        exact_context=True,
        summary="train on examples",
        description="Fine-tune a language model.",
        title="Fine-tune",
        rows="examples",
        flags=("packing", "neftune_noise_alpha", "exact_context", "choices", *_TEXT_FLAGS, *RETAIN_FLAGS),
        trl_configs=("SFTConfig",),
    ),
    ObjectiveTraits(
        name="dpo",
        summary="train on pairs of a better and a worse answer",
        description="Train on pairs of a chosen and a rejected answer, by DPO, ORPO, SimPO and related losses.",
        title="DPO",
        rows="pairs",
        flags=("beta", "loss_type", "loss_weights", "label_smoothing", "simpo_gamma", *_PAIR_FLAGS),
        defaults={"beta": 0.1, "label_smoothing": 0.0},
        loss_types=(
            *("sigmoid", "ipo", "hinge", "robust", "sigmoid_norm", "apo_zero", "apo_down", "sft"),
            *_REFERENCE_FREE_LOSSES,
        ),
        learning_rates=_PREFERENCE_LEARNING_RATES,
        accuracy_metrics=("rewards/accuracies", "rewards/margins"),
        trl_configs=("DPOConfig",),
    ),
    ObjectiveTraits(
        name="kto",
        summary="train on answers labelled good or bad",
        description="Train on answers that are labelled good or bad, by KTO.",
        title="KTO",
        rows="answers",
        flags=(
            *("beta", "loss_type", "desirable_weight", "undesirable_weight"),
            *("label_column", "completion_column", *_PAIR_FLAGS),
        ),
        defaults={"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
        loss_types=("kto", "apo_zero_unpaired"),
        learning_rates=_PREFERENCE_LEARNING_RATES,
        accuracy_metrics=("rewards/accuracies", "rewards/margins"),
        trl_configs=("KTOConfig",),
    ),
    ObjectiveTraits(
        name="grpo",
        summary="train on prompts, by rewards for the model's own answers",
        description="Train on prompts and rewards by GRPO, sampling from the model that is trained.",
        title="GRPO",
        rows="prompts",
        flags=("beta", "loss_type", *_TEXT_FLAGS, *GRPO_FLAGS),
        defaults={"beta": 0.0},
        loss_types=("dapo", "grpo", "dr_grpo"),
        learning_rates=(1e-4, 1e-6),  # As measured in docs/grpo.md, and TRL's.
        trl_configs=("GRPOConfig",),
        has_rewards=True,
    ),
    ObjectiveTraits(
        name="reward",
        exact_context=False,
        summary="train a reward model on pairs",
        description="Train a Bradley-Terry reward model on pairs of a chosen and a rejected answer.",
        title="Reward model",
        rows="pairs",
        flags=("center_rewards_coefficient", *_PAIR_FLAGS),
        learning_rates=(1e-4, 1e-5),
        accuracy_metrics=("accuracy", "margin"),
        trl_configs=("RewardConfig",),
        has_score_head=True,
    ),
    ObjectiveTraits(
        name="distill",
        exact_context=True,
        summary="train on prompts, to answer as a teacher would",
        description="Learn a teacher's next-token distributions, on the student's own answers or the data's.",
        title="Distillation",
        rows="prompts",
        flags=("beta", *_TEXT_FLAGS, *SAMPLING_FLAGS, *DISTILL_FLAGS),
        defaults={"beta": 1.0},
        trl_configs=("DistillationConfig", "GKDConfig"),
        has_teacher=True,
    ),
)
OBJECTIVE_TRAITS = {it.name: it for it in _ALL_TRAITS}
DEFAULT_OBJECTIVE = "sft"
LOSS_TYPES = {name: it.loss_types for name, it in OBJECTIVE_TRAITS.items()}

if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[tuple(OBJECTIVE_TRAITS)]

_OBJECTIVES_BY_FLAG = {
    name: [objective for objective, theirs in OBJECTIVE_TRAITS.items() if name in theirs.flags]
    for traits in OBJECTIVE_TRAITS.values()
    for name in traits.flags
}
_UNSUPPORTED_TRL_LOSSES = (
    *("exo_pair", "nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "discopop", "udpo", "alphapo"),
    *("bnpo", "cispo", "sapo", "luspo", "vespo"),
)
_INAPPLICABLE_FLAG_FIXES = {
    "label_column": "If it names the label to learn, give it as --completion_column instead."
    " kto is only for a column that says whether each answer is good or bad.",
    "packing": "Remove it. Micro-batches are packed anyway, and --global_batch_size counts pairs, rows or prompts.",
    "completion_column": "Name the answers with --chosen_column and --rejected_column.",
}


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    """Objective"""

    objective: ObjectiveName = flag(
        DEFAULT_OBJECTIVE, "For inspect, plan, evaluate and sweep. The other commands are named after theirs."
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
        traits = self.traits
        if traits.has_teacher and not 0 <= (self.beta or 0) <= 1:
            raise InputError(
                f"--beta is {self.beta}.", "Give 0 for the forward KL, 1 for the reverse, or between."
            )
        if traits.compares_answers:
            require_positive(self, "beta")
        require_at_least(self, 0, "beta", "center_rewards_coefficient")
        require_at_least(self, 0, "label_smoothing", "simpo_gamma", "desirable_weight", "undesirable_weight")
        # Filled in, so that a default and the same value typed out are one run.
        defaults: dict[str, object] = dict(traits.defaults)
        if traits.loss_types:
            types = split_comma_list(self.loss_type) or [traits.loss_types[0]]
            self._check_loss_types(types)
            vars(self).update(loss_type=types)
            defaults |= {"loss_weights": [1.0] * len(types)} if "loss_weights" in traits.flags else {}
            defaults |= {"simpo_gamma": 0.5} if "simpo" in types else {}
        vars(self).update({name: it for name, it in defaults.items() if vars(self)[name] is None})

    def _check_loss_types(self, types: list[str]) -> None:
        known = self.traits.loss_types
        if unknown := next((name for name in types if name not in known), None):
            other = next((name for name, theirs in LOSS_TYPES.items() if unknown in theirs), None)
            why = f"is {other}'s" if other else "is unknown"
            if unknown in _UNSUPPORTED_TRL_LOSSES:
                why = "is in TRL, but not here"
            raise InputError(f"--loss_type {unknown} {why}.", f"{self.objective} has {', '.join(known)}.")
        if len(types) > (len(set(types)) if "loss_weights" in self.traits.flags else 1):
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
    def traits(self) -> ObjectiveTraits:
        return OBJECTIVE_TRAITS[self.objective]

    @property
    def losses(self) -> dict[str, float]:
        """Each loss type, with its weight."""
        types = split_comma_list(self.loss_type)
        return dict(zip(types, self.loss_weights or [1.0] * len(types), strict=True))

    @property
    def needs_reference(self) -> bool:
        """Whether the reference's log-probabilities of the data's answers are computed first, and stored."""
        return not self.samples and any(name not in _REFERENCE_FREE_LOSSES for name in self.losses)

    @property
    def samples(self) -> bool:
        """Whether the rows are prompts, and the model writes completions that it is trained on."""
        return self.traits.rows == "prompts"

    @property
    def has_rewards(self) -> bool:
        return self.traits.has_rewards

    @property
    def has_teacher(self) -> bool:
        return self.traits.has_teacher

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
            if self.traits.imitates:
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
