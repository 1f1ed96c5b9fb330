"""Reads a row with several rated completions, as raw UltraFeedback has them, as a pair of its best and its worst."""

import contextlib
import math
import statistics
from collections.abc import Mapping

from qlora_dist.data.parse.values import BadRow, Values

# What UltraFeedback says of how the completions were made and judged.
_ANNOTATION_COLUMNS = ("completions", "models", "correct_answers", "incorrect_answers")


class TiedRow(dict[str, object]):
    """A pair whose row rates no completion above another, so that it teaches no preference."""


def has_rated_completions(values: Values) -> bool:
    cell = values.get("completions")
    return isinstance(cell, list) and all(isinstance(it, dict) and "response" in it for it in cell)


def pair_best_and_worst(values: Values) -> Values:
    """Ranks by `overall_score`, and where that ties or is lacking by the mean of the annotations' ratings."""
    answered = [it for it in values["completions"] if str(it["response"] or "").strip()]
    scales = [[_number(it.get("overall_score")) for it in answered], list(map(_mean_rating, answered))]
    if answered and all(it is None for scale in scales for it in scale):
        raise BadRow(
            "No entry of 'completions' has a rating.",
            "Give each an `overall_score`, or write the pair as `chosen` and `rejected`.",
        )
    # Completions compare only on a scale that all of them have. If there is none, the unrated are left out.
    fullest = max(scales, key=lambda scale: sum(it is not None for it in scale))
    rated = [place for place, it in enumerate(fullest) if it is not None]
    shared = [scale for scale in scales if all(scale[place] is not None for place in rated)]
    ratings = {place: [scale[place] or 0.0 for scale in shared] for place in rated}
    row = {name: it for name, it in values.items() if name not in _ANNOTATION_COLUMNS}
    if rated:
        best, worst = (pick(ratings, key=ratings.__getitem__) for pick in (max, min))
        chosen, rejected = answered[best]["response"], answered[worst]["response"]
        if chosen != rejected:
            return row | {"chosen": chosen, "rejected": rejected}
    return TiedRow(row, chosen="", rejected="")


def _mean_rating(completion: Mapping[str, object]) -> float | None:
    aspects = completion.get("annotations")
    # The first release has each aspect's one annotation in a list.
    entries = [
        entry
        for it in (aspects.values() if isinstance(aspects, dict) else ())
        for entry in (it if isinstance(it, list) else [it])
    ]
    ratings = [_number(it.get("Rating")) for it in entries if isinstance(it, dict)]
    known = [it for it in ratings if it is not None]
    return statistics.fmean(known) if known else _number(completion.get("fine-grained_score"))


def _number(value: object) -> float | None:
    """A rating may be text, and `N/A` where the aspect doesn't apply."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str | int | float) and math.isfinite(number := float(value)):
            return number
    return None
