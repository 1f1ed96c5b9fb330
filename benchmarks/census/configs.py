"""A full-size config of each architecture: transformers' default, with what that leaves open filled in."""

import copy

from transformers import AutoConfig, PreTrainedConfig

_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
_MIXED = {"num_hidden_layers": 2}
_GLM_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}

# As released checkpoints have it, where the default doesn't build or hides a feature.
_CHANGES: dict[str, dict] = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 300}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_shared_experts": 2},
    "emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "glm46v": {"text_config": _GLM_ROPE},
    "glm4v": {"text_config": _GLM_ROPE},
    "glm_ocr": {"text_config": _GLM_ROPE | {"head_dim": 128}},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "glmga": {"text_config": _GLM_ROPE},
    "granite4_vision": {"deepstack_layer_map": [], "downsample_rate": "1/2"},
    "granitemoehybrid": _MIXED | {"layer_types": ["mamba", "attention"]},
    "lfm2": _MIXED | {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": _MIXED | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "molmo2": {"adapter_config": {"vision_feature_layer": [0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [0]}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 151652},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "tie_word_embeddings": False},
}


def full_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type, **copy.deepcopy(_CHANGES.get(model_type, {})))
    text = config.get_text_config()
    values = vars(text)
    if "is_decoder" in values:
        text.is_decoder = True
    if model_type == "xmod":
        text.default_language = "en_XX"
    heads = values.get("num_attention_heads")
    open_values = {"num_key_value_heads": heads}
    if heads and "hidden_size" in values:
        open_values["head_dim"] = values["hidden_size"] // heads
    if "num_experts_per_tok" in values:
        open_values |= dict.fromkeys(_EXPERT_COUNTS, 8) | {"num_experts_per_tok": 2}
    values |= {name: value for name, value in open_values.items() if values.get(name, 0) is None}
    return config
