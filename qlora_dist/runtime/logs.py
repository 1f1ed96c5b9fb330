"""Logging to the console and to each rank's file, and the one message that describes a failure."""

import contextlib
import errno
import functools
import logging
import logging.handlers
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from qlora_dist.errors import ExitCode, ExplainedError, InputError
from qlora_dist.runtime import launch

_PACKAGE_LOGGER = "qlora_dist"
_LIBRARIES = ("transformers", "datasets", "huggingface_hub", "DeepSpeed", "torch", "torchao")
_HTTP_LIBRARIES = ("httpx", "httpx2", "httpcore", "urllib3")
# Control and direction characters, in the data or in a file's name, must not steer the terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECRET = re.compile(
    r"(?<=://)[^\s/]+(?=@)"  # a URL's user and password
    r"|(?P<key>[?&][\w.-]*(?:token|key|signature|sig|credential|password|secret)=|\bBearer )[^\s&'\"]{8,}"
    r"|\bhf_[a-z0-9]{30,}",
    re.IGNORECASE,
)
_SECRET_VARIABLES = ("_TOKEN", "_KEY", "_KEY_ID", "_SECRET", "_PASSWORD", "_CONNECTION_STRING")
_SHORTEST_SECRET = 8

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "cannot allocate memory")
# By their words, because safetensors and tokenizers raise no OSError.
_DISK_FULL = ("no space left on device", "quota exceeded")
_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")
# Faults of a disk, a network file system or the system's limits, which may be gone at the next start.
_TRANSIENT_ERRNOS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.EAGAIN,
    errno.ENOLCK,
    errno.ENOMEM,
    errno.EMFILE,
    errno.ENFILE,
)
_DISK_FIX = "Check the disk, its room and the folder's permissions, then run the same command again."
_LOST_PEER = ("closed by peer", "reset by peer", "broken pipe", "remote process exited")


def escape_control_chars(text: str) -> str:
    """Spell out the characters that would steer a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def hide_secrets(text: str) -> str:
    """Put *** for the credentials in URLs, for tokens, and for the secrets that the environment holds."""
    for name, value in os.environ.items():
        if name.endswith(_SECRET_VARIABLES) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
        elif name.upper().endswith(("_ENDPOINT", "_PROXY")) and (login := re.search("://(.+@)", value)):
            text = text.replace(login[1], "***@")  # Typed without escapes, it may hold a / or a space.
    return _SECRET.sub(lambda match: f"{match['key'] or ''}***", text)


def _make_safe_record(
    make: Callable[..., logging.LogRecord], *args: object, **kwargs: object
) -> logging.LogRecord:
    """Clean a line as it is made, since libraries print through handlers of their own."""
    record = make(*args, **kwargs)
    # A line that doesn't fit its arguments is left for its handler to report.
    with contextlib.suppress(TypeError, ValueError):
        message = record.getMessage()
        if (safe := escape_control_chars(hide_secrets(message))) != message:
            record.msg = safe
            record.args = ()
    if record.exc_info:
        record.exc_text = escape_control_chars(
            hide_secrets(logging.Formatter().formatException(record.exc_info))
        )
    return record


class _ConsoleHandler(logging.Handler):
    """Prints this package's lines to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        if record.name.startswith(_PACKAGE_LOGGER):
            with contextlib.suppress(BrokenPipeError):  # A run outlives the reader of its log.
                tqdm.write(prefix + self.format(record), file=sys.stderr)


class _LossyFileHandler(logging.FileHandler):
    """A log file that drops lines on a full disk, where a plain handler would print a traceback for each."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class _RankFileHandler(logging.handlers.MemoryHandler):
    """A rank's log file. It holds the first lines until it is known that the output folder may be written to."""

    def __init__(self) -> None:
        super().__init__(capacity=0)
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # Libraries reset Python's once-only filter, and would repeat a deprecation in every update.
        if record.name == "py.warnings":
            if record.getMessage() in self._warnings:
                return
            self._warnings.add(record.getMessage())
        super().emit(record)

    def shouldFlush(self, record: logging.LogRecord) -> bool:
        return self.target is not None

    def write_to(self, file: logging.Handler | None) -> None:
        if self.target:
            self.target.close()
        self.setTarget(file)
        self.flush()

    def close(self) -> None:
        self.write_to(None)
        super().close()


