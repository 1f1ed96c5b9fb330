"""The layout of a packed row: a forest of segments, in which a token sees its own segment and its ancestors."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

NO_PARENT = -1
MOST_PADDING = 0.25
"""In `padded_groups`, as a share of an example's length."""


@dataclass(frozen=True)
class SegmentRun:
    """Neighbouring segments, whose attention is one call of a kernel."""

    queries: slice
    key_index: Tensor
    """[keys]: for one segment after another, the positions that it sees."""
    bounds: Tensor
    """[2, segments + 1], int32: where each segment's queries and keys start within the run."""
    longest_query: int
    longest_key: int


@dataclass(frozen=True)
class PaddedGroups:
    """A row's examples as a few batches, each padded on the right."""

    batches: list[Tensor]
    """[examples, longest] each: positions in the row."""
    row: Tensor
    """[tokens]: where each position lies once the batches are flattened and joined."""


class Segments:
    """Runs of tokens that lie end to end, each after its parent. A leaf and its ancestors make one example."""

    def __init__(self, lengths: Sequence[int], parents: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.paths: list[list[slice]] = []
        """For each segment, the spans of the row that it sees: its ancestors' from the root on, then its own."""
        for stop, length, parent in zip(itertools.accumulate(lengths), lengths, parents, strict=True):
            ancestors = [] if parent == NO_PARENT else self.paths[parent]
            self.paths.append([*ancestors, slice(stop - length, stop)])
        self.key_lengths = [sum(span.stop - span.start for span in path) for path in self.paths]
        self.shares_tokens = any(parent != NO_PARENT for parent in parents)
        self._device = device

    def positions(self, segment: int) -> np.ndarray:
        """Where in the row the segment's ancestors and its own tokens lie."""
        return np.concatenate([np.arange(span.start, span.stop) for span in self.paths[segment]])

    @functools.cached_property
    def single_runs(self) -> list[SegmentRun]:
        """A run for each segment."""
        return [self._run(segment, segment + 1) for segment in range(len(self.lengths))]

    @functools.cached_property
    def long_runs(self) -> list[SegmentRun]:
        """As few runs as can be, if none may see more keys than the row has tokens."""
        tokens = sum(self.lengths)
        starts = [0]
        keys = 0
        for segment, length in enumerate(self.key_lengths):
            if keys + length > tokens:
                starts.append(segment)
                keys = 0
            keys += length
        return [self._run(*ends) for ends in itertools.pairwise([*starts, len(self.lengths)])]

    @functools.cached_property
    def padded_groups(self) -> PaddedGroups:
        """For layers that know no segments. Examples of like length go together."""
        assert not self.shares_tokens
        groups: list[list[int]] = []
        for segment in sorted(range(len(self.lengths)), key=lambda segment: -self.lengths[segment]):
            if not groups or self.lengths[segment] * (1 + MOST_PADDING) < self.lengths[groups[-1][0]]:
                groups.append([])
            groups[-1].append(segment)
        batches = []
        row = np.empty(sum(self.lengths), dtype=np.int64)
        start = 0
        for group in groups:
            longest = self.lengths[group[0]]
            positions = [self.positions(segment) for segment in group]
            for own in positions:
                row[own] = np.arange(start, start + len(own))
                start += longest
            batches.append(np.stack([np.pad(own, (0, longest - len(own)), "edge") for own in positions]))
        return PaddedGroups([to_device(it, self._device) for it in batches], to_device(row, self._device))

    @functools.cached_property
    def owners(self) -> Tensor:
        """int32 [1, tokens]: each position's segment."""
        numbers = np.arange(len(self.lengths), dtype=np.int32)
        return to_device(np.repeat(numbers, self.lengths)[None], self._device)

    def _run(self, first: int, stop: int) -> SegmentRun:
        queries = self.lengths[first:stop]
        keys = self.key_lengths[first:stop]
        key_index = np.concatenate([self.positions(segment) for segment in range(first, stop)])
        return SegmentRun(
            queries=slice(self.paths[first][-1].start, self.paths[stop - 1][-1].stop),
            key_index=to_device(key_index, self._device),
            bounds=to_device(np.cumsum([[0, *queries], [0, *keys]], axis=1, dtype=np.int32), self._device),
            longest_query=max(queries),
            longest_key=max(keys),
        )


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device's queue, as a copy from pageable memory would."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
