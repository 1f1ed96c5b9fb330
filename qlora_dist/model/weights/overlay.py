"""A reader that gives some tensors from memory in place of those in the files."""

from collections.abc import Mapping

from torch import Tensor

from qlora_dist.model.weights.reader import WeightReader


class OverlaidReader(WeightReader):
    def __init__(self, reader: WeightReader, tensors: Mapping[str, Tensor]) -> None:
        vars(self).update(vars(reader))
        self._inner = reader
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name in self._inner

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._tensors:
            return self._tensors[name].reshape(-1)[start:stop]
        return self._inner.read(name, start, stop)
