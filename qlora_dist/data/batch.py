"""Batching: each update's examples, their split into micro-batches, and their packed or padded tensors."""

import bisect
import heapq
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.cache import IGNORE_LABEL, Example
from qlora_dist.kernels.attention import NO_PARENT, Segments, to_device

# Sharing fewer tokens saves less than the extra segment's attention call costs.
MIN_SHARED_PREFIX = 8

# What a round of micro-batches costs beside its tokens, in tokens.
_MICRO_BATCH_OVERHEAD = 64

# Runs on a rank that has no example left, because a sharded model needs every rank in every pass.
DUMMY_EXAMPLE = Example(np.zeros(2, dtype=np.int64), np.full(2, IGNORE_LABEL, dtype=np.int64))


@dataclass(frozen=True)
class PrefixTree:
    """A micro-batch's sequences as a tree of segments, in which a shared prefix stands once."""

    tokens: list[np.ndarray]
    """The tokens of each segment. A segment comes after its parent."""
    parents: list[int]
    leaves: list[int]
    """For each sequence, its last segment."""

    @classmethod
    def unshared(cls, sequences: Sequence[np.ndarray]) -> "PrefixTree":
        """Builds a tree with one segment for each sequence, in the given order."""
        return cls(list(sequences), [NO_PARENT] * len(sequences), list(range(len(sequences))))

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], *, as_trie: bool = False) -> "PrefixTree":
        """Builds the tree that shares every prefix that is long enough to pay off or, as a trie, every one."""
        order, overlaps = sort_by_prefix(sequences)
        tree = cls([], [], [0] * len(sequences))
        # Each entry: a range of `order` whose first `depth` tokens are in the tree, ending with `parent`.
        pending = [(0, len(order), 0, NO_PARENT)]
        while pending:
            first, stop, depth, parent = pending.pop()
            sequence = sequences[order[first]]
            if stop - first == 1:
                tree.leaves[order[first]] = tree.add_segment(sequence[depth:], parent)
                continue
            common = min(overlaps[first + 1 : stop])
            if common - depth >= (1 if as_trie else MIN_SHARED_PREFIX):
                parent = tree.add_segment(sequence[depth:common], parent)
                depth = common
            forks = [index for index in range(first + 1, stop) if overlaps[index] == common]
            branches = list(itertools.pairwise([first, *forks, stop]))
            pending += [(*branch, depth, parent) for branch in reversed(branches)]
        return tree

    def add_segment(self, tokens: np.ndarray, parent: int) -> int:
        """Appends a segment, and returns its number."""
        self.tokens.append(tokens)
        self.parents.append(parent)
        return len(self.tokens) - 1


