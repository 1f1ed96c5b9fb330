"""A model whose forward pass takes examples and gives their summed loss. It is the root that gets sharded."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qlora_dist.data.batch.collate import FILLER, pack_row, pad_rows, shared_prefix
from qlora_dist.data.cache.store import IGNORE_LABEL, Example
from qlora_dist.model.skeleton import causal_lm


class MicroBatch:
    """Not a dataclass, which the engines would search for tensors and rebuild."""

    def __init__(
        self,
        examples: Sequence[Example],
        *,
        share_prefix: bool = False,
        noise_alpha: float = 0.0,
        noise_seeds: Sequence[int] = (),
    ) -> None:
        self.examples = examples or [FILLER]
        self.prefix = shared_prefix(examples) if share_prefix else 0
        self.noise_alpha, self.noise_seeds = noise_alpha, noise_seeds


class Continuations:
    """Prompts that are being answered together, padded on the left."""

    def __init__(self, prompts: Sequence[Sequence[int]]) -> None:
        self.rows = [list(prompt) for prompt in prompts]
        self.cache: Any = None

    def unseen(self, device: torch.device) -> tuple[dict[str, Any], Tensor]:
        """The model's inputs for the tokens that the cache lacks, and the mask of all."""
        width = max(map(len, self.rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in self.rows], device=device)
        positions = torch.stack([torch.arange(len(row) - width, len(row)) for row in self.rows]).to(device)
        new = slice(None) if self.cache is None else slice(-1, None)
        inputs = {"input_ids": ids[:, new], "position_ids": positions[:, new].clamp(min=0)}
        return inputs | {"past_key_values": self.cache, "use_cache": True}, (positions >= 0).long()


class LossModel(nn.Module):
    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device, *, fast: bool) -> None:
        super().__init__()
        self.model = model
        self._dtype, self._device, self._fast = dtype, device, fast

    def forward(self, batch: MicroBatch | Continuations) -> Tensor:
        """Given continuations, the logits [rows, vocabulary] of each one's next token instead."""
        mixed = torch.autocast(
            self._device.type, self._dtype, enabled=self._dtype != torch.float32, cache_enabled=False
        )
        if isinstance(batch, Continuations):
            with mixed:
                return self._next_logits(batch)
        with mixed, self._noise_on_embeddings(batch):
            return self._fast_loss(batch) if self._fast else self._plain_loss(batch)

    def _fast_loss(self, batch: MicroBatch) -> Tensor:
        core = causal_lm(self.model)
        row = pack_row(batch.examples, batch.prefix, self._device)
        hidden = core.base_model(
            input_ids=row.input_ids,
            position_ids=row.position_ids,
            segments=row.segments,
            needed=row.needed,
            use_cache=False,
        )[0]
        return core.get_output_embeddings()(hidden[0].index_select(0, row.predict_from), row.targets)

    def _plain_loss(self, batch: MicroBatch) -> Tensor:
        rows = pad_rows(batch.examples, self._device)
        logits = self.model(
            input_ids=rows.input_ids, attention_mask=rows.attention_mask, use_cache=False
        ).logits
        targets = F.pad(rows.labels[:, 1:], (0, 1), value=IGNORE_LABEL)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")

    def _next_logits(self, batch: Continuations) -> Tensor:
        inputs, mask = batch.unseen(self._device)
        if not self._fast:
            output = self.model(**inputs, attention_mask=mask, logits_to_keep=1)
            batch.cache = output.past_key_values
            return output.logits[:, -1].float()
        core, last = (
            causal_lm(self.model),
            torch.tensor([inputs["input_ids"].shape[1] - 1], device=self._device),
        )
        output = core.base_model(**inputs, segments=[len(row) for row in batch.rows], needed=last)
        batch.cache = output.past_key_values
        return core.get_output_embeddings()(output[0][:, -1])

    @contextlib.contextmanager
    def _noise_on_embeddings(self, batch: MicroBatch) -> Iterator[None]:
        """NEFTune, with each example's noise drawn from its own seed and scaled by its own length."""

        def add_noise(_module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
            noises = [
                neftune_noise(
                    len(example.input_ids), embedded.shape[-1], batch.noise_alpha, seed, self._device
                )
                for example, seed in zip(batch.examples, batch.noise_seeds, strict=True)
            ]
            noise = (
                torch.cat(noises)[None] if self._fast else nn.utils.rnn.pad_sequence(noises, batch_first=True)
            )
            return embedded + noise.to(embedded.dtype)

        if not batch.noise_seeds:
            yield
            return
        with causal_lm(self.model).get_input_embeddings().register_forward_hook(add_noise):
            yield


def neftune_noise(length: int, width: int, alpha: float, seed: int, device: torch.device) -> Tensor:
    bound = alpha / (length * width) ** 0.5
    generator = torch.Generator(device).manual_seed(seed)
    return torch.empty(length, width, device=device).uniform_(-bound, bound, generator=generator)


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
