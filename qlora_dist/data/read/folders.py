"""Which files of a folder or hub data set make up which split."""

import glob
import json
import re
from pathlib import Path
from typing import Any

import yaml

from qlora_dist.data.read.files import FORMATS, format_of
from qlora_dist.errors import InputError

HELD_OUT_SPLITS = ("validation", "test")
_NOT_DATA = re.compile(r"readme|licen[cs]e|notice|changelog|dataset_infos?\.json|state\.json|[._]|~\$", re.I)


def folder_splits(folder: Path, name: str | None) -> dict[str, list[Path]]:
    """Returns the files of each split of the subset `name`."""
    if (patterns := _card_patterns(folder, name)) is not None:
        return {split: _matches(folder, globs) for split, globs in patterns.items()}
    if name is not None:
        if not (folder / name).is_dir():
            raise InputError(f"{folder} has no subset named {name!r}.", "Leave out `name`, or correct it.")
        folder = folder / name
    if (folder / "dataset_dict.json").is_file():
        return {
            split: _saved_files(folder / split) for split in _listing(folder / "dataset_dict.json", "splits")
        }
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return {"train": _saved_files(folder)}
    return _splits_by_name(folder)


def download(repository: str, name: str | None, splits: tuple[str, ...]) -> Path:
    """Fetches a hub data set's own files, which our readers then take like any others.

    The `datasets` loaders would infer types for CSV and JSON values, and turn "007" into 7.
    """
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
        except (OSError, ValueError) as error:
            raise InputError(
                f"{repository} is no file or folder here, and the hub did not give a data set of that name "
                f"({type(error).__name__}).",
                "Check the spelling and the network. A private or gated data set needs `hf auth login`.",
            ) from None

    patterns = _card_patterns(fetch(["README.md"]), name)
    if patterns is None:
        return fetch([f"{name + '/' if name else ''}*{suffix}*" for suffix in FORMATS])
    # In the hub's patterns a single * already crosses folders.
    return fetch(
        ["README.md", *(it.replace("**/", "*") for split in splits for it in patterns.get(split, []))]
    )


def _card_patterns(folder: Path, name: str | None) -> dict[str, list[str]] | None:
    """The file patterns of each split, if the data set's card lists them."""
    card = folder / "README.md"
    text = card.read_text("utf-8-sig", errors="replace") if card.is_file() else ""
    if not text.lstrip().startswith("---"):
        return None
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    try:
        configs = MetadataConfigs(
            {it["config_name"]: it for it in DatasetCard(text).data.get("configs") or ()}
        )
        config = configs.get(name or configs.get_default_config_name(), {})
        patterns = sanitize_patterns(config.get("data_files") or {})
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The `configs` at the top of {card} cannot be read: {error}",
            "Correct them, or name the data files.",
        ) from None
    if configs and not config:
        raise InputError(
            f"The data set in {folder} has the subsets {list(configs)}.",
            f"Name one: --dataset '{{path: ..., name: {next(iter(configs))}}}'.",
        )
    prefix = f"{config['data_dir']}/" if "data_dir" in config else ""
    return {split: [f"{prefix}{it}" for it in globs] for split, globs in patterns.items()} or None


def _matches(folder: Path, patterns: list[str]) -> list[Path]:
    for pattern in patterns:
        if pattern.startswith("/") or ".." in Path(pattern).parts:
            raise InputError(f"The card in {folder} points outside it, to {pattern}.", "Name the data files.")
    # Unlike Path.glob before Python 3.13, this lets a trailing ** match files.
    names = {name for it in patterns for name in glob.glob(it, root_dir=folder, recursive=True)}  # noqa: PTH207
    return [folder / name for name in sorted(names) if format_of(Path(name))]


def _listing(path: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read: {error}", "Save the data set again with save_to_disk."
        ) from None


def _saved_files(folder: Path) -> list[Path]:
    return [folder / entry["filename"] for entry in _listing(folder / "state.json", "_data_files")]


def _splits_by_name(folder: Path) -> dict[str, list[Path]]:
    from datasets.data_files import SPLIT_KEYWORDS

    # With the words alone: the library's own search would drop, unsaid, each file that has none of them.
    split_of = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if format_of(path) and not any(_NOT_DATA.match(part) for part in path.relative_to(folder).parts)
    ]
    splits: dict[str, list[Path]] = {}
    for path in files:
        words = re.findall(r"[a-z]+", str(path.relative_to(folder)).lower())
        splits.setdefault(next((split_of[it] for it in words if it in split_of), ""), []).append(path)
    unnamed = splits.pop("", [])
    notes_beside_data = {format_of(path) == "text" for path in files} == {True, False}
    if unnamed and ("train" in splits or notes_beside_data):
        odd = next((path for path in unnamed if format_of(path) == "text"), unnamed[0])
        raise InputError(
            f"It is unclear whether {odd} belongs to the training data in {folder}.",
            f"Move it away, or name the files, for example --dataset '{folder}/*{files[-1].suffix}'.",
        )
    return {"train": unnamed, **splits} if unnamed else splits