def sort_by_prefix(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Sorts sequences so that those that start alike are neighbours, and gives each one's overlap with the last.

    An overlap leaves both sequences at least one token of their own.
    """
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    overlaps = [0]
    for left, right in itertools.pairwise(sequences[index] for index in order):
        most = min(len(left), len(right)) - 1
        differs = np.flatnonzero(left[:most] != right[:most])
        overlaps.append(int(differs[0]) if len(differs) else most)
    return order, overlaps


def count_prefix_tree_tokens(sequences: Sequence[np.ndarray], *, as_trie: bool = False) -> int:
    """How many tokens the tree of these sequences has."""
    return sum(
        map(len, sequences if len(sequences) == 1 else PrefixTree.of(sequences, as_trie=as_trie).tokens)
    )


def common_prefix_length(sequences: Sequence[np.ndarray]) -> int:
    """How many leading tokens all sequences share, if that is worth sharing."""
    least = min(sort_by_prefix(sequences)[1][1:], default=0)
    return least if least >= MIN_SHARED_PREFIX else 0


def median_prefix_length(sequences: Sequence[np.ndarray]) -> int:
    """How many leading tokens the median sequence shares with its neighbour, if that is worth sharing."""
    _, overlaps = sort_by_prefix(sequences)
    median = statistics.median_high(overlaps)
    return median if median >= MIN_SHARED_PREFIX else 0


def pack_best_fit(lengths: np.ndarray, max_length: int, seed: int) -> list[list[int]]:
    """Packs examples into sequences of at most `max_length`, by best-fit decreasing. The seed breaks ties."""
    shuffled = np.random.default_rng(seed).permutation(len(lengths))
    order = shuffled[np.argsort(-lengths[shuffled].astype(np.int64), kind="stable")]
    rows: list[list[int]] = []
    open_rows: dict[int, list[list[int]]] = {}
    spaces: list[int] = []
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        tightest = bisect.bisect_left(spaces, length)
        if tightest == len(spaces):
            space, row = max_length, list[int]()
            rows.append(row)
        else:
            space = spaces[tightest]
            row = open_rows[space].pop()
            if not open_rows[space]:
                del open_rows[spaces.pop(tightest)]
        row.append(example)
        if space - length not in open_rows:
            bisect.insort(spaces, space - length)
        open_rows.setdefault(space - length, []).append(row)
    return rows


class GlobalBatchSampler:
    """Chooses each update's examples from the seed, the data and the global batch size. It knows no ranks."""

    def __init__(
        self,
        lengths: np.ndarray,
        batch_size: int,
        seed: int,
        pack_to: int | None = None,
        *,
        continues: np.ndarray | None = None,
    ) -> None:
        """A group is an example and those after it for which `continues` is true. It counts as one example."""
        firsts = np.arange(len(lengths)) if continues is None else np.flatnonzero(~continues)
        self._group_bounds = np.append(firsts, len(lengths))
        # A group's examples open alike, so the longest stands for them all in a packed sequence.
        self._rows = (
            None if pack_to is None else pack_best_fit(np.maximum.reduceat(lengths, firsts), pack_to, seed)
        )
        self._count = len(firsts if self._rows is None else self._rows)
        self._batch_size = batch_size
        self._seed = seed
        self._epoch_order: tuple[int, np.ndarray] = (-1, np.empty(0))
        self.steps_per_epoch = math.ceil(self._count / batch_size)

    def examples(self, step: int) -> list[int]:
        """Returns the examples of the update that follows `step` finished ones. An epoch's last may be smaller."""
        epoch, position = divmod(step, self.steps_per_epoch)
        known_epoch, order = self._epoch_order
        if known_epoch != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._count)
            self._epoch_order = (epoch, order)
        chosen = order[position * self._batch_size : (position + 1) * self._batch_size].tolist()
        groups = chosen if self._rows is None else [group for row in chosen for group in self._rows[row]]
        return [example for group in groups for example in range(*self._group_bounds[group : group + 2])]


@dataclass(frozen=True)
class MicroBatchLimit:
    """The most tokens and examples that one micro-batch may hold."""

    tokens: int
    examples: int | None = None
    """A group of examples that must stay together counts as one."""
    padded: bool = False


@dataclass(frozen=True)
class _MicroBatchBin:
    """Some groups of an update, and what they take together."""

    groups: tuple[int, ...] = ()
    tokens: int = 0
    """Without those that all groups of the update start with."""
    rows: int = 0
    longest: int = 0

    def merged_with(self, other: "_MicroBatchBin", shared: int = 0) -> "_MicroBatchBin":
        tokens = self.tokens + other.tokens - shared
        return _MicroBatchBin(
            self.groups + other.groups, tokens, self.rows + other.rows, max(self.longest, other.longest)
        )

    def fits_limit(self, limit: MicroBatchLimit) -> bool:
        tokens = self.rows * self.longest if limit.padded else self.tokens
        return len(self.groups) == 1 or (
            tokens <= limit.tokens and len(self.groups) <= (limit.examples or math.inf)
        )


