"""What a model's tensors will take, counted on its blueprint."""

from dataclasses import dataclass

import torch
from torch import nn

from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.quantize import BLOCK_SIZE, find_fused_experts, find_linear_layers
from qlora_dist.model.skeleton import base_name, causal_lm, find_blocks, is_adapter_tensor, untied_tables


@dataclass(frozen=True)
class UnitSize:
    base_bytes: int
    scale_bytes: int
    trainable: int
    """Elements."""


@dataclass(frozen=True)
class ModelSizes:
    blocks: list[UnitSize]
    tables: list[UnitSize]
    """The embedding and the head, if they are units of their own."""
    rest: UnitSize
    elements: int
    trains_every_weight: bool
    fast: bool
    compute_bytes: int
    hidden: int
    vocabulary: int
    heads: int
    query_width: int
    key_width: int
    inner_width: int
    """Of the MLP, or of all the experts that one token uses."""
    dense_layer_bytes: int
    """The largest layer when dequantised."""
    dense_expert_bytes: int
    """One block's experts, if they must be made dense to be used."""

    @property
    def units(self) -> list[UnitSize]:
        return [*self.blocks, *self.tables, self.rest]


def measure(blueprint: Blueprint) -> ModelSizes:
    model, bare, storage = blueprint.model, blueprint.bare, blueprint.storage
    core, config = causal_lm(model), bare.config.get_text_config()
    names = {tensor: name for name, tensor in model.named_parameters()}
    stored = blueprint.stored_dtype or torch.float32

    def size(unit: nn.Module) -> UnitSize:
        base = scales = trainable = 0
        for tensor in unit.parameters():
            if (name := names.pop(tensor, None)) is None:
                continue
            trainable += tensor.numel() * tensor.requires_grad
            if storage.is_quantized(base_name(name), tensor.requires_grad):
                base += tensor.numel() // 2
                scales += tensor.numel() // BLOCK_SIZE * 260 // 256
            elif not is_adapter_tensor(name) and not (tensor.requires_grad and core is not model):
                base += tensor.numel() * storage.dtype(base_name(name), tensor.requires_grad, stored).itemsize
        return UnitSize(base, scales, trainable)

    layers = [layer.get_parameter("weight") for layer in find_linear_layers(bare).values()]
    experts = list(find_fused_experts(bare).values())
    blocks = [size(block) for block in find_blocks(core)]
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    inner = max(max(weight.shape) for weight in layers)
    inner = getattr(config, "intermediate_size", None) or inner
    if experts:
        inner = (getattr(config, "moe_intermediate_size", None) or inner) * config.num_experts_per_tok
    item = storage.compute.itemsize
    return ModelSizes(
        blocks=blocks,
        tables=[size(table) for table in untied_tables(core)],
        rest=size(model),
        elements=bare.num_parameters(),
        trains_every_weight=core is model,
        fast=blueprint.fast,
        compute_bytes=item,
        hidden=config.hidden_size,
        vocabulary=config.vocab_size,
        heads=heads,
        query_width=heads * head_width,
        key_width=(getattr(config, "num_key_value_heads", None) or heads) * head_width,
        inner_width=inner,
        dense_layer_bytes=item * max(weight.numel() for weight in layers) if storage.quantized else 0,
        dense_expert_bytes=0
        if core is model
        else item * sum(tensor.numel() for tensor in experts) // len(blocks),
    )
