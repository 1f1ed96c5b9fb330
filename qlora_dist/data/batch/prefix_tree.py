"""The tree of a micro-batch's examples, in which the tokens that several start with stand once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qlora_dist.ops.segments import NO_PARENT

# Sharing fewer tokens saves less than the extra segment's attention call costs.
SHORTEST_SHARED = 8


@dataclass(frozen=True)
class PrefixTree:
    tokens: list[np.ndarray]
    """Of each segment. A segment comes after its parent."""
    parents: list[int]
    leaves: list[int]
    """For each sequence, its last segment."""

    @classmethod
    def unshared(cls, sequences: Sequence[np.ndarray]) -> "PrefixTree":
        """Make each sequence one segment, in the given order."""
        return cls(list(sequences), [NO_PARENT] * len(sequences), list(range(len(sequences))))

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "PrefixTree":
        """Share every prefix that is worth it."""
        order, overlaps = sort_by_prefix(sequences)
        tree = cls([], [], [0] * len(sequences))
        # Each entry: a range of `order` whose first `depth` tokens are in the tree, ending with `parent`.
        pending = [(0, len(order), 0, NO_PARENT)]
        while pending:
            first, stop, depth, parent = pending.pop()
            sequence = sequences[order[first]]
            if stop - first == 1:
                tree.leaves[order[first]] = tree.add(sequence[depth:], parent)
                continue
            common = min(overlaps[first + 1 : stop])
            if common - depth >= SHORTEST_SHARED:
                parent = tree.add(sequence[depth:common], parent)
                depth = common
            forks = [index for index in range(first + 1, stop) if overlaps[index] == common]
            branches = list(itertools.pairwise([first, *forks, stop]))
            pending += [(*branch, depth, parent) for branch in reversed(branches)]
        return tree

    def add(self, tokens: np.ndarray, parent: int) -> int:
        """Append a segment, and return its number."""
        self.tokens.append(tokens)
        self.parents.append(parent)
        return len(self.tokens) - 1


def sort_by_prefix(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """An order in which sequences that start alike are neighbours, and each one's overlap with the one before.

    An overlap leaves both sequences at least one token of their own.
    """
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    overlaps = [0]
    for left, right in itertools.pairwise(sequences[index] for index in order):
        most = min(len(left), len(right)) - 1
        differs = np.flatnonzero(left[:most] != right[:most])
        overlaps.append(int(differs[0]) if len(differs) else most)
    return order, overlaps


def distinct_tokens(sequences: Sequence[np.ndarray]) -> int:
    """How many tokens the tree of these sequences has."""
    return len(sequences[0]) if len(sequences) == 1 else sum(map(len, PrefixTree.of(sequences).tokens))


def common_prefix(sequences: Sequence[np.ndarray]) -> int:
    """How many leading tokens all sequences share, if that is worth sharing."""
    least = min(sort_by_prefix(sequences)[1][1:], default=0)
    return least if least >= SHORTEST_SHARED else 0


def typical_prefix(sequences: Sequence[np.ndarray]) -> int:
    """How many leading tokens the median sequence shares with its neighbour, if that is worth sharing."""
    _, overlaps = sort_by_prefix(sequences)
    median = sorted(overlaps)[len(overlaps) // 2]
    return median if median >= SHORTEST_SHARED else 0
