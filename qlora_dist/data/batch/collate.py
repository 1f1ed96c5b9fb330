"""A micro-batch's examples as tensors: end to end for the fast step, padded for the plain one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.cache.store import IGNORE_LABEL, Example
from qlora_dist.ops.attention import Segments

# Runs on a rank that has no example left, because a sharded model needs every rank in every pass.
FILLER = Example(np.zeros(2, dtype=np.int64), np.full(2, IGNORE_LABEL, dtype=np.int64))
# A shorter prefix saves less than its extra attention call costs.
_SHORTEST_SHARED_PREFIX = 8


@dataclass(frozen=True)
class PackedRow:
    input_ids: Tensor
    """[1, tokens]"""
    position_ids: Tensor
    """[1, tokens]"""
    segments: Segments
    predict_from: Tensor
    """[supervised]: the position whose output predicts each target."""
    needed: Tensor
    """Those positions, each once."""
    targets: Tensor
    """[supervised]"""


@dataclass(frozen=True)
class PaddedRows:
    """Each [examples, longest], padded on the right."""

    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor


def shared_prefix(examples: Sequence[Example]) -> int:
    """How many leading tokens are worth computing once. Each example keeps at least one of its own."""
    if len(examples) < 2:
        return 0
    longest = min(len(example.input_ids) for example in examples) - 1
    heads = np.stack([example.input_ids[:longest] for example in examples])
    differs = np.flatnonzero((heads != heads[0]).any(axis=0))
    length = int(differs[0]) if len(differs) else longest
    return length if length >= _SHORTEST_SHARED_PREFIX else 0


def pack_row(examples: Sequence[Example], prefix: int, device: torch.device) -> PackedRow:
    input_ids, positions = [examples[0].input_ids[:prefix]], [np.arange(prefix)]
    predict_from, targets = [], []
    start = prefix
    for example in examples:
        length = len(example.input_ids)
        input_ids.append(example.input_ids[prefix:])
        positions.append(np.arange(prefix, length))
        before_target = np.flatnonzero(example.labels[1:] != IGNORE_LABEL)
        predict_from.append(np.where(before_target < prefix, before_target, before_target - prefix + start))
        targets.append(example.labels[before_target + 1])
        start += length - prefix
    return PackedRow(
        input_ids=_to_device(np.concatenate(input_ids)[None], device),
        position_ids=_to_device(np.concatenate(positions)[None], device),
        segments=Segments([len(own) for own in input_ids[1:]], prefix, device),
        predict_from=_to_device(np.concatenate(predict_from), device),
        needed=_to_device(np.unique(np.concatenate(predict_from)), device),
        targets=_to_device(np.concatenate(targets), device),
    )


def pad_rows(examples: Sequence[Example], device: torch.device) -> PaddedRows:
    shape = (len(examples), max(len(example.input_ids) for example in examples))
    input_ids, mask, labels = (np.full(shape, fill, dtype=np.int64) for fill in (0, 0, IGNORE_LABEL))
    for row, example in enumerate(examples):
        length = len(example.input_ids)
        input_ids[row, :length], mask[row, :length], labels[row, :length] = (
            example.input_ids,
            1,
            example.labels,
        )
    return PaddedRows(*(_to_device(array, device) for array in (input_ids, mask, labels)))


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would wait for the device's queue.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
