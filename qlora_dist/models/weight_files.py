"""Reads a checkpoint's safetensors files as dense tensors, and decodes those that ship quantised."""

import functools
import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig

from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.models.quant_formats import E2M1, INT4, Native4BitCodes, dequantize, load_prequantized_4bit

WeightParts = dict[str, Tensor]
Shapes = Mapping[str, list[int]]
ReadTensor = Callable[[str], Tensor]

_NATIVE_4BIT_FORMATS = {
    "pack-quantized": "int4",
    "nvfp4-pack-quantized": "nvfp4",
    "mxfp4-pack-quantized": "mxfp4",
}
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
# Only kernels that quantise the activations or the cache use these.
_ACTIVATION_SCALES = re.compile(
    r"[._](activation_scale|qscale_act|(input|output)_(global_scale|scale|scale_ub|zero_point))$|\.(k|v|kv|q)_scale$"
)

_HASHED_WHOLE_UP_TO = 2**29  # elements in the model
_SAMPLED_ROWS = 16
# Every format's blocks and packed zero points end at a multiple of this many rows.
_ROW_ALIGNMENT = 256


@dataclass(frozen=True)
class PrequantizedWeight:
    """A weight that a checkpoint stores quantised: which tensors make it up, and how it is dequantised."""

    shape: list[int]
    """The shape of the dense weight."""
    keys: dict[str, str]
    """The files' key for each of its parts."""
    decode: Callable[[WeightParts, list[int]], Tensor]
    """Takes the parts of some whole rows, and the shape of those."""
    has_rows: bool = True
    """Whether its parts can be cut along their first dimension."""
    as_codes: Callable[[WeightParts, list[int]], Native4BitCodes] | None = None
    """For 4 bits that can be held as they are. Takes all its parts, and its shape."""


def quantization_config(config: PreTrainedConfig) -> dict:
    """Return the checkpoint's quantisation config, empty if it has none. A wrapper may keep it with its decoder's."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next(filter(None, found), {})


def checkpoint_quant_method(config: PreTrainedConfig, model: str) -> str | None:
    """Return the checkpoint's `quant_method`, and refuse one that can't be read."""
    if not (stored := quantization_config(config)):
        return None
    method = stored.get("quant_method", "bitsandbytes")
    if method not in _WEIGHT_FINDERS or (method == "bitsandbytes" and not stored.get("load_in_4bit")):
        kind = "bitsandbytes' 8 bits" if method == "bitsandbytes" else method
        raise _unsupported_format_error(
            f"{model} is stored as {kind}. Only bitsandbytes' 4 bits, MXFP4, FP8 and compressed-tensors are read."
        )
    is_sparse = (stored.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if is_sparse or stored.get("transform_config"):
        raise _unsupported_format_error(
            f"{model} is stored {'sparse' if is_sparse else 'rotated'}, which can't be undone here."
        )
    return method


def native_4bit_format(config: PreTrainedConfig) -> str | None:
    """Return the --quantization that holds the checkpoint's 4-bit codes as they are, if there is one."""
    stored = quantization_config(config)
    if stored.get("quant_method") != "compressed-tensors":
        return "mxfp4" if stored.get("quant_method") == "mxfp4" else None
    return next(
        filter(None, (_native_format_of_group(group, stored) for group in stored["config_groups"].values())),
        None,
    )


def resolve_quantization(config: PreTrainedConfig, settings: Settings) -> str:
    """Return a run's --quantization: in place of NF4, the base's own 4 bits. Earlier releases rounded those again."""
    asked = settings.model.quantization
    own = native_4bit_format(config) if asked == "nf4" and settings.data.rules >= 3 else None
    return own or asked


def _native_format_of_group(group: dict, config: dict) -> str | None:
    weights = group.get("weights") or {}
    has_scales_along_rows = weights.get("strategy") in ("group", "tensor_group", "channel")
    name = group.get("format") or config.get("format")
    return (
        _NATIVE_4BIT_FORMATS.get(name or "")
        if weights.get("num_bits") == 4 and has_scales_along_rows
        else None
    )


def find_prequantized_weights(
    config: PreTrainedConfig, shapes: Shapes, read: ReadTensor
) -> dict[str, PrequantizedWeight]:
    """Find the checkpoint's quantised weights, by the key that each would have in an unquantised one."""
    method = checkpoint_quant_method(config, "The base")
    return _WEIGHT_FINDERS[method](quantization_config(config), shapes, read) if method else {}


def is_activation_scale(key: str) -> bool:
    """Whether a quantised checkpoint's tensor means nothing once the weights are dense."""
    return bool(_ACTIVATION_SCALES.search(key))


def _unsupported_format_error(cause: str) -> InputError:
    return InputError(cause, "Give the unquantised model; it is quantised while loading.")


