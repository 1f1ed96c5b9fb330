"""A small random model of a config's very kind, on which code can be tried before any weights load."""

import copy

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from qlora_dist.model.quantization.quantize import find_fused_experts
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
    "sliding_window": 6,
    "attention_chunk_size": 6,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 2.0,
    "first_k_dense_replace": 1,
}
# Every token uses every expert, so that rounding can't send it to other ones.
_EXACTLY = {
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"), 4),
    **dict.fromkeys(("n_group", "topk_group"), 1),
}
_LARGEST_ELEMENTS = 100_000_000


def shrunken_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy with few and narrow layers, and every feature that the original has."""
    config = copy.deepcopy(config)
    parts = (config.get_text_config(), getattr(config, "vision_config", None))
    for part in {id(part): part for part in parts if part}.values():
        _shrink(part)
    return config


@torch.no_grad()
def random_weights(config: PreTrainedConfig, trust_remote_code: bool) -> dict[str, Tensor]:
    """The same each time, and exact in bfloat16, so that every compute type holds the same model."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    options = {"attn_implementation": plain_attention(config), "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).num_parameters()
    if size > _LARGEST_ELEMENTS:
        raise ValueError(f"its config doesn't shrink below {size:,} weights")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
        for tensor in model.parameters():
            if tensor.ndim >= 2:
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
            else:
                tensor.add_(
                    0.1 * torch.randn_like(tensor)
                )  # Biases start at zero, where no error would show.
    for experts in find_fused_experts(model).values():
        # Nearly alike, for the routers that choose among them whatever the config says.
        experts[1:] = experts[0] + 0.1 * experts[1:]
    for tensor in model.parameters():
        tensor.copy_(tensor.bfloat16())
    return model.state_dict()


def _shrink(config: PreTrainedConfig) -> None:
    values = vars(config)
    heads = getattr(config, "num_attention_heads", 8)  # A purely recurrent model has none.
    for name, bound in _AT_MOST.items():
        if isinstance(values.get(name), int | float):
            setattr(config, name, min(values[name], bound))
    for name, count in _EXACTLY.items():
        if isinstance(values.get(name), int) and values[name]:
            setattr(config, name, count)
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


def _has_factor_for_each_frequency(config: PreTrainedConfig) -> bool:
    return "short_factor" in (getattr(config, "rope_parameters", None) or {})
