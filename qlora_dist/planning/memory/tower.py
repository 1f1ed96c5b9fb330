"""What a vision tower adds to a rank's memory and to an update's arithmetic."""

from dataclasses import dataclass

from torch import nn

from qlora_dist.model.vision.tower import TowerPlan

# The pixels in float32, and their copy in the compute type.
_PIXEL_BYTES = 4


@dataclass(frozen=True)
class TowerSizes:
    weight_bytes: int = 0
    """On every rank."""
    working_bytes: int = 0
    """While the largest picture passes through one block, forward or, if it is adapted, backward."""
    bytes_per_token: int = 0
    """What stays until the backward pass for each of a picture's tokens in the decoder."""
    operations_per_token: float = 0.0
    """Of one forward pass, likewise."""
    is_adapted: bool = False


def measure_tower(plan: TowerPlan | None, decoder_width: int, item: int) -> TowerSizes:
    if plan is None:
        return TowerSizes()
    blocks = plan.blocks
    layers = [
        it for name, it in blocks[0].named_modules() if isinstance(it, nn.Linear) and ".lora_" not in name
    ]
    width = min(layer.in_features for layer in layers)
    inner = max(layer.in_features for layer in layers)
    config = plan.bare.config.vision_config
    depths = 1 + len(getattr(config, "deepstack_visual_indexes", None) or ())
    patches_per_token = plan.patches(plan.pixel_values_per_token)
    # Mistral's projector takes its input from a list of every block's output.
    streams = len(blocks) if plan.is_adapted or hasattr(plan.bare.config, "vision_feature_layer") else 0
    in_block = (12 * width + 6 * inner) if plan.is_adapted else (6 * width + 3 * inner + streams * width)
    kept = patches_per_token * (streams + 4) * width if plan.is_adapted else 0
    return TowerSizes(
        weight_bytes=plan.elements * item,
        working_bytes=plan.patches(plan.most_pixel_values) * in_block * item
        + plan.most_pixel_values * (_PIXEL_BYTES + item),
        bytes_per_token=(2 * depths * decoder_width + kept) * item,
        operations_per_token=2.0 * plan.elements * patches_per_token,
        is_adapted=plan.is_adapted,
    )