@contextlib.contextmanager
def logging_to_console() -> Iterator[None]:
    """Take over logging. In here no line, not even a library's, holds a secret or steers the terminal."""
    make_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(functools.partial(_make_safe_record, make_record))
    root, ours = logging.getLogger(), logging.getLogger(_PACKAGE_LOGGER)
    handlers = [_ConsoleHandler(logging.INFO if launch.rank() == 0 else logging.ERROR), _RankFileHandler()]
    before, root.handlers = root.handlers, handlers
    ours.setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
        logging.captureWarnings(False)
        ours.setLevel(logging.NOTSET)
        root.handlers = before
        for handler in handlers:
            handler.close()


@contextlib.contextmanager
def logging_as_library() -> Iterator[None]:
    """Log during a Python call, leaving the caller's handlers, levels and lines as they are.

    A caller who gives our logger a level quietens the console, and one who gives it a handler replaces it.
    """
    ours = logging.getLogger(_PACKAGE_LOGGER)
    level, propagates = ours.level, ours.propagate
    make_record = logging.getLogRecordFactory()
    show_warning = warnings.showwarning

    def clean_unless_the_callers(name: str | None, *args: object, **kwargs: object) -> logging.LogRecord:
        if str(name).partition(".")[0] in (_PACKAGE_LOGGER, *_LIBRARIES, *_HTTP_LIBRARIES):
            return _make_safe_record(make_record, name, *args, **kwargs)
        return make_record(name, *args, **kwargs)

    def file_unless_the_callers(
        message: Warning | str, kind: type[Warning], path: str, line: int, *rest: Any
    ) -> None:
        if "site-packages" not in path:
            return show_warning(message, kind, path, line, *rest)
        text = warnings.formatwarning(message, kind, path, line)
        file.handle(
            _make_safe_record(make_record, "py.warnings", logging.WARNING, path, line, text, (), None)
        )
        return None

    file = _RankFileHandler()
    added: list[tuple[logging.Logger, logging.Handler]] = [
        (logging.getLogger(it), file) for it in (_PACKAGE_LOGGER, *_LIBRARIES)
    ]
    if ours.handlers:
        ours.setLevel(level or logging.INFO)
    else:
        added.append(
            (ours, _ConsoleHandler(max(level, logging.INFO if launch.rank() == 0 else logging.ERROR)))
        )
        ours.setLevel(logging.DEBUG)
    ours.propagate = False
    for logger, handler in added:
        logger.addHandler(handler)
    logging.setLogRecordFactory(clean_unless_the_callers)
    warnings.showwarning = file_unless_the_callers  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show_warning
        logging.setLogRecordFactory(make_record)
        for logger, handler in added:
            logger.removeHandler(handler)
        file.close()
        ours.setLevel(level)
        ours.propagate = propagates


@contextlib.contextmanager
def quiet_imports() -> Iterator[None]:
    """Drop the greetings of libraries imported in here, and send their later logs to the rank's file."""
    with log_only_errors():
        yield
    if _rank_file_handlers(logging.getLogger(_PACKAGE_LOGGER)):
        return  # A Python call leaves the libraries' handlers alone.
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in _LIBRARIES:
            logger = logging.getLogger(name)
            printers = [handler for handler in logger.handlers if type(handler) is logging.StreamHandler]
            for handler in printers:
                logger.removeHandler(handler)
                logger.propagate = True


