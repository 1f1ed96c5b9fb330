"""A small random float32 model of a config's very kind, on which code can be tried before any weights load."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from qlora_dist.model.adapters.lora import wrap_with_peft
from qlora_dist.model.skeleton import plain_attention

VOCABULARY = 128
# Upper bounds. Windows and caps are small enough to bite on a short example with random weights.
_AT_MOST = {
    "vocab_size": VOCABULARY,
    "intermediate_size": 64,
    "ffn_hidden_size": 64,
    "n_inner": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_local_experts": 16,
    "num_experts": 16,
    "n_routed_experts": 16,
    "sliding_window": 6,
    "attention_chunk_size": 6,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 2.0,
    "first_k_dense_replace": 1,
}
_LARGEST_ELEMENTS = 100_000_000


def shrunken_model(config: Any, make_lora_config: Any, trust_remote_code: bool, used: list[int]) -> Any:
    """`used` stands in for the tokens whose rows the real run trains."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    for part in {
        id(c): c for c in (config.get_text_config(), getattr(config, "vision_config", None)) if c
    }.values():
        _shrink(part)
    options = {"attn_implementation": plain_attention(config), "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).num_parameters()
    if size > _LARGEST_ELEMENTS:
        raise ValueError(f"its config doesn't shrink below {size:,} weights")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    if lora := make_lora_config(model):
        if rows := lora.trainable_token_indices:
            lora.trainable_token_indices = dict.fromkeys(rows, used) if isinstance(rows, dict) else used
        model = wrap_with_peft(model, lora)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            # Adapters and biases start at zero, where an error in them would not show.
            if tensor.ndim >= 2:
                tensor.normal_(0, (0.1 if "lora_" in name else 1) * tensor.shape[-1] ** -0.5)
            else:
                tensor.add_(0.1 * torch.randn_like(tensor))
    return model.eval()


def _shrink(config: Any) -> None:
    values = vars(config)
    heads = config.num_attention_heads
    for name, bound in _AT_MOST.items():
        if isinstance(values.get(name), int | float):
            setattr(config, name, min(values[name], bound))
    # The counts of heads stay, as other fields depend on them; each head gets narrow instead.
    if "qk_rope_head_dim" not in values and "rotary_dim" not in values:
        width = config.hidden_size // heads
        width = width if _has_factor_for_each_frequency(config) else min(width, 16)
        config.hidden_size = heads * width
        if values.get("head_dim") and not _has_factor_for_each_frequency(config):
            config.head_dim = min(values["head_dim"], 16)
    kinds = values.get("layer_types") or values.get("layers_block_type") or [None]
    count = min(config.num_hidden_layers, max(2, 1 + max(kinds.index(kind) for kind in kinds)))
    for name, value in values.items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers and name != "architectures":
            values[name] = value[:count]
    config.num_hidden_layers = count
    if (values.get("pad_token_id") or 0) >= VOCABULARY:
        config.pad_token_id = 0


def _has_factor_for_each_frequency(config: Any) -> bool:
    return "short_factor" in (getattr(config, "rope_parameters", None) or {})
