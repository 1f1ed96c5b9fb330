"""A rank's own copy of a model for decoding: gathered, with the adapter applied, and with no library's wrappers."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qlora_dist.distributed.strategy import Strategy
from qlora_dist.kernels.kv_cache import PagedBatch
from qlora_dist.kernels.layers import TorchGatedActivation
from qlora_dist.kernels.packed_linear import prepare_product
from qlora_dist.models.attention import ForwardContext, set_forward_context, use_packed_attention
from qlora_dist.models.lm_head import forward_without_lm_head
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.patching import (
    LLAMA_ATTENTION_CLASSES,
    active_adapter,
    fuse_norms,
    llama_attention_forward,
    mlp_activation,
    trainable_token_rows,
    upcast_embedding_output,
)
from qlora_dist.models.positions import patch_position_embeddings
from qlora_dist.models.quant_formats import dequantize, gathered_quant_state, quantized_product
from qlora_dist.models.skeleton import ADAPTER_NAME, embedding_and_head_names, find_fused_experts, unwrap_peft

ReplicaForm = Literal["dense", "stored"]
"""`dense` dequantises the weights once. `stored` keeps them as the model that trains does, such as in 4 bits."""

_TensorFunction = Callable[[Tensor], Tensor]


def can_replicate(meta_model: MetaModel) -> bool:
    """Whether all that is quantised or adapted in the model is a linear layer, or a row of the embedding."""
    adapted = (it for it in meta_model.model.modules() if isinstance(it, lora.LoraLayer))
    return (
        meta_model.quantized_training == "none"
        and not (meta_model.tower or find_fused_experts(meta_model.bare))
        and all(type(it) is lora.Linear and not any(it.lora_bias.values()) for it in adapted)
    )


class _LinearWeights(NamedTuple):
    """One linear layer with its adapter: (inputs @ (weight + up @ down).T) * row_scale + bias."""

    weight: Callable[[], Tensor]
    """Gives the dense base, [out, in]."""
    product: _TensorFunction
    """Multiplies by the base as it is stored."""
    features: int
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    magnitude: Tensor | None = None
    """DoRA's."""


class DecodingLinear(nn.Module):
    """One or several linear layers with one input, as a single product.

    In float32 the adapter is folded into a dense weight. In 16 bits it stays a product of its own, since most of it
    is smaller than the weight's rounding.
    """

    def __init__(
        self, layers: Sequence[_LinearWeights], dtype: torch.dtype, form: ReplicaForm, is_single_row: bool
    ) -> None:
        super().__init__()
        self._dtype = dtype
        self.features = [layer.features for layer in layers]
        self._down: Tensor | None = None
        self._up: Tensor | None = None
        self._row_scale: Tensor | None = None
        if form == "dense" and dtype == torch.float32:
            # `cat` would copy a lone weight, and the LM head is the largest of all.
            weight = torch.cat(list(map(_folded_weight, layers))) if layers[1:] else _folded_weight(layers[0])
            self._product = prepare_product(weight, is_single_row=is_single_row)
        else:
            self._keep_adapters_apart(layers)
            if form == "dense":
                weight = torch.cat([layer.weight().to(dtype) for layer in layers])
                self._product = prepare_product(weight, is_single_row=is_single_row)
            else:
                self._product = functools.partial(_stored_products, [layer.product for layer in layers])
        self._bias = _concatenate([it.bias for it in layers], self.features, 0, dtype)

    def _keep_adapters_apart(self, layers: Sequence[_LinearWeights]) -> None:
        if downs := [it.down for it in layers if it.down is not None]:
            ups = (downs[0].new_zeros(it.features, 0) if it.up is None else it.up for it in layers)
            self._down, self._up = torch.cat(downs).to(self._dtype), torch.block_diag(*ups).to(self._dtype)
        scales = [
            None if it.magnitude is None else it.magnitude / _adapted_weight(it).norm(dim=1) for it in layers
        ]
        self._row_scale = _concatenate(scales, self.features, 1, torch.float32)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._dtype)
        outputs = self._product(inputs)
        if self._down is not None and self._up is not None:
            thin = F.linear(inputs, self._down).flatten(0, -2)
            outputs = outputs.flatten(0, -2).addmm_(thin, self._up.T).view(outputs.shape)
        if self._row_scale is not None:
            outputs.mul_(self._row_scale)
        return outputs if self._bias is None else outputs.add_(self._bias)

    def forward_each(self, inputs: Tensor) -> Sequence[Tensor]:
        """Returns each layer's output."""
        return self.forward(inputs).split_with_sizes(self.features, dim=-1)


