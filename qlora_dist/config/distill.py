"""Settings of distillation. Those of its sampling are GRPO's, and its divergence is the objective's `beta`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from qlora_dist.config.flags import flag, get_flag_fields
from qlora_dist.config.model import PrequantizedFormat
from qlora_dist.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DistillSettings:
    """Distillation (distill)"""

    teacher_model: str | None = flag(
        None,
        "Required. A hub name, a model's folder, or the folder or URL of a run or an adapter.",
        aliases=("teacher_model_name_or_path",),
        may_change=True,
        is_path=True,
        takes_url=True,
    )
    teacher_revision: str | None = flag(
        None,
        "Branch, tag or commit on the hub, of the teacher or of its base.",
        aliases=("teacher_model_revision",),
        may_change=True,
    )
    teacher_quantization: Literal["nf4", "fp4", "int8", "none", PrequantizedFormat] | None = flag(
        None, "Default: as `evaluate` would load it, so a run's own, and nf4 for a published model."
    )
    lmbda: float = flag(
        1.0, "The share of rows that the student answers itself. The others use the data's answers."
    )

    def __post_init__(self) -> None:
        if not 0 <= self.lmbda <= 1:
            raise InputError(f"--lmbda is {self.lmbda}.", "Give a share from 0 to 1.")

    @property
    def teacher(self) -> str:
        if not self.teacher_model:
            raise InputError("--teacher_model is missing.", "Add a hub name, a model's folder or a run's.")
        return self.teacher_model


DISTILL_FLAGS: Mapping[str, object] = {it.name: it.default for it in get_flag_fields(DistillSettings)}
"""Each flag of distill alone, with its default."""
