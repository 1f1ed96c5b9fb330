"""The console shows rank 0, and errors from any rank. Each rank's file gets all, libraries included."""

import contextlib
import logging
import logging.handlers
import sys
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from qlora_dist.runtime import launch

_OURS = "qlora_dist"
_LIBRARIES = ("transformers", "datasets", "huggingface_hub", "DeepSpeed", "torch", "torchao")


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
    root, ours = logging.getLogger(), logging.getLogger(_OURS)
    handlers = [_Console(logging.INFO if launch.rank() == 0 else logging.ERROR), _RankFile()]
    before, root.handlers = root.handlers, handlers
    ours.setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    try:
        yield
    finally:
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
