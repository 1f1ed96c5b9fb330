"""Finds, checks and decodes the images of rows, and gives each a key: a negative hash of its file.

In an example, each placeholder token is replaced by its image's key. So whatever compares ids, such as the prefix
tree or the reference's scores, tells two images apart with no help.
"""

import base64
import binascii
import contextlib
import datetime
import decimal
import functools
import io
import os
import re
import shlex
import tempfile
import urllib.parse
import urllib.request
import uuid
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import xxhash

from qlora_dist.data.parse.images import (
    THOUSANDTHS,
    BoxConverter,
    BoxCoordinateSpace,
    ImageReference,
    insert_image_markers,
    split_pair_images,
)
from qlora_dist.data.parse.preferences import RejectedImagesRow
from qlora_dist.data.parse.values import BadRow, column_key
from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase


MAX_PIXELS = 100_000_000
MAX_FILE_BYTES = 256 << 20
# Not EPS, for which Pillow would run Ghostscript on the user's file.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_BASE64_OPENINGS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")
_FETCH_SECONDS = 30
_FOLDERS_TRIED = 50
_THUMBNAIL_SIZE = (240, 240)


_LAYOUT_CACHE_SIZE = 1024
ImageTokenLayout = tuple[str, int, tuple[int, ...], int, tuple[int, int]]
"""An image's text, and the fields of its `ImageInfo` after the path."""


def hash_image(content: bytes) -> int:
    """Returns an image's key, a negative hash of its file's content."""
    return -(xxhash.xxh3_64_intdigest(content) >> 2 | 1 << 62)


def image_marker(key: int) -> str:
    """Returns the marker that stands for an image in a message's text, until that is tokenised."""
    return f"\ufdd5{key}\ufdd6"


def image_keys_in(ids: Sequence[int] | np.ndarray) -> list[int]:
    """Returns the distinct image keys among token ids, in order."""
    array = np.asarray(ids)
    return list(dict.fromkeys(array[array < 0].tolist()))


def decode_with_images(tokenizer: "PreTrainedTokenizerBase", ids: Sequence[int], **options: bool) -> str:
    """Decodes token ids, with each run of image placeholders counted and not spelled out."""
    runs = ((is_image, list(run)) for is_image, run in groupby(ids, lambda it: it < 0))
    return "".join(
        f"[{len(run)} image tokens]" if is_image else tokenizer.decode(run, **options)
        for is_image, run in runs
    )


@dataclass(frozen=True)
class ImageFileResolver:
    """Gives each image a file. One that is embedded in a row or downloaded is copied to `folder`, as it is."""

    folder: Path
    may_fetch: bool

    def resolve_path(self, reference: ImageReference, beside: Path) -> Path:
        """Returns the file of an image reference. A relative path starts from the folder `beside`."""
        if isinstance(reference, bytes):
            return self._save_copy(f"{-hash_image(reference):x}", reference)
        if reference.startswith(("data:", *_BASE64_OPENINGS)):
            try:
                return self.resolve_path(base64.b64decode(reference.rpartition(",")[2]), beside)
            except (binascii.Error, ValueError):
                raise BadRow("An image's base64 is damaged.", "Encode the file again.") from None
        if reference.startswith(("http://", "https://")):
            return self._download(reference)
        if reference.startswith("file://"):
            reference = urllib.parse.unquote(reference.removeprefix("file://"))
        if re.match(r"[A-Za-z]:[\\/]", reference):
            raise BadRow(
                f"The image {reference[:300]} is on a drive of Windows.",
                "Copy the images here, and write their paths from the data file's folder.",
            )
        # Windows writes backslashes.
        return (beside / os.path.expanduser(reference.strip().replace("\\", "/"))).absolute()  # noqa: PTH111

    def _download(self, address: str) -> Path:
        shown = address.partition("?")[0][:200]  # The rest may be a signature.
        if not self.may_fetch:
            raise BadRow(
                f"The image {shown} is a web address, and none is fetched unasked.",
                "Give --fetch_images true, or download the images and name their files.",
            )
        name = f"fetched-{xxhash.xxh3_128_hexdigest(address.encode())}"
        if (self.folder / name).is_file():
            return self.folder / name
        try:
            quoted = urllib.parse.quote(address, safe="%/:=&?~#+!$,;'@()*[]")
            with urllib.request.urlopen(quoted, timeout=_FETCH_SECONDS) as response:
                content = response.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadRow(f"The image {shown} can't be fetched: {error}.", "Check the address.") from None
        decode_image(content, shown)  # An error page must not be kept in its place.
        return self._save_copy(name, content)

    def _save_copy(self, name: str, content: bytes) -> Path:
        path = self.folder / name
        try:
            if not path.is_file() or path.read_bytes() != content:
                self.folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=self.folder) as draft:
                    Path(draft, name).write_bytes(content)
                    Path(draft, name).replace(path)
        except OSError as error:
            raise InputError(
                f"An image can't be kept in {self.folder}: {error}",
                "Give --cache_dir a writable folder with room.",
            ) from None
        return path


