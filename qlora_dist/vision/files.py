"""Image files: their content keys, their decoding, and the memory-mapped store of their paths and sizes.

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
import json
import os
import re
import shlex
import tempfile
import urllib.parse
import urllib.request
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from qlora_dist.data.parse.values import BadRow
from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase

# Between two noncharacters, which Unicode reserves for a program's own use.
IMAGE_MARKER = re.compile("\ufdd5(-[0-9]+)\ufdd6")
IMAGE_MARKER_START = "\ufdd5"

ImageReference = str | bytes
"""A path, a web address, a data URL, base64, or a file's content."""

MAX_PIXELS = 100_000_000
MAX_FILE_BYTES = 256 << 20
# Not EPS, for which Pillow would run Ghostscript on the user's file.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_BASE64_OPENINGS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")
_FETCH_SECONDS = 30
_FOLDERS_TRIED = 50
_THUMBNAIL_SIZE = (240, 240)

FIRST_STORED_IMAGE_ID = 2**31
"""In a stored id from here on, the rest is an image's place in the table."""
_TABLE_FILE = "images.table"
_PATHS_FILE = "images.paths"
_LOOKED_FOR_FILE = "images.jsonl"
_IMAGE_RECORD_DTYPE = np.dtype(
    [
        ("key", np.int64),
        ("tokens", np.int64),
        ("grid", np.int64, 3),
        ("pixel_values", np.int64),
        ("margins", np.int64, 2),
        ("path", np.int64, 2),
    ]
)


def hash_image(content: bytes) -> int:
    return -(xxhash.xxh3_64_intdigest(content) >> 2 | 1 << 62)


def image_marker(key: int) -> str:
    """What stands for the image in a message's text, until that is tokenised."""
    return f"\ufdd5{key}\ufdd6"


def image_keys_in(ids: Sequence[int] | np.ndarray) -> list[int]:
    """Each once, in order."""
    array = np.asarray(ids)
    return list(dict.fromkeys(array[array < 0].tolist()))


def decode_with_images(tokenizer: "PreTrainedTokenizerBase", ids: Sequence[int], **options: bool) -> str:
    """The text of `ids`, with each run of placeholders counted and not spelled out."""
    runs = ((is_image, list(run)) for is_image, run in groupby(ids, lambda it: it < 0))
    return "".join(
        f"[{len(run)} image tokens]" if is_image else tokenizer.decode(run, **options)
        for is_image, run in runs
    )


