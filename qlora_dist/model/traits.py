"""What a model's config says about how its examples may be batched."""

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


def has_length_dependent_positions(config: PreTrainedConfig, longest: int) -> bool:
    """Whether examples of up to `longest` tokens would affect each other in a batch."""
    switch = rotary_switch_length(config)
    return switch is not None and longest > switch


def head_sizes(config: PreTrainedConfig) -> set[int]:
    """The widths of the attention heads, which may differ by layer."""
    text = config.get_text_config()
    named = {vars(text).get(name) for name in ("head_dim", "global_head_dim")}
    return {size for size in named if size} or {text.hidden_size // text.num_attention_heads}


def has_own_dropout(config: PreTrainedConfig) -> bool:
    random_fields = ("dropout", "pdrop", "jitter_noise", "layerdrop")
    return any(
        isinstance(value, float) and value > 0 and name.endswith(random_fields) and "classifier" not in name
        for name, value in vars(config.get_text_config()).items()
    )