def _find_bnb_weights(_config: dict, shapes: Shapes, read: ReadTensor) -> dict[str, PrequantizedWeight]:
    from bitsandbytes.utils import unpack_tensor_to_dict

    found = {}
    for state in (key for key in shapes if ".quant_state.bitsandbytes__" in key):
        key, _, kind = state.partition(".quant_state.")
        parts = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", f"quant_state.{kind}")
        keys = {"codes": key} | {part: f"{key}.{part}" for part in parts if f"{key}.{part}" in shapes}
        shape = list(unpack_tensor_to_dict(read(state))["shape"])
        found[key] = PrequantizedWeight(shape, keys, _dequantize_bnb, has_rows=False)
    return found


def _dequantize_bnb(parts: WeightParts, _shape: list[int]) -> Tensor:
    return dequantize(*load_prequantized_4bit(parts.pop("codes"), parts, torch.float32, torch.device("cpu")))


def _find_mxfp4_weights(_config: dict, shapes: Shapes, _read: ReadTensor) -> dict[str, PrequantizedWeight]:
    found = {}
    for key in (key.removesuffix("_blocks") for key in shapes if key.endswith("_blocks")):
        experts, outputs, blocks, block_bytes = shapes[f"{key}_blocks"]
        keys = {part: f"{key}_{part}" for part in ("blocks", "scales")}
        shape = [experts, 2 * blocks * block_bytes, outputs]
        found[key] = PrequantizedWeight(shape, keys, _dequantize_mxfp4, as_codes=_mxfp4_codes)
    return found


def _mxfp4_codes(parts: WeightParts, _shape: list[int]) -> Native4BitCodes:
    return Native4BitCodes(
        E2M1, parts["blocks"].flatten(0, 1).flatten(1), parts["scales"].flatten(0, 1), is_transposed=True
    )


def _dequantize_mxfp4(parts: WeightParts, _shape: list[int]) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(parts["blocks"], parts["scales"], dtype=torch.float32)


def _find_fp8_weights(config: dict, shapes: Shapes, _read: ReadTensor) -> dict[str, PrequantizedWeight]:
    decode = functools.partial(_dequantize_fp8, config.get("weight_block_size"))
    found = {}
    for key, shape in shapes.items():
        beside = [key.removesuffix("weight") + name for name in _FP8_SCALES if key.endswith(".weight")]
        if len(shape) > 1 and (scales := [it for it in (f"{key}_scale_inv", *beside) if it in shapes]):
            found[key] = PrequantizedWeight(shape, {"codes": key, "scales": scales[0]}, decode)
    return found


def _dequantize_fp8(block: list[int] | None, parts: WeightParts, shape: list[int]) -> Tensor:
    """Dequantise FP8 with a scale for the tensor, for each row, or for each block. The last blocks may be short."""
    codes, scales = parts["codes"], parts["scales"]
    if not codes.is_floating_point():
        raise _unsupported_format_error(f"The base is said to be FP8, but has weights in {codes.dtype}.")
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    for dim in (-2, -1):
        if scales.shape[dim] not in (1, shape[dim]):
            size = block[dim] if block else shape[dim] // scales.shape[dim]
            scales = scales.index_select(dim, torch.arange(shape[dim]) // size)
    return codes.float() * scales


def _find_compressed_weights(config: dict, shapes: Shapes, read: ReadTensor) -> dict[str, PrequantizedWeight]:
    from compressed_tensors.utils.match import match_targets

    if ordered := next((key for key in shapes if key.endswith(".weight_g_idx")), None):
        raise _unsupported_format_error(
            f"The base orders its groups by activation ({ordered}), which isn't read."
        )
    groups = {target: group for group in config["config_groups"].values() for target in group["targets"]}
    parts = ("", "_packed", "_scale", "_zero_point", "_global_scale", "_shape")
    found = {}
    for layer in (key.removesuffix(".weight_scale") for key in shapes if key.endswith(".weight_scale")):
        keys = {f"weight{part}": key for part in parts if (key := f"{layer}.weight{part}") in shapes}
        if "weight_shape" in keys:
            shape = read(keys["weight_shape"]).tolist()
        elif "weight" in keys:
            shape = shapes[keys["weight"]]
        else:
            rows, pairs = shapes[keys["weight_packed"]]
            shape = [rows, 2 * pairs]
        only = list(groups) if len(config["config_groups"]) == 1 else []
        if not (targets := only or match_targets(layer, nn.Linear(1, 1, device="meta"), groups)):
            raise _unsupported_format_error(f"The base's quantization_config has no scheme for {layer}.")
        group = groups[targets[0]]
        decode = functools.partial(_dequantize_compressed, group.get("format") or config["format"], group)
        kind = _native_format_of_group(group, config)
        has_whole_groups = shape[-1] % 8 == 0 and shape[-1] % (group["weights"].get("group_size") or 1) == 0
        as_codes = functools.partial(_compressed_codes, kind) if kind and has_whole_groups else None
        found[f"{layer}.weight"] = PrequantizedWeight(shape, keys, decode, as_codes=as_codes)
    return found


def _compressed_codes(kind: str, parts: WeightParts, shape: list[int]) -> Native4BitCodes:
    from compressed_tensors.compressors.pack_quantized import unpack_from_int32

    pairs, scales = parts["weight_packed"].view(torch.uint8), parts["weight_scale"]
    if kind == "nvfp4":
        return Native4BitCodes(E2M1, pairs, scales.float() / parts["weight_global_scale"].float())
    if kind == "mxfp4":
        return Native4BitCodes(E2M1, pairs, scales)
    zeros = parts.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack_from_int32(zeros, 4, torch.Size([shape[0], scales.shape[1]]), packed_dim=0)
    return Native4BitCodes(INT4, pairs, scales, None if zeros is None else zeros.to(torch.int8))


def _dequantize_compressed(name: str, group: dict, parts: WeightParts, shape: list[int]) -> Tensor:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=group["targets"], weights=group["weights"])
    parts = parts | {"weight_shape": torch.tensor(shape)}
    if parts["weight_scale"].itemsize > 1:
        parts["weight_scale"] = parts["weight_scale"].float()  # The product is rounded to the scales' dtype.
    return BaseCompressor.get_value_from_registry(name).decompress(parts, scheme)["weight"].float()


