"""Patches a model's linear layers, MLPs, norms, embedding and head with the fused kernels.

A small copy of the model would compile to another program. So the real blocks are compared, in their first pass,
and training then uses the very program that was checked.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.kernels.attention import to_device
from qlora_dist.kernels.head import (
    LMHeadOptions,
    LMHeadWeights,
    head_log_probs,
    head_logits,
    sliced_log_probs,
    sliced_logits,
)
from qlora_dist.kernels.layers import Activation, rms_norm
from qlora_dist.kernels.lora import LoraWeights, StackedLoraCache, gated_mlp, lora_linear, lora_linears
from qlora_dist.kernels.registry import (
    Kernel,
    Kernels,
    add_rms_norm,
    apply_rotary_qk,
    choose_gated_activation,
    gemma_rms_norm,
)
from qlora_dist.models.attention import (
    FORWARD_CONTEXT,
    packed_attention,
    patch_unpackable_layers,
    use_packed_attention,
)
from qlora_dist.models.quant_formats import Int8State, gathered_quant_state
from qlora_dist.models.quantize import dequantize, is_unsafe_for_bnb_matmul, undo_double_quantization
from qlora_dist.models.skeleton import find_decoder_blocks

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

logger = logging.getLogger(__name__)

_LLAMA_FAMILIES = (
    "Llama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen2Moe",
    "Qwen3",
    "Qwen3Moe",
    "Phi3",
    "SmolLM3",
    "Granite",
)
_GEMMA_FAMILIES = ("Gemma", "Gemma2", "Gemma3", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe")
_LLAMA_ATTENTION_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")

RMS_NORM_CLASSES = {f"{family}RMSNorm" for family in _LLAMA_FAMILIES}
GEMMA_NORM_CLASSES = {f"{family}RMSNorm" for family in _GEMMA_FAMILIES}
LLAMA_ATTENTION_CLASSES = {f"{family}Attention" for family in _LLAMA_ATTENTION_FAMILIES}
LLAMA_BLOCK_CLASSES = {f"{family}DecoderLayer" for family in _LLAMA_ATTENTION_FAMILIES}
_GATED_MLP_CLASSES = {f"{family}MLP" for family in (*_LLAMA_FAMILIES, *_GEMMA_FAMILIES, "Gemma4Text")}

DequantCacheLevel = Literal["nothing", "scales", "weights"]
"""Decoded scales take an eighth of the 4-bit codes' memory, and 16-bit weights four times it. No value changes."""

# For the median token, and for all trained weights together. In 16 bits, rounding sends a few tokens to other
# experts, which leaves the median alone.
_FLOAT32_TOLERANCES = (1e-4, 1e-3)
_HALF_TOLERANCES = (0.05, 0.25)

BlockForward = Callable[..., Tensor | tuple[Tensor, ...]]


def active_adapter(layer: nn.Module) -> str | None:
    """Its name, or None if the layer has none, or has it switched off or merged."""
    if not isinstance(layer, BaseTunerLayer) or layer.disable_adapters or layer.merged:
        return None
    (name,) = layer.active_adapters
    return name


def mlp_activation(module: nn.Module | None) -> Activation | None:
    """None unless it is a gated MLP that can be fused."""
    if type(module).__name__ not in _GATED_MLP_CLASSES or not hasattr(module, "gate_proj"):
        return None
    name = type(getattr(module, "act_fn", None)).__name__
    return "silu" if "SiLU" in name else "gelu_tanh" if "GELUTanh" in name else None


def usable_liger_kernels(model: nn.Module) -> Kernels:
    """Those that some layer of the model would call."""
    names = {type(module).__name__ for module in model.modules()}
    is_used = {
        Kernel.LIGER_GATE: any(map(mlp_activation, model.modules())),
        Kernel.LIGER_NORM: bool(names & (GEMMA_NORM_CLASSES | LLAMA_BLOCK_CLASSES)),
        Kernel.LIGER_ROTARY: bool(names & LLAMA_ATTENTION_CLASSES),
        Kernel.LIGER_SOFTMAX: True,
    }
    return frozenset(filter(is_used.__getitem__, is_used))


