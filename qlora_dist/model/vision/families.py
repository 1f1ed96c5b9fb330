"""The families whose pictures we train on, and how they differ. Each is tested against its own forward pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ProcessorSettings = dict[str, Any]
TwoWay = Literal["no layer", "windowed layers", "every layer"]


def _fewer_tiles(settings: ProcessorSettings, pixels: int) -> ProcessorSettings:
    tile = settings["max_image_size"]["longest_edge"]
    edge = max(1, math.isqrt(pixels) // tile) * tile
    return {"size": {"longest_edge": min(edge, settings["size"]["longest_edge"])}}


def _smaller_area(settings: ProcessorSettings, pixels: int) -> ProcessorSettings:
    least, most = (min(pixels, settings["size"][name]) for name in ("shortest_edge", "longest_edge"))
    return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}


def _shorter_edge(settings: ProcessorSettings, pixels: int) -> ProcessorSettings:
    return {"size": {"longest_edge": min(math.isqrt(pixels), settings["size"]["longest_edge"])}}


def _fewer_soft_tokens(settings: ProcessorSettings, pixels: int) -> ProcessorSettings:
    each = (settings["patch_size"] * settings["pooling_kernel_size"]) ** 2
    allowed = max((count for count in (140, 280, 560, 1120) if count * each <= pixels), default=70)
    return {"max_soft_tokens": min(allowed, settings["max_soft_tokens"])}


@dataclass(frozen=True)
class Family:
    processor: str
    """Its module in `transformers.models`, and its class."""
    shrink: Callable[[ProcessorSettings, int], ProcessorSettings] | None
    """The image processor's settings for at most so many pixels. None if all pictures get one size."""
    written_token: str = "image_token_id"
    """The config's name for the token that a chat template writes for a picture."""
    token_types: str | None = None
    """The argument that tells the model which tokens attend both ways."""
    image_processor: str | None = None
    """Pillow's, where the auto class of transformers 5.17 doesn't find it without torchvision."""
    boxes_in_pixels: bool = False
    """Its bounding boxes are in the pixels of the scaled image, and not in thousandths of its sides."""


_QWEN3 = Family("qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor", _smaller_area)
FAMILIES = {
    "gemma3": Family("gemma3.processing_gemma3.Gemma3Processor", None, "boi_token_id", "token_type_ids"),
    "gemma4": Family(
        "gemma4.processing_gemma4.Gemma4Processor", _fewer_soft_tokens, token_types="mm_token_type_ids"
    ),
    "idefics3": Family(
        "idefics3.processing_idefics3.Idefics3Processor",
        _fewer_tiles,
        image_processor="idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
    ),
    "mistral3": Family("pixtral.processing_pixtral.PixtralProcessor", _shorter_edge),
    "qwen2_vl": Family("qwen2_vl.processing_qwen2_vl.Qwen2VLProcessor", _smaller_area),
    "qwen2_5_vl": Family(
        "qwen2_5_vl.processing_qwen2_5_vl.Qwen2_5_VLProcessor", _smaller_area, boxes_in_pixels=True
    ),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "smolvlm": Family(
        "smolvlm.processing_smolvlm.SmolVLMProcessor",
        _fewer_tiles,
        image_processor="smolvlm.image_processing_pil_smolvlm.SmolVLMImageProcessorPil",
    ),
}


def two_way_layers(config: "PreTrainedConfig") -> TwoWay:
    """Those in which a picture's tokens also see the later ones of that picture."""
    if config.model_type == "gemma3":
        return "every layer"
    is_asked = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return "windowed layers" if is_asked else "no layer"
