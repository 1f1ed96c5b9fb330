"""Fill a skeleton with its weights, one shard unit at a time, so that no rank ever holds the whole model."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qlora_dist.config.model import OWN_FOUR_BITS
from qlora_dist.errors import InputError
from qlora_dist.model.quantization import quantize
from qlora_dist.model.quantization.int8 import quantize_int8
from qlora_dist.model.quantization.table import hold_codes
from qlora_dist.model.skeleton import base_name, causal_lm, is_adapter_tensor
from qlora_dist.model.weights.kept import KeptBase
from qlora_dist.model.weights.reader import WeightReader

_READ_ELEMENTS = 2**22


class Placement(Protocol):
    def own_range(self, shape: torch.Size) -> tuple[int, int]:
        """The elements of a flattened tensor that this rank will keep. The others are never read."""


@dataclass(frozen=True)
class Storage:
    """In what form each base tensor is held."""

    compute: torch.dtype
    quantization: str
    quantized: frozenset[str]
    as_stored: frozenset[str]
    """A frozen embedding and head: the chunked loss widens them as it goes, if they are stored narrower."""
    in_float32: tuple[str, ...]
    """Patterns of the tensors that the model's authors keep in float32."""

    @classmethod
    def of(
        cls, skeleton: PreTrainedModel, compute: torch.dtype, quantization: str, widens: bool
    ) -> "Storage":
        embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        # A subclass may compute in its weight's type, as Gemma's scaled embedding does.
        narrow = {embedding.weight, head.weight} if widens and type(embedding) is nn.Embedding else set()
        named = skeleton.named_parameters(remove_duplicate=False)
        quantized = set() if quantization == "none" else quantize.quantized_names(skeleton)
        if quantization == "mxfp4" and skeleton.config.model_type == "gpt_oss":
            quantized &= quantize.find_fused_experts(skeleton).keys()  # It ships the rest in bfloat16.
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


class Loader:
    def __init__(
        self,
        model: PeftModel | PreTrainedModel,
        reader: WeightReader,
        storage: Storage,
        device: torch.device,
        placement: Placement,
        peers: quantize.Peers,
        kept: KeptBase | None = None,
    ) -> None:
        self._kept = kept
        self._model, self._reader, self._storage = model, reader, storage
        self._device, self._placement, self._peers = device, placement, peers
        self._paths = {module: name for name, module in model.named_modules()}
        self._pending = self._stored_names()
        self._is_prequantized = any(reader.is_packed(name) for name in storage.quantized)
        self.elements = self.quantized_elements = 0

    def _stored_names(self) -> dict[Tensor, str]:
        """Each base tensor's name in the files. A tied one has two names, and the files may have either."""
        aliases: dict[Tensor, list[str]] = {}
        for name, tensor in self._model.named_parameters(remove_duplicate=False):
            if not is_adapter_tensor(name):
                aliases.setdefault(tensor, []).append(base_name(name))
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

    def fill(self, unit: nn.Module) -> None:
        """Load those tensors under `unit` that aren't loaded yet."""
        for module in list(unit.modules()):
            for attribute, tensor in list(module.named_parameters(recurse=False)):
                if (name := self._pending.pop(tensor, None)) is None:
                    continue
                self.elements += tensor.numel()
                is_quantized = self._storage.is_quantized(name, tensor.requires_grad)
                if self._storage.quantization in OWN_FOUR_BITS:
                    is_quantized = is_quantized and bool(self._reader.keys_of_codes(name))
                if is_quantized and (not self._is_prequantized or self._reader.is_packed(name)):
                    self.quantized_elements += tensor.numel()
                    self._fill_quantized(module, attribute, name)
                elif self._kept is None or tensor.requires_grad:
                    tensor.data = self._own_part(name, tensor)
                else:
                    tensor.data = self._kept.get(
                        name, "dense", functools.partial(self._on_device, name, tensor)
                    )
            for attribute, buffer in list(module.named_buffers(recurse=False)):
                name = base_name(f"{self._paths.get(module)}.{attribute}")
                is_stored = name in self._reader and attribute not in module._non_persistent_buffers_set
                value = self._reader.whole(name).to(buffer.dtype, copy=True) if is_stored else buffer
                setattr(module, attribute, value.to(self._device))

    def read_rows(self, tensor: Tensor, rows: range) -> Tensor:
        """Some rows of a frozen matrix, on the device. `fill` then leaves it alone."""
        name = self._pending.pop(tensor)
        self.elements += tensor.numel()
        width = tensor.shape[1]
        dtype = self._storage.dtype(name, False, self._reader.dtype(name))
        own = torch.empty(len(rows) * width, dtype=dtype, device=self._device)
        for index, part in enumerate(own.split(_READ_ELEMENTS)):
            start = rows.start * width + index * _READ_ELEMENTS
            part.copy_(self._reader.read(name, start, start + len(part)))
        return own.view(len(rows), width)

    def _on_device(self, name: str, tensor: Tensor) -> Tensor:
        return self._own_part(name, tensor).to(self._device)

    def _own_part(self, name: str, tensor: Tensor) -> Tensor:
        # Pages that are never written take no memory, so this costs only the rank's own part.
        dtype = self._storage.dtype(name, tensor.requires_grad, self._reader.dtype(name))
        whole = torch.empty(tensor.shape, dtype=dtype)
        # A module that is trained beside LoRA counts as an adapter, which a strategy may keep whole.
        is_adapter = tensor.requires_grad and causal_lm(self._model) is not self._model
        first, last = (0, tensor.numel()) if is_adapter else self._placement.own_range(tensor.shape)
        step = max(_READ_ELEMENTS, tensor.shape[1:].numel())
        for start in range(first, last, step):
            stop = min(start + step, last)
            whole.view(-1)[start:stop] = self._reader.read(name, start, stop)
        return whole

    def _fill_quantized(self, module: nn.Module, attribute: str, name: str) -> None:
        load = functools.partial(
            quantized_tensor,
            self._reader,
            name,
            module,
            self._storage.quantization,
            self._storage.compute,
            self._device,
            self._peers,
        )
        packed, state = load() if self._kept is None else self._kept.get(name, "quantised", load)
        if len(state.shape) == 3:
            getattr(module, attribute).data = packed
            vars(module).setdefault("expert_states", {})[attribute] = state
        else:
            self._model.set_submodule(
                self._paths[module], quantize.quantized_linear(packed, state, getattr(module, "bias", None))
            )


