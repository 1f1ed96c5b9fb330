"""A checkpoint's safetensors files as dense tensors by key, of which any rows can be read alone."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from qlora_dist.errors import InputError
from qlora_dist.model.quantization.shipped import EncodedWeight, find_encoded, is_activation_scale
from qlora_dist.model.quantization.table import Codes

_HASHED_WHOLE_UP_TO = 2**29  # elements in the model
_SAMPLED_ROWS = 16
# Every format's blocks and packed zero points end at a multiple of this many rows.
_ROWS_TOGETHER = 256


class WeightFiles:
    """`config` is the published one, which says how the files are quantised."""

    def __init__(self, paths: Sequence[Path], config: PreTrainedConfig) -> None:
        self._paths: dict[str, Path] = {}
        self._stored_shapes: dict[str, list[int]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        self._paths[key], self._stored_shapes[key] = path, file.get_slice(key).get_shape()
            except SafetensorError as error:
                raise InputError(f"{path} is damaged: {error}", "Download or copy it again.") from None
        self._encoded = find_encoded(config, self._stored_shapes, self._stored)
        self._dense_dtype: torch.dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
        parts = {key for weight in self._encoded.values() for key in weight.keys.values()}
        if lacking := parts - self._paths.keys():
            raise InputError(f"The weight files lack {min(lacking)}.", "Download or copy them again.")
        self.shapes = {
            key: shape
            for key, shape in self._stored_shapes.items()
            if key not in parts and not (parts and is_activation_scale(key))
        } | {key: weight.shape for key, weight in self._encoded.items()}

    def dtype(self, key: str) -> torch.dtype:
        """Of a quantised tensor, the type that it had before."""
        return self._dense_dtype if key in self._encoded else self._stored(key).dtype

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """A quantised tensor comes in float32. Any other comes as it is stored, and maps the file."""
        if key in self._encoded:
            return self._decoded(self._encoded[key], rows or slice(0, self.shapes[key][0]))
        return self._stored(key)[rows or ...]

    def copy(self, key: str) -> Tensor:
        """The tensor as an unquantised checkpoint stores it."""
        return self.read(key).to(self.dtype(key), copy=True)

    def is_packed(self, key: str) -> bool:
        """Whether bitsandbytes stored it in 4 bits."""
        return key in self._encoded and "absmax" in self._encoded[key].keys

    def has_codes(self, key: str) -> bool:
        """Whether it is stored in 4 bits that `codes` gives."""
        return key in self._encoded and self._encoded[key].as_codes is not None

    def codes(self, key: str) -> Codes:
        weight = self._encoded[key]
        assert weight.as_codes
        return weight.as_codes(self.parts(key), weight.shape)

    def parts(self, key: str) -> dict[str, Tensor]:
        """Of a quantised tensor, as they are stored."""
        return {name: self._stored(part) for name, part in self._encoded[key].keys.items()}

    def fingerprint(self) -> str:
        """Of the content, whatever the files' names. Past a gigabyte or so, of rows from each tensor."""
        digest = hashlib.sha256()
        is_small = sum(map(math.prod, self._stored_shapes.values())) <= _HASHED_WHOLE_UP_TO
        for key, shape in sorted(self._stored_shapes.items()):
            digest.update(f"{key}{shape}".encode())
            rows = self._stored(key)
            if not is_small and len(shape) > 1:
                rows = rows.flatten(0, -2)
                rows = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
            digest.update(rows.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _stored(self, key: str) -> Tensor:
        # Opened anew each time, so that the pages read leave this process with the tensor.
        with safe_open(self._paths[key], "pt") as file:
            return file.get_tensor(key)

    def _decoded(self, weight: EncodedWeight, rows: slice) -> Tensor:
        count, *others = weight.shape
        step = 1 if len(others) > 1 else _ROWS_TOGETHER
        step = step if weight.has_rows and count % step == 0 else count
        first = rows.start // step * step
        last = -(-rows.stop // step) * step
        parts = {name: self._stored(key) for name, key in weight.keys.items()}
        for name, part in parts.items():
            if part.ndim and len(part) * step % count == 0:
                parts[name] = part[first * len(part) // count : last * len(part) // count]
        return weight.decode(parts, [last - first, *others])[rows.start - first : rows.stop - first]
