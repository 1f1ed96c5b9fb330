"""A model's modules without their weights, and where its blocks, embedding and head are."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftModel
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from qlora_dist.errors import InputError
from qlora_dist.model.recurrent_on_cpu import use_torch_code_on_cpu
from qlora_dist.model.towers import set_towers_aside, towers_of

ADAPTER_NAME = "default"
"""peft's name for a model's only adapter."""

# No model has a buffer of more elements.
_LARGEST_BUFFER = 2**28
_FACTORIES: set[Callable] = {torch.empty, torch.zeros, torch.ones, torch.randn}
# What peft adds to the name of a base tensor.
_WRAPPER_PARTS = re.compile(
    rf"^base_model\.model\.|\.(?:base_layer|original_module|modules_to_save\.{ADAPTER_NAME}|token_adapter)(?=\.|$)"
)


def plain_attention(config: PreTrainedConfig) -> str | None:
    """transformers' default, except that only its eager attention applies a soft cap."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def auto_class(config: PreTrainedConfig) -> type:
    """The class of transformers that loads the whole checkpoint. `AutoModelForCausalLM` may drop its towers."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and not is_causal:
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


class _HugeTensorsOnMeta(TorchFunctionMode):
    """A module allocates a weight before it can be moved to the meta device, and a block's experts may take 15 GB."""

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            on_meta = func(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() > _LARGEST_BUFFER:
                return on_meta
        return func(*args, **kwargs)


def text_only_class(config: PreTrainedConfig) -> str | None:
    """The class that `AutoModelForCausalLM` gives for a wrapper, if that is not its own."""
    if auto_class(config) is AutoModelForCausalLM or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    causal = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return None if causal is MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)] else causal.__name__


def build_skeleton(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    *,
    with_towers: bool = False,
) -> PreTrainedModel:
    """The checkpoint's own class, with its parameters on the meta device and its buffers real."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    loader: Any = auto_class(config)
    try:
        if config.is_encoder_decoder and loader is not AutoModelForCausalLM:
            raise ValueError("it has an encoder for text, which a decoder attends to")
        with init_empty_weights(include_buffers=False), _HugeTensorsOnMeta():
            model = loader.from_config(
                config,
                dtype=dtype,
                attn_implementation=plain_attention(config),
                trust_remote_code=trust_remote_code,
            )
        if model.get_output_embeddings() is None:
            raise ValueError("transformers names no head for it")
        model.tie_weights()
        set_towers_aside(model, keep=with_towers)
    except (ValueError, ImportError, NotImplementedError) as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"Can't build {config.model_type} as a causal language model: {cause}",
            "Install what it lacks."
            if isinstance(error, ImportError)
            else "Give a decoder model, one that AutoModelForCausalLM or AutoModelForImageTextToText loads.",
        ) from None
    use_torch_code_on_cpu(model)
    return model


def causal_lm(model: PeftModel | PreTrainedModel) -> PreTrainedModel:
    """The transformers model, whether or not peft wraps it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def find_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The decoder's blocks, in order."""
    towers = towers_of(model)
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) and not towers.hold(name)
    ]
    # A few configs count their blocks under another name, or count each twice.
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    if not (lists := [blocks for blocks in lists if len(blocks) == count] or lists):
        raise InputError(
            f"Can't find the blocks of this {model.config.model_type} model.",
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
