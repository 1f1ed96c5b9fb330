"""Loads weights into a meta-device model one shard unit at a time, under the model's own names."""

import copy
import functools
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from qlora_dist.config.model import PREQUANTIZED_FORMATS
from qlora_dist.errors import InputError
from qlora_dist.models import quantize
from qlora_dist.models.quant_formats import (
    dequantize,
    load_prequantized_4bit,
    pack_native_4bit,
    quantize_int8,
    quantized_linear,
)
from qlora_dist.models.skeleton import (
    find_fused_experts,
    find_head,
    get_towers,
    has_score_head,
    is_adapter_tensor,
    strip_peft_name,
    unwrap_peft,
    vocabulary_layer_names,
)
from qlora_dist.models.source import ModelSource
from qlora_dist.models.weight_files import WeightFiles

_AVERAGED_ROWS = 1024
_UNHASHED_CONFIG_KEYS = ("transformers_version", "_name_or_path", "use_cache")

T = TypeVar("T")

_READ_ELEMENTS = 2**22


class WeightReader:
    """Reads any part of any weight from a checkpoint, under the model's own names.

    `model` is the published one, on the meta device. transformers' own rules rename old keys and fuse experts. The
    embedding and the LM head read as if they had `vocab_size` rows, and `in_memory` stands in for the files. A token
    among `twins` reads as if it had the rows of that other token.
    """

    def __init__(
        self,
        files: WeightFiles,
        model: PreTrainedModel,
        vocab_size: int | None = None,
        in_memory: Mapping[str, Tensor] | None = None,
        twins: Mapping[int, int] | None = None,
    ) -> None:
        self._model = model
        self._in_memory = in_memory or {}
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._floating = {name for name, tensor in model.named_parameters() if tensor.is_floating_point()}
        layers = tuple(f"{name}." for name in vocabulary_layer_names(model)) if vocab_size or twins else ()
        self._twins = {name: twins for name in self._shapes if twins and name.startswith(layers)}
        self._rows = {name: vocab_size for name in self._shapes if vocab_size and name.startswith(layers)}
        self.files = files
        self.keys: dict[str, str] = {}
        """The files' key of each tensor that is stored as the model has it."""
        self._conversions: dict[str, tuple[str, Any, dict[str, list[str]]]] = {}
        self._match_keys()

    def _match_keys(self) -> None:
        rules = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        prefix = self._model.base_model_prefix
        for key in sorted(self.files.shapes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, self._shapes)
            if name not in self._shapes and key in self._shapes:
                name, pattern = key, None
            if pattern is None:
                self.keys[name] = key
                continue
            converter = next(rule for rule in converters if pattern in rule.source_patterns)
            conversion = self._conversions.get(name) or (name, converter, defaultdict(list))
            conversion[2][pattern].append(key)
            for target in converter.target_patterns:
                self._conversions[name.replace(converter.target_patterns[0], target)] = conversion

    def __contains__(self, name: str) -> bool:
        return name in self._in_memory or name in self.keys or name in self._conversions

    def dtype(self, name: str) -> torch.dtype:
        return (
            self._in_memory[name].dtype
            if name in self._in_memory
            else self.files.dtype(self._source_keys(name)[0])
        )

    def read_tensor(self, name: str) -> Tensor:
        shape = self._shapes[name]
        if name in self._rows:
            shape = torch.Size([self._rows[name], *shape[1:]])
        return self.read(name, 0, shape.numel()).view(shape)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return elements `start` to `stop` of the flattened tensor, as `WeightFiles.read` gives them."""
        values = self._read_flat_range(name, start, stop)
        for token, twin in self._twins.get(name, {}).items():
            width = math.prod(self._shapes[name][1:])
            first, last = max(start, token * width), min(stop, (token + 1) * width)
            if first < last:
                shift = (twin - token) * width
                values = values.clone()  # It may map the file.
                values[first - start : last - start] = self._read_flat_range(
                    name, first + shift, last + shift
                )
        return values

    def _read_flat_range(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._in_memory:
            return self._in_memory[name].reshape(-1)[start:stop]
        shape = self._shapes[name]
        if stop > (size := shape.numel()):
            old = self._read_flat_range(name, 0, size).view(shape)
            # A new row is the mean of the old.
            mean = old[:: max(1, len(old) // _AVERAGED_ROWS)].float().mean(dim=0).to(old.dtype)
            new = mean.flatten().repeat(self._rows[name] - len(old))
            return torch.cat([old.flatten()[start:], new[max(0, start - size) : stop - size]])
        width = math.prod(shape[1:])
        first, last = start // width, -(-stop // width)
        if name in self._conversions:
            rows = self._converted_rows(name, first, last)
        else:
            self._require_shape(name, self.files.shapes[self.keys[name]])
            rows = self.files.read(self.keys[name], slice(first, last) if shape else None)
        return self._require_dense(name, rows).reshape(-1)[start - first * width : stop - first * width]

    def _require_shape(self, name: str, stored: Sequence[int]) -> None:
        if list(stored) != (shape := list(self._shapes[name])):
            raise InputError(
                f"{name} has the shape {list(stored)} in the weight files, and {shape} by config.json.",
                "Use the config that belongs to these weights.",
            )

    def _require_dense(self, name: str, rows: Tensor) -> Tensor:
        if name in self._floating and (rows.itemsize == 1 or not rows.is_floating_point()):
            raise InputError(
                f"{name} is stored in {rows.dtype}, and neither config.json nor the files say how to decode it.",
                "Give the unquantised model; it is quantised while loading.",
            )
        return rows

    def read_bnb_4bit(self, name: str) -> tuple[Tensor, dict[str, Tensor]] | None:
        """Return a tensor's bytes and the parts of its state, if bitsandbytes stored it in 4 bits."""
        if name not in self.keys or not self.files.is_packed(self.keys[name]):
            return None
        parts = self.files.read_quantized_parts(self.keys[name])
        return parts.pop("codes"), parts

    def native_4bit_keys(self, name: str) -> list[str]:
        """Return the keys of a tensor's rows, in order, if they are stored in 4 bits that can be held as they are."""
        keys = [] if name in self._in_memory else self._source_keys(name)
        if keys and name in self._conversions:
            _, converter, sources = self._conversions[name]
            stack, *joins = converter.operations
            by_row = isinstance(stack, loading.MergeModulelist) and stack.dim == 0
            by_row = by_row and all(isinstance(it, loading.Concatenate) and it.dim == 1 for it in joins)
            parts = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
            keys = [key for expert in zip(*parts, strict=False) for key in expert] if by_row else []
        # Reading it densely says what is wrong with one of another size.
        is_whole = sum(math.prod(self.files.shapes[key]) for key in keys) == self._shapes[name].numel()
        return keys if is_whole and all(map(self.files.is_native_4bit, keys)) else []

    def is_packed(self, name: str) -> bool:
        return any(map(self.files.is_packed, self._source_keys(name)))

    def unused_keys(self) -> list[str]:
        """Return the keys that the model doesn't load: those of towers, and of heads for speculative decoding."""
        loaded = {key for name in self._shapes for key in self._source_keys(name)}
        unused = [key for key in self.files.shapes if key not in loaded]
        if has_score_head(self._model):  # Its class takes towers, but no head that predicts tokens.
            return [key for key in unused if get_towers(self._model).paths and "lm_head" not in key]
        return unused

    def _source_keys(self, name: str) -> list[str]:
        if name in self._conversions:
            return [key for keys in self._conversions[name][2].values() for key in keys]
        return [self.keys[name]] if name in self.keys else []

    def _converted_rows(self, name: str, first: int, last: int) -> Tensor:
        first_name, converter, sources = self._conversions[name]
        stack, *joins = converter.operations
        # Experts are stacked along the first dimension, so only those asked for need reading.
        by_expert = isinstance(stack, loading.MergeModulelist) and stack.dim == 0
        by_expert = by_expert and all(
            isinstance(join, loading.Concatenate) and join.dim > 0 for join in joins
        )
        converter = copy.deepcopy(converter)
        needed = converter.source_patterns if joins else sources
        if by_expert and any(len(sources.get(pattern, ())) != self._shapes[name][0] for pattern in needed):
            raise InputError(f"The weight files lack experts of {name}.", "Download or copy them again.")
        for pattern, keys in sources.items():
            for key in keys[first:last] if by_expert else keys:
                converter.add_tensor(first_name, key, pattern, self.files.read(key))
        tensor = converter.convert(first_name, model=self._model, config=self._model.config)[name]
        tensor = tensor[0] if isinstance(tensor, list) else tensor
        self._require_shape(name, (self._shapes[name][0], *tensor.shape[1:]) if by_expert else tensor.shape)
        return tensor if by_expert else tensor[first:last]


