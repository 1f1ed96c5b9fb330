"""What a reader needs to know beside the file."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from qlora_dist.config.data import DATA_RULES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadOptions:
    """How the files of one source are read."""

    encoding: str | None
    sample_by: str
    is_header: Callable[[list[str]], bool]
    sheet: str | None = None
    rules: int = DATA_RULES
    # A file is opened several times, and each thing about it is said once.
    warn: Callable[[str], None] = field(default_factory=lambda: cache(logger.warning))
