"""The trainable tensors whose first values come from elsewhere: the base's weights, or a saved adapter."""

from collections.abc import Mapping

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qlora_dist.model.fast.dequantized import dense_weight
from qlora_dist.model.fast.embeddings import trained_rows
from qlora_dist.model.skeleton import ADAPTER_NAME, base_name, causal_lm
from qlora_dist.model.weights.reader import WeightReader


class AdapterStart:
    def __init__(
        self, model: PeftModel | PreTrainedModel, reader: WeightReader, given: Mapping[Tensor, Tensor]
    ) -> None:
        self._reader, self._given = reader, dict(given)
        self._embedding = causal_lm(model).get_input_embeddings()
        self._pending = {module: f"{base_name(name)}.weight" for name, module in model.named_modules()}
        self._embedding_name = self._pending[self._embedding]

    @torch.no_grad()
    def apply(self, unit: nn.Module) -> None:
        """To a unit that is loaded and not yet sharded."""
        for module in unit.modules():
            name = self._pending.pop(module, None)
            if name and isinstance(module, lora.Linear) and module.use_dora[ADAPTER_NAME]:
                module.lora_magnitude_vector[ADAPTER_NAME].weight.data = self._row_norms(
                    module.base_layer, name
                )
            elif name and isinstance(module, TrainableTokensWrapper):
                rows, ids = trained_rows(module)
                assert rows is not None and ids is not None
                stored = self._reader.whole(name if name in self._reader else self._embedding_name)
                rows.data = stored[ids.cpu()].float()
        for tensor in unit.parameters():
            if tensor in self._given:
                given = self._given.pop(tensor).to(torch.float32, copy=True)
                # The rows of tokens that are new in this run come last, and start from the base.
                is_whole = given.shape == tensor.shape
                tensor.data = given if is_whole else torch.cat([given, tensor.data[len(given) :]])

    def _row_norms(self, layer: nn.Linear | Conv1D, name: str) -> Tensor:
        """DoRA's magnitudes, with which it changes nothing."""
        if hasattr(layer, "quant_state"):
            return dense_weight(layer, torch.float32).float().norm(dim=1).cpu()
        # Of an unquantised layer, this rank has read only its own part.
        return (
            self._reader.whole(name)
            .to(layer.weight.dtype)
            .float()
            .norm(dim=0 if isinstance(layer, Conv1D) else 1)
        )
