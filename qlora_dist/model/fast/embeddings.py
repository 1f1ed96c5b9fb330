"""The embedding and the head on the fast step: widened as they are used, with any trained rows laid over them."""

import functools
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from qlora_dist.ops.loss import Head, HeadOptions, head_logits, head_loss


def fuse_head(core: Any, dtype: torch.dtype, chunk_tokens: int) -> None:
    """Afterwards the head takes hidden states and targets, and gives their summed loss; without targets, logits."""
    config = core.config.get_text_config()
    scale = getattr(config, "logit_scale", None) or 1 / (getattr(config, "logits_scaling", None) or 1)
    options = HeadOptions(dtype, chunk_tokens, scale, getattr(config, "final_logit_softcapping", None))
    head = core.get_output_embeddings()
    has_rows = isinstance(head, TrainableTokensWrapper)
    layers: list[Any] = [head] if has_rows else [m for m in head.modules() if isinstance(m, nn.Linear)]
    for module in layers:
        module.forward = functools.partial(_head_forward, module, options)


def widen_embedding(core: Any, dtype: torch.dtype) -> None:
    embedding = core.get_input_embeddings()
    if isinstance(embedding, TrainableTokensWrapper):
        # peft's own forward pass copies the whole table, and makes a gradient of that size.
        embedding.forward = functools.partial(_embed_with_rows, embedding, dtype)
    else:
        embedding.register_forward_hook(functools.partial(_widen, dtype))


def trained_rows(table: Any) -> tuple[Any, Tensor, Tensor]:
    """Of a table that peft has wrapped: the frozen layer, the trained tokens' ids, and their rows."""
    adapter = table.token_adapter
    rows = adapter.trainable_tokens_delta["default"]
    return adapter.base_layer, torch.tensor(adapter.token_indices["default"], device=rows.device), rows


def _head_forward(head: Any, options: HeadOptions, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
    layer, ids, rows = trained_rows(head) if isinstance(head, TrainableTokensWrapper) else (head, None, None)
    table = Head(layer.weight, layer.bias, rows, ids)
    return (
        head_logits(hidden, table, options) if targets is None else head_loss(hidden, targets, table, options)
    )


def _embed_with_rows(table: Any, dtype: torch.dtype, input_ids: Tensor) -> Tensor:
    layer, ids, rows = trained_rows(table)
    matches = input_ids[..., None] == ids
    trained = matches.to(dtype) @ rows.to(dtype) * getattr(layer, "embed_scale", 1)
    return torch.where(matches.any(dim=-1, keepdim=True), trained, layer(input_ids))


def _widen(dtype: torch.dtype, _module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
    return embedded.to(torch.promote_types(embedded.dtype, dtype))
