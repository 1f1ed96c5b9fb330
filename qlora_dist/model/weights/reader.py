"""A model's safetensors files, read under the model's own names: any part of any tensor, and no more."""

import copy
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from qlora_dist.errors import InputError
from qlora_dist.model.skeleton import embedding_names
from qlora_dist.model.source import ModelSource
from qlora_dist.model.weights.files import WeightFiles

_AVERAGED_ROWS = 1024
_CONFIG_NOTES = ("transformers_version", "_name_or_path", "use_cache")


class WeightReader:
    """`model` is the published skeleton. transformers' own rules rename old keys and fuse experts.

    The embedding and the head read as if they had `vocab_size` rows, and `in_memory` stands in for the files.
    A token among `twins` reads as if it had the rows of that other token.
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
        layers = tuple(f"{name}." for name in embedding_names(model)) if vocab_size or twins else ()
        self._twins = {name: twins for name in self._shapes if twins and name.startswith(layers)}
        self._rows = {name: vocab_size for name in self._shapes if vocab_size and name.startswith(layers)}
        self.files = files
        self.keys: dict[str, str] = {}
        """In the files, of each tensor that is stored as the model has it."""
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
            else self.files.dtype(self._sources(name)[0])
        )

    def whole(self, name: str) -> Tensor:
        shape = self._shapes[name]
        if name in self._rows:
            shape = torch.Size([self._rows[name], *shape[1:]])
        return self.read(name, 0, shape.numel()).view(shape)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor, as `WeightFiles.read` gives them."""
        values = self._read(name, start, stop)
        for token, twin in self._twins.get(name, {}).items():
            width = math.prod(self._shapes[name][1:])
            first, last = max(start, token * width), min(stop, (token + 1) * width)
            if first < last:
                shift = (twin - token) * width
                values = values.clone()  # It may map the file.
                values[first - start : last - start] = self._read(name, first + shift, last + shift)
        return values

    def _read(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._in_memory:
            return self._in_memory[name].reshape(-1)[start:stop]
        shape = self._shapes[name]
        if stop > (size := shape.numel()):
            old = self._read(name, 0, size).view(shape)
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
                f"{name} is stored in {rows.dtype}, and neither config.json nor the files say how to widen it.",
                "Give the unquantised model; it is quantised while loading.",
            )
        return rows

    def packed(self, name: str) -> tuple[Tensor, dict[str, Tensor]] | None:
        """If bitsandbytes stored this tensor in 4 bits: its bytes, and the parts of its state."""
        if name not in self.keys or not self.files.is_packed(self.keys[name]):
            return None
        parts = self.files.parts(self.keys[name])
        return parts.pop("codes"), parts

    def keys_of_codes(self, name: str) -> list[str]:
        """If the files have this tensor in 4 bits that can be held as they are: the keys of its rows, in order."""
        keys = [] if name in self._in_memory else self._sources(name)
        if keys and name in self._conversions:
            _, converter, sources = self._conversions[name]
            stack, *joins = converter.operations
            by_row = isinstance(stack, loading.MergeModulelist) and stack.dim == 0
            by_row = by_row and all(isinstance(it, loading.Concatenate) and it.dim == 1 for it in joins)
            parts = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
            keys = [key for expert in zip(*parts, strict=False) for key in expert] if by_row else []
        # Reading it densely says what is wrong with one of another size.
        is_whole = sum(math.prod(self.files.shapes[key]) for key in keys) == self._shapes[name].numel()
        return keys if is_whole and all(map(self.files.has_codes, keys)) else []

    def is_packed(self, name: str) -> bool:
        return any(map(self.files.is_packed, self._sources(name)))

    def other_keys(self) -> list[str]:
        """Of the files' tensors that the model doesn't load: towers, and heads for speculative decoding."""
        loaded = {key for name in self._shapes for key in self._sources(name)}
        return [key for key in self.files.shapes if key not in loaded]

    def _sources(self, name: str) -> list[str]:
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
    """`<weights>-<config>`, the same for any copy of the model."""
    path = source.file("config.json", required=True)
    assert path is not None
    config = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in _CONFIG_NOTES}
    of_config = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    return f"{files.fingerprint()[:32]}-{of_config[:16]}"