@dataclass
class _DequantCache:
    """It fills in the first pass, when a sharded weight has been gathered."""

    kept: DequantCacheLevel
    state: "QuantState | None" = None
    dense: Tensor | None = None

    def dequantize(self, packed: Tensor, state: "QuantState | Int8State") -> Tensor:
        if self.kept == "weights":
            self.dense = dequantize(packed, state) if self.dense is None else self.dense
            return self.dense
        if isinstance(state, Int8State) or not state.nested:
            return dequantize(packed, state)
        self.state = self.state or undo_double_quantization(state)
        return dequantize(packed, self.state)


def set_dequant_cache(model: nn.Module, kept: DequantCacheLevel) -> None:
    """For a loaded model. Whatever it kept before is dropped."""
    for layer in model.modules():
        if hasattr(layer, "quant_state"):
            vars(layer)["keeper"] = None if kept == "nothing" else _DequantCache(kept)


def dequant_cache_comparisons(layer: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """What a gathered layer has cached, each beside the same worked out anew."""
    if not (keeper := vars(layer).get("keeper")):
        return []
    state = gathered_quant_state(layer, "weight", vars(layer)["quant_state"])
    if keeper.dense is not None:
        return [(keeper.dense, dequantize(cast(Tensor, layer.weight), state))]
    return [(keeper.state.absmax, undo_double_quantization(state).absmax)] if keeper.state else []


def dense_weight(layer: nn.Linear | Conv1D, dtype: torch.dtype) -> Tensor:
    """[out, in], which the caller must not change."""
    if state := getattr(layer, "quant_state", None):
        keeper = vars(layer).get("keeper")
        return (keeper.dequantize if keeper else dequantize)(
            layer.weight, gathered_quant_state(layer, "weight", state)
        )
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).to(dtype)


@dataclass(frozen=True)
class FusedLayerConfig:
    """What all fused layers of one model share."""

    dtype: torch.dtype
    kernels: Kernels
    stacks: StackedLoraCache = field(default_factory=StackedLoraCache)


def fuse_lora_layers(model: PreTrainedModel, arithmetic: FusedLayerConfig) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and not module.lora_variant:
            module.forward = functools.partial(_lora_forward, module, arithmetic)
        elif type(module) is lora.Linear and all(module.use_dora.values()):
            module.forward = functools.partial(_dora_forward, module, arithmetic)


def disable_lora_input_cast(model: PreTrainedModel) -> None:
    """peft would widen each adapter's input to float32, for autocast to narrow it again and keep that copy."""
    for module in model.modules():
        if isinstance(module, lora.Linear) and not module.lora_variant:
            module.cast_input_dtype_enabled = False


def fuse_mlps(blocks: list[nn.Module], arithmetic: FusedLayerConfig) -> None:
    for block in blocks:
        mlp: Any = getattr(block, "mlp", None)
        layers = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
        if (activation := mlp_activation(mlp)) and all(map(_is_frozen_or_plain_lora, layers)):
            mlp.forward = functools.partial(_mlp_forward, mlp, arithmetic, activation, block is blocks[-1])


