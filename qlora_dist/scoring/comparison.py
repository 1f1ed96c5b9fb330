"""A score before and after training, with a 95% interval for its change. Each row is compared with itself."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_Z = statistics.NormalDist().inv_cdf(0.975)
# Below this, neither of the intervals covers what it says.
_FEWEST_ROWS = 10


@dataclass(frozen=True)
class Comparison:
    name: str
    rows: int
    before: float
    after: float
    rose: int
    fell: int
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, name: str, before: Sequence[float], after: Sequence[float]) -> "Comparison":
        changes = [late - early for early, late in zip(before, after, strict=True)]
        rose = sum(change > 0 for change in changes)
        fell = sum(change < 0 for change in changes)
        interval = None
        if len(changes) >= _FEWEST_ROWS:
            is_right_or_wrong = {*before, *after} <= {0, 1}
            interval = _bonett_price(rose, fell, len(changes)) if is_right_or_wrong else _student(changes)
        return cls(
            name, len(changes), statistics.fmean(before), statistics.fmean(after), rose, fell, interval
        )

    @property
    def change(self) -> str:
        interval = (
            f", 95% interval {self.interval[0]:+.3f} to {self.interval[1]:+.3f}" if self.interval else ""
        )
        return f"{self.after - self.before:+.3f}{interval}"

    @property
    def verdict(self) -> str:
        if self.interval and self.interval[0] > 0:
            return "It rose."
        if self.interval and self.interval[1] < 0:
            return "It fell."
        unchanged = "" if self.rose or self.fell else "No row's score changed. "
        return (
            f"{unchanged}The held-out set, of {self.rows:,} rows, is too small to tell a change from chance."
        )

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.before:.3f} before, {self.after:.3f} after ({self.change}). {self.verdict}"
        )


def _bonett_price(rose: int, fell: int, rows: int) -> tuple[float, float]:
    """For paired shares (Bonett and Price, 2012): Wald's interval, with one more row that rose and one that fell."""
    up = (rose + 1) / (rows + 2)
    down = (fell + 1) / (rows + 2)
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (rows + 2))
    return max(-1.0, up - down - margin), min(1.0, up - down + margin)


def _student(changes: Sequence[float]) -> tuple[float, float]:
    freedom = len(changes) - 1
    # Fisher's series for the t quantile. From 9 degrees of freedom on it is within 0.2%.
    quantile = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    margin = quantile * statistics.stdev(changes) / math.sqrt(len(changes))
    mean = statistics.fmean(changes)
    return mean - margin, mean + margin
