"""What a reader needs to know beside the file."""

import logging
from collections.abc import Callable, Mapping, Sequence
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
    txt_format: str | None = None
    tsv_quotes: str | None = None
    column_names: tuple[str, ...] = ()
    record_path: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)  # by a speaker's name
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # from a data set's card
    # A file is opened several times, and each thing about it is said once.
    note: Callable[[str], None] = field(default_factory=lambda: cache(logger.info))

    @property
    def is_lenient(self) -> bool:
        """Whether an older run goes on, which took each row as it was stored, and read on where in doubt."""
        return self.rules < 3
