"""The model as the rest of a run sees it: examples in, each supervised token's log-probability out."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qlora_dist.data.batch.collate import FILLER, pack_row, pad_rows
from qlora_dist.data.cache.store import Example
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.fast.attention import Row, passing
from qlora_dist.model.skeleton import causal_lm
from qlora_dist.ops.kernels import Kernel
from qlora_dist.ops.segments import to_device
from qlora_dist.step.decode import Continuations

if TYPE_CHECKING:
    from qlora_dist.model.fast.compiling import CompiledBlocks


class MicroBatch:
    """Not a dataclass, which the engines would search for tensors and rebuild."""

    def __init__(
        self,
        examples: Sequence[Example],
        *,
        head_chunk_tokens: int,
        share_prefixes: bool = False,
        weighs_tokens_alike: bool = False,
        noise_alpha: float = 0.0,
        noise_seeds: Sequence[int] = (),
    ) -> None:
        self.examples = examples or [FILLER]
        self.head_chunk_tokens = head_chunk_tokens
        self.share_prefixes = share_prefixes
        self.weighs_tokens_alike = weighs_tokens_alike
        self.noise_alpha = noise_alpha
        self.noise_seeds = noise_seeds


class Scorer(nn.Module):
    """The root module, which a strategy shards."""

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        super().__init__()
        self.model = blueprint.model
        self.can_share_prefixes = blueprint.fast and Kernel.PREFIX_TREE in blueprint.kernels
        self.compiled: CompiledBlocks | None = None
        self._fast = blueprint.fast
        self._kernels = blueprint.kernels
        self._dtype = blueprint.storage.compute
        self._device = device

    def forward(self, batch: MicroBatch | Continuations) -> Tensor:
        """float32 [supervised], one example after another; of continuations, next logits [rows, vocabulary]."""
        is_mixed = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype, enabled=is_mixed, cache_enabled=False):
            if isinstance(batch, Continuations):
                return self._next_logits(batch)
            with self._noise_on_embeddings(batch):
                return self._score_packed(batch) if self._fast else self._score_padded(batch)

    def _score_packed(self, batch: MicroBatch) -> Tensor:
        model = causal_lm(self.model)
        row = pack_row(batch.examples, self._device, share=batch.share_prefixes)
        with passing(Row(row.segments, row.needed, self._kernels)):
            hidden = model.base_model(
                input_ids=row.input_ids, position_ids=row.position_ids, use_cache=False
            )[0]
        predicting = hidden.squeeze(0).index_select(0, row.predict_from)
        head = model.get_output_embeddings()
        weighs_alike = batch.weighs_tokens_alike and row.repeats is None
        log_probs = head(predicting, row.targets, batch.head_chunk_tokens, weighs_alike)
        return log_probs if row.repeats is None else log_probs.index_select(0, row.repeats)

    def _score_padded(self, batch: MicroBatch) -> Tensor:
        rows = pad_rows(batch.examples, self._device)
        output = self.model(input_ids=rows.input_ids, attention_mask=rows.attention_mask, use_cache=False)
        losses = F.cross_entropy(output.logits.flatten(0, 1).float(), rows.next_labels, reduction="none")
        return -losses.index_select(0, rows.predict_from)

    def _next_logits(self, batch: Continuations) -> Tensor:
        model = causal_lm(self.model)
        inputs = batch.unseen(model, self._device, with_mask=not self._fast)
        if not self._fast:
            output = self.model(**inputs, logits_to_keep=1)
            batch.remember(output)
            return output.logits[:, -1].float()
        last = to_device(torch.tensor([inputs["input_ids"].shape[1] - 1]), self._device)
        with passing(Row([len(row) for row in batch.rows], last, self._kernels)):
            output = model.base_model(**inputs)
        batch.remember(output)
        return model.get_output_embeddings()(output[0][:, -1])

    @contextlib.contextmanager
    def _noise_on_embeddings(self, batch: MicroBatch) -> Iterator[None]:
        """NEFTune, with each example's noise drawn from its own seed and scaled by its own length."""

        def add_noise(_module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
            noises = [
                _neftune_noise(len(example.input_ids), embedded.shape[-1], batch.noise_alpha, seed)
                for example, seed in zip(batch.examples, batch.noise_seeds, strict=True)
            ]
            noise = (
                torch.cat(noises)[None] if self._fast else nn.utils.rnn.pad_sequence(noises, batch_first=True)
            )
            return embedded + to_device(noise.to(embedded.dtype), self._device)

        if not batch.noise_seeds:
            yield
            return
        with causal_lm(self.model).get_input_embeddings().register_forward_hook(add_noise):
            yield


def _neftune_noise(length: int, width: int, alpha: float, seed: int) -> Tensor:
    """On the host: a card's generator gives other numbers, and the run would depend on the device."""
    bound = alpha / (length * width) ** 0.5
    return torch.empty(length, width).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
