"""The scores of a classification: accuracy and macro-F1 with their intervals, and what the report adds to them."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

Z_SCORE_95 = statistics.NormalDist().inv_cdf(0.975)
_CONFUSIONS_SHOWN = 10
_CALIBRATION_BINS = 10
_SHARES_KEPT = (1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25, 0.1)


@dataclass(frozen=True)
class LabelScore:
    """One label's precision, recall and F1. Each is 0 where it would divide by 0, as in scikit-learn."""

    label: str
    rows: int
    answered: int
    precision: float
    recall: float
    f1: float


def label_scores(expected: Sequence[str], answers: Sequence[str | None]) -> list[LabelScore]:
    """The scores of each label that is expected or given. An answer of None is no label, and only wrong."""
    wanted, given = Counter(expected), Counter(it for it in answers if it is not None)
    right = Counter(label for label, answer in zip(expected, answers, strict=True) if label == answer)
    return [
        LabelScore(
            label,
            wanted[label],
            given[label],
            right[label] / (given[label] or 1),
            right[label] / (wanted[label] or 1),
            2 * right[label] / (wanted[label] + given[label]),
        )
        for label in sorted(wanted | given)
    ]


def macro_f1_by_row(expected: Sequence[str], answers: Sequence[str | None]) -> list[float]:
    """Macro-F1 as a value for each row: the jackknife's pseudo-values, centred on the score.

    Their mean is macro-F1, and their spread gives its standard error. So its intervals, alone and paired, are
    found like those of any mean.
    """
    scores = {it.label: it for it in label_scores(expected, answers)}
    macro = statistics.fmean(it.f1 for it in scores.values())

    def loss_without(label: str | None, right: int) -> float:
        """By how much a label's F1 falls if one of its rows, right or wrong, is left out."""
        if label is None:
            return 0.0
        own = scores[label]
        count = own.rows + own.answered
        return own.f1 - (own.f1 * count - 2 * right) / max(1, count - 1 - right)

    pairs = zip(expected, answers, strict=True)
    losses = [loss_without(a, 1) if a == b else loss_without(a, 0) + loss_without(b, 0) for a, b in pairs]
    mean = statistics.fmean(losses)
    return [macro + (it - mean) * (len(losses) - 1) / len(scores) for it in losses]


def score_interval(by_row: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval of a mean between 0 and 1, for as many rows of 0 or 1 as would have its variance."""
    mean = min(1.0, max(0.0, statistics.fmean(by_row)))
    variance, binary = float(np.var(by_row)), mean * (1 - mean)
    rows = len(by_row) * (binary / variance if variance > 1e-12 and binary else 1)
    pull = Z_SCORE_95**2 / rows
    margin = math.sqrt(pull * binary + pull**2 / 4)
    return max(0.0, (mean + pull / 2 - margin) / (1 + pull)), min(
        1.0, (mean + pull / 2 + margin) / (1 + pull)
    )


@dataclass(frozen=True)
class Confusion:
    """How many rows of one label got another answer. None stands for all that are no label."""

    expected: str
    answer: str | None
    rows: int


@dataclass(frozen=True)
class ConfidenceBand:
    """The rows whose answer had a probability in some range."""

    lowest: float
    highest: float
    rows: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Floor:
    """The scores of always answering with the commonest label."""

    label: str
    accuracy: float
    macro_f1: float

    def __str__(self) -> str:
        return (
            f"Always answering {self.label!r}, the commonest label, would have accuracy {self.accuracy:.3f}"
            f" and macro_f1 {self.macro_f1:.3f}."
        )


@dataclass(frozen=True, kw_only=True)
class ClassificationReport:
    """Where a classifier errs, and how far its probabilities can be trusted."""

    floor: Floor
    labels: list[LabelScore]
    """The lowest F1 first."""
    confused: list[Confusion]
    calibration: list[ConfidenceBand]
    """Like all that follows, empty for generated answers, which have no probability."""
    calibration_error: float | None
    """The mean distance of a band's confidence from its accuracy, weighted by its rows."""
    kept: list[ConfidenceBand]
    """The rows that are left at each of some thresholds."""

    @classmethod
    def of(
        cls,
        expected: Sequence[str],
        answers: Sequence[str | None],
        confidences: Sequence[float],
        commonest: str | None,
    ) -> "ClassificationReport":
        """`commonest` is the training data's label. By default it is that of these rows."""
        commonest = commonest or Counter(expected).most_common(1)[0][0]
        floor = Floor(
            commonest,
            expected.count(commonest) / len(expected),
            statistics.fmean(it.f1 for it in label_scores(expected, [commonest] * len(expected))),
        )
        pairs = list(zip(expected, answers, strict=True))
        errors = Counter(it for it in pairs if it[0] != it[1]).most_common(_CONFUSIONS_SHOWN)
        is_right, confidence = np.array([a == b for a, b in pairs]), np.array(confidences, float)

        def band(lowest: float, highest: float, rows: np.ndarray) -> ConfidenceBand:
            means = (float(it[rows].mean()) for it in (confidence, is_right))
            return ConfidenceBand(lowest, highest, int(rows.sum()), *means)

        edges = np.linspace(0, 1, _CALIBRATION_BINS + 1).round(6).tolist()
        bins = np.searchsorted(edges[1:-1], confidence)
        calibration = [band(edges[it], edges[it + 1], bins == it) for it in np.unique(bins)]
        gaps = sum(it.rows * abs(it.confidence - it.accuracy) for it in calibration)
        falling = sorted(confidences, reverse=True)
        thresholds = [falling[math.ceil(round(it * len(falling), 6)) - 1] for it in _SHARES_KEPT if falling]
        return cls(
            floor=floor,
            labels=sorted(label_scores(expected, answers), key=lambda it: it.f1),
            confused=[Confusion(*pair, rows) for pair, rows in errors],
            calibration=calibration,
            calibration_error=gaps / len(pairs) if calibration else None,
            kept=[band(it, 1.0, confidence >= it) for it in dict.fromkeys(thresholds)],
        )


def describe_non_labels(answers: Sequence[str], labels: Collection[str]) -> str | None:
    """A sentence on the generated answers that are none of the labels, if there are any."""
    if not (others := [it for it in answers if it not in labels]):
        return None
    return (
        f"{len(others):,} of {len(answers):,} answers are none of the {len(labels):,} labels,"
        f" such as {others[0][:80]!r}. With --choices auto, each answer is one of them."
    )
