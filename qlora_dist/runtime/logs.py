"""The console shows rank 0, and errors from any rank. Each rank's file gets all, libraries included."""

import contextlib
import functools
import logging
import logging.handlers
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

from qlora_dist.runtime import launch

_OURS = "qlora_dist"
_LIBRARIES = ("transformers", "datasets", "huggingface_hub", "DeepSpeed", "torch", "torchao")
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
            if target := getattr(handler, "target", None):
                target.close()
            handler.close()


@contextlib.contextmanager
def quiet_imports() -> Iterator[None]:
    """Import libraries in here. Their greetings are dropped, and their later logs go to the rank's file."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in _LIBRARIES:
            logger = logging.getLogger(name)
            printers = [handler for handler in logger.handlers if type(handler) is logging.StreamHandler]
            for handler in printers:
                logger.removeHandler(handler)
                logger.propagate = True


def log_to_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, _RankFile):
            file = _LossyFile(path, encoding="utf-8", errors="backslashreplace")
            file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
            handler.setTarget(file)
            handler.flush()


def shows_bars() -> bool:
    return launch.rank() == 0 and sys.stderr.isatty()
