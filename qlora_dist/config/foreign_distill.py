"""What TRL's DistillationConfig and GKDConfig mean here, for `convert` and for the Python call alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_DISTILLATION_DEFAULTS = {"lmbda": 1.0, "beta": 1.0, "temperature": 1.0, "max_completion_length": 512}
_GKD_DEFAULTS = {"lmbda": 0.5, "beta": 0.5, "temperature": 0.9, "max_new_tokens": 128}
DISTILLATION_KEYS = (
    *(_DISTILLATION_DEFAULTS | _GKD_DEFAULTS),
    *("top_p", "seq_kd", "teacher_model_name_or_path", "teacher_model_init_kwargs"),
)
"""The keys that `translate_distillation` reads."""
# These leave the teacher's weights as they are. Here it computes in the run's dtype.
_PLAIN_LOADING_KEYS = {"dtype", "torch_dtype", "attn_implementation", "use_cache", "device_map"}


@dataclass
class TranslatedDistillation:
    """Our flags, and what is to be said of them. Each remark stands under the flag that would settle it."""

    flags: dict[str, Any] = field(default_factory=lambda: {"objective": "distill"})
    cautions: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, tuple[str, str]] = field(default_factory=dict)
    """What isn't done here, and what to do instead."""


def translate_distillation(given: Mapping[str, Any], *, is_gkd: bool) -> TranslatedDistillation:
    """Translate the fields of a GKDConfig or a DistillationConfig. One that isn't given has TRL's default."""
    values = {**(_GKD_DEFAULTS if is_gkd else _DISTILLATION_DEFAULTS), **given}
    result = TranslatedDistillation()
    result.flags |= {
        it: float(values[it]) for it in ("lmbda", "beta", "temperature", "top_p") if it in values
    }
    length = values.get("max_completion_length", values.get("max_new_tokens"))
    if length is None:
        result.refusals["max_completion_length"] = (
            "completions of any length",
            "Give a limit, to plan memory by.",
        )
    else:
        result.flags["max_completion_length"] = length
    _translate_teacher(values, result)
    if is_gkd:
        # GKD compares the two models at a temperature of 1, whatever it samples at.
        sampled_at, result.flags["temperature"] = result.flags["temperature"], 1.0
        if result.flags["lmbda"] and sampled_at != 1:
            result.cautions["temperature"] = (
                f"GKD samples at a temperature of {sampled_at}, and compares the models at 1. Here one temperature"
                " does both. It is 1, which keeps the loss, so the student's answers are sampled at 1 too."
            )
        if values.get("seq_kd") and result.flags["lmbda"] < 1:
            result.refusals["seq_kd"] = (
                "seq_kd",
                "Write the teacher's answers once, by `qlora-dist generate --dataset`, and give those as the data.",
            )
    return result


def _translate_teacher(values: Mapping[str, Any], result: TranslatedDistillation) -> None:
    teacher = values.get("teacher_model_name_or_path")
    if isinstance(teacher, Mapping):
        result.refusals["teacher_model"] = ("several teachers", "A run has one. Distil from each in turn.")
        return
    if teacher:
        # TRL leaves the teacher unquantised, however it loads the student.
        result.flags |= {"teacher_model": teacher, "teacher_quantization": "none"}
    if others := sorted(set(values.get("teacher_model_init_kwargs") or ()) - _PLAIN_LOADING_KEYS):
        result.refusals["teacher_model_init_kwargs"] = (
            f"{', '.join(others)} in teacher_model_init_kwargs",
            "Use --teacher_quantization, --teacher_revision or --trust_remote_code instead.",
        )
