"""Settings of what a run minimises: supervised fine-tuning, or a preference loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from qlora_dist.config.data import DataSettings, parse_sources
from qlora_dist.config.fields import as_names, flag, require_at_least, require_positive
from qlora_dist.errors import InputError

ObjectiveName = Literal["sft", "dpo", "kto"]
REFERENCE_FREE = ("orpo", "simpo")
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
        *REFERENCE_FREE,
    ),
    "kto": ("kto", "apo_zero_unpaired"),
}
_ONLY_IN_TRL = (
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "aot",
    "aot_unpaired",
    "discopop",
    "udpo",
    "alphapo",
)
# For an adapter, and for every weight. At sft's rate a preference loss soon drives both answers down.
PREFERENCE_LEARNING_RATES = (2e-5, 1e-6)
# The objectives for which each flag has a meaning.
_OWN_FLAGS = {
    **dict.fromkeys(("beta", "loss_type", "chosen_column", "rejected_column"), ("dpo", "kto")),
    **dict.fromkeys(("loss_weights", "label_smoothing", "simpo_gamma"), ("dpo",)),
    **dict.fromkeys(("desirable_weight", "undesirable_weight", "label_column"), ("kto",)),
    "completion_column": ("sft", "kto"),
    **dict.fromkeys(("packing", "neftune_noise_alpha", "exact_context", "dataset_text_field"), ("sft",)),
    **dict.fromkeys(("response_template", "instruction_template"), ("sft",)),
}
_WAYS_ON = {
    "label_column": "If it names the label to learn, give it as --completion_column instead."
    " kto is only for a column that says whether each answer is good or bad.",
    "packing": "Remove it. Micro-batches are packed anyway, and --global_batch_size counts pairs or rows.",
    "completion_column": "Name the answers with --chosen_column and --rejected_column.",
}


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    """Objective"""

    objective: ObjectiveName = flag(
        "sft", "For inspect, plan, evaluate and sweep. The other commands are named after theirs."
    )
    beta: float | None = flag(
        None, "dpo and kto: the higher, the closer the model stays to the reference. Default: 0.1."
    )
    loss_type: list[str] | str | None = flag(
        None,
        f"dpo: one or several of {', '.join(LOSS_TYPES['dpo'])}. kto: {' or '.join(LOSS_TYPES['kto'])}."
        " Default: the first.",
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

    def __post_init__(self) -> None:
        refuse_idle_flags(self.objective, vars(self))
        if self.objective == "sft":
            return
        require_positive(self, "beta")
        require_at_least(self, 0, "label_smoothing", "simpo_gamma", "desirable_weight", "undesirable_weight")
        types = as_names(self.loss_type) or [LOSS_TYPES[self.objective][0]]
        self._check_types(types)
        # Filled in, so that a default and the same value typed out are one run.
        defaults: dict[str, object] = {"beta": 0.1}
        if self.objective == "kto":
            defaults |= {"desirable_weight": 1.0, "undesirable_weight": 1.0}
        else:
            defaults |= {"loss_weights": [1.0] * len(types), "label_smoothing": 0.0}
            defaults |= {"simpo_gamma": 0.5} if "simpo" in types else {}
        vars(self).update(
            {name: it for name, it in defaults.items() if vars(self)[name] is None}, loss_type=types
        )

    def _check_types(self, types: list[str]) -> None:
        known = LOSS_TYPES[self.objective]
        if unknown := next((name for name in types if name not in known), None):
            other = next((name for name, theirs in LOSS_TYPES.items() if unknown in theirs), None)
            why = (
                "is in TRL, but not here"
                if unknown in _ONLY_IN_TRL
                else f"is {other}'s"
                if other
                else "is unknown"
            )
            raise InputError(f"--loss_type {unknown} {why}.", f"{self.objective} has {', '.join(known)}.")
        if len(types) > (len(set(types)) if self.objective == "dpo" else 1):
            raise InputError(f"--loss_type is {types}.", "Give each once, and to kto only one.")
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
        types = as_names(self.loss_type)
        return dict(zip(types, self.loss_weights or [1.0] * len(types), strict=True))

    @property
    def needs_reference(self) -> bool:
        return any(name not in REFERENCE_FREE for name in self.losses)

    def refuse_idle_data_flags(self, data: DataSettings, neftune_noise_alpha: float | None) -> None:
        """Also those that a source sets for itself."""
        sources = [
            spec for it in (data.dataset, data.eval_dataset) if it for spec in parse_sources(it, "dataset")
        ]
        for flags in (
            vars(data) | {"neftune_noise_alpha": neftune_noise_alpha},
            *(it.flags for it in sources),
        ):
            refuse_idle_flags(self.objective, flags)
            if self.objective == "sft":
                continue
            if flags.get("overlong") == "split":
                raise InputError(
                    "--overlong split would part an answer from its prompt.",
                    "Use whole_answers, drop or truncate.",
                )
            if flags.get("sample_by", "document") != "document":
                raise InputError(
                    f"--sample_by is for plain text, which {self.objective} can't use.", "Remove it."
                )
            if flags.get("completion_only") is False and "orpo" not in self.losses:
                raise InputError(
                    f"--completion_only is false, but {self.objective} compares only answers.", "Remove it."
                )


def has_meaning(flag_name: str, objective: str) -> bool:
    return objective in _OWN_FLAGS.get(flag_name, (objective,))


def refuse_idle_flags(objective: str, flags: Mapping[str, object]) -> None:
    for name, owners in _OWN_FLAGS.items():
        value = flags.get(name)
        if objective not in owners and value is not None and value is not False:
            fix = _WAYS_ON.get(
                name, f"Remove it; or run {owners[0]}, which other commands take as --objective."
            )
            if value in ("nll", "chunked_nll"):
                fix = "Remove it: that doesn't change what is trained."
            raise InputError(
                f"--{name} is for {' and '.join(owners)}, and has no meaning for {objective}.", fix
            )
