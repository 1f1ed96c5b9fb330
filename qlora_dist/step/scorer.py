"""The model as the rest of a run sees it: examples in, each supervised token's log-probability out."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qlora_dist.data.batch.collate import FILLER, PackedRow, PaddedRows, pack_row, pad_rows
from qlora_dist.data.cache.store import Example
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.fast.attention import Row, passing
from qlora_dist.model.fast.headless import run_to_head
from qlora_dist.model.fast.unpacked import find_unpacked_layers
from qlora_dist.model.skeleton import causal_lm, embedding_names
from qlora_dist.ops.attention import RealKeyHeads
from qlora_dist.ops.kernels import Kernel, choose_softmax
from qlora_dist.ops.lora.adapters import Stacks
from qlora_dist.ops.loss import HeadOptions
from qlora_dist.ops.segments import to_device
from qlora_dist.parallel.sequence import RowSharers
from qlora_dist.step.balance import RouterBalance
from qlora_dist.step.continuations import Continuations, PaddedContinuations, TreeContinuations
from qlora_dist.step.pictures.sight import Scene, Sight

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

    @property
    def sequences(self) -> list[np.ndarray]:
        return [example.input_ids for example in self.examples]


class Scorer(nn.Module):
    """The root module, which a strategy shards."""

    def __init__(self, blueprint: Blueprint, device: torch.device, sharers: RowSharers | None = None) -> None:
        super().__init__()
        self.model = blueprint.model
        self.can_share_prefixes = Kernel.PREFIX_TREE in blueprint.kernels
        self.compiled: CompiledBlocks | None = None
        self.stacks = Stacks()
        self.sight: Sight | None = None
        self.balance: RouterBalance | None = None
        self._kernels = blueprint.kernels
        self._packs = Kernel.PACKING in blueprint.kernels
        # Packed attention skips the padding before a prompt by itself. The other layers need a mask for that.
        self._masks_prompts = not self._packs or bool(find_unpacked_layers(blueprint.bare))
        self._head_name = embedding_names(blueprint.bare)[1]
        self._dtype = blueprint.storage.compute
        self._device = device
        self._sharers = sharers

    def forward(self, batch: MicroBatch | Continuations) -> Tensor:
        """float32 [supervised], one example after another; of continuations, next logits [rows, vocabulary]."""
        is_mixed = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype, enabled=is_mixed, cache_enabled=False):
            if isinstance(batch, TreeContinuations):
                return self._next_logits_of_tree(batch)
            if isinstance(batch, PaddedContinuations):
                return self._next_logits_of_padded(batch)
            with self._noise_on_embeddings(batch):
                return self._score_packed(batch) if self._packs else self._score_padded(batch)

    def _score_packed(self, batch: MicroBatch) -> Tensor:
        sharers = self._sharers
        own_span = sharers.own_span if sharers else None
        row = pack_row(batch.examples, self._device, share=batch.share_prefixes, own_span=own_span)
        weighs_alike = batch.weighs_tokens_alike and row.repeats is None
        with self._running(
            {"input_ids": row.input_ids, "position_ids": row.position_ids},
            Row(row.segments, row.needed, self._kernels, sharers=sharers),
            lambda: Scene(batch.sequences, list(map(row.segments.positions, row.leaves))),
        ) as whole:
            inputs = {name: self._own_columns(tensor) for name, tensor in whole.items()}
            log_probs = self._log_probs(inputs, row, batch.head_chunk_tokens, weighs_alike)
        if sharers and row.own is not None:
            log_probs = sharers.join(log_probs, row.own, row.pairs)
        return log_probs if row.repeats is None else log_probs.index_select(0, row.repeats)

    @contextlib.contextmanager
    def _running(
        self, inputs: dict[str, Tensor], row: Row | None, scene: Callable[[], Scene]
    ) -> Iterator[dict[str, Tensor]]:
        """Gives the model's inputs. Inside, its layers know the row, and its decoder gets any pictures."""
        if self.balance and torch.is_grad_enabled():
            self.balance.expect(scene().places, inputs["input_ids"].shape)
        if self.sight is None:
            with passing(row):
                yield inputs
            return
        with self.sight.showing(inputs, scene(), training=self.model.training) as shown:
            if row:
                row = dataclasses.replace(
                    row, two_way=shown.two_way, two_way_needs_window=shown.two_way_needs_window
                )
            with passing(row):
                yield shown.inputs

    def _own_part(self, row: Tensor) -> Tensor:
        return self._sharers.own_part(row) if self._sharers else row

    def _own_columns(self, tensor: Tensor) -> Tensor:
        """[1, tokens], perhaps for each of several axes."""
        return self._own_part(tensor) if tensor.ndim == 2 else torch.stack(list(map(self._own_part, tensor)))

    def _score_padded(self, batch: MicroBatch) -> Tensor:
        rows = pad_rows(batch.examples, self._device)
        width = rows.input_ids.shape[1]

        def scene() -> Scene:
            return Scene(
                batch.sequences, [row * width + np.arange(len(it)) for row, it in enumerate(batch.sequences)]
            )

        with self._running(
            {"input_ids": rows.input_ids, "attention_mask": rows.attention_mask}, None, scene
        ) as inputs:
            return self._log_probs(inputs, rows, batch.head_chunk_tokens, batch.weighs_tokens_alike)

    def _log_probs(
        self, inputs: dict[str, Tensor], rows: PackedRow | PaddedRows, chunk_tokens: int, weighs_alike: bool
    ) -> Tensor:
        if Kernel.HEAD not in self._kernels:
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
            logits = logits.index_select(0, rows.predict_from).float()
            return -F.cross_entropy(logits, rows.targets, reduction="none")
        hidden, curve, _ = run_to_head(self.model, self._head_name, **inputs, use_cache=False)
        predicting = hidden.flatten(0, 1).index_select(0, rows.predict_from)
        options = HeadOptions(
            self._dtype,
            chunk_tokens,
            curve.scale,
            curve.softcap,
            weighs_alike,
            softmax=choose_softmax(predicting, self._kernels),
            may_stream=predicting.is_cpu and Kernel.STREAMED_HEAD in self._kernels,
        )
        return causal_lm(self.model).get_output_embeddings()(predicting, options, rows.targets)

    def _next_logits_of_tree(self, batch: TreeContinuations) -> Tensor:
        tokens, row, last = batch.next_pass(self._kernels)
        with self._running(tokens, row, batch.scene) as inputs:
            hidden, curve, _ = run_to_head(self.model, self._head_name, **inputs, use_cache=False)
        options = HeadOptions(self._dtype, 0, curve.scale, curve.softcap)
        return causal_lm(self.model).get_output_embeddings()(hidden[0].index_select(0, last), options)

    def _next_logits_of_padded(self, batch: PaddedContinuations) -> Tensor:
        model = causal_lm(self.model)
        tokens = batch.unseen(model, self._device, with_mask=self._masks_prompts)
        columns = tokens["input_ids"].shape[1]
        last = to_device(torch.tensor([columns - 1]), self._device)
        row = Row([len(row) for row in batch.rows], last, self._kernels)
        # Only here is a row's last position used after a masked pass over several.
        heads = RealKeyHeads() if columns > 1 and not self._packs else contextlib.nullcontext()
        with self._running(tokens, row, lambda: batch.scene(columns)) as inputs, heads:
            if Kernel.HEAD not in self._kernels:
                output = self.model(**inputs, logits_to_keep=1)
                batch.remember(output)
                return output.logits[:, -1].float()
            hidden, curve, output = run_to_head(self.model, self._head_name, **inputs)
        batch.remember(output)
        return model.get_output_embeddings()(
            hidden[:, -1], HeadOptions(self._dtype, 0, curve.scale, curve.softcap)
        )

    @contextlib.contextmanager
    def _noise_on_embeddings(self, batch: MicroBatch) -> Iterator[None]:
        """NEFTune, with each example's noise drawn from its own seed and scaled by its own length."""

        def add_noise(_module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
            noises = [
                _neftune_noise(len(example.input_ids), embedded.shape[-1], batch.noise_alpha, seed)
                for example, seed in zip(batch.examples, batch.noise_seeds, strict=True)
            ]
            noise = (
                self._own_part(torch.cat(noises)[None])
                if self._packs
                else nn.utils.rnn.pad_sequence(noises, batch_first=True)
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
