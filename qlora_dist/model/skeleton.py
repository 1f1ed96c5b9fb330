"""A model's modules without their weights, and where its blocks, embedding and head are."""

import copy
import re

import torch
from accelerate import init_empty_weights
from peft import PeftModel
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from qlora_dist.errors import InputError

ADAPTER_NAME = "default"
"""peft's name for a model's only adapter."""

# What peft adds to the name of a base tensor.
_WRAPPER_PARTS = re.compile(
    rf"^base_model\.model\.|\.(?:base_layer|original_module|modules_to_save\.{ADAPTER_NAME}|token_adapter)(?=\.|$)"
)


def plain_attention(config: PreTrainedConfig) -> str | None:
    """transformers' default, except that only its eager attention applies a soft cap."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool = False
) -> PreTrainedModel:
    """The causal language model, with its parameters on the meta device and its buffers real."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    try:
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(
                config,
                dtype=dtype,
                attn_implementation=plain_attention(config),
                trust_remote_code=trust_remote_code,
            )
    except ValueError as error:
        raise InputError(
            f"Can't build {config.model_type} as a causal language model: {str(error).splitlines()[0]}",
            "Give a decoder model, one that AutoModelForCausalLM loads.",
        ) from None
    model.tie_weights()
    return model


def causal_lm(model: PeftModel | PreTrainedModel) -> PreTrainedModel:
    """The transformers model, whether or not peft wraps it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def find_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The decoder's blocks, in order."""
    count = model.config.get_text_config().num_hidden_layers
    lists = [
        module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == count
    ]
    if not lists:
        raise InputError(
            f"Can't find the {count} blocks of this {model.config.model_type} model.",
            "Use a model whose blocks stand in one list.",
        )
    return list(max(lists, key=lambda blocks: sum(tensor.numel() for tensor in blocks.parameters())))


def embedding_names(skeleton: PreTrainedModel) -> tuple[str, str]:
    """Of the embedding and the head, as modules."""
    names = {module: name for name, module in skeleton.named_modules()}
    return names[skeleton.get_input_embeddings()], names[skeleton.get_output_embeddings()]


def untied_embeddings(model: PreTrainedModel) -> list[nn.Module]:
    """The embedding and the head, unless they share a tensor."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [] if set(embedding.parameters()) & set(head.parameters()) else [embedding, head]


def base_name(name: str) -> str:
    """The name that a tensor or module of a peft model has in the model without adapters."""
    return _WRAPPER_PARTS.sub("", name)


def is_adapter_tensor(name: str) -> bool:
    return ".lora_" in name or ".trainable_tokens_" in name
