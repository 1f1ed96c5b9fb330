"""Files as bytes, lines or plain text."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.rows.values import MAX_ROW_CHARACTERS, Row, too_large
from qlora_dist.errors import InputError


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def open_bytes(path: Path) -> Any:
    decompress = COMPRESSIONS.get(path.suffix.lower())
    return decompress(path) if decompress else path.open("rb")


def read_pieces(path: Path, encoding: str | None, longest: int) -> Iterator[str]:
    """The lines of a file, each ending in \\n; one over `longest` characters comes in several pieces."""
    line = 1
    # Undecodable bytes come through as surrogates, so that the error can name their line.
    with io.TextIOWrapper(open_bytes(path), encoding or "utf-8", errors="surrogateescape") as stream:
        try:
            piece = stream.readline(longest).removeprefix("\ufeff")
            while piece:
                if "\0" in piece:
                    raise InputError(
                        f"{path}, line {line}: There is a NUL character, as in UTF-16 or a binary file.",
                        "Remove it, or name the file's encoding, such as --encoding utf-16-le.",
                    )
                if not piece.isascii():
                    piece.encode()
                yield piece
                line += piece.endswith("\n")
                piece = stream.readline(longest)
        except UnicodeError:
            raise InputError(
                f"{path}, line {line}: This is not {encoding or 'UTF-8'} text.",
                "Save the file as UTF-8, or name its encoding: --encoding cp1252 for a Western Windows "
                "export, --encoding utf-16 for what Excel calls Unicode text.",
            ) from None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    for number, line in enumerate(read_pieces(path, encoding, MAX_ROW_CHARACTERS + 2), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {too_large().cause}", too_large().fix)
        yield line


def read_text(path: Path, options: ReadOptions) -> Iterator[Row]:
    sample_by = options.sample_by
    lines: list[str] = []
    first = size = 0
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        blank = line.isspace()
        if blank and not lines:
            continue
        first = first if lines else number
        lines.append(line)
        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}, line {first}: This {sample_by} is over the limit of {MAX_ROW_CHARACTERS:,} "
                "characters.",
                "Split the file, or take smaller examples from it with --sample_by paragraph or line.",
            )
        if sample_by == "line" or (blank and sample_by == "paragraph"):
            yield Row(first, {"text": "".join(lines).rstrip("\n")}, size)
            lines, size = [], 0
    if lines:
        yield Row(first, {"text": "".join(lines).rstrip("\n")}, size)
