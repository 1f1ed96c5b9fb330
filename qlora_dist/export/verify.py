"""The proof that a merged folder is the model that was trained, part by part and in float32."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from qlora_dist.config.model import ModelSettings
from qlora_dist.errors import ExplainedError
from qlora_dist.export.base import DenseWeights
from qlora_dist.export.streamed import Part, StreamedModel
from qlora_dist.model.skeleton import build_skeleton
from qlora_dist.model.source import open_model
from qlora_dist.model.weights.files import WeightFiles
from qlora_dist.model.weights.reader import WeightReader

# Before rounding, merged and unmerged differ only in the order of float32 sums.
_FLOAT32_NOISE, _SHARE_OF_EFFECT = 1e-4, 0.01
# Rounding moves a block's output by about half the type's epsilon, and sharp attention by several times that.
_EPSILONS_ALLOWED = 16


class MergeFailed(ExplainedError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The merge failed its check, so nothing was written: {cause}",
            "Use the adapter unmerged, with peft or `qlora-dist generate`. If a second try fails too, report it"
            " with adapter_config.json.",
        )


@dataclass(frozen=True)
class Expected:
    """One part's output on the probe tokens, from the base with the unmerged adapter."""

    label: str
    output: Tensor
    effect: Tensor
    """For each token, how far the adapter moves that output."""


@dataclass
class Evidence:
    """What merging leaves for the check of the files."""

    input_ids: Tensor
    outputs: list[Expected] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)
    largest_weight: float = 0.0


@dataclass(frozen=True)
class Difference:
    """Shares of a part's output, for its median token."""

    label: str
    error: float
    effect: float


def distances(output: Tensor, reference: Tensor) -> Tensor:
    """For each token, as a share of the reference's length."""
    return ((output - reference).norm(dim=-1) / reference.norm(dim=-1).clamp_min(1e-30)).flatten()


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def check_arithmetic(part: Part, merged: Tensor, expected: Expected) -> None:
    """Before rounding, which would hide a small adapter that was merged wrongly."""
    errors = distances(merged, expected.output)
    wrong = ~(errors <= _FLOAT32_NOISE + _SHARE_OF_EFFECT * expected.effect)
    # A near tie in a router may send one token to another expert.
    if wrong.sum() > (0 if part.is_embedding_layer else 1):
        raise MergeFailed(f"before rounding, {part.label} is off by {errors.max():.2%} of its output.")


def check_files(
    folder: Path,
    evidence: Evidence,
    base: WeightReader,
    dtype: torch.dtype,
    trust_remote_code: bool,
    *,
    with_towers: bool,
) -> list[Difference]:
    """Run the model that the folder alone describes, each part on the input that it had with the adapter."""
    source = open_model(ModelSettings(base_model=str(folder), trust_remote_code=trust_remote_code))
    skeleton = build_skeleton(source.config, torch.float32, trust_remote_code, with_towers=with_towers).eval()
    files = WeightFiles(source.weight_files(), source.config)
    _check_unloaded_tensors(files, base)
    weights = DenseWeights(WeightReader(files, skeleton), skeleton)
    model = StreamedModel(skeleton)
    allowed = max(_EPSILONS_ALLOWED * torch.finfo(dtype).eps, 10 * _FLOAT32_NOISE)
    unread, outputs, differences = dict(evidence.checksums), iter(evidence.outputs), []

    def check_bytes(name: str) -> None:
        if name not in weights:
            raise MergeFailed(f"the files lack {name}.")
        if name in unread and unread.pop(name) != checksum(weights.stored(name, weights.stored_dtype(name))):
            raise MergeFailed(f"{name} reads back with other values than were merged.")

    def load(part: Part) -> None:
        for name in part.names:
            check_bytes(name)
            model.put(name, weights.original(name))

    def compare(part: Part, run: Callable[[], Tensor]) -> Tensor:
        expected = next(outputs)
        load(part)
        error = distances(run(), expected.output).median().item()
        model.release(*part.names)
        if not error <= allowed:
            raise MergeFailed(f"as written, {part.label} is off by {error:.2%} of its output.")
        differences.append(Difference(part.label, error, expected.effect.median().item()))
        return expected.output

    load(model.rest)
    model.walk(evidence.input_ids, compare)
    for name in list(unread):
        check_bytes(name)
    return differences


def _check_unloaded_tensors(files: WeightFiles, base: WeightReader) -> None:
    """Text never reaches the towers, so only their bytes can show that they are whole."""
    for key in base.other_keys():
        if files.shapes.get(key) != base.files.shapes[key]:
            raise MergeFailed(f"the files lack the base's {key}.")
        if checksum(files.read(key)) != checksum(base.files.copy(key)):
            raise MergeFailed(f"{key} is not bit for bit the base's.")


def rounding_share(differences: list[Difference]) -> float:
    """The error in the adapted parts, over the adapter's effect. At 1, as much is lost as was learnt."""
    adapted = [it for it in differences if it.effect > 0]
    effect = math.hypot(*(it.effect for it in adapted))
    return math.hypot(*(it.error for it in adapted)) / effect if adapted else 0.0
