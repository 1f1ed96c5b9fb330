"""The console shows rank 0, and errors from any rank. Each rank's file gets all, libraries included."""

import contextlib
import functools
import logging
import logging.handlers
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from qlora_dist.runtime import launch

_OURS = "qlora_dist"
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
_SECRET_VARIABLES = ("_TOKEN", "_KEY", "_SECRET", "_PASSWORD")
_SHORTEST_SECRET = 8


def printable(text: str) -> str:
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
        if (safe := printable(hide_secrets(message))) != message:
            record.msg = safe
            record.args = ()
    if record.exc_info:
        record.exc_text = printable(hide_secrets(logging.Formatter().formatException(record.exc_info)))
    return record


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        if record.name.startswith(_OURS):
            with contextlib.suppress(BrokenPipeError):  # A run outlives the reader of its log.
                tqdm.write(prefix + self.format(record), file=sys.stderr)


class _LossyFile(logging.FileHandler):
    """On a full disk the run says so once. A plain handler would add a traceback for each lost line."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class _RankFile(logging.handlers.MemoryHandler):
    """Holds the first lines until it is known that the output folder may be written to."""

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
    root, ours = logging.getLogger(), logging.getLogger(_OURS)
    handlers = [_Console(logging.INFO if launch.rank() == 0 else logging.ERROR), _RankFile()]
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
def logging_as_guest() -> Iterator[None]:
    """For a Python call: the caller's handlers, levels and lines stay as they are.

    A caller who gives our logger a level quietens the console, and one who gives it a handler replaces it.
    """
    ours = logging.getLogger(_OURS)
    level, propagates = ours.level, ours.propagate
    make_record = logging.getLogRecordFactory()
    show_warning = warnings.showwarning

    def clean_unless_the_callers(name: str | None, *args: object, **kwargs: object) -> logging.LogRecord:
        if str(name).partition(".")[0] in (_OURS, *_LIBRARIES, *_HTTP_LIBRARIES):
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

    file = _RankFile()
    added: list[tuple[logging.Logger, logging.Handler]] = [
        (logging.getLogger(it), file) for it in (_OURS, *_LIBRARIES)
    ]
    if ours.handlers:
        ours.setLevel(level or logging.INFO)
    else:
        added.append((ours, _Console(max(level, logging.INFO if launch.rank() == 0 else logging.ERROR))))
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
    """Import libraries in here. Their greetings are dropped, and their later logs go to the rank's file."""
    with only_errors():
        yield
    if _rank_files(logging.getLogger(_OURS)):
        return  # A guest leaves the libraries' handlers alone.
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in _LIBRARIES:
            logger = logging.getLogger(name)
            printers = [handler for handler in logger.handlers if type(handler) is logging.StreamHandler]
            for handler in printers:
                logger.removeHandler(handler)
                logger.propagate = True


@contextlib.contextmanager
def only_errors() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def log_to_file(path: Path | None) -> None:
    """With None, lines are held for the next file."""
    for handler in _rank_files(logging.getLogger()) + _rank_files(logging.getLogger(_OURS)):
        file = None
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = _LossyFile(path, encoding="utf-8", errors="backslashreplace")
            file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        handler.write_to(file)


def _rank_files(logger: logging.Logger) -> list[_RankFile]:
    return [handler for handler in logger.handlers if isinstance(handler, _RankFile)]


def shows_bars() -> bool:
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return launch.rank() == 0 and (is_notebook or sys.stderr.isatty())
