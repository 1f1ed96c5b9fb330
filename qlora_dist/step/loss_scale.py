"""Loss scaling for float16, whose small gradients would otherwise round to zero. One rule under every strategy."""

from dataclasses import dataclass

_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 1000


@dataclass
class LossScale:
    value: float
    good_updates: int = 0
    is_dynamic: bool = False

    @classmethod
    def of(cls, dtype: str, value: float | None, good_updates: int) -> "LossScale":
        """`value` and `good_updates` are a checkpoint's, or None and 0 in a new run."""
        is_dynamic = dtype == "float16"
        return cls(value or (_FIRST_SCALE if is_dynamic else 1.0), good_updates, is_dynamic)

    @property
    def can_shrink(self) -> bool:
        return self.is_dynamic and self.value > 1

    def record(self, *, overflowed: bool) -> None:
        self.good_updates = 0 if overflowed else self.good_updates + 1
        if overflowed and self.can_shrink:
            self.value /= 2
        elif self.is_dynamic and self.good_updates >= _GROWTH_INTERVAL:
            self.value, self.good_updates = 2 * self.value, 0