@contextlib.contextmanager
def log_only_errors() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def log_to_file(path: Path | None) -> None:
    """Send this rank's log to `path`. With None, lines are held for the next file."""
    for handler in _rank_file_handlers(logging.getLogger()) + _rank_file_handlers(
        logging.getLogger(_PACKAGE_LOGGER)
    ):
        file = None
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = _LossyFileHandler(path, encoding="utf-8", errors="backslashreplace")
            file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        handler.write_to(file)


def _rank_file_handlers(logger: logging.Logger) -> list[_RankFileHandler]:
    return [handler for handler in logger.handlers if isinstance(handler, _RankFileHandler)]


def shows_progress_bars() -> bool:
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return launch.rank() == 0 and (is_notebook or sys.stderr.isatty())


@dataclass(frozen=True)
class Failure:
    """An exit code, and the message that goes with it."""

    code: int
    message: str


class AlreadyReported(Exception):
    """A failure that this rank or another has put on the console."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.code = failure.code


def describe_failure(error: BaseException, where: str) -> Failure:
    """Turn any error into one message, with its cause and fix if known. `where` names the rank and its host."""
    if isinstance(error, InputError):
        # Whoever explains a file's error as bad input needn't know which errors pass.
        if any(_error_number(cause) in _TRANSIENT_ERRNOS for cause in exception_chain(error)):
            return Failure(ExitCode.CRASHED, f"{where}: {error.cause}\nFix: {_DISK_FIX}")
        return Failure(error.exit_code, str(error))
    if isinstance(error, ExplainedError):
        return Failure(error.exit_code, f"{where}: {error}")
    if isinstance(error, KeyboardInterrupt):
        return Failure(ExitCode.STOPPED, f"{where} was interrupted, and its unfinished work is lost.")
    summary = f"{type(error).__name__}: {error}".strip()
    if any(words in summary.lower() for words in _DISK_FULL):
        fix = "Free some space, then run the same command again."
        return Failure(ExitCode.CRASHED, f"{where}: the disk is full ({error}).\nFix: {fix}")
    if isinstance(error, MemoryError) or any(words in summary.lower() for words in _OUT_OF_MEMORY):
        fix = (
            "Try --gradient_checkpointing true, --offload true, more ranks with --strategy fsdp, or"
            " --per_device_batch_size 1. With the run's --global_batch_size given, these leave the result alone;"
            " a lower --max_length cuts examples. `qlora-dist plan` says which are enough."
        )
        return Failure(ExitCode.CRASHED, f"{where} ran out of memory: {summary.splitlines()[0]}\nFix: {fix}")
    if number := _error_number(error):
        paths = " to ".join(
            str(it) for it in (getattr(error, "filename", None), getattr(error, "filename2", None)) if it
        )
        return Failure(
            ExitCode.CRASHED,
            f"{where}: can't read or write {paths or 'a file'}: {os.strerror(number)}.\nFix: {_DISK_FIX}",
        )
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(ExitCode.CRASHED, f"{where} failed: {summary.splitlines()[0]}\n{trace}")


def _error_number(error: BaseException) -> int | None:
    """The system's code for a failed call on a file. safetensors and tokenizers give it only in their text."""
    if isinstance(error, OSError):
        return (
            error.errno if error.errno in errno.errorcode and not isinstance(error, ConnectionError) else None
        )
    found = _RUST_OS_ERROR.search(str(error))
    return int(found[1]) if found else None


def exception_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield `error`, the error from which or during which it was raised, and so on."""
    seen = []
    current: BaseException | None = error
    while current is not None and current not in seen:
        seen.append(current)
        yield current
        current = current.__cause__ or current.__context__


def summarize_error(error: BaseException, lines: int = 1) -> str:
    """Put an error's type and its first `lines` lines on one, without secrets."""
    return hide_secrets(" ".join(f"{type(error).__name__}: {error}".strip().splitlines()[:lines]))


def is_peer_disconnect(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _LOST_PEER)