def _adapted_weight(layer: _LinearWeights) -> Tensor:
    weight = layer.weight().float()
    return weight if layer.up is None or layer.down is None else torch.addmm(weight, layer.up, layer.down)


def _folded_weight(layer: _LinearWeights) -> Tensor:
    weight = _adapted_weight(layer)
    return weight if layer.magnitude is None else weight * (layer.magnitude / weight.norm(dim=1))[:, None]


def _stored_products(products: Sequence[_TensorFunction], inputs: Tensor) -> Tensor:
    return products[0](inputs) if len(products) == 1 else torch.cat([it(inputs) for it in products], dim=-1)


def _concatenate(
    parts: Sequence[Tensor | None], sizes: Sequence[int], neutral: float, dtype: torch.dtype
) -> Tensor | None:
    """Joins the layers' vectors, with `neutral` for a layer that has none. None if no layer has one."""
    if (first := next((it for it in parts if it is not None), None)) is None:
        return None
    filled = (
        first.new_full((size,), neutral) if it is None else it for it, size in zip(parts, sizes, strict=True)
    )
    return torch.cat([it.to(dtype) for it in filled])


class DecodingReplica:
    """The live model's weights of this moment, in a plain model that runs on a paged KV cache.

    All ranks build it together. It then needs no collective, and is stale once the optimizer has stepped.
    """

    @torch.no_grad()
    def __init__(
        self, meta_model: MetaModel, strategy: Strategy, form: ReplicaForm, *, is_single_row: bool
    ) -> None:
        self._strategy = strategy
        self._device = strategy.ranks.device.torch
        self._dtype = meta_model.storage.compute
        self._kernels = meta_model.kernels
        self._live = unwrap_peft(meta_model.model)
        self._linear = functools.partial(
            DecodingLinear, dtype=self._dtype, form=form, is_single_row=is_single_row
        )
        self._gathered: dict[object, Tensor] = {}
        self._model = model = copy.deepcopy(meta_model.bare).eval().requires_grad_(False)
        weakref.finalize(self, _drop_forwards, model).atexit = False
        self._embedding_name, self._head_name = embedding_and_head_names(model)
        self._head = self._linear([self._read_linear(self._head_name)])
        self._copy_modules()
        self._gathered.clear()
        use_packed_attention(model)
        patch_position_embeddings(model)
        upcast_embedding_output(model, self._dtype)
        fuse_norms(model, self._kernels)
        # Some models ask for the LM head's dtype.
        model.get_submodule(self._head_name).to(self._dtype)

    def __call__(self, batch: PagedBatch) -> Tensor:
        """Returns float32 logits [sequences, vocabulary]."""
        is_mixed = self._dtype != torch.float32
        with (
            torch.autocast(self._device.type, self._dtype, enabled=is_mixed, cache_enabled=False),
            set_forward_context(ForwardContext([], batch.last, self._kernels, batch)),
        ):
            hidden, curve, _ = forward_without_lm_head(
                self._model, self._head_name, **batch.inputs, use_cache=False
            )
            logits = self._head.forward(hidden[0].index_select(0, batch.last)).float()
        if curve.scale != 1:
            logits.mul_(curve.scale)
        return logits.div_(curve.softcap).tanh_().mul_(curve.softcap) if curve.softcap else logits

    def _copy_modules(self) -> None:
        """Replaces each linear layer, fusing those that share an input, and gives the other modules their tensors."""
        done = {self._head_name}
        for name, module in list(self._model.named_modules()):
            self._strategy.ranks.watchdog.tick()
            if name in done:
                continue
            live = self._live_module(name)
            if isinstance(module, nn.Linear | Conv1D) and (
                type(module) in (nn.Linear, Conv1D) or type(live) is not type(module)
            ):
                self._model.set_submodule(name, self._linear([self._read_linear(name)]))
                continue
            if type(module).__name__ in LLAMA_ATTENTION_CLASSES:
                qkv = self._fuse(name, ("q_proj", "k_proj", "v_proj"), done)
                module.forward = functools.partial(
                    llama_attention_forward, module, qkv.forward_each, self._kernels
                )
            elif activation := mlp_activation(module):
                gate_up = self._fuse(name, ("gate_proj", "up_proj"), done)
                module.forward = functools.partial(
                    _gated_mlp_forward, module, gate_up, TorchGatedActivation(activation)
                )
            own = live.token_adapter.base_layer if isinstance(live, TrainableTokensWrapper) else live
            for key, _ in module.named_parameters(recurse=False):
                tensor = (
                    self._read_table(live)
                    if name == self._embedding_name
                    else self._gather(getattr(own, key))
                )
                setattr(module, key, nn.Parameter(tensor, requires_grad=False))
            for key, _ in list(module.named_buffers(recurse=False)):
                setattr(module, key, getattr(own, key))

    def _fuse(self, parent: str, children: Sequence[str], done: set[str]) -> DecodingLinear:
        names = [f"{parent}.{child}" for child in children]
        done.update(names)
        return self._linear(list(map(self._read_linear, names)))

    def _live_module(self, name: str) -> Any:
        """The module that computes under this name now. peft may hold a trained copy beside it."""
        module: Any = self._live
        for part in filter(None, name.split(".")):
            module = getattr(module, part)
            if isinstance(module, ModulesToSaveWrapper):
                module = (
                    module.original_module
                    if module.disable_adapters
                    else module.modules_to_save[ADAPTER_NAME]
                )
        return module

    def _gather(self, tensor: Tensor) -> Tensor:
        return self._strategy.gather_weight(cast(nn.Parameter, tensor)).to(self._device)

    def _read_table(self, live: Any) -> Tensor:
        """The embedding's or the LM head's weight, with any trained rows. A tied one is gathered once."""
        has_rows = isinstance(live, TrainableTokensWrapper)
        layer = live.token_adapter.base_layer if has_rows else live
        table = vars(layer).get("table")
        if (key := table or layer.weight) not in self._gathered:
            self._gathered[key] = (
                torch.cat([it for _, it in table.slices()]) if table else self._gather(layer.weight)
            )
        weight = self._gathered[key]
        rows, ids = trainable_token_rows(live) if has_rows else (None, None)
        if rows is None or ids is None:
            return weight
        dtype = torch.promote_types(weight.dtype, self._dtype)
        return weight.to(dtype, copy=True).index_copy_(0, ids.to(self._device), self._gather(rows).to(dtype))

    def _read_linear(self, name: str) -> _LinearWeights:
        live = self._live_module(name)
        layer = live.token_adapter.base_layer if isinstance(live, TrainableTokensWrapper) else live
        layer = layer.base_layer if isinstance(layer, lora.Linear) else layer
        if state := getattr(layer, "quant_state", None):
            packed, state = (
                self._gather(layer.weight),
                gathered_quant_state(layer, "weight", state, self._gather),
            )
            weights = _LinearWeights(
                functools.partial(dequantize, packed, state), quantized_product(packed, state), state.shape[0]
            )
        else:
            is_table = name == self._head_name and not isinstance(live, lora.Linear)
            stored = self._read_table(live) if is_table else self._gather(layer.weight)
            dense = stored.T if isinstance(layer, Conv1D) else stored
            weights = _LinearWeights(
                lambda: dense, lambda inputs: F.linear(inputs, dense.to(inputs.dtype)), len(dense)
            )
        weights = weights._replace(bias=None if layer.bias is None else self._gather(layer.bias))
        if not isinstance(live, lora.Linear) or (adapter := active_adapter(live)) is None:
            return weights
        magnitude = live.lora_magnitude_vector[adapter].weight if live.use_dora[adapter] else None
        return weights._replace(
            down=self._gather(live.lora_A[adapter].weight).float(),
            up=self._gather(live.lora_B[adapter].weight).float() * live.scaling[adapter],
            magnitude=None if magnitude is None else self._gather(magnitude).float(),
        )


def _drop_forwards(model: nn.Module) -> None:
    """A patched `forward` refers to its own module, so the weights would wait for the garbage collector."""
    for module in model.modules():
        vars(module).pop("forward", None)


def _gated_mlp_forward(
    mlp: Any, gate_up: DecodingLinear, activation: TorchGatedActivation, hidden: Tensor
) -> Tensor:
    return mlp.down_proj.forward(activation.forward(*gate_up.forward_each(hidden)))