def fuse_attention(blocks: list[nn.Module], arithmetic: FusedLayerConfig) -> None:
    for block in blocks:
        attention: Any = getattr(block, "self_attn", None)
        layers = [getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj")]
        if type(attention).__name__ in LLAMA_ATTENTION_CLASSES and all(map(_is_frozen_or_plain_lora, layers)):
            attention.forward = functools.partial(_attention_forward, attention, arithmetic)


def fuse_frozen_layers(unit: nn.Module, arithmetic: FusedLayerConfig, *, every_one: bool) -> None:
    """For a loaded unit. Without `every_one`, only the layers that bitsandbytes may get wrong."""
    for module in unit.modules():
        if hasattr(module, "quant_state") and (every_one or is_unsafe_for_bnb_matmul(module.quant_state)):
            module.forward = functools.partial(_lora_forward, module, arithmetic)


def _is_frozen_or_plain_lora(module: lora.Linear | nn.Module | None) -> bool:
    if isinstance(module, lora.Linear) and type(module) is lora.Linear:
        return not module.lora_variant and all(
            isinstance(it, nn.Identity) for it in module.lora_dropout.values()
        )
    return type(module) is nn.Linear and not module.weight.requires_grad


def _lora_weights(module: lora.Linear | nn.Linear, dtype: torch.dtype) -> LoraWeights:
    if not isinstance(module, lora.Linear):
        return LoraWeights(functools.partial(dense_weight, module, dtype), module.bias)
    frozen = _lora_weights(module.base_layer, dtype)
    if (name := active_adapter(module)) is None:
        return frozen
    return frozen._replace(
        down=module.lora_A[name].weight, up=module.lora_B[name].weight, scale=module.scaling[name]
    )


def _apply_lora_dropout(module: lora.Linear | nn.Linear, inputs: Tensor) -> Tensor | None:
    if not isinstance(module, lora.Linear) or not module.training or (name := active_adapter(module)) is None:
        return None
    dropout = module.lora_dropout[name]
    return dropout(inputs) if isinstance(dropout, nn.Dropout) else None


@torch.compiler.disable
def _lora_forward(module: lora.Linear | nn.Linear, arithmetic: FusedLayerConfig, inputs: Tensor) -> Tensor:
    return lora_linear(
        inputs,
        _lora_weights(module, arithmetic.dtype),
        _apply_lora_dropout(module, inputs),
        arithmetic.stacks,
    )


@torch.compiler.disable
def _dora_forward(module: lora.Linear, arithmetic: FusedLayerConfig, inputs: Tensor) -> Tensor:
    """DoRA rescales each output of the adapted layer to a trained magnitude."""
    layer, dropped = _lora_weights(module, arithmetic.dtype), _apply_lora_dropout(module, inputs)
    if layer.down is None or layer.up is None:
        return lora_linear(inputs, layer)
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        norms = torch.addmm(layer.weight().float(), layer.up, layer.down, alpha=layer.scale).norm(dim=1)
    adapted = lora_linear(inputs if dropped is None else dropped, layer._replace(bias=None))
    result = adapted * (module.lora_magnitude_vector[active_adapter(module)].weight / norms)
    if dropped is not None:
        result = result + lora_linear(inputs - dropped, LoraWeights(layer.weight))
    return (result if layer.bias is None else result + layer.bias).to(adapted.dtype)


@torch.compiler.disable
def _mlp_forward(
    mlp: LlamaMLP, arithmetic: FusedLayerConfig, activation: Activation, is_last_block: bool, hidden: Tensor
) -> Tensor:
    layers = [
        _lora_weights(module, arithmetic.dtype) for module in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    ]
    row = FORWARD_CONTEXT.get()

    def run(inputs: Tensor) -> Tensor:
        return gated_mlp(
            inputs, layers, choose_gated_activation(activation, inputs, arithmetic.kernels), arithmetic.stacks
        )

    if not is_last_block or row is None:
        return run(hidden)
    # Nothing mixes positions after this, so only those that predict a supervised token matter.
    needed = row.needed
    outputs = run(hidden.index_select(1, needed))
    return outputs.new_zeros(hidden.shape).index_copy_(1, needed, outputs)


@torch.compiler.disable
def _project_qkv(attention: LlamaAttention, arithmetic: FusedLayerConfig, hidden: Tensor) -> list[Tensor]:
    layers = [
        _lora_weights(module, arithmetic.dtype)
        for module in (attention.q_proj, attention.k_proj, attention.v_proj)
    ]
    outputs = lora_linears(hidden, layers, stacks=arithmetic.stacks)
    return [states.unflatten(-1, (-1, attention.head_dim)) for states in outputs]


def _attention_forward(
    attention: LlamaAttention,
    arithmetic: FusedLayerConfig,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **others: object,
) -> tuple[Tensor, None]:
    if others.get("use_cache"):
        return type(attention).forward(attention, hidden_states, position_embeddings, **others)
    query, key, value = _project_qkv(attention, arithmetic, hidden_states)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = apply_rotary_qk(query, key, *position_embeddings, arithmetic.kernels)
    # Qwen decides for each layer, Mistral for all, and Llama has no window whatever its config says.
    owner = attention.config if type(attention).__name__.startswith(("Mistral", "Mixtral")) else attention
    mixed, _weights = packed_attention(
        attention,
        query,
        key,
        value.transpose(1, 2),
        None,
        scaling=attention.scaling,
        dropout=attention.attention_dropout if attention.training else 0.0,
        sliding_window=getattr(owner, "sliding_window", None),
    )
    return attention.o_proj(mixed.flatten(2)), None


def fuse_norms(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        name = type(module).__name__
        if Kernel.NORM in kernels and name in RMS_NORM_CLASSES:
            module.forward = functools.partial(_norm_forward, module)
        elif Kernel.LIGER_NORM in kernels and name in GEMMA_NORM_CLASSES:
            module.forward = functools.partial(_offset_norm_forward, module, kernels)
        elif Kernel.LIGER_NORM in kernels and name in LLAMA_BLOCK_CLASSES and _has_unwrapped_norm(module):
            module.forward = functools.partial(_block_forward, module, kernels)


def _has_unwrapped_norm(block: LlamaDecoderLayer) -> bool:
    """Else peft has wrapped it, to train a copy."""
    return type(block.post_attention_layernorm).__name__ in RMS_NORM_CLASSES


def _norm_forward(norm: LlamaRMSNorm, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _offset_norm_forward(norm: GemmaRMSNorm, kernels: Kernels, hidden: Tensor) -> Tensor:
    return gemma_rms_norm(hidden, norm.weight, norm.eps, kernels)


def _block_forward(
    block: LlamaDecoderLayer, kernels: Kernels, hidden_states: Tensor, **others: object
) -> Tensor:
    mixed, _weights = block.self_attn(hidden_states=block.input_layernorm(hidden_states), **others)
    norm = block.post_attention_layernorm
    normed, residual = add_rms_norm(mixed, hidden_states, norm.weight, norm.variance_epsilon, kernels)
    return residual + block.mlp(normed)


def patch_lm_head(model: PreTrainedModel) -> None:
    """Afterwards the head takes options and targets beside the hidden states, and gives their log-probabilities."""
    head = model.get_output_embeddings()
    has_rows = isinstance(head, TrainableTokensWrapper)
    layers: list = [head] if has_rows else [it for it in head.modules() if isinstance(it, nn.Linear)]
    for module in layers:
        module.forward = functools.partial(_head_forward, module)


def upcast_embedding_output(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Make the embedding give at least the compute type, however its weight is stored."""
    embedding = model.get_input_embeddings()
    if isinstance(embedding, TrainableTokensWrapper):
        # peft's own forward pass copies the whole weight, and makes a gradient of that size.
        embedding.forward = functools.partial(_embed_trainable_tokens, embedding, dtype)
    embedding.register_forward_hook(functools.partial(_upcast_output_hook, dtype))


def trainable_token_rows(wrapper: TrainableTokensWrapper) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The trained rows [count, width] and their tokens' ids, unless peft has them switched off."""
    layer = wrapper.token_adapter
    if (name := active_adapter(layer)) is None:
        return None, None
    rows = layer.trainable_tokens_delta[name]
    return rows, to_device(torch.tensor(layer.token_indices[name]), rows.device)


def _head_forward(
    module: nn.Linear | TrainableTokensWrapper,
    hidden: Tensor,
    options: LMHeadOptions,
    targets: Tensor | None = None,
) -> Tensor:
    """Without targets, the logits."""
    if isinstance(module, TrainableTokensWrapper):
        frozen = module.token_adapter.base_layer
        head = LMHeadWeights(frozen.weight, frozen.bias, *trainable_token_rows(module))
    else:
        frozen, head = module, LMHeadWeights(module.weight, module.bias)
    if table := vars(frozen).get("table"):
        if targets is None:
            return sliced_logits(hidden, table, head, options)
        return sliced_log_probs(hidden, targets, table, head, options)
    if targets is None:
        return head_logits(hidden, head, options)
    return head_log_probs(hidden, targets, head, options)


def _embed_trainable_tokens(wrapper: TrainableTokensWrapper, dtype: torch.dtype, input_ids: Tensor) -> Tensor:
    frozen = wrapper.token_adapter.base_layer
    rows, ids = trainable_token_rows(wrapper)
    if rows is None or ids is None:
        return frozen(input_ids)
    matches = input_ids[..., None] == ids
    trained = matches.to(dtype) @ rows.to(dtype) * getattr(frozen, "embed_scale", 1)
    return torch.where(matches.any(dim=-1, keepdim=True), trained, frozen(input_ids))


def _upcast_output_hook(dtype: torch.dtype, _module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
    return embedded.to(torch.promote_types(embedded.dtype, dtype))


def apply_kernels(model: PreTrainedModel, arithmetic: FusedLayerConfig) -> None:
    """Put each of the kernels in the place of the plain code."""
    kernels = arithmetic.kernels
    if Kernel.PACKING in kernels:
        use_packed_attention(model)
        patch_unpackable_layers(model)
    if Kernel.HEAD in kernels:
        patch_lm_head(model)
        upcast_embedding_output(model, arithmetic.dtype)
    fuse_norms(model, kernels)
    if Kernel.LORA in kernels:
        fuse_lora_layers(model, arithmetic)
    elif kernels:
        disable_lora_input_cast(model)
    if Kernel.PROJECTIONS in kernels:
        fuse_attention(find_decoder_blocks(model), arithmetic)
    if Kernel.MLP in kernels:
        fuse_mlps(find_decoder_blocks(model), arithmetic)


class CompiledBlocks:
    """One program for all blocks and lengths. Only `forward` is replaced, so no tensor changes its name."""

    def __init__(self, blocks: Sequence[nn.Module], dtype: torch.dtype, *, has_dropout: bool) -> None:
        self._bounds = _FLOAT32_TOLERANCES if dtype == torch.float32 else _HALF_TOLERANCES
        self._has_dropout = has_dropout
        # The first block's input needs no gradient and the last one skips positions, so their programs differ.
        self._unchecked = {*blocks[:2], blocks[-1]}
        self._fault: str | None = None
        self._has_agreed = False
        self._is_paused = False
        for block in blocks:
            block.forward = functools.partial(
                self._run, block, block.forward, _compile_dynamic(block.forward)
            )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The blocks run uncompiled inside."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def agree(self, ranks: Ranks) -> None:
        """After the first update's passes: if the check failed on any rank, all go on uncompiled."""
        if not self._has_agreed:
            self._has_agreed = True
            own = self._fault and f"on rank {ranks.rank} on {ranks.host}, {self._fault}"
            self._fault = next(filter(None, ranks.gather(own)), None)
            if self._fault:
                logger.warning(f"Switched off --compile: {self._fault}. The run goes on uncompiled.")

    def _run(
        self, block: nn.Module, eager: BlockForward, compiled: BlockForward, *args: Tensor, **kwargs: object
    ) -> object:
        if self._is_paused or not torch.is_grad_enabled():
            return eager(*args, **kwargs)
        if block in self._unchecked and not self._fault:
            forwards = [functools.partial(forward, **kwargs) for forward in (eager, compiled)]
            self._fault = self._find_fault(block, forwards, args)
            self._unchecked.remove(block)
        return (eager if self._fault else compiled)(*args, **kwargs)

    def _find_fault(
        self, block: nn.Module, forwards: Sequence[BlockForward], args: Sequence[Tensor]
    ) -> str | None:
        # The compiler draws other dropout masks.
        was_training = block.training
        block.train(was_training and not self._has_dropout)
        try:
            # These hooks hide the passes from those of a recomputed block.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                expected, found = (_output_and_gradients(block, forward, args) for forward in forwards)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.debug("Compiling failed:", exc_info=True)
            return f"a block doesn't compile ({type(error).__name__}: {error}".strip().splitlines()[0] + ")"
        finally:
            block.train(was_training)
        for name, rows in expected.items():
            error_size = (
                ((found[name] - rows).norm(dim=1) / rows.norm(dim=1).clamp(min=1e-30)).median().item()
            )
            if not error_size <= self._bounds[name == "weight gradient"]:
                return f"a compiled block's {name} differs by {error_size:.1e}"
        return None


def _compile_dynamic(forward: BlockForward) -> BlockForward:
    # By default the compiler takes two sizes for one when they first happen to be equal, and starts again later.
    def with_open_length(*args: object, **kwargs: object) -> Tensor | tuple[Tensor, ...]:
        with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    compiled = torch.compile(forward, dynamic=True)
    return with_open_length


def _output_and_gradients(
    block: nn.Module, forward: BlockForward, args: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Each as float32 rows. Nothing reaches the run's own graph or gradients."""
    hidden = args[0].detach().requires_grad_(args[0].requires_grad)
    output = forward(hidden, *args[1:])
    output = output[0] if isinstance(output, tuple) else output
    results = {"output": output.detach().flatten(0, -2)}
    weights = [tensor for tensor in block.parameters() if tensor.requires_grad]
    if output.requires_grad:
        upstream = torch.arange(output.shape[-1], device=output.device).sin().to(output.dtype) / 64
        inputs = [*weights, hidden] if hidden.requires_grad else weights
        with torch.autocast(output.device.type, enabled=False):
            grads = torch.autograd.grad((output * upstream).sum(), inputs, materialize_grads=True)
        if hidden.requires_grad:
            results["input gradient"] = grads[-1].flatten(0, -2)
        if weights:
            results["weight gradient"] = torch.cat([grad.flatten() for grad in grads[: len(weights)]])[None]
    return {name: rows.float() for name, rows in results.items()}
