"""Flags about judging a run that it couldn't obey, or that don't suit its data."""

import logging

from qlora_dist.config.settings import Settings
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.errors import InputError
from qlora_dist.objectives.factory import figures_of
from qlora_dist.training.cadence import Cadence

logger = logging.getLogger(__name__)

_ABOUT_THE_BEST = ("metric_for_best_model", "load_best_model_at_end", "early_stopping_patience")


def refuse_idle_flags(settings: Settings, *, has_eval: bool) -> None:
    flags = settings.to_flat()
    asked = [name for name in ("eval_steps", "eval_metric", "eval_on_start", *_ABOUT_THE_BEST) if flags[name]]
    asked += ["max_eval_loss"] * (flags["max_eval_loss"] is not None)
    asked += ["eval_strategy"] * (flags["eval_strategy"] in ("epoch", "steps"))
    if asked and not has_eval:
        raise InputError(
            f"--{asked[0]} needs held-out data, and there is none.",
            "Add --eval_dataset; or --eval_fraction, whose rows are then not trained on.",
        )
    if flags["eval_strategy"] == "no" and (name := next((it for it in asked if it in _ABOUT_THE_BEST), None)):
        raise InputError(
            f"--{name} needs evaluations to choose from, but --eval_strategy is no.", "Remove one of them."
        )


def refuse_unknown_figure(settings: Settings) -> None:
    evaluation = settings.evaluation
    names = ["loss", *figures_of(settings), *evaluation.metrics]
    if evaluation.deciding_figure not in names:
        raise InputError(
            f"--metric_for_best_model {evaluation.metric_for_best_model} is no figure of this run.",
            f"Give one of {', '.join(f'eval_{name}' for name in names)}; or add it to --eval_metric.",
        )


def warn_of_idle_patience(settings: Settings, cadence: Cadence) -> None:
    if patience := settings.evaluation.early_stopping_patience:
        count = sum(map(cadence.evaluates, range(1, cadence.total_steps)))
        if count <= patience:
            logger.warning(
                f"With {count} evaluation(s) before its end, --early_stopping_patience {patience} can't stop this run."
                "\nFix: Evaluate more often, with --eval_steps."
            )


def warn_of_unequal_classes(settings: Settings, examples: TokenStore) -> None:
    wanted = settings.objective
    bad = int(examples.is_bad.sum())
    good = len(examples) - bad
    if not (wanted.desirable_weight and wanted.undesirable_weight and good and bad):
        return
    ratio = good * wanted.desirable_weight / (bad * wanted.undesirable_weight)
    if not 0.5 <= ratio <= 2:
        logger.warning(
            f"With their weights, the {good:,} good answers count {ratio:.2g} times as much as the {bad:,} bad ones."
            f"\nFix: To balance them, give --desirable_weight {wanted.desirable_weight / ratio:.2g}."
        )
