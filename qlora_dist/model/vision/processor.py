"""The model's own processor, which decides a picture's tokens and pixels."""

import copy
import functools
import importlib
import importlib.util
import inspect
import json
import logging
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from qlora_dist.errors import InputError
from qlora_dist.model.source import ModelSource
from qlora_dist.model.vision.families import FAMILIES
from qlora_dist.runtime.files import json_bytes

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_OF_PICTURES = "preprocessor_config.json"
_OF_THE_WHOLE = "processor_config.json"
_INSTALL = 'Run `pip install "qlora-dist[vision]"`.'


@dataclass
class PictureProcessor:
    """It loads nothing until the first picture comes, so text needs neither Pillow nor a processor's files."""

    model: str
    config: "PreTrainedConfig"
    tokenizer: "PreTrainedTokenizerBase"
    published: dict[str, bytes]
    max_pixels: int | None
    own_template: str | None
    """Older checkpoints keep the chat template that knows pictures apart from the tokenizer's."""

    @property
    def placeholder_id(self) -> int:
        """The token whose embedding the tower's output replaces."""
        return self.config.image_token_id

    @property
    def frame_ids(self) -> list[int]:
        """The tokens that the chat template itself puts before and after an image, as Qwen's does."""
        names = ("vision_start_token_id", "vision_end_token_id")
        return [getattr(self.config, name) for name in names if hasattr(self.config, name)]

    @property
    def written_token(self) -> str | None:
        """What a chat template writes for a picture, and the processor then expands."""
        index = getattr(self.config, FAMILIES[self.config.model_type].written_token)
        return self.tokenizer.convert_ids_to_tokens(index) if index < len(self.tokenizer) else None

    @property
    def identity(self) -> list[object]:
        """All that a picture's tokens and pixels depend on, beside the tokenizer."""
        return [self.config.model_type, self.placeholder_id, self.published, self.max_pixels]

    def inputs(self, picture: "Image", **options: object) -> dict[str, "Tensor"]:
        """What the model is given for this picture alone."""
        return dict(
            self._processor(
                text=[self.written_token],
                images=[[picture]],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        )

    def measure(self, width: int, height: int) -> tuple[str, int, tuple[int, ...], int, tuple[int, int]]:
        """Of an image of this size: its text, placeholders, grid, pixel values, and tokens before and after."""
        self.require_libraries()
        from PIL import Image

        # Only shapes matter, so the costly steps are left out.
        quick = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
        inputs = self.inputs(Image.new("RGB", (width, height), "gray"), **quick)
        ids = inputs["input_ids"][0].tolist()
        grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else (0, 0, 0)
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        framed = [*self.frame_ids[:1], *ids, *self.frame_ids[1:]]
        margins = (framed.index(self.placeholder_id), framed[::-1].index(self.placeholder_id))
        return text, ids.count(self.placeholder_id), tuple(grid), inputs["pixel_values"].numel(), margins

    def box_extent(self, grid: tuple[int, ...]) -> tuple[int, int] | None:
        """The width and height of an image with this grid, if the family's boxes are in those pixels."""
        if not FAMILIES[self.config.model_type].boxes_in_pixels:
            return None
        patch = self._processor.image_processor.patch_size
        return grid[2] * patch, grid[1] * patch

    def require_libraries(self) -> None:
        if importlib.util.find_spec("PIL") is None:
            raise InputError("The data has pictures, and Pillow isn't installed.", _INSTALL)

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """The published ones, with --max_image_pixels written in, so that a server scales as training did."""
        shrink = FAMILIES[self.config.model_type].shrink
        if not (self.max_pixels and shrink):
            return self.published
        changes = shrink(self._image_processor(self.published).to_dict(), self.max_pixels)
        stored = {name: json.loads(content) for name, content in self.published.items()}
        for settings in (stored.get(_OF_PICTURES), stored.get(_OF_THE_WHOLE, {}).get("image_processor")):
            if settings:
                settings.update(changes)
        return {name: json_bytes(settings) for name, settings in stored.items()}

    def _image_processor(self, files: dict[str, bytes]) -> Any:
        """Always Pillow's, so that the pixels don't depend on whether a node has torchvision."""
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        load = functools.partial(AutoImageProcessor.from_pretrained, backend="pil", trust_remote_code=False)
        if own := FAMILIES[self.config.model_type].image_processor:
            load = _find_class(own).from_pretrained
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            try:
                return load(folder)
            except (OSError, ValueError) as error:
                cause = str(error).splitlines()[0] if files else f"it has no {_OF_PICTURES}."
                raise InputError(
                    f"Can't load the picture processor of {self.model}: {cause}",
                    f"Copy {_OF_PICTURES} and any {_OF_THE_WHOLE} from the model that it was made from.",
                ) from None

    @functools.cached_property
    def _processor(self) -> Any:
        whole = _find_class(FAMILIES[self.config.model_type].processor)
        parts = {
            "image_processor": self._image_processor(self.files),
            "tokenizer": copy.deepcopy(self.tokenizer),
        }
        stored = json.loads(self.published.get(_OF_THE_WHOLE, "{}"))
        accepted = inspect.signature(whole.__init__).parameters
        arguments = {key: stored[key] for key in accepted if key in stored}
        try:
            return _without_sound_and_video(whole)(
                **arguments | dict.fromkeys(whole.get_attributes()) | parts
            )
        except ImportError as error:
            raise InputError(f"The processor of {self.model} lacks a package: {error}", _INSTALL) from None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_processor"}


def _find_class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(_import_without_torchvision(f"transformers.models.{module}"), name)


def _import_without_torchvision(name: str) -> ModuleType:
    """Pixtral's processor imports one function from a module that needs torchvision. Pillow's twin has it too."""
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


def _without_sound_and_video(processor_class: type) -> type:
    """Their parts need torchvision, and no picture passes through them."""

    def accept(_self: object, _name: str, _part: object) -> None:
        return None

    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": accept})


def open_processor(
    source: ModelSource, tokenizer: "PreTrainedTokenizerBase", max_pixels: int | None
) -> PictureProcessor | None:
    """None for a model that we show no pictures."""
    if (family := FAMILIES.get(source.config.model_type)) is None:
        return None
    if max_pixels and not family.shrink:
        logger.warning("This model scales every picture to one size, so --max_image_pixels changes nothing.")
    files = {name: path.read_bytes() for name in (_OF_PICTURES, _OF_THE_WHOLE) if (path := source.file(name))}
    template_file = source.file("chat_template.json")
    template = json.loads(template_file.read_bytes()).get("chat_template") if template_file else None
    return PictureProcessor(source.settings.base_model, source.config, tokenizer, files, max_pixels, template)