def model_fingerprint(source: ModelSource, files: WeightFiles) -> str:
    """Return a hash, `<weights>-<config>`, that is the same for any copy of the model."""
    path = source.file("config.json", required=True)
    assert path is not None
    config = {
        key: value for key, value in json.loads(path.read_bytes()).items() if key not in _UNHASHED_CONFIG_KEYS
    }
    of_config = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    return f"{files.fingerprint()[:32]}-{of_config[:16]}"


class BaseWeightCache:
    """Frozen base weights that outlive a run, so that the next run of a sweep needn't read and quantise them."""

    def __init__(self) -> None:
        self._form: Hashable = None
        self._tensors: dict[tuple[str, str], Any] = {}

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def clear_if_changed(self, form: Hashable) -> None:
        """Drop the weights unless they have this `form`: which weights they are, and how they are held."""
        if form != self._form:
            self._tensors.clear()
        self._form = form

    def get_or_load(self, name: str, kind: str, load: Callable[[], T]) -> T:
        if (name, kind) not in self._tensors:
            self._tensors[name, kind] = load()
        return self._tensors[name, kind]


class ShardPlacement(Protocol):
    """Says which part of each tensor this rank keeps."""

    def local_range(self, shape: torch.Size) -> tuple[int, int]:
        """Return the elements of a flattened tensor that this rank will keep. The others are never read."""