def quantized_tensor(
    reader: WeightReader,
    name: str,
    module: nn.Module,
    kind: str,
    dtype: torch.dtype,
    device: torch.device,
    peers: quantize.Peers,
) -> tuple[Tensor, Any]:
    """The quantised form of `module`'s tensor `name`, exactly as a run trains against it. A Conv1D's is transposed."""
    if stored := reader.packed(name):
        return quantize.adopt_packed(*stored, dtype, device)
    if reader.is_packed(name):
        raise InputError(
            f"{name} is stored in 4 bits one expert at a time, and can't be fused.",
            "Give the unquantised model; it is quantised while loading.",
        )
    shape = module.get_parameter(name.rpartition(".")[2]).shape
    if kind in OWN_FOUR_BITS:
        return hold_codes(map(reader.files.codes, reader.keys_of_codes(name)), shape, dtype, device)
    read: Callable[[int, int], Tensor] = functools.partial(reader.read, name)
    if isinstance(module, Conv1D):
        transposed = reader.whole(name).T.reshape(-1)
        shape, read = torch.Size(shape[::-1]), lambda start, stop: transposed[start:stop]
    if kind == "int8":
        return quantize_int8(read, shape, dtype, device)
    return quantize.quantize(read, shape, kind, dtype, device, peers)


def dequantized_weight(
    reader: WeightReader, name: str, module: nn.Module, kind: str, dtype: torch.dtype
) -> Tensor:
    """The dense tensor that a run with this quantisation and compute type trains against, in `module`'s layout."""
    dense = quantize.dequantize(
        *quantized_tensor(reader, name, module, kind, dtype, torch.device("cpu"), quantize.Alone())
    )
    return dense.T.contiguous() if isinstance(module, Conv1D) else dense


def base_tensors(model: PeftModel | PreTrainedModel) -> list[nn.Parameter]:
    return [tensor for name, tensor in causal_lm(model).named_parameters() if not is_adapter_tensor(name)]
