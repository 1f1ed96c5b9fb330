"""Whether a run takes the fast step, and what it may share or batch when it does."""

import logging
from collections.abc import Callable
from typing import Any

from qlora_dist.model.source import ModelSource
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.probe import fast_step_obstacle

logger = logging.getLogger(__name__)


def takes_fast_step(source: ModelSource, make_lora_config: Callable[[Any], Any], ranks: Ranks) -> bool:
    """Rank 0's verdict, for all ranks."""
    if not source.settings.fast_path:
        return False
    is_judge = ranks.rank == 0
    obstacle = (
        fast_step_obstacle(source.config, make_lora_config, source.settings.trust_remote_code)
        if is_judge
        else None
    )
    if obstacle := ranks.broadcast(obstacle):
        logger.warning(
            f"Taking the plain path, which is slower. The fast step doesn't fit this model: {obstacle}."
        )
    return obstacle is None


def has_length_dependent_positions(config: Any, longest: int) -> bool:
    """LongRoPE changes every position's encoding once a batch is long, so examples would affect each other."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings") or getattr(
        text, "original_max_position_embeddings", 0
    )
    return rope.get("rope_type") == "longrope" and longest > switch


def has_own_dropout(config: Any) -> bool:
    random_fields = ("dropout", "pdrop", "jitter_noise", "layerdrop")
    return any(
        isinstance(value, float) and value > 0 and name.endswith(random_fields) and "classifier" not in name
        for name, value in vars(config.get_text_config()).items()
    )