@dataclass(frozen=True)
class WeightStoragePolicy:
    """Which base weights are quantised, and the dtype in which each of the others is held."""

    compute: torch.dtype
    quantization: str
    quantized: frozenset[str]
    as_stored: frozenset[str]
    """A frozen embedding and head: the chunked loss upcasts them as it goes, if they are stored narrower."""
    in_float32: tuple[str, ...]
    """Patterns of the tensors that the model's authors keep in float32."""

    @classmethod
    def for_model(
        cls, skeleton: PreTrainedModel, compute: torch.dtype, quantization: str, widens: bool
    ) -> "WeightStoragePolicy":
        embedding, head = skeleton.get_input_embeddings(), find_head(skeleton)
        # A subclass may compute in its weight's dtype, as Gemma's scaled embedding does.
        narrow = {embedding.weight, head.weight} if widens and type(embedding) is nn.Embedding else set()
        named = skeleton.named_parameters(remove_duplicate=False)
        quantized = set() if quantization == "none" else quantize.quantizable_weight_names(skeleton)
        if quantization == "mxfp4" and skeleton.config.model_type == "gpt_oss":
            quantized &= find_fused_experts(skeleton).keys()  # It ships the rest in bfloat16.
        return cls(
            compute,
            quantization,
            quantized=frozenset(quantized),
            as_stored=frozenset(name for name, tensor in named if tensor in narrow),
            in_float32=tuple(pattern.replace("*", ".*") for pattern in skeleton._get_dtype_plan(compute)),
        )

    def is_quantized(self, name: str, trainable: bool) -> bool:
        return name in self.quantized and not trainable

    def dtype(self, name: str, trainable: bool, stored: torch.dtype) -> torch.dtype:
        if trainable or any(re.search(pattern, name) for pattern in self.in_float32):
            return torch.float32
        return stored if name in self.as_stored and stored.itemsize < self.compute.itemsize else self.compute


