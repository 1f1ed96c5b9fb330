"""Names the loss of each source of the held-out data, which is logged as transformers does: eval_NAME_loss."""

import itertools
import re
from collections import Counter
from pathlib import PurePosixPath

import numpy as np

from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import IN_MEMORY_FOLDER, TokenizedDataset
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.read.sources import DataSource
from qlora_dist.losses import objective_metric_names

_FILE_ENDINGS = re.compile(r"(\.(gz|bz2|xz|zst|zip))?$")


def name_source_losses(
    settings: Settings, data: PreparedData, store: TokenizedDataset | None
) -> dict[int, str]:
    """`NAME_loss` for each source in `store`, by its number. Empty if there is only one, or no loss."""
    numbers = [] if store is None else np.unique(store.origins["source"]).tolist()
    if len(numbers) < 2 or settings.objective.has_rewards:
        return {}
    sources = [data.sources[number].source for number in numbers]
    names = [_short_name(source, place) for place, source in enumerate(sources, start=1)]
    for detail in (_split_of, _folder_of):
        names = _with_telling_details(names, list(map(detail, sources)))
    taken = {*objective_metric_names(settings), *settings.evaluation.metrics}
    found = {}
    for number, name in zip(numbers, names, strict=True):
        name = re.sub(r"[^\w.-]+", "_", name).strip("_") or "source"
        numbered = (f"{name}_{count}_loss" for count in itertools.count(2))
        found[number] = next(it for it in itertools.chain([f"{name}_loss"], numbered) if it not in taken)
        taken.add(found[number])
    return found


def _short_name(source: DataSource, place: int) -> str:
    """Its subset or sheet, or else its file's or folder's stem. Rows from Python have only their place."""
    path = PurePosixPath(source.spec.path)
    if IN_MEMORY_FOLDER in path.parts:
        return str(place)
    is_file = any(it.suffix == path.suffix for it in source.files)
    stem = PurePosixPath(_FILE_ENDINGS.sub("", path.name, count=1)).stem if is_file else path.name
    return source.spec.name or source.sheet or stem


def _split_of(source: DataSource) -> str:
    return source.spec.split or ""


def _folder_of(source: DataSource) -> str:
    path = PurePosixPath(source.spec.path)
    return path.stem if source.spec.name or source.sheet else path.parent.name


def _with_telling_details(names: list[str], details: list[str]) -> list[str]:
    """Puts its detail before each name that several sources have, if theirs differ."""
    variants = Counter(name for name, _ in set(zip(names, details, strict=True)))
    return [f"{it}_{name}" if variants[name] > 1 else name for name, it in zip(names, details, strict=True)]
