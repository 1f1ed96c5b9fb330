"""A model's weights in float32, one tensor at a time: as stored, or as a quantised run saw them."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qlora_dist.config.model import OWN_FOUR_BITS
from qlora_dist.errors import InputError
from qlora_dist.model.quantization.quantize import quantized_names
from qlora_dist.model.weights import load
from qlora_dist.model.weights.reader import WeightReader

_READ_ELEMENTS = 2**24


class DenseWeights:
    def __init__(
        self,
        reader: WeightReader,
        bare: PreTrainedModel,
        quantization: str = "none",
        compute: torch.dtype = torch.float32,
    ) -> None:
        self.reader = reader
        self._bare, self._quantization, self._compute = bare, quantization, compute
        self._tensors = bare.state_dict(keep_vars=True)
        stored = {id(tensor): name for name, tensor in reversed(self._tensors.items()) if name in self.reader}
        # The files hold a tied tensor under any one of its names.
        self._stored_as = {name: stored[id(it)] for name, it in self._tensors.items() if id(it) in stored}
        names = set() if quantization in ("none", *OWN_FOUR_BITS) else quantized_names(bare)
        self.quantized = {name for name in names if self.reader.is_packed(name)} or names

    def __contains__(self, name: str) -> bool:
        return name in self._stored_as

    def require(self, name: str) -> None:
        if name not in self:
            raise InputError(
                f"The weight files lack {name}.",
                "Give a whole checkpoint of a causal language model, with the config that belongs to it.",
            )

    def stored_dtype(self, name: str) -> torch.dtype:
        return self.reader.dtype(self._stored_as[name])

    def stored(self, name: str, dtype: torch.dtype) -> Tensor:
        """A copy, read in pieces so that the file's pages never add up to a second one."""
        whole = torch.empty(self._tensors[name].shape, dtype=dtype)
        step = max(_READ_ELEMENTS, whole.shape[1:].numel())
        for start in range(0, whole.numel(), step):
            stop = min(start + step, whole.numel())
            whole.view(-1)[start:stop] = self.reader.read(self._stored_as[name], start, stop)
        return whole

    def original(self, name: str) -> Tensor:
        dtype = self.stored_dtype(name)
        return self.stored(name, torch.float32 if dtype.is_floating_point else dtype)

    def trained_against(self, name: str) -> Tensor:
        if name not in self.quantized:
            return self.original(name)
        module = self._bare.get_submodule(name.rpartition(".")[0])
        dense = load.dequantized_weight(self.reader, name, module, self._quantization, self._compute)
        return dense.float().contiguous()
