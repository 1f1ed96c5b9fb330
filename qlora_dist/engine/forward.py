"""The forward pass: examples in, each supervised token's log-probability out."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.data.batch import DUMMY_EXAMPLE, PackedBatch, PaddedBatch, collate_packed, collate_padded
from qlora_dist.data.cache import Example
from qlora_dist.distributed.sequence_parallel import SequenceParallelGroup
from qlora_dist.errors import InputError
from qlora_dist.generation.padded import PaddedDecodeBatch
from qlora_dist.kernels.attention import MaterializeKVHeadsMode, to_device
from qlora_dist.kernels.head import HeadFunction, LMHeadOptions
from qlora_dist.kernels.kv_cache import PagedBatch
from qlora_dist.kernels.lora import StackedLoraCache
from qlora_dist.kernels.registry import Kernel, choose_cross_entropy_kernel
from qlora_dist.models.attention import ForwardContext, find_unpackable_layers, set_forward_context
from qlora_dist.models.base_matmul import BaseMatmul
from qlora_dist.models.lm_head import forward_without_lm_head
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.positions import find_skipped_token, positions_skipping
from qlora_dist.models.score_head import score_tokens
from qlora_dist.models.skeleton import embedding_and_head_names, find_decoder, has_score_head, unwrap_peft
from qlora_dist.vision.encoder import SequencePlacement, VisionInputs

if TYPE_CHECKING:
    from qlora_dist.models.block_wrappers import CompiledBlocks


ROUTER_AUX_LOSS = "router_aux_loss"


class RouterAuxLoss:
    """The load-balancing loss of trained routers, without which routing can collapse onto a few experts.

    It is transformers' `load_balancing_loss_func` of each example alone, so no layout or micro-batch changes it.
    """

    def __init__(self, routers: dict[nn.Module, int], coefficient: float, chosen: int) -> None:
        """`routers` have the place of the logits among each one's outputs. A token goes to `chosen` experts."""
        self.coefficient = coefficient
        self._chosen = chosen
        self._is_recording = False
        self._logits: dict[nn.Module, list[Tensor]] = {}
        self._places: Sequence[np.ndarray] = ()
        self._shape = torch.Size()
        for router, index in routers.items():
            router.register_forward_hook(functools.partial(self._record_logits, index))

    @classmethod
    def of(cls, meta_model: MetaModel, coefficient: float | None) -> "RouterAuxLoss | None":
        """Attaches the loss to a model that isn't loaded yet. None if no router is trained, or the coefficient is 0."""
        config = meta_model.bare.config.get_text_config()
        own = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None)
        dbrx = getattr(config, "ffn_config", None)
        own = own or getattr(dbrx, "moe_loss_weight", None)
        model = unwrap_peft(meta_model.model)
        # With an adapter, this is peft's layer around the router.
        routers = {model.get_submodule(path): index for path, index in _find_routers(meta_model.bare).items()}
        if not any(tensor.requires_grad for router in routers for tensor in router.parameters()):
            if coefficient:
                raise InputError(
                    "--router_aux_loss_coef weighs a loss of trained routers, and this run trains none that has one.",
                    "Remove it; or, in a mixture of experts, name the router in --lora_targets.",
                )
            return None
        if not (coefficient := own if coefficient is None else coefficient):
            return None
        chosen = getattr(dbrx, "moe_top_k", None) or getattr(config, "num_experts_per_tok", None)
        if not chosen or hasattr(next(iter(routers)), "num_keys"):
            raise InputError(
                f"The routers of {config.model_type} have a balance loss of another form, which isn't computed here.",
                "Give --router_aux_loss_coef 0 to train them without, or leave them out of --lora_targets.",
            )
        return cls(routers, coefficient, chosen)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Records the router logits of one forward pass, and not of a checkpointed block's second run."""
        self._is_recording = True
        try:
            yield
        except BaseException:
            self._logits = {}  # They hold the graph of a pass that may have run out of memory.
            raise
        finally:
            self._is_recording = False

    def set_token_positions(self, places: Sequence[np.ndarray], shape: torch.Size) -> None:
        """Notes where each example's tokens lie in a pass of [rows, tokens], counted through all rows."""
        self._places = places
        self._shape = shape

    @torch.compiler.disable
    def _record_logits(self, index: int, router: nn.Module, _inputs: object, output: Any) -> None:
        if self._is_recording:
            self._logits.setdefault(router, []).append(
                output if isinstance(output, Tensor) else output[index]
            )

    def summed_loss(self, sp_group: SequenceParallelGroup | None) -> Tensor:
        """The loss of the pass that was recorded, summed over its examples."""
        layers, self._logits = list(self._logits.values()), {}
        rows, tokens = self._shape
        # A shared prefix counts for each of its examples, and padding for none.
        shares = np.zeros((len(self._places), rows * tokens), dtype=np.float32)
        for own, places in zip(shares, self._places, strict=True):
            own[places] = 1 / (len(places) * len(layers))
        weights = to_device(shares, layers[0][0].device)
        weights = sp_group.local_shard(weights.T[None])[0].T if sp_group else weights
        routed = sum(self._routing(_join_tiles(tiles, rows, weights.shape[1] // rows)) for tiles in layers)
        means = weights @ routed
        probabilities, choices = (sp_group.all_reduce_sum(means) if sp_group else means).chunk(2, dim=1)
        return (probabilities * choices.detach()).sum() * probabilities.shape[1]

    def _routing(self, logits: Tensor) -> Tensor:
        """[tokens, 2 x experts]: each expert's probability, then whether it is among the likeliest."""
        probabilities = logits.float().softmax(dim=-1)
        top_k = probabilities.detach().topk(self._chosen, dim=-1).indices
        return torch.cat([probabilities, torch.zeros_like(probabilities).scatter_(1, top_k, 1.0)], dim=1)


def _join_tiles(tiles: list[Tensor], rows: int, tokens: int) -> Tensor:
    """[rows x tokens, experts] from a router's last calls. Any before them were trials of a compiled block."""
    parts: list[Tensor] = []
    while sum(part.shape[1] for part in parts) < tokens:
        tile = tiles[-1 - len(parts)]
        parts.insert(0, tile.view(rows, -1, tile.shape[-1]))
    return (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]).flatten(0, 1)


def _find_routers(bare: PreTrainedModel) -> dict[str, int]:
    """The modules whose outputs transformers itself records as `router_logits`, and which output."""
    inside = set(find_decoder(bare).modules())
    declared = (
        it.can_record_outputs.get("router_logits") for it in inside if isinstance(it, PreTrainedModel)
    )
    recorders: Any = next(filter(None, declared), [])
    return {
        path: recorder.index
        for recorder in (recorders if isinstance(recorders, list) else [recorders])
        for path, module in bare.named_modules()
        if module in inside
        and isinstance(module, recorder.target_class)
        and (not recorder.layer_name or f".{recorder.layer_name.strip('.')}." in f".{path}.")
    }


class MicroBatch:
    """The examples of one forward pass. Not a dataclass, which FSDP and DeepSpeed would search and rebuild."""

    def __init__(
        self,
        examples: Sequence[Example],
        *,
        loss_chunk_tokens: int,
        share_prefixes: bool = False,
        as_trie: bool = False,
        has_uniform_token_weights: bool = False,
        noise_alpha: float = 0.0,
        noise_seeds: Sequence[int] = (),
        temperature: float = 1.0,
        head_function: HeadFunction | None = None,
    ) -> None:
        self.examples = examples or [DUMMY_EXAMPLE]
        self.loss_chunk_tokens = loss_chunk_tokens
        self.share_prefixes = share_prefixes
        self.as_trie = as_trie
        self.has_uniform_token_weights = has_uniform_token_weights
        self.noise_alpha = noise_alpha
        self.noise_seeds = noise_seeds
        self.temperature = temperature
        self.head_function = head_function

    @property
    def sequences(self) -> list[np.ndarray]:
        return [example.input_ids for example in self.examples]


class LogProbModel(nn.Module):
    """The root module, which a strategy shards: it gives log-probabilities of examples, or next-token logits.

    In place of a token's log-probability, a reward model gives the score of the text before that token.
    """

    def __init__(
        self, meta_model: MetaModel, device: torch.device, sp_group: SequenceParallelGroup | None = None
    ) -> None:
        super().__init__()
        self.model = meta_model.model
        self.can_share_prefixes = Kernel.PREFIX_TREE in meta_model.kernels
        self.compiled: CompiledBlocks | None = None
        self.stacks = StackedLoraCache()
        self.base_matmul = BaseMatmul()
        self.vision: VisionInputs | None = None
        self.router_loss: RouterAuxLoss | None = None
        self._kernels = meta_model.kernels
        self._packs = Kernel.PACKING in meta_model.kernels
        # Packed attention skips the padding before a prompt by itself. The other layers need a mask for that.
        self._masks_prompts = not self._packs or bool(find_unpackable_layers(meta_model.bare))
        self._skipped_token = find_skipped_token(meta_model.bare)
        self._head_name = embedding_and_head_names(meta_model.bare)[1]
        self._has_score_head = has_score_head(meta_model.bare)
        self._dtype = meta_model.storage.compute
        self._device = device
        self._sp_group = sp_group

    def forward(self, batch: MicroBatch | PagedBatch | PaddedDecodeBatch) -> Tensor:
        """Returns float32 log-probabilities [supervised] or, while generating, logits [sequences, vocabulary]."""
        is_mixed = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype, enabled=is_mixed, cache_enabled=False):
            if isinstance(batch, PagedBatch):
                return self._next_logits_of_paged(batch)
            if isinstance(batch, PaddedDecodeBatch):
                return self._next_logits_of_padded(batch)
            with self._noise_on_embeddings(batch):
                return self._packed_log_probs(batch) if self._packs else self._padded_log_probs(batch)

    def _packed_log_probs(self, batch: MicroBatch) -> Tensor:
        sp_group = self._sp_group
        local_span = sp_group.local_span if sp_group else None
        row = collate_packed(
            batch.examples,
            self._device,
            share=batch.share_prefixes,
            as_trie=batch.as_trie,
            merges_repeats=batch.head_function is None,
            local_span=local_span,
        )
        weighs_alike = batch.has_uniform_token_weights and row.repeats is None
        positions = self._local_shard(row.position_ids)
        with self._forward_context(
            {"input_ids": row.input_ids, "position_ids": row.position_ids},
            ForwardContext(row.segments, row.needed, self._kernels, sp_group=sp_group, positions=positions),
            lambda: SequencePlacement(batch.sequences, list(map(row.segments.positions, row.leaves))),
        ) as whole:
            inputs = {name: self._local_columns(tensor) for name, tensor in whole.items()}
            log_probs = self._log_probs(inputs, row, batch, weighs_alike)
        if sp_group and row.own is not None:
            log_probs = sp_group.join(log_probs, row.own, row.pairs)
        return log_probs if row.repeats is None else log_probs.index_select(0, row.repeats)

    @contextlib.contextmanager
    def _forward_context(
        self,
        inputs: dict[str, Tensor],
        row: ForwardContext | None,
        placement: Callable[[], SequencePlacement],
    ) -> Iterator[dict[str, Tensor]]:
        """Gives the model's inputs. Inside, its layers know the row, and its decoder gets any images."""
        if self.router_loss and torch.is_grad_enabled():
            self.router_loss.set_token_positions(placement().places, inputs["input_ids"].shape)
        if self._skipped_token is not None and "position_ids" in inputs:
            where, shape = placement(), inputs["input_ids"].shape
            positions = positions_skipping(self._skipped_token, where.sequences, where.places, shape)
            inputs = inputs | {"position_ids": to_device(positions, self._device)}
        if self.vision is None:
            with set_forward_context(row):
                yield inputs
            return
        with self.vision.inject_images(inputs, placement(), training=self.model.training) as shown:
            if row:
                row = dataclasses.replace(
                    row, two_way=shown.two_way, bidirectional_needs_window=shown.bidirectional_needs_window
                )
            with set_forward_context(row):
                yield shown.inputs

    def _local_shard(self, row: Tensor) -> Tensor:
        return self._sp_group.local_shard(row) if self._sp_group else row

    def _local_columns(self, tensor: Tensor) -> Tensor:
        """[1, tokens], perhaps for each of several axes."""
        return (
            self._local_shard(tensor)
            if tensor.ndim == 2
            else torch.stack(list(map(self._local_shard, tensor)))
        )

    def _padded_log_probs(self, batch: MicroBatch) -> Tensor:
        rows = collate_padded(batch.examples, self._device)
        width = rows.input_ids.shape[1]

        def placement() -> SequencePlacement:
            return SequencePlacement(
                batch.sequences, [row * width + np.arange(len(it)) for row, it in enumerate(batch.sequences)]
            )

        with self._forward_context(
            {"input_ids": rows.input_ids, "attention_mask": rows.attention_mask}, None, placement
        ) as inputs:
            return self._log_probs(inputs, rows, batch, batch.has_uniform_token_weights)

    def _log_probs(
        self,
        inputs: dict[str, Tensor],
        rows: PackedBatch | PaddedBatch,
        batch: MicroBatch,
        weighs_alike: bool,
    ) -> Tensor:
        if self._has_score_head:
            return score_tokens(unwrap_peft(self.model), rows.predict_from, **inputs)
        function = batch.head_function
        if function and isinstance(rows, PackedBatch) and rows.own is not None:
            function = function.for_tokens(rows.own)
        if Kernel.HEAD not in self._kernels:
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
            logits = logits.index_select(0, rows.predict_from).float()
            logits = logits if batch.temperature == 1 else logits / batch.temperature
            if function:
                return function.from_logits(logits)
            return -F.cross_entropy(logits, rows.targets, reduction="none")
        hidden, curve, _ = forward_without_lm_head(self.model, self._head_name, **inputs, use_cache=False)
        predicting = hidden.flatten(0, 1).index_select(0, rows.predict_from)
        options = LMHeadOptions(
            self._dtype,
            batch.loss_chunk_tokens,
            # cap * tanh(scale * x / cap) / T is the same curve, with scale / T and cap / T.
            curve.scale / batch.temperature,
            curve.softcap and curve.softcap / batch.temperature,
            weighs_alike,
            softmax=choose_cross_entropy_kernel(predicting, self._kernels),
            may_stream=predicting.is_cpu and Kernel.STREAMED_HEAD in self._kernels,
        )
        head = unwrap_peft(self.model).get_output_embeddings()
        return head(predicting, options, function.from_hidden if function else rows.targets)

    def _next_logits_of_paged(self, batch: PagedBatch) -> Tensor:
        if self._skipped_token is not None:
            raise ValueError("its positions depend on the earlier tokens")
        with set_forward_context(ForwardContext([], batch.last, self._kernels, batch)):
            hidden, curve, _ = forward_without_lm_head(
                self.model, self._head_name, **batch.inputs, use_cache=False
            )
        options = LMHeadOptions(self._dtype, 0, curve.scale, curve.softcap)
        return unwrap_peft(self.model).get_output_embeddings()(hidden[0].index_select(0, batch.last), options)

    def _next_logits_of_padded(self, batch: PaddedDecodeBatch) -> Tensor:
        model = unwrap_peft(self.model)
        tokens = batch.uncached_inputs(model, self._device, with_mask=self._masks_prompts)
        columns = tokens["input_ids"].shape[1]
        last = to_device(torch.tensor([columns - 1]), self._device)
        lengths = [len(row) for row in batch.rows]
        positions = (torch.tensor(lengths)[:, None] + torch.arange(-columns, 0)).clamp(min=0)
        row = ForwardContext(lengths, last, self._kernels, positions=to_device(positions, self._device))
        # Only here is a row's last position used after a masked pass over several.
        heads = MaterializeKVHeadsMode() if columns > 1 and not self._packs else contextlib.nullcontext()
        with self._forward_context(tokens, row, lambda: batch.placement(columns)) as inputs, heads:
            if Kernel.HEAD not in self._kernels:
                output = self.model(**inputs, logits_to_keep=1)
                batch.update_cache(output)
                return output.logits[:, -1].float()
            hidden, curve, output = forward_without_lm_head(self.model, self._head_name, **inputs)
        batch.update_cache(output)
        return model.get_output_embeddings()(
            hidden[:, -1], LMHeadOptions(self._dtype, 0, curve.scale, curve.softcap)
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
                self._local_shard(torch.cat(noises)[None])
                if self._packs
                else nn.utils.rnn.pad_sequence(noises, batch_first=True)
            )
            return embedded + to_device(noise.to(embedded.dtype), self._device)

        if not batch.noise_seeds:
            yield
            return
        with unwrap_peft(self.model).get_input_embeddings().register_forward_hook(add_noise):
            yield


def _neftune_noise(length: int, width: int, alpha: float, seed: int) -> Tensor:
    """On the host: a GPU's generator gives other numbers, and the run would depend on the device."""
    bound = alpha / (length * width) ** 0.5
    return torch.empty(length, width).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
