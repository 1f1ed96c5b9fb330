"""The embedding and the head on the fast step: widened as they are used, with any trained rows laid over them."""

import functools

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.model.fast.peft_state import active_adapter
from qlora_dist.ops.loss import Head, HeadOptions, head_log_probs, head_logits
from qlora_dist.ops.segments import to_device
from qlora_dist.ops.sliced_head import sliced_log_probs, sliced_logits


def fuse_head(model: PreTrainedModel) -> None:
    """Afterwards the head takes options and targets beside the hidden states, and gives their log-probabilities."""
    head = model.get_output_embeddings()
    has_rows = isinstance(head, TrainableTokensWrapper)
    layers: list = [head] if has_rows else [it for it in head.modules() if isinstance(it, nn.Linear)]
    for module in layers:
        module.forward = functools.partial(_head_forward, module)


def widen_embedding(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Make the embedding give at least the compute type, however its weight is stored."""
    embedding = model.get_input_embeddings()
    if isinstance(embedding, TrainableTokensWrapper):
        # peft's own forward pass copies the whole weight, and makes a gradient of that size.
        embedding.forward = functools.partial(_embed_with_rows, embedding, dtype)
    embedding.register_forward_hook(functools.partial(_widen, dtype))


def trained_rows(wrapper: TrainableTokensWrapper) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The trained rows [count, width] and their tokens' ids, unless peft has them switched off."""
    layer = wrapper.token_adapter
    if (name := active_adapter(layer)) is None:
        return None, None
    rows = layer.trainable_tokens_delta[name]
    return rows, to_device(torch.tensor(layer.token_indices[name]), rows.device)


def _head_forward(
    module: nn.Linear | TrainableTokensWrapper,
    hidden: Tensor,
    options: HeadOptions,
    targets: Tensor | None = None,
) -> Tensor:
    """Without targets, the logits."""
    if isinstance(module, TrainableTokensWrapper):
        frozen = module.token_adapter.base_layer
        head = Head(frozen.weight, frozen.bias, *trained_rows(module))
    else:
        frozen, head = module, Head(module.weight, module.bias)
    if table := vars(frozen).get("table"):
        if targets is None:
            return sliced_logits(hidden, table, head, options)
        return sliced_log_probs(hidden, targets, table, head, options)
    if targets is None:
        return head_logits(hidden, head, options)
    return head_log_probs(hidden, targets, head, options)


def _embed_with_rows(wrapper: TrainableTokensWrapper, dtype: torch.dtype, input_ids: Tensor) -> Tensor:
    frozen = wrapper.token_adapter.base_layer
    rows, ids = trained_rows(wrapper)
    if rows is None or ids is None:
        return frozen(input_ids)
    matches = input_ids[..., None] == ids
    trained = matches.to(dtype) @ rows.to(dtype) * getattr(frozen, "embed_scale", 1)
    return torch.where(matches.any(dim=-1, keepdim=True), trained, frozen(input_ids))


def _widen(dtype: torch.dtype, _module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
    return embedded.to(torch.promote_types(embedded.dtype, dtype))
