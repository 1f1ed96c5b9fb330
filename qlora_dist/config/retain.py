"""Settings of a retained set: rows on which a fine-tune should stay like the model that it starts as."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from qlora_dist.config.data import DatasetSources, parse_dataset_specs
from qlora_dist.config.flags import flag, get_flag_fields, require_at_least
from qlora_dist.errors import InputError

RETAIN_KL = "retain_kl"
"""The name of the drift among a run's metrics."""


@dataclass(frozen=True, kw_only=True)
class RetainSettings:
    """Forgetting (sft)"""

    retain_dataset: DatasetSources | None = flag(
        None,
        "Rows, or bare prompts, on which the model should stay as it starts. A part is held out, for eval_retain_kl.",
        may_change=True,
    )
    retain_weight: float = flag(1.0, "The weight of the KL term on those rows. 0 only measures.")
    retain_batch_size: int | None = flag(
        None, "Retained rows per update. Default: enough for a quarter of its own tokens, and at least 2."
    )
    retain_max_length: int = flag(512, "Tokens in a retained row. A longer one is cut.")
    retain_max_new_tokens: int = flag(128, "The longest answer that the reference writes to a bare prompt.")

    def __post_init__(self) -> None:
        if not 0 <= self.retain_weight < math.inf:
            raise InputError(f"--retain_weight is {self.retain_weight}.", "Give a weight of at least 0.")
        require_at_least(self, 1, "retain_batch_size", "retain_max_new_tokens")
        require_at_least(self, 2, "retain_max_length")
        if self.retain_dataset is not None:
            parse_dataset_specs(self.retain_dataset, "retain_dataset")
        elif name := next((name for name, it in RETAIN_FLAGS.items() if getattr(self, name) != it), None):
            raise InputError(f"--{name} would be ignored.", "Add --retain_dataset, or remove it.")


RETAIN_FLAGS: Mapping[str, object] = {it.name: it.default for it in get_flag_fields(RetainSettings)}
"""Each flag of a retained set, with its default."""