def missing_image_error(path: Path, reference: str, folder: Path) -> BadRow:
    """Builds the refusal of a missing image, with the folder that has it if one nearby does."""
    relative = reference.strip().replace("\\", "/")
    fix = "Check its path."
    if not os.path.isabs(relative):  # noqa: PTH117
        found = next((it for it in _nearby_folders(folder) if os.path.isfile(it / relative)), None)  # noqa: PTH113
        fix = (
            f"Give --image_folder {shlex.quote(str(found)) if found else 'the folder where its path starts'}."
        )
    return BadRow(f"The image {str(path)[:300]} is missing.", fix)


@functools.lru_cache(8)
def _nearby_folders(folder: Path) -> list[Path]:
    """The working folder, the two above `folder`, those beside it, and those up to two below it."""
    places = [Path.cwd(), *folder.parents[:2]]
    with contextlib.suppress(OSError):
        for top, pattern in ((folder, "*/"), (folder.parent, "*/"), (folder, "*/*/")):
            places += islice(top.glob(pattern), _FOLDERS_TRIED)
    return places


def read_image_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadRow(f"The image {str(path)[:300]} is missing.", "Check its path.")
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)
    except OSError as error:
        raise BadRow(
            f"The image {str(path)[:300]} can't be read: {error.strerror}.", "Check its path."
        ) from None