@dataclass(frozen=True)
class ImageFileResolver:
    """Gives each image a file. One that is embedded in a row or fetched is copied to `folder`, as it is."""

    folder: Path
    may_fetch: bool

    def locate(self, reference: ImageReference, beside: Path) -> Path:
        """A relative path starts from the folder `beside`."""
        if isinstance(reference, bytes):
            return self._keep(f"{-hash_image(reference):x}", reference)
        if reference.startswith(("data:", *_BASE64_OPENINGS)):
            try:
                return self.locate(base64.b64decode(reference.rpartition(",")[2]), beside)
            except (binascii.Error, ValueError):
                raise BadRow("An image's base64 is damaged.", "Encode the file again.") from None
        if reference.startswith(("http://", "https://")):
            return self._fetched(reference)
        if reference.startswith("file://"):
            reference = urllib.parse.unquote(reference.removeprefix("file://"))
        if re.match(r"[A-Za-z]:[\\/]", reference):
            raise BadRow(
                f"The image {reference[:300]} is on a drive of Windows.",
                "Copy the images here, and write their paths from the data file's folder.",
            )
        # Windows writes backslashes.
        return (beside / os.path.expanduser(reference.strip().replace("\\", "/"))).absolute()  # noqa: PTH111

    def _fetched(self, address: str) -> Path:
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
        return self._keep(name, content)

    def _keep(self, name: str, content: bytes) -> Path:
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
    """Words the refusal of a missing image, with the folder that has it if one nearby does."""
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
    """As a viewer shows it: turned by its EXIF tag, and on white where it is transparent."""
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
    """An image that was checked when the data was prepared."""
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
    """A data URL. None if the file is gone or has changed, which must not cost a run its report."""
    try:
        image = load_verified_image(path, key)
    except InputError:
        return None
    image.thumbnail(_THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


class ImageInfo(NamedTuple):
    path: Path
    tokens: int
    """Its placeholders."""
    grid: tuple[int, ...]
    """Its patches along time, height and width, if the model's positions have those axes."""
    pixel_values: int
    margins: tuple[int, int] = (0, 0)
    """How many tokens frame it before its first placeholder, and after its last."""


class ImageStore(Mapping[int, ImageInfo]):
    """By key, memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        has_any = (folder / _TABLE_FILE).exists()
        self.table = (
            np.memmap(folder / _TABLE_FILE, _IMAGE_RECORD_DTYPE, "r")
            if has_any
            else np.zeros(0, _IMAGE_RECORD_DTYPE)
        )
        self._keys, self._places = np.unique(self.table["key"], return_index=True)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._keys)

    def __getitem__(self, key: int) -> ImageInfo:
        place = np.searchsorted(self._keys, key)
        if place == len(self._keys) or self._keys[place] != key:
            raise KeyError(key)
        record = self.table[self._places[place]]
        with (self._folder / _PATHS_FILE).open("rb") as paths:
            paths.seek(record["path"][0])
            path = Path(os.fsdecode(paths.read(record["path"][1])))
        return ImageInfo(
            path,
            int(record["tokens"]),
            tuple(record["grid"].tolist()),
            int(record["pixel_values"]),
            tuple(record["margins"].tolist()),
        )

    def paths(self, ids: np.ndarray) -> list[Path]:
        """Of the images that `ids` have, in order, and as often as each is shown."""
        keys = ids[ids < 0]
        paths = []
        while len(keys):
            image = self[int(keys[0])]
            paths.append(image.path)
            keys = keys[image.tokens :]
        return paths

    def covered(self, ids: np.ndarray) -> np.ndarray:
        """Returns which of `ids` belong to an image: its placeholders, and the tokens around and between them."""
        covered, places = np.zeros(len(ids), bool), np.flatnonzero(ids < 0)
        while len(places):
            image = self[int(ids[places[0]])]
            own, places = places[: image.tokens], places[image.tokens :]
            before, after = image.margins
            covered[max(own[0] - before, 0) : own[-1] + 1 + after] = True
        return covered

    def thumbnails(self, ids: Sequence[int]) -> list[str]:
        """Data URLs of the images that `ids` have."""
        return [shown for key in image_keys_in(ids) if (shown := thumbnail_data_url(self[key].path, key))]

    def with_keys(self, stored: np.ndarray) -> np.ndarray:
        """Stored ids as an example's."""
        ids = np.array(stored, np.int64)
        if len(self.table):
            is_image = ids >= FIRST_STORED_IMAGE_ID
            ids[is_image] = self.table["key"][ids[is_image] - FIRST_STORED_IMAGE_ID]
        return ids


class ImageStoreWriter:
    """Appends to an entry's files, so that nothing grows in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0

    def stored(self, ids: np.ndarray, images: Mapping[int, ImageInfo]) -> np.ndarray:
        """Add the images that `ids` have, and return the ids as they are stored."""
        is_image = ids < 0
        if not is_image.any():
            return ids.astype(np.uint32, copy=False)
        keys, numbers = np.unique(ids[is_image], return_inverse=True)
        with (
            (self._folder / _TABLE_FILE).open("ab") as table,
            (self._folder / _PATHS_FILE).open("ab") as paths,
        ):
            for key in keys.tolist():
                path, *sizes = images[key]
                span = (paths.tell(), paths.write(os.fsencode(path)))
                table.write(np.array((key, *sizes, span), _IMAGE_RECORD_DTYPE).tobytes())
        stored = ids.astype(np.uint32)
        stored[is_image] = FIRST_STORED_IMAGE_ID + self._count + numbers
        self._count += len(keys)
        return stored

    def note_looked_for(self, data_file: int, references: Iterable[str]) -> None:
        if listed := list(references):
            with (self._folder / _LOOKED_FOR_FILE).open("a") as file:
                print(json.dumps([data_file, listed]), file=file)


def fingerprint_image_files(entry: Path, folders: Sequence[Path], shelf: ImageFileResolver) -> str | None:
    """Changes when an image that the entry looked for is changed, moved, added or removed. None if it has none.

    `folders` are those of the data files. Hashing every image at every start would take too long.
    """
    if not (entry / _LOOKED_FOR_FILE).exists():
        return None
    stamp = xxhash.xxh3_128()
    with (entry / _LOOKED_FOR_FILE).open() as lines:
        for data_file, references in map(json.loads, lines):
            for path in (shelf.locate(reference, folders[data_file]) for reference in references):
                try:
                    status = path.stat()
                    # A file on the shelf is named by its content, and may be written anew.
                    state = (status.st_size, path.parent == shelf.folder or status.st_mtime_ns)
                except (OSError, ValueError):
                    state = (-1, 0)
                stamp.update(repr((path, state)).encode(errors="backslashreplace"))
    return stamp.hexdigest()


def images_to_data_urls(given: object) -> object:
    """What --image takes, with a data URL in place of each image in memory."""
    if isinstance(given, list | tuple):
        return list(map(images_to_data_urls, given))
    content = _encode_png(given) if hasattr(given, "getexif") else given
    return _to_data_url(content) if isinstance(content, bytes) else given


def to_json_value(value: object) -> object:
    """The `default` of `json.dumps` for rows in memory. An image becomes a data URL."""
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
    """Other bytes, such as an encoded text, would be learned as their base64."""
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
