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
    def for_dtype(cls, dtype: str) -> "LossScale":
        return cls(_FIRST_SCALE, is_dynamic=True) if dtype == "float16" else cls(1.0)

    @property
    def can_shrink(self) -> bool:
        return self.is_dynamic and self.value > 1

    def record(self, *, overflowed: bool) -> None:
        self.good_updates = 0 if overflowed else self.good_updates + 1
        if overflowed and self.can_shrink:
            self.value /= 2
        elif self.is_dynamic and self.good_updates >= _GROWTH_INTERVAL:
            self.value, self.good_updates = 2 * self.value, 0
