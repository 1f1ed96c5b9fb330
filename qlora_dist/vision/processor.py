"""The supported vision-language families, and their processor, which decides an image's tokens and pixels."""

import copy
import functools
import importlib
import importlib.util
import inspect
import json
import logging
import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from qlora_dist.data.images import ImageTokenLayout
from qlora_dist.errors import InputError
from qlora_dist.models.source import ModelSource
from qlora_dist.runtime.files import json_bytes

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

ProcessorSettings = dict[str, Any]
BidirectionalLayers = Literal["no layer", "windowed layers", "every layer"]

_PREPROCESSOR_CONFIG = "preprocessor_config.json"
_PROCESSOR_CONFIG = "processor_config.json"
_INSTALL_VISION_HINT = 'Run `pip install "qlora-dist[vision]"`.'


def _limit_image_tiles(settings: ProcessorSettings, pixels: int) -> ProcessorSettings:
    tile = settings["max_image_size"]["longest_edge"]
    edge = max(1, math.isqrt(pixels) // tile) * tile
    return {"size": {"longest_edge": min(edge, settings["size"]["longest_edge"])}}


def _limit_image_area(settings: ProcessorSettings, pixels: int) -> ProcessorSettings:
    least, most = (min(pixels, settings["size"][name]) for name in ("shortest_edge", "longest_edge"))
    return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}


def _limit_image_edge(settings: ProcessorSettings, pixels: int) -> ProcessorSettings:
    return {"size": {"longest_edge": min(math.isqrt(pixels), settings["size"]["longest_edge"])}}


def _limit_soft_tokens(settings: ProcessorSettings, pixels: int) -> ProcessorSettings:
    each = (settings["patch_size"] * settings["pooling_kernel_size"]) ** 2
    allowed = max((count for count in (140, 280, 560, 1120) if count * each <= pixels), default=70)
    return {"max_soft_tokens": min(allowed, settings["max_soft_tokens"])}


@dataclass(frozen=True)
class VisionFamily:
    """How one family of vision-language models processes images."""

    processor: str
    """Its module in `transformers.models`, and its class."""
    shrink: Callable[[ProcessorSettings, int], ProcessorSettings] | None
    """The image processor's settings for at most so many pixels. None if all images get one size."""
    written_token: str = "image_token_id"
    """The config's name for the token that a chat template writes for an image."""
    token_types: str | None = None
    """The argument that tells the model which tokens attend both ways."""
    image_processor: str | None = None
    """Pillow's, where the auto class of transformers 5.17 doesn't find it without torchvision."""
    boxes_in_pixels: bool = False
    """Its bounding boxes are in the pixels of the scaled image, and not in thousandths of its sides."""


_QWEN3 = VisionFamily("qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor", _limit_image_area)
VISION_FAMILIES = {
    "gemma3": VisionFamily(
        "gemma3.processing_gemma3.Gemma3Processor", None, "boi_token_id", "token_type_ids"
    ),
    "gemma4": VisionFamily(
        "gemma4.processing_gemma4.Gemma4Processor", _limit_soft_tokens, token_types="mm_token_type_ids"
    ),
    "idefics3": VisionFamily(
        "idefics3.processing_idefics3.Idefics3Processor",
        _limit_image_tiles,
        image_processor="idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
    ),
    "mistral3": VisionFamily("pixtral.processing_pixtral.PixtralProcessor", _limit_image_edge),
    "qwen2_vl": VisionFamily("qwen2_vl.processing_qwen2_vl.Qwen2VLProcessor", _limit_image_area),
    "qwen2_5_vl": VisionFamily(
        "qwen2_5_vl.processing_qwen2_5_vl.Qwen2_5_VLProcessor", _limit_image_area, boxes_in_pixels=True
    ),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "smolvlm": VisionFamily(
        "smolvlm.processing_smolvlm.SmolVLMProcessor",
        _limit_image_tiles,
        image_processor="smolvlm.image_processing_pil_smolvlm.SmolVLMImageProcessorPil",
    ),
}


def bidirectional_image_layers(config: "PreTrainedConfig") -> BidirectionalLayers:
    """Returns the layers in which an image's tokens also attend to its later ones."""
    if config.model_type == "gemma3":
        return "every layer"
    is_asked = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return "windowed layers" if is_asked else "no layer"