_WEIGHT_FINDERS = {
    "bitsandbytes": _find_bnb_weights,
    "mxfp4": _find_mxfp4_weights,
    "fp8": _find_fp8_weights,
    "fbgemm_fp8": _find_fp8_weights,
    "compressed-tensors": _find_compressed_weights,
}


class WeightFiles:
    """A checkpoint's safetensors files as dense tensors by key, of which any rows can be read alone.

    `config` is the published one, which says how the files are quantised.
    """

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
        self._encoded = find_prequantized_weights(config, self._stored_shapes, self._read_stored)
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
        """Return a tensor's dtype or, for a quantised one, the dtype that it had before."""
        return self._dense_dtype if key in self._encoded else self._read_stored(key).dtype

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """Read a tensor or some rows. A quantised one comes in float32; any other as it is stored, memory-mapped."""
        if key in self._encoded:
            return self._dequantize_rows(self._encoded[key], rows or slice(0, self.shapes[key][0]))
        return self._read_stored(key)[rows or ...]

    def copy(self, key: str) -> Tensor:
        """Return a copy of the tensor, as an unquantised checkpoint stores it."""
        return self.read(key).to(self.dtype(key), copy=True)

    def is_packed(self, key: str) -> bool:
        """Whether bitsandbytes stored the tensor in 4 bits."""
        return key in self._encoded and "absmax" in self._encoded[key].keys

    def is_native_4bit(self, key: str) -> bool:
        """Whether the tensor is stored in 4 bits that can be held as they are."""
        return key in self._encoded and self._encoded[key].as_codes is not None

    def read_native_4bit(self, key: str) -> Native4BitCodes:
        weight = self._encoded[key]
        assert weight.as_codes
        return weight.as_codes(self.read_quantized_parts(key), weight.shape)

    def read_quantized_parts(self, key: str) -> dict[str, Tensor]:
        """Return the stored tensors that make up a quantised weight."""
        return {name: self._read_stored(part) for name, part in self._encoded[key].keys.items()}

    def fingerprint(self) -> str:
        """Hash the content, whatever the files' names. Past a gigabyte or so, only some rows of each tensor count."""
        digest = hashlib.sha256()
        is_small = sum(map(math.prod, self._stored_shapes.values())) <= _HASHED_WHOLE_UP_TO
        for key, shape in sorted(self._stored_shapes.items()):
            digest.update(f"{key}{shape}".encode())
            rows = self._read_stored(key)
            if not is_small and len(shape) > 1:
                rows = rows.flatten(0, -2)
                rows = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
            digest.update(rows.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _read_stored(self, key: str) -> Tensor:
        # Opened anew each time, so that the pages read leave this process with the tensor.
        with safe_open(self._paths[key], "pt") as file:
            return file.get_tensor(key)

    def _dequantize_rows(self, weight: PrequantizedWeight, rows: slice) -> Tensor:
        count, *others = weight.shape
        step = 1 if len(others) > 1 else _ROW_ALIGNMENT
        step = step if weight.has_rows and count % step == 0 else count
        first = rows.start // step * step
        last = -(-rows.stop // step) * step
        parts = {name: self._read_stored(key) for name, key in weight.keys.items()}
        for name, part in parts.items():
            if part.ndim and len(part) * step % count == 0:
                parts[name] = part[first * len(part) // count : last * len(part) // count]
        return weight.decode(parts, [last - first, *others])[rows.start - first : rows.stop - first]