class WeightLoader:
    """Fills a meta-device model one shard unit at a time, so that no rank ever holds the whole model."""

    def __init__(
        self,
        model: PeftModel | PreTrainedModel,
        reader: WeightReader,
        storage: WeightStoragePolicy,
        device: torch.device,
        placement: ShardPlacement,
        peers: quantize.QuantizationGroup,
        kept: BaseWeightCache | None = None,
    ) -> None:
        self._kept = kept
        self._model, self._reader, self._storage = model, reader, storage
        self._device, self._placement, self._peers = device, placement, peers
        self._paths = {module: name for name, module in model.named_modules()}
        self._pending = self._match_stored_names()
        self._is_prequantized = any(reader.is_packed(name) for name in storage.quantized)
        self.elements = self.quantized_elements = 0

    def _match_stored_names(self) -> dict[Tensor, str]:
        """Map each base tensor to its name in the files. A tied one has two names, and the files may have either."""
        aliases: dict[Tensor, list[str]] = {}
        for name, tensor in self._model.named_parameters(remove_duplicate=False):
            if not is_adapter_tensor(name):
                aliases.setdefault(tensor, []).append(strip_peft_name(name))
        # A trained copy of a tied embedding has only one of the names.
        ties = {name: names for names in sorted(aliases.values(), key=len) for name in names}
        found = {
            tensor: [n for n in ties[names[0]] if n in self._reader] for tensor, names in aliases.items()
        }
        if missing := [aliases[tensor][0] for tensor, names in found.items() if not names]:
            raise InputError(
                f"The weight files lack {len(missing)} of the model's tensors, such as {missing[0]}.",
                "Give a whole checkpoint of a causal language model, with the config that belongs to it.",
            )
        for tensor, (first, *others) in found.items():
            sample = min(tensor.numel(), _READ_ELEMENTS)
            if any(
                not self._reader.read(first, 0, sample).equal(self._reader.read(o, 0, sample)) for o in others
            ):
                raise InputError(
                    f"config.json ties {first} to {others[0]}, but the weight files hold two different tensors.",
                    "Set tie_word_embeddings to false in config.json.",
                )
        return {tensor: names[0] for tensor, names in found.items()}

    def load_unit(self, unit: nn.Module) -> None:
        """Load those tensors under `unit` that aren't loaded yet."""
        for module in list(unit.modules()):
            for attribute, tensor in list(module.named_parameters(recurse=False)):
                if (name := self._pending.pop(tensor, None)) is None:
                    continue
                self.elements += tensor.numel()
                is_quantized = self._storage.is_quantized(name, tensor.requires_grad)
                if self._storage.quantization in PREQUANTIZED_FORMATS:
                    is_quantized = is_quantized and bool(self._reader.native_4bit_keys(name))
                if is_quantized and (not self._is_prequantized or self._reader.is_packed(name)):
                    self.quantized_elements += tensor.numel()
                    self._load_quantized(module, attribute, name)
                elif self._kept is None or tensor.requires_grad:
                    tensor.data = self._read_local_shard(name, tensor)
                else:
                    tensor.data = self._kept.get_or_load(
                        name, "dense", functools.partial(self._read_shard_to_device, name, tensor)
                    )
            for attribute, buffer in list(module.named_buffers(recurse=False)):
                name = strip_peft_name(f"{self._paths.get(module)}.{attribute}")
                is_stored = name in self._reader and attribute not in module._non_persistent_buffers_set
                value = self._reader.read_tensor(name).to(buffer.dtype, copy=True) if is_stored else buffer
                setattr(module, attribute, value.to(self._device))

    def read_rows(self, tensor: Tensor, rows: range) -> Tensor:
        """Read some rows of a frozen matrix onto the device. `load_unit` then leaves it alone."""
        name = self._pending.pop(tensor)
        self.elements += tensor.numel()
        width = tensor.shape[1]
        dtype = self._storage.dtype(name, False, self._reader.dtype(name))
        own = torch.empty(len(rows) * width, dtype=dtype, device=self._device)
        for index, part in enumerate(own.split(_READ_ELEMENTS)):
            start = rows.start * width + index * _READ_ELEMENTS
            part.copy_(self._reader.read(name, start, start + len(part)))
        return own.view(len(rows), width)

    def _read_shard_to_device(self, name: str, tensor: Tensor) -> Tensor:
        return self._read_local_shard(name, tensor).to(self._device)

    def _read_local_shard(self, name: str, tensor: Tensor) -> Tensor:
        # Pages that are never written take no memory, so this costs only the rank's own part.
        dtype = self._storage.dtype(name, tensor.requires_grad, self._reader.dtype(name))
        whole = torch.empty(tensor.shape, dtype=dtype)
        # A module that is trained beside LoRA counts as an adapter, which a strategy may keep whole.
        is_adapter = tensor.requires_grad and unwrap_peft(self._model) is not self._model
        first, last = (0, tensor.numel()) if is_adapter else self._placement.local_range(tensor.shape)
        step = max(_READ_ELEMENTS, tensor.shape[1:].numel())
        for start in range(first, last, step):
            stop = min(start + step, last)
            whole.view(-1)[start:stop] = self._reader.read(name, start, stop)
        return whole

    def _load_quantized(self, module: nn.Module, attribute: str, name: str) -> None:
        load = functools.partial(
            load_quantized_weight,
            self._reader,
            name,
            module,
            self._storage.quantization,
            self._storage.compute,
            self._device,
            self._peers,
        )
        packed, state = load() if self._kept is None else self._kept.get_or_load(name, "quantised", load)
        if len(state.shape) == 3:
            getattr(module, attribute).data = packed
            vars(module).setdefault("expert_states", {})[attribute] = state
        else:
            self._model.set_submodule(
                self._paths[module], quantized_linear(packed, state, getattr(module, "bias", None))
            )


