"""Settings of how a run is judged: the scores of its answers, its best weights, and stopping early."""

from dataclasses import dataclass

from qlora_dist.config.fields import as_names, flag, require_at_least
from qlora_dist.errors import InputError

BUILT_IN_METRICS = ("exact_match", "final_number", "json_match", "chrf")
IN_PYTHON = "<python>"
"""Stands for the file of a function that was given to a Python call."""


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    """Scores and the best weights"""

    eval_metric: list[str] | str | None = flag(
        None,
        f"Score generated answers to the held-out rows: {', '.join(BUILT_IN_METRICS)}, FILE.py:FUNCTION, or a list.",
        may_change=True,
        is_path=True,
    )
    max_new_tokens: int | None = flag(
        None,
        "The longest answer that is scored. Default: a quarter more than the longest held-out one, and 8.",
    )
    eval_on_start: bool | None = flag(
        None, "Also evaluate before the first update. Default: true with eval_metric.", may_change=True
    )
    metric_for_best_model: str | None = flag(
        None, "What best/ is chosen by: eval_loss or a score's name. Default: eval_loss."
    )
    greater_is_better: bool | None = flag(
        None, "Of that figure. Default: true, unless its name ends in loss."
    )
    load_best_model_at_end: bool = flag(False, "The run's adapter and merge are the best one, not the last.")
    early_stopping_patience: int | None = flag(None, "Finish after this many evaluations without a new best.")

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_new_tokens", "early_stopping_patience")
        for spec in as_names(self.eval_metric):
            file, _, function = spec.rpartition(":")
            is_function = (file.endswith(".py") or file == IN_PYTHON) and function.isidentifier()
            if spec not in BUILT_IN_METRICS and not is_function:
                guess = " For a classification's accuracy, that is exact_match." if "acc" in spec else ""
                raise InputError(
                    f"--eval_metric {spec} is no known score.",
                    f"Give {', '.join(BUILT_IN_METRICS)}, or a function of your own as FILE.py:FUNCTION.{guess}",
                )
        if len(self.metrics) < len(as_names(self.eval_metric)) or "loss" in self.metrics:
            raise InputError(
                f"Two figures would have one name, among loss and {as_names(self.eval_metric)}.",
                "In --eval_metric, give each score once. Give each function a name of its own, and not `loss`.",
            )
        if self.max_new_tokens and not self.metrics:
            raise InputError("--max_new_tokens limits the answers that are scored.", "Add --eval_metric.")

    @property
    def metrics(self) -> dict[str, str]:
        """Each score as it was given, by its name."""
        return {spec.rpartition(":")[2]: spec for spec in as_names(self.eval_metric)}

    @property
    def starts_with_one(self) -> bool:
        return bool(self.metrics) if self.eval_on_start is None else self.eval_on_start

    @property
    def deciding_figure(self) -> str:
        """What the best evaluation is chosen by, named without `eval_`."""
        name = self.metric_for_best_model or "loss"
        return name if name in self.metrics else name.removeprefix("eval_")

    @property
    def wants_greater(self) -> bool:
        given = self.greater_is_better
        return not self.deciding_figure.endswith("loss") if given is None else given

    def is_better(self, value: float, than: float) -> bool:
        return value > than if self.wants_greater else value < than