def decode_image(content: bytes, name: str) -> "Image":
    """Decodes an image as a viewer shows it: turned by its EXIF tag, and on white where it is transparent."""
    from PIL import Image, ImageOps

    too_large = BadRow(
        f"The image {name} is over the limit of {MAX_PIXELS:,} pixels or {MAX_FILE_BYTES >> 20} MiB.",
        "Scale it down.",
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS)
            if image.width * image.height > MAX_PIXELS or len(content) > MAX_FILE_BYTES:
                raise too_large
            # A phone's MPO is one photo with its previews.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise BadRow(
                    f"The image {name} has several frames or pages, and video can't be trained on.",
                    "Save each frame that matters as a file of its own.",
                )
            return _as_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadRow(
            f"The image {name} is none of {', '.join(_IMAGE_FORMATS)}.",
            "Save it as one of those. Sound and video can't be trained on.",
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadRow(f"The image {name} is broken: {error}.", "Save or copy it again.") from None


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I;16"):
        # Pillow would clip 16 bits to 8, and leave a white page.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_verified_image(path: Path, key: int) -> "Image":
    """Loads an image that was checked when the data was prepared, and refuses it if it has changed."""
    try:
        content = read_image_bytes(path)
    except BadRow as bad:
        raise InputError(
            f"{bad.cause} It was there when the run started.", "Put it back, and start again."
        ) from None
    if hash_image(content) != key:
        raise InputError(
            f"The image {path} has changed since the data was prepared.",
            "Put the earlier one back; or, to train on this one, touch it and start a new run.",
        )
    return decode_image(content, str(path))


def thumbnail_data_url(path: Path, key: int) -> str | None:
    """Returns a thumbnail as a data URL. None if the file is gone or changed, which must not cost a report."""
    try:
        image = load_verified_image(path, key)
    except InputError:
        return None
    image.thumbnail(_THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


class ImageInfo(NamedTuple):
    """An image's path, and the sizes of its tokens and pixels."""

    path: Path
    tokens: int
    """The number of its placeholder tokens."""
    grid: tuple[int, ...]
    """Its patches along time, height and width, if the model's positions have those axes."""
    pixel_values: int
    margins: tuple[int, int] = (0, 0)
    """How many tokens delimit it before its first placeholder, and after its last."""


def images_to_data_urls(given: object) -> object:
    """Replaces each image in memory with a data URL, which --image takes."""
    if isinstance(given, list | tuple):
        return list(map(images_to_data_urls, given))
    content = _encode_png(given) if hasattr(given, "getexif") else given
    return _to_data_url(content) if isinstance(content, bytes) else given


def to_json_value(value: object) -> object:
    """Converts a value for `json.dumps`, as its `default`. An image becomes a data URL."""
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    if hasattr(value, "getexif"):  # A PIL image. PNG loses nothing, and keeps its EXIF rotation.
        value = _encode_png(value)
    if isinstance(value, bytes):
        _require_image_bytes(value)
        return _to_data_url(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _to_data_url(content: bytes) -> str:
    return f"data:image/unknown;base64,{base64.b64encode(content).decode()}"


def _require_image_bytes(content: bytes) -> None:
    """Refuses bytes that are no image, such as an encoded text, which would be learned as their base64."""
    try:
        from PIL import Image

        Image.open(io.BytesIO(content))
    except ImportError:
        raise TypeError('it holds bytes, and images need `pip install "qlora-dist[vision]"`') from None
    except (OSError, Image.DecompressionBombError):
        raise TypeError("it holds bytes that are no usable image") from None


def _encode_png(image: Any) -> bytes:
    buffer = io.BytesIO()
    stored = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV", "LAB") else image
    try:
        stored.save(buffer, "PNG", exif=image.getexif(), compress_level=1)
    except OSError as error:
        raise ValueError(f"its image is broken ({error})") from None
    return buffer.getvalue()


class ImageProcessorProtocol(Protocol):
    """What the data layer needs of a model's processor."""

    own_template: str | None

    @property
    def placeholder_id(self) -> int: ...
    @property
    def frame_ids(self) -> list[int]: ...
    @property
    def written_token(self) -> str | None: ...
    @property
    def identity(self) -> list[object]: ...
    def require_libraries(self) -> None: ...
    def token_layout(self, width: int, height: int) -> ImageTokenLayout: ...
    def box_extent(self, grid: tuple[int, ...]) -> tuple[int, int] | None: ...


@dataclass(frozen=True, eq=False)
class ImageReadOptions:
    """How a run reads images."""

    processor: ImageProcessorProtocol
    resolver: ImageFileResolver
    box_units: str | None = None
    has_legacy_rules: bool = False
    """Whether an older run goes on, which left boxes alone, and gave both sides of a pair the same images."""

    @functools.lru_cache(_LAYOUT_CACHE_SIZE)  # noqa: B019
    def token_layout(self, width: int, height: int) -> ImageTokenLayout:
        return self.processor.token_layout(width, height)


@dataclass
class ImageIndex:
    """Checks the images of some rows, and keeps their sizes by key."""

    rules: ImageReadOptions
    images: dict[int, ImageInfo] = field(default_factory=dict)
    looked_for: dict[str, None] = field(default_factory=dict)
    """The files, found or not: as a row names them, or in the resolver's folder."""
    token_texts: dict[int, str] = field(default_factory=dict)
    """For each image, the text of the tokens that the processor gives it."""
    _frames: dict[str, BoxCoordinateSpace] = field(default_factory=dict)  # by marker

    def mark_row_images(
        self, row: Mapping[str, object], texts: Iterable[str], ignored: Collection[str], folder: Path
    ) -> dict[str, object]:
        """Returns the row with a marker for each image, and its bounding boxes converted."""
        texts = list(texts)
        if self.rules.has_legacy_rules:
            return insert_image_markers(
                row, texts, ignored, functools.partial(self.register_image, folder=folder)
            )
        row, rejected = split_pair_images(row, texts, ignored)
        marked = self._mark_images_and_boxes(row, texts, ignored, folder)
        return marked | {
            name: RejectedImagesRow(self._mark_images_and_boxes(it, texts, ignored, folder))
            for name, it in rejected.items()
        }

    def _mark_images_and_boxes(
        self, row: Mapping[str, object], texts: list[str], ignored: Collection[str], folder: Path
    ) -> dict[str, object]:
        frames = []

        def marker_of(reference: ImageReference) -> str:
            frames.append(self._frames[found := self.register_image(reference, folder)])
            return found

        marked = insert_image_markers(row, texts, ignored, marker_of)
        columns = [name for name in marked if column_key(name) in texts]
        return BoxConverter(frames, self.rules.box_units).convert_boxes(marked, columns)

    def register_image(self, reference: ImageReference, folder: Path) -> str:
        """Checks and measures an image if it is new, and returns its marker."""
        self.rules.processor.require_libraries()
        path = self.rules.resolver.resolve_path(reference, folder)
        is_copy = path.parent == self.rules.resolver.folder
        self.looked_for[str(path if is_copy else reference)] = None
        if isinstance(reference, str) and not os.path.isfile(path):  # noqa: PTH113
            raise missing_image_error(path, reference, folder)
        content = read_image_bytes(path)
        if (key := hash_image(content)) not in self.images:
            name = "in the row" if is_copy else str(path)
            size = decode_image(content, name).size
            try:
                self.token_texts[key], tokens, grid, pixel_values, margins = self.rules.token_layout(*size)
                if not tokens:
                    raise ValueError("it gets no tokens")
            except (ValueError, ZeroDivisionError) as error:
                raise BadRow(
                    f"The model's processor can't take the image {name}, of {size[0]} x {size[1]}: {error}.",
                    "Crop or pad it.",
                ) from None
            self.images[key] = ImageInfo(path, tokens, grid, pixel_values, margins)
            self._frames[image_marker(key)] = BoxCoordinateSpace(
                size, self.rules.processor.box_extent(grid) or THOUSANDTHS
            )
        return image_marker(key)