def split_into_micro_batches(
    groups: Sequence[Sequence[np.ndarray]],
    world_size: int,
    limit: MicroBatchLimit,
    *,
    share: bool = False,
    as_trie: bool = False,
) -> list[list[list[int]]]:
    """Splits an update into each rank's micro-batches, as positions in `groups`.

    A group is the token ids of examples that stay together.
    Every rank gets as many micro-batches, some perhaps empty, and those that run together cost about the same.
    With `share`, a micro-batch computes each prefix once, so groups with the same one are kept together.
    """
    order, overlaps = sort_by_prefix([group[0] for group in groups]) if share else ([], [0])
    common = min(overlaps[1:], default=0)
    common = common if common >= MIN_SHARED_PREFIX else 0
    limit = MicroBatchLimit(limit.tokens - common, limit.examples, limit.padded)
    singles = [
        _MicroBatchBin(
            (position,),
            (count_prefix_tree_tokens(group, as_trie=as_trie) if share else sum(map(len, group))) - common,
            len(group),
            max(map(len, group)),
        )
        for position, group in enumerate(groups)
    ]
    candidates = [singles]
    # The tree may leave an overlap's last few tokens unshared, so only the rest is counted on.
    savings = [max(0, overlap - common - (MIN_SHARED_PREFIX - 1)) for overlap in overlaps]
    if any(savings):
        neighbours = [singles[position] for position in order]
        for tokens in _prefix_bundle_sizes(singles, limit.tokens, world_size):
            candidates.append(
                list(_bundle_by_prefix(neighbours, savings, MicroBatchLimit(tokens, limit.examples)))
            )

    def duration(bins: list[_MicroBatchBin]) -> int:
        return sum(fullest.tokens + common + _MICRO_BATCH_OVERHEAD for fullest in bins[::world_size])

    bins = min((_balance_micro_batches(loads, world_size, limit) for loads in candidates), key=duration)
    return [[list(load.groups) for load in bins[rank::world_size]] for rank in range(world_size)]


def _prefix_bundle_sizes(singles: list[_MicroBatchBin], most: int, world_size: int) -> Iterator[int]:
    """Yields the bundle sizes to try: large ones share the most, and small ones keep more ranks busy."""
    tokens = min(most, sum(load.tokens for load in singles))
    shortest = min(load.tokens for load in singles)
    yield tokens
    while world_size > 1 and (tokens := int(0.8 * tokens)) > shortest:
        yield tokens


def _bundle_by_prefix(
    neighbours: list[_MicroBatchBin], savings: list[int], limit: MicroBatchLimit
) -> Iterator[_MicroBatchBin]:
    """Joins neighbours that share tokens. Where they are too many, cuts where about the fewest are shared."""
    first = 0
    while first < len(neighbours):
        growing = [neighbours[first]]
        while (stop := first + len(growing)) < len(neighbours) and savings[stop]:
            joined = growing[-1].merged_with(neighbours[stop], savings[stop])
            if not joined.fits_limit(limit):
                stop = min(range(stop, first, -1), key=lambda cut: savings[cut].bit_length())
                break
            growing.append(joined)
        yield growing[stop - first - 1]
        first = stop


def _balance_micro_batches(
    loads: list[_MicroBatchBin], world_size: int, limit: MicroBatchLimit
) -> list[_MicroBatchBin]:
    """Spreads `loads` over the fewest rounds of micro-batches, the fullest first."""
    loads = sorted(loads, key=lambda load: -load.tokens)
    by_tokens = sum(load.tokens for load in loads) / max(limit.tokens, loads[0].tokens)
    by_count = sum(len(load.groups) for load in loads) / (limit.examples or math.inf)
    rounds = max(1, math.ceil(max(by_tokens, by_count) / world_size))
    while (bins := _fill_lightest_bins(loads, rounds * world_size, limit)) is None:
        rounds += 1
    return sorted(bins, key=lambda load: -load.tokens)


def _fill_lightest_bins(
    loads: list[_MicroBatchBin], count: int, limit: MicroBatchLimit
) -> list[_MicroBatchBin] | None:
    """Puts each load into the lightest of `count` bins that has room for it."""
    bins = [_MicroBatchBin()] * count
    lightest = [(0, index) for index in range(count)]
    for load in loads:
        passed_over = []
        while lightest:
            tokens, index = heapq.heappop(lightest)
            if (joined := bins[index].merged_with(load)).fits_limit(limit):
                break
            passed_over.append((tokens, index))
        else:
            return None
        bins[index] = joined
        for entry in (*passed_over, (joined.tokens, index)):
            heapq.heappush(lightest, entry)
    return bins


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch as one packed sequence, with the positions whose log-probabilities are needed."""

    input_ids: Tensor
    """[1, tokens]"""
    position_ids: Tensor
    """[1, tokens]"""
    segments: Segments
    predict_from: Tensor
    """[supervised]: the position whose output predicts each target, one example after another."""
    needed: Tensor
    """Those positions, each once."""
    targets: Tensor
    """[supervised]"""
    own: Tensor | None
    """If given, those three are only a span's, and this says which of the sequence's `pairs` they are."""
    pairs: int
    repeats: Tensor | None
    """[supervised]: if given, `predict_from` and `targets` have each pair only once, and this says which is whose."""
    leaves: list[int]
    """Each example's last segment."""


