"""A micro-batch's examples as tensors: one packed row, or a padded row for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.batch.prefix_tree import PrefixTree
from qlora_dist.data.cache.store import IGNORE_LABEL, Example
from qlora_dist.ops.segments import Segments, to_device

# Runs on a rank that has no example left, because a sharded model needs every rank in every pass.
FILLER = Example(np.zeros(2, dtype=np.int64), np.full(2, IGNORE_LABEL, dtype=np.int64))


@dataclass(frozen=True)
class PackedRow:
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
    """If given, those three are only a span's, and this says which of the row's `pairs` they are."""
    pairs: int
    repeats: Tensor | None
    """[supervised]: if given, `predict_from` and `targets` have each pair only once, and this says which is whose."""
    leaves: list[int]
    """Each example's last segment."""


@dataclass(frozen=True)
class PaddedRows:
    input_ids: Tensor
    """[examples, longest], padded on the right"""
    attention_mask: Tensor
    """[examples, longest]"""
    predict_from: Tensor
    """[supervised]: the positions that predict something, counted through all rows."""
    targets: Tensor
    """[supervised]"""


def lay_out(tree: PrefixTree, device: torch.device) -> tuple[Segments, np.ndarray]:
    """The tree's segments end to end, and each token's position in its own sequence."""
    segments = Segments([len(tokens) for tokens in tree.tokens], tree.parents, device)
    ends = zip(segments.lengths, segments.key_lengths, strict=True)
    return segments, np.concatenate([np.arange(stop - length, stop) for length, stop in ends])


def pack_row(
    examples: Sequence[Example],
    device: torch.device,
    *,
    share: bool,
    own_span: Callable[[int], slice] | None = None,
) -> PackedRow:
    """Lay the examples end to end. With `share`, the tokens that several start with stand once.

    Given the row's length, `own_span` says for which positions this rank computes the head.
    """
    sequences = [example.input_ids for example in examples]
    tree = PrefixTree.of(sequences) if share else PrefixTree.unshared(sequences)
    segments, positions = lay_out(tree, device)
    predict_from = []
    targets = []
    for example, leaf in zip(examples, tree.leaves, strict=True):
        before_target = np.flatnonzero(example.labels[1:] != IGNORE_LABEL)
        predict_from.append(segments.positions(leaf)[before_target])
        targets.append(example.labels[before_target + 1])
    pairs = np.stack([np.concatenate(predict_from), np.concatenate(targets)])
    repeats = None
    if pairs.shape[1] > len(positions):
        # A supervised prefix would go through the head once for each example.
        pairs, repeats = np.unique(pairs, axis=1, return_inverse=True)
    count, own = pairs.shape[1], None
    if own_span:
        span = own_span(len(positions))
        own = np.flatnonzero((span.start <= pairs[0]) & (pairs[0] < span.stop))
        pairs = pairs[:, own] - [[span.start], [0]]
    return PackedRow(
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


def pad_rows(examples: Sequence[Example], device: torch.device) -> PaddedRows:
    """Give each example a row as long as the longest."""
    shape = (len(examples), max(len(example.input_ids) for example in examples))
    input_ids, mask, next_labels = (np.full(shape, fill, dtype=np.int64) for fill in (0, 0, IGNORE_LABEL))
    for row, example in enumerate(examples):
        length = len(example.input_ids)
        input_ids[row, :length] = example.input_ids
        mask[row, :length] = 1
        next_labels[row, : length - 1] = example.labels[1:]
    is_supervised = next_labels != IGNORE_LABEL
    arrays = (input_ids, mask, np.flatnonzero(is_supervised), next_labels[is_supervised])
    return PaddedRows(*(to_device(array, device) for array in arrays))
