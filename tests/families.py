"""Tiny configs of each model family, with the features that could go wrong turned on and small enough to bite."""

from transformers.models.falcon import modeling_falcon

from tests.tiny import SHAPE, save_tiny_model

_COMMON = {name: SHAPE[name] for name in ("vocab_size", "initializer_range", "bos_token_id", "eos_token_id")}
_FALCON = {**_COMMON, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_MIXED = ["sliding_attention", "full_attention"]

FAMILIES = {
    "llama": ("llama", SHAPE),
    "mistral": ("mistral", {**SHAPE, "sliding_window": 12}),
    "mixtral": ("mixtral", {**SHAPE, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", {**SHAPE, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**SHAPE, "head_dim": 32}),
    "qwen3_moe": (
        "qwen3_moe",
        {**SHAPE, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "gemma2": (
        "gemma2",
        {
            **SHAPE,
            "head_dim": 16,
            "sliding_window": 12,
            "attn_logit_softcapping": 0.5,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": ("gemma3_text", {**SHAPE, "head_dim": 16, "sliding_window": 12, "layer_types": _MIXED}),
    "phi3": ("phi3", {**SHAPE, "sliding_window": 12}),
    "falcon": ("falcon", _FALCON),
    "falcon_alibi": (
        "falcon",
        {**_FALCON, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    ),
    "gpt2": (
        "gpt2",
        {
            **_COMMON,
            "n_embd": 64,
            "n_layer": 2,
            "n_head": 4,
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
        },
    ),
    "gpt_neox": ("gpt_neox", {name: value for name, value in SHAPE.items() if name != "num_key_value_heads"}),
    "cohere": ("cohere", {**SHAPE, "logit_scale": 0.25}),
    "hybrid": (
        "qwen3_5_text",
        {
            **SHAPE,
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
}
# Not in every table of tests.
_OTHERS = {
    "gpt_oss": ("gpt_oss", {**SHAPE, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2})
}


def takes_fast_step(family):
    """In transformers 5.17, Falcon has no seam for another attention."""
    if family.startswith("falcon"):
        return hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS")
    return True


def save_family(folder, family, **config):
    model_type, shape = (FAMILIES | _OTHERS)[family]
    return save_tiny_model(folder, model_type, shape=shape, **config)
