"""The --output file of `generate`, and the journal beside it, from which a killed job goes on.

A prompt's samples reach the journal before they reach the file. So the file is always the start of what the
journal spells out, and is only ever appended to. One that is anything else is not this job's.
"""

import contextlib
import csv
import fcntl
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from qlora_dist.data.read.tables import FORMULA_START
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import fsync_path

_ANOTHER_FILE = "Give --output another name, or remove that file to start afresh."
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


class Sample(NamedTuple):
    """One completion, with its scores."""

    number: int
    answer: str
    stopped: bool
    scores: dict[str, float]
    probabilities: dict[str, float] | None = None
    """Of each choice, if the answer is one."""


def digest_of(values: Iterable[object]) -> str:
    """What stands in a job's description for values that are too long for it."""
    digest = xxhash.xxh3_128()
    for value in values:
        digest.update(json.dumps(value, default=str).encode())
    return digest.hexdigest()


class OutputFile:
    """An --output file and its journal, locked for one job. Nothing is written to either before `resume`."""

    def __init__(self, path: Path, journal: BinaryIO, *, is_csv: bool) -> None:
        self.path = path
        self.is_csv = is_csv
        """Else it has JSON lines."""
        self._journal = journal
        self.job: dict[str, object] = {}
        """What the job that began the file said of itself. Empty for a new file."""
        self.done: list[list[Sample]] = []
        """The samples of each prompt that is finished."""
        self._journal_bytes = 0
        journal.seek(0)
        # A line that is torn or damaged ends the journal.
        with contextlib.suppress(ValueError, TypeError):
            for line in itertools.takewhile(lambda it: it.endswith(b"\n"), journal if _size(path) else ()):
                if self._journal_bytes:
                    self.done.append([Sample(*it) for it in json.loads(line)])
                else:
                    self.job = dict(json.loads(line))
                self._journal_bytes += len(line)
        if _size(path) and not self.job:
            raise _unrelated_file(path)

    def header(self, columns: Iterable[str]) -> bytes:
        """With a byte order mark, without which Excel doesn't take CSV for UTF-8."""
        return "\ufeff".encode() + _csv_line(columns) if self.is_csv else b""

    def line(self, row: Mapping[str, object], columns: Iterable[str]) -> bytes:
        if self.is_csv:
            return _csv_line(map(row.get, columns))
        return f"{_json(row)}\n".encode(errors="backslashreplace")

    def resume(self, job: Mapping[str, object], content: Iterable[bytes]) -> None:
        """Completes the file to `content`, the text of all that is `done`, unless it holds anything else."""
        rest: Iterator[bytes] = iter(content)
        with _open(self.path) as file:
            file.seek(0)
            missing = b""
            for expected in rest:
                start = file.tell()
                if (found := file.read(len(expected))) != expected:
                    missing = expected[len(found) :]
                    if not expected.startswith(found):
                        raise self._edited(start)
                    break
            if file.read(1):
                raise self._edited(file.tell() - 1)
            self._journal.truncate(self._journal_bytes)
            if not self.job:
                _append(self._journal, [f"{json.dumps(job)}\n".encode()])
                fsync_path(self.path.parent)
            _append(file, itertools.chain([missing], rest))

    def append(self, samples: Iterable[Sequence[Sample]], content: Iterable[bytes]) -> None:
        """Adds the samples of the next prompts, and their text."""
        _append(self._journal, (f"{json.dumps(it)}\n".encode() for it in samples))
        with _open(self.path) as file:
            _append(file, content)

    def require_same_job(self, job: Mapping[str, object]) -> None:
        """Refuses a file that was begun with other values. A name without a space is a flag, whose value is shown."""
        self.refuse_other_job(
            [
                f"{name} has changed" if " " in name else f"{name} was {before}, and is now {now}"
                for name, now in job.items()
                if self.job and (before := self.job.get(name)) != now
            ]
        )

    def refuse_other_job(self, differences: Sequence[str]) -> None:
        if differences:
            raise InputError(
                f"{self.path} is from another job: {'; '.join(differences)}.",
                f"To go on with it, put that back. {_ANOTHER_FILE}",
            )

    def _edited(self, start: int) -> InputError:
        return InputError(
            f"{self.path} has been changed since `generate` wrote it, somewhere after its first {start:,} bytes.",
            f"To go on with it, cut it to those. {_ANOTHER_FILE}",
        )


@contextlib.contextmanager
def open_output_file(name: str) -> Iterator[OutputFile]:
    """Locks the file against other jobs, by any path, until the block or the process ends."""
    path = Path(name).expanduser().resolve()
    journal_path = path.with_name(f".{path.name}.journal")
    if path.exists() and (not path.is_file() or (_size(path) and not journal_path.exists())):
        raise _unrelated_file(path)
    with _open(journal_path) as journal:
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another job is writing {path}.", "Wait for it to end, or give --output another name."
            ) from None
        except OSError as error:
            raise InputError(
                f"{path} can't be locked: {error.strerror}.", "Write it on a file system that has locks."
            ) from None
        yield OutputFile(path, journal, is_csv=Path(name).suffix.lower() == ".csv")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _csv_line(values: Iterable[object]) -> bytes:
    cells = [
        _json(it) if isinstance(it, list | dict | bool) else "" if it is None else str(it) for it in values
    ]
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(
        f"'{it}" if FORMULA_START.match(it) and not _NEGATIVE_NUMBER.fullmatch(it) else it for it in cells
    )
    # Readers take a file with a NUL character for a binary one.
    return line.getvalue().replace("\0", "\ufffd").encode(errors="backslashreplace")


def _unrelated_file(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and no journal beside it says that `generate` wrote it.",
        "Give --output another name.",
    )


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("a+b")
    except OSError as error:
        raise InputError(
            f"--output can't write {path}: {error.strerror}.", "Name a file in a folder of yours that exists."
        ) from None


def _append(file: BinaryIO, content: Iterable[bytes]) -> None:
    file.seek(0, os.SEEK_END)
    file.writelines(content)
    file.flush()
    os.fsync(file.fileno())
