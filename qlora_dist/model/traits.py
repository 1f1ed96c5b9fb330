"""What a model's config says about how its examples may be batched."""

from transformers import PreTrainedConfig


def has_length_dependent_positions(config: PreTrainedConfig, longest: int) -> bool:
    """LongRoPE changes every position's encoding once a batch is long, so examples would affect each other."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings") or getattr(
        text, "original_max_position_embeddings", 0
    )
    return rope.get("rope_type") == "longrope" and longest > switch


def has_own_dropout(config: PreTrainedConfig) -> bool:
    random_fields = ("dropout", "pdrop", "jitter_noise", "layerdrop")
    return any(
        isinstance(value, float) and value > 0 and name.endswith(random_fields) and "classifier" not in name
        for name, value in vars(config.get_text_config()).items()
    )