@dataclass(frozen=True)
class PaddedBatch:
    """A micro-batch as a padded tensor with a row for each example."""

    input_ids: Tensor
    """[examples, longest], padded on the right"""
    attention_mask: Tensor
    """[examples, longest]"""
    predict_from: Tensor
    """[supervised]: the positions that predict something, counted through all rows."""
    targets: Tensor
    """[supervised]"""


def flatten_prefix_tree(tree: PrefixTree, device: torch.device) -> tuple[Segments, np.ndarray]:
    """Returns the tree's segments end to end, and each token's position in its own sequence."""
    segments = Segments([len(tokens) for tokens in tree.tokens], tree.parents, device)
    ends = zip(segments.lengths, segments.key_lengths, strict=True)
    return segments, np.concatenate([np.arange(stop - length, stop) for length, stop in ends])


def collate_packed(
    examples: Sequence[Example],
    device: torch.device,
    *,
    share: bool,
    as_trie: bool = False,
    merges_repeats: bool = True,
    local_span: Callable[[int], slice] | None = None,
) -> PackedBatch:
    """Packs the examples into one sequence. With `share`, a prefix that several have stands once.

    Given the sequence's length, `local_span` says for which positions this rank computes the head.
    """
    sequences = [example.input_ids for example in examples]
    tree = PrefixTree.of(sequences, as_trie=as_trie) if share else PrefixTree.unshared(sequences)
    segments, positions = flatten_prefix_tree(tree, device)
    predict_from = []
    targets = []
    for example, leaf in zip(examples, tree.leaves, strict=True):
        before_target = np.flatnonzero(example.labels[1:] != IGNORE_LABEL)
        predict_from.append(segments.positions(leaf)[before_target])
        targets.append(example.labels[before_target + 1])
    pairs = np.stack([np.concatenate(predict_from), np.concatenate(targets)])
    repeats = None
    if merges_repeats and (as_trie or pairs.shape[1] > len(positions)):
        # A supervised prefix would go through the head once for each example.
        pairs, repeats = np.unique(pairs, axis=1, return_inverse=True)
    count, own = pairs.shape[1], None
    if local_span:
        span = local_span(len(positions))
        own = np.flatnonzero((span.start <= pairs[0]) & (pairs[0] < span.stop))
        pairs = pairs[:, own] - [[span.start], [0]]
    return PackedBatch(
        own=None if own is None else to_device(own, device),
        pairs=count,
        leaves=tree.leaves,
        input_ids=to_device(np.concatenate(tree.tokens)[None], device),
        position_ids=to_device(positions[None], device),
        segments=segments,
        predict_from=to_device(pairs[0].copy(), device),
        needed=to_device(np.unique(pairs[0]), device),
        targets=to_device(pairs[1].copy(), device),
        repeats=None if repeats is None else to_device(repeats.ravel(), device),
    )


def collate_padded(examples: Sequence[Example], device: torch.device) -> PaddedBatch:
    """Pads the examples on the right to the length of the longest."""
    shape = (len(examples), max(len(example.input_ids) for example in examples))
    input_ids, mask, next_labels = (np.full(shape, fill, dtype=np.int64) for fill in (0, 0, IGNORE_LABEL))
    for row, example in enumerate(examples):
        length = len(example.input_ids)
        input_ids[row, :length] = example.input_ids
        mask[row, :length] = 1
        next_labels[row, : len(example.labels) - 1] = example.labels[1:]
    is_supervised = next_labels != IGNORE_LABEL
    arrays = (input_ids, mask, np.flatnonzero(is_supervised), next_labels[is_supervised])
    return PaddedBatch(*(to_device(array, device) for array in arrays))