@dataclass
class LazyImageProcessor:
    """A model's own image processor, loaded at the first image, so that text needs no Pillow."""

    model: str
    config: "PreTrainedConfig"
    tokenizer: "PreTrainedTokenizerBase"
    published: dict[str, bytes]
    max_pixels: int | None
    own_template: str | None
    """Older checkpoints keep the chat template that knows images apart from the tokenizer's."""

    @property
    def placeholder_id(self) -> int:
        """The token whose embedding an image feature replaces."""
        return self.config.image_token_id

    @property
    def frame_ids(self) -> list[int]:
        """The tokens that the chat template itself puts before and after an image, as Qwen's does."""
        names = ("vision_start_token_id", "vision_end_token_id")
        return [getattr(self.config, name) for name in names if hasattr(self.config, name)]

    @property
    def written_token(self) -> str | None:
        """What a chat template writes for an image, and the processor then expands."""
        index = getattr(self.config, VISION_FAMILIES[self.config.model_type].written_token)
        return self.tokenizer.convert_ids_to_tokens(index) if index < len(self.tokenizer) else None

    @property
    def identity(self) -> list[object]:
        """All that an image's tokens and pixels depend on, beside the tokenizer."""
        return [self.config.model_type, self.placeholder_id, self.published, self.max_pixels]

    def model_inputs(self, image: "Image", **options: object) -> dict[str, "Tensor"]:
        """Returns the processor's tensors for one image alone."""
        return dict(
            self._processor(
                text=[self.written_token],
                images=[[image]],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        )

    def token_layout(self, width: int, height: int) -> ImageTokenLayout:
        """Returns the token text, placeholder count, grid, pixel values and margins of an image of this size."""
        self.require_libraries()
        from PIL import Image

        # Only shapes matter, so the costly steps are left out.
        quick = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
        inputs = self.model_inputs(Image.new("RGB", (width, height), "gray"), **quick)
        ids = inputs["input_ids"][0].tolist()
        grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else (0, 0, 0)
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        framed = [*self.frame_ids[:1], *ids, *self.frame_ids[1:]]
        margins = (framed.index(self.placeholder_id), framed[::-1].index(self.placeholder_id))
        return text, ids.count(self.placeholder_id), tuple(grid), inputs["pixel_values"].numel(), margins

    def box_extent(self, grid: tuple[int, ...]) -> tuple[int, int] | None:
        """The width and height of an image with this grid, if the family's boxes are in those pixels."""
        if not VISION_FAMILIES[self.config.model_type].boxes_in_pixels:
            return None
        patch = self._processor.image_processor.patch_size
        return grid[2] * patch, grid[1] * patch

    def require_libraries(self) -> None:
        if importlib.util.find_spec("PIL") is None:
            raise InputError("The data has images, and Pillow isn't installed.", _INSTALL_VISION_HINT)

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """The processor's config files with --max_image_pixels written in, so that a server scales as training did."""
        shrink = VISION_FAMILIES[self.config.model_type].shrink
        if not (self.max_pixels and shrink):
            return self.published
        changes = shrink(self._image_processor(self.published).to_dict(), self.max_pixels)
        stored = {name: json.loads(content) for name, content in self.published.items()}
        for settings in (
            stored.get(_PREPROCESSOR_CONFIG),
            stored.get(_PROCESSOR_CONFIG, {}).get("image_processor"),
        ):
            if settings:
                settings.update(changes)
        return {name: json_bytes(settings) for name, settings in stored.items()}

    def _image_processor(self, files: dict[str, bytes]) -> Any:
        """Loads Pillow's image processor, so that the pixels don't depend on whether a node has torchvision."""
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        load = functools.partial(AutoImageProcessor.from_pretrained, backend="pil", trust_remote_code=False)
        if own := VISION_FAMILIES[self.config.model_type].image_processor:
            load = _import_processor_class(own).from_pretrained
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            try:
                return load(folder)
            except (OSError, ValueError) as error:
                cause = str(error).splitlines()[0] if files else f"it has no {_PREPROCESSOR_CONFIG}."
                raise InputError(
                    f"Can't load the image processor of {self.model}: {cause}",
                    f"Copy {_PREPROCESSOR_CONFIG} and any {_PROCESSOR_CONFIG} from the model that it was made from.",
                ) from None

    @functools.cached_property
    def _processor(self) -> Any:
        whole = _import_processor_class(VISION_FAMILIES[self.config.model_type].processor)
        parts = {
            "image_processor": self._image_processor(self.files),
            "tokenizer": copy.deepcopy(self.tokenizer),
        }
        stored = json.loads(self.published.get(_PROCESSOR_CONFIG, "{}"))
        accepted = inspect.signature(whole.__init__).parameters
        arguments = {key: stored[key] for key in accepted if key in stored}
        try:
            return _without_audio_and_video(whole)(
                **arguments | dict.fromkeys(whole.get_attributes()) | parts
            )
        except ImportError as error:
            raise InputError(
                f"The processor of {self.model} lacks a package: {error}", _INSTALL_VISION_HINT
            ) from None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_processor"}


def _import_processor_class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(_import_without_torchvision(f"transformers.models.{module}"), name)


def _import_without_torchvision(name: str) -> ModuleType:
    """Imports a processor's module. Pixtral's needs one function of torchvision's variant, which Pillow's has too."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != "torchvision":
            raise
    needed = name.replace(".processing_", ".image_processing_")
    sys.modules[needed] = importlib.import_module(name.replace(".processing_", ".image_processing_pil_"))
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[needed]


def _without_audio_and_video(processor_class: type) -> type:
    """Subclasses a processor to accept no audio and video parts, which would need torchvision."""

    def accept(_self: object, _name: str, _part: object) -> None:
        return None

    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": accept})


def load_image_processor(
    source: ModelSource, tokenizer: "PreTrainedTokenizerBase", max_pixels: int | None
) -> LazyImageProcessor | None:
    """Returns the model's image processor, or None if it is of no supported family, or is a reward model."""
    if (family := VISION_FAMILIES.get(source.config.model_type)) is None or source.settings.has_score_head:
        return None
    if max_pixels and not family.shrink:
        logger.warning("This model scales every image to one size, so --max_image_pixels changes nothing.")
    files = {
        name: path.read_bytes()
        for name in (_PREPROCESSOR_CONFIG, _PROCESSOR_CONFIG)
        if (path := source.file(name))
    }
    template_file = source.file("chat_template.json")
    template = json.loads(template_file.read_bytes()).get("chat_template") if template_file else None
    return LazyImageProcessor(
        source.settings.base_model, source.config, tokenizer, files, max_pixels, template
    )
