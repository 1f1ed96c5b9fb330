"""What a model's config says about its layers, and about how its examples may be batched."""

from typing import NamedTuple

from transformers import PreTrainedConfig


def rotary_switch_length(config: PreTrainedConfig) -> int | None:
    """LongRoPE changes every position's encoding once a batch is longer than this. None for other models."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or getattr(
        text, "original_max_position_embeddings", 0
    )


def find_batching_obstacle(config: PreTrainedConfig, longest: int) -> str | None:
    """Why examples of up to `longest` tokens would affect each other in a batch, if they would."""
    switch = rotary_switch_length(config)
    if switch is not None and longest > switch:
        return "rotary scaling depends on the length"
    if longest > (getattr(config.get_text_config(), "keep_window_size", None) or longest):
        return "choice among equally good keys depends on the padding"
    return None


class HeadShape(NamedTuple):
    heads: int
    key_heads: int
    size: int


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The decoder's config as each block sees it, or as all do. Reading a field that differs by block raises."""
    text = config.get_text_config()
    return list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]


def head_shapes(config: PreTrainedConfig) -> set[HeadShape]:
    """Of the attention layers, if there are any. They may differ by block."""
    shapes = set()
    for layer in layer_configs(config):
        if isinstance(heads := getattr(layer, "num_attention_heads", None), int):
            key_heads = getattr(layer, "num_key_value_heads", None) or heads
            named = {size for name in ("head_dim", "global_head_dim") if (size := getattr(layer, name, None))}
            shapes |= {HeadShape(heads, key_heads, size) for size in named or {layer.hidden_size // heads}}
    return shapes


def has_own_dropout(config: PreTrainedConfig) -> bool:
    random_fields = ("dropout", "pdrop", "jitter_noise", "layerdrop")
    return any(
        isinstance(value, float) and value > 0 and name.endswith(random_fields) and "classifier" not in name
        for name, value in vars(config.get_text_config()).items()
    )
