"""From what a row says of a picture to a file, and from that to upright RGB pixels."""

import base64
import binascii
import contextlib
import functools
import io
import os
import re
import shlex
import tempfile
import urllib.parse
import urllib.request
import warnings
from dataclasses import dataclass
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from qlora_dist.data.pictures.keys import key_of
from qlora_dist.data.rows.values import BadRow
from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Reference = str | bytes
"""A path, a web address, a data URL, base64, or a file's content."""

MAX_PIXELS = 100_000_000
MAX_FILE_BYTES = 256 << 20
# Not EPS, for which Pillow would run Ghostscript on the user's file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_BASE64_OPENINGS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")
_FETCH_SECONDS = 30
_FOLDERS_TRIED = 50
_THUMBNAIL = (240, 240)


@dataclass(frozen=True)
class Shelf:
    """Gives each picture a file. One that is embedded in a row or fetched is copied to `folder`, as it is."""

    folder: Path
    may_fetch: bool

    def locate(self, reference: Reference, beside: Path) -> Path:
        """A relative path starts from the folder `beside`."""
        if isinstance(reference, bytes):
            return self._keep(f"{-key_of(reference):x}", reference)
        if reference.startswith(("data:", *_BASE64_OPENINGS)):
            try:
                return self.locate(base64.b64decode(reference.rpartition(",")[2]), beside)
            except (binascii.Error, ValueError):
                raise BadRow("A picture's base64 is damaged.", "Encode the file again.") from None
        if reference.startswith(("http://", "https://")):
            return self._fetched(reference)
        if reference.startswith("file://"):
            reference = urllib.parse.unquote(reference.removeprefix("file://"))
        if re.match(r"[A-Za-z]:[\\/]", reference):
            raise BadRow(
                f"The picture {reference[:300]} is on a drive of Windows.",
                "Copy the pictures here, and write their paths from the data file's folder.",
            )
        # Windows writes backslashes.
        return (beside / os.path.expanduser(reference.strip().replace("\\", "/"))).absolute()  # noqa: PTH111

    def _fetched(self, address: str) -> Path:
        shown = address.partition("?")[0][:200]  # The rest may be a signature.
        if not self.may_fetch:
            raise BadRow(
                f"The picture {shown} is a web address, and none is fetched unasked.",
                "Give --fetch_images true, or download the pictures and name their files.",
            )
        name = f"fetched-{xxhash.xxh3_128_hexdigest(address.encode())}"
        if (self.folder / name).is_file():
            return self.folder / name
        try:
            quoted = urllib.parse.quote(address, safe="%/:=&?~#+!$,;'@()*[]")
            with urllib.request.urlopen(quoted, timeout=_FETCH_SECONDS) as response:
                content = response.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadRow(f"The picture {shown} can't be fetched: {error}.", "Check the address.") from None
        decode(content, shown)  # An error page must not be kept in its place.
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
                f"A picture can't be kept in {self.folder}: {error}",
                "Give --cache_dir a writable folder with room.",
            ) from None
        return path


def missing(path: Path, reference: str, folder: Path) -> BadRow:
    """Words the refusal of a missing image, with the folder that has it if one nearby does."""
    relative = reference.strip().replace("\\", "/")
    fix = "Check its path."
    if not os.path.isabs(relative):  # noqa: PTH117
        found = next((it for it in _nearby(folder) if os.path.isfile(it / relative)), None)  # noqa: PTH113
        fix = (
            f"Give --image_folder {shlex.quote(str(found)) if found else 'the folder where its path starts'}."
        )
    return BadRow(f"The picture {str(path)[:300]} is missing.", fix)


@functools.lru_cache(8)
def _nearby(folder: Path) -> list[Path]:
    """The working folder, the two above `folder`, those beside it, and those up to two below it."""
    places = [Path.cwd(), *folder.parents[:2]]
    with contextlib.suppress(OSError):
        for top, pattern in ((folder, "*/"), (folder.parent, "*/"), (folder, "*/*/")):
            places += islice(top.glob(pattern), _FOLDERS_TRIED)
    return places


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadRow(f"The picture {str(path)[:300]} is missing.", "Check its path.")
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)
    except OSError as error:
        raise BadRow(
            f"The picture {str(path)[:300]} can't be read: {error.strerror}.", "Check its path."
        ) from None


def decode(content: bytes, name: str) -> "Image":
    """As a viewer shows it: turned by its EXIF tag, and on white where it is transparent."""
    from PIL import Image, ImageOps

    too_large = BadRow(
        f"The picture {name} is over the limit of {MAX_PIXELS:,} pixels or {MAX_FILE_BYTES >> 20} MiB.",
        "Scale it down.",
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            picture: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if picture.width * picture.height > MAX_PIXELS or len(content) > MAX_FILE_BYTES:
                raise too_large
            # A phone's MPO is one photo with its previews.
            if getattr(picture, "is_animated", False) and picture.format != "MPO":
                raise BadRow(
                    f"The picture {name} has several frames or pages, and video can't be trained on.",
                    "Save each frame that matters as a file of its own.",
                )
            return _as_rgb(ImageOps.exif_transpose(picture))
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadRow(
            f"The picture {name} is none of {', '.join(_FORMATS)}.",
            "Save it as one of those. Sound and video can't be trained on.",
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadRow(f"The picture {name} is broken: {error}.", "Save or copy it again.") from None


def _as_rgb(picture: "Image") -> "Image":
    from PIL import Image

    if picture.mode.startswith("I;16"):
        # Pillow would clip 16 bits to 8, and leave a white page.
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    elif picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def reopen(path: Path, key: int) -> "Image":
    """A picture that was checked when the data was prepared."""
    try:
        content = read_file(path)
    except BadRow as bad:
        raise InputError(
            f"{bad.cause} It was there when the run started.", "Put it back, and start again."
        ) from None
    if key_of(content) != key:
        raise InputError(
            f"The picture {path} has changed since the data was prepared.",
            "Put the earlier one back; or, to train on this one, touch it and start a new run.",
        )
    return decode(content, str(path))


def thumbnail(path: Path, key: int) -> str | None:
    """A data URL. None if the file is gone or has changed, which must not cost a run its report."""
    try:
        picture = reopen(path, key)
    except InputError:
        return None
    picture.thumbnail(_THUMBNAIL)
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