def load_quantized_weight(
    reader: WeightReader,
    name: str,
    module: nn.Module,
    kind: str,
    dtype: torch.dtype,
    device: torch.device,
    peers: quantize.QuantizationGroup,
) -> tuple[Tensor, Any]:
    """Return `module`'s weight `name`, quantised exactly as a run trains against it. A Conv1D's is transposed."""
    if stored := reader.read_bnb_4bit(name):
        return load_prequantized_4bit(*stored, dtype, device)
    if reader.is_packed(name):
        raise InputError(
            f"{name} is stored in 4 bits one expert at a time, and can't be fused.",
            "Give the unquantised model; it is quantised while loading.",
        )
    shape = module.get_parameter(name.rpartition(".")[2]).shape
    if kind in PREQUANTIZED_FORMATS:
        return pack_native_4bit(
            map(reader.files.read_native_4bit, reader.native_4bit_keys(name)), shape, dtype, device
        )
    read: Callable[[int, int], Tensor] = functools.partial(reader.read, name)
    if isinstance(module, Conv1D):
        transposed = reader.read_tensor(name).T.reshape(-1)
        shape, read = torch.Size(shape[::-1]), lambda start, stop: transposed[start:stop]
    if kind == "int8":
        return quantize_int8(read, shape, dtype, device)
    return quantize.quantize(read, shape, kind, dtype, device, peers)


def dequantized_weight(
    reader: WeightReader, name: str, module: nn.Module, kind: str, dtype: torch.dtype
) -> Tensor:
    """Return the dense weight that a run with this quantisation and dtype trains against, in `module`'s layout."""
    dense = dequantize(
        *load_quantized_weight(
            reader, name, module, kind, dtype, torch.device("cpu"), quantize.SingleRankGroup()
        )
    )
    return dense.T.contiguous() if isinstance(module, Conv1D) else dense


def base_model_parameters(model: PeftModel | PreTrainedModel) -> list[nn.Parameter]:
    return [tensor for name, tensor in unwrap_peft(model).named_parameters() if not is_adapter_tensor(name)]
