"""All the faults of a config in one message, so that a user needn't start again for each."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from qlora_dist.errors import InputError

T = TypeVar("T")


class ManyFaults(InputError):
    """Several faults, each with its own fix."""

    def __init__(self, faults: list[InputError]) -> None:
        listed = [f"The settings have {len(faults)} faults.", *map(str, faults[:-1]), faults[-1].cause]
        super().__init__("\n\n".join(listed), faults[-1].fix)
        self.faults = faults

    def __reduce__(self) -> tuple[type, tuple[list[InputError]]]:
        return ManyFaults, (self.faults,)


class Faults:
    def __init__(self) -> None:
        self._found: dict[str, InputError] = {}
        self._unsettled: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, fault: InputError, about: str | None = None) -> None:
        """Note a fault. `about` is the flag whose value is therefore not known."""
        for one in fault.faults if isinstance(fault, ManyFaults) else [fault]:
            self._found.setdefault(str(one), one)
        if about:
            self._unsettled.add(about)

    @contextlib.contextmanager
    def collecting(self, about: str | None = None) -> Iterator[None]:
        """Note the body's InputError, and go on after the body."""
        try:
            yield
        except InputError as fault:
            self.add(fault, about)

    def raise_any(self) -> None:
        if found := list(self._found.values()):
            raise found[0] if len(found) == 1 else ManyFaults(found) from None

    def build(
        self,
        make: Callable[[Mapping[str, object]], T],
        values: Mapping[str, object],
        required: Mapping[str, object],
    ) -> T:
        """Return `make(values)` if there is no fault at all, else raise every fault that can be found.

        `make` raises only its first fault. The next shows once the flag behind that one is set aside: left
        out or, if it is among `required`, given the harmless value that stands there.
        """
        while fault := _first_fault(make, values):
            named = set(re.findall(r"--(\w+)", str(fault)))
            # A fault that names a flag which is set aside may be only a consequence of that.
            if named.isdisjoint(self._unsettled):
                self.add(fault)
            for name in sorted({**values, **required}, key=lambda name: name not in named):
                rest = {key: value for key, value in values.items() if key != name}
                if name in required:
                    rest[name] = required[name]
                if str(_first_fault(make, rest)) != str(fault):
                    self._unsettled.add(name)
                    values = rest
                    break
            else:
                break
        self.raise_any()
        return make(values)


def _first_fault(
    make: Callable[[Mapping[str, object]], object], values: Mapping[str, object]
) -> InputError | None:
    try:
        make(values)
    except InputError as fault:
        return fault
    return None
