"""Resolves `--dataset` to files, splits and the rows to take from them."""

import dataclasses
import glob
import json
import logging
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from fsspec.utils import glob_translate

from qlora_dist.config.data import DatasetSpec
from qlora_dist.config.flags import is_url, local_path_of
from qlora_dist.data.parse.columns import is_image_reference
from qlora_dist.data.parse.values import Row
from qlora_dist.data.read.files import FILE_FORMATS, file_format, read_rows
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.data.read.tables import ClassLabelNames, class_labels_from_readme
from qlora_dist.errors import InputError
from qlora_dist.remote.inputs import fetch_dataset

logger = logging.getLogger(__name__)

_MAX_FILES_LISTED = 20
_DATASET_METADATA_FILES = {"dataset_dict.json", "dataset_info.json", "dataset_infos.json"}
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DOCUMENT_SUFFIXES = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".html", ".htm", ".rst", ".tex")
_HELD_OUT_SPLITS = ("validation", "test")
# Of text files only. Among other text files, only one named just so is a note: notices.txt is data there.
_README_LIKE = re.compile(r"readme|licen[cs]e|notice|changelog", re.I)
_README_LIKE_STRICT = re.compile(
    rf"({_README_LIKE.pattern}|licen[cs]es)(\.|$)|readme[-_]|(?-i:LICEN[CS]E-)", re.I
)
# What other programs leave in a folder: hidden files, Excel's locks, macOS's copies, a table's logs.
_JUNK_FILE = re.compile(r"\.|~\$|__\w+__$|__MACOSX$|_delta_log$|_temporary$|dataset_infos?\.json$")

_SPLIT_SLICE = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class DataSource:
    """The rows that one entry of `--dataset` or `--eval_dataset` stands for."""

    spec: DatasetSpec
    name: str
    files: tuple[Path, ...]
    bounds: tuple[str | None, str | None] = (None, None)  # of a slice, each a count or a percentage
    sheet: str | None = None
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # from its card
    in_memory_rows: Sequence[Row] | None = None  # then its one file is only a name

    def apply_to_options(self, options: ReadOptions) -> ReadOptions:
        """Returns `options` with this source's sheet and class names."""
        return dataclasses.replace(
            options, sheet=self.sheet, class_names=self.class_names, in_memory_rows=self.in_memory_rows
        )

    def rows(self, options: ReadOptions) -> Iterator[tuple[Path, Row]]:
        """Yields each row within the slice and the limit, with its file."""
        options = self.apply_to_options(options)

        def every_row() -> Iterator[tuple[Path, Row]]:
            return ((path, row) for path in self.files for row in read_rows(path, options))

        relative = any(bound and (bound.startswith("-") or bound.endswith("%")) for bound in self.bounds)
        total = sum(1 for _ in every_row()) if relative else 0
        start, stop = (_slice_bound_index(bound, total) for bound in self.bounds)
        return islice(islice(every_row(), start, stop), self.spec.limit)


def resolve_source(spec: DatasetSpec, *, held_out: bool = False) -> DataSource:
    """Finds a source's files. The default split is `train`, or for held-out data the one that is meant for it."""
    local = _downloaded(spec)

    def as_given(text: str) -> str:
        return text if local is spec else text.replace(local.path, spec.path.rstrip("/"))

    try:
        source = _resolve_local_source(local, held_out=held_out)
    except InputError as error:
        if local is spec:
            raise
        raise InputError(as_given(error.cause), as_given(error.fix)) from None
    return dataclasses.replace(source, name=as_given(source.name))


def _resolve_local_source(spec: DatasetSpec, *, held_out: bool) -> DataSource:
    parsed = _SPLIT_SLICE.fullmatch((spec.split or "train").replace(" ", ""))
    if not parsed:
        raise InputError(
            f"The split {spec.split!r} cannot be read.",
            "Write it like train, train[:1000] or train[10%:20%].",
        )
    wanted: tuple[str, ...] = (
        (*_HELD_OUT_SPLITS, "train") if held_out and spec.split is None else (parsed[1],)
    )
    splits = _source_splits(spec, wanted)
    if spec.split is None and len(splits) == 1 and not held_out and set(splits).isdisjoint(_HELD_OUT_SPLITS):
        wanted = tuple(splits)
        splits = _source_splits(spec, wanted)
    split = next((name for name in wanted if splits.get(name)), None)
    if split is None and not splits:
        raise InputError(
            f"{spec.path} holds no data files.", f"Their names end in {', '.join(FILE_FORMATS)}."
        )
    if split is None:
        raise InputError(
            f"{spec.path} has no files for the split {wanted[0]!r}; its splits are {list(splits)}.",
            f"Name one, like '{{path: {spec.path}, split: {next(iter(splits))}}}'.",
        )
    name = spec.path if spec.split is None and len(splits) == 1 else f"{spec.path} ({spec.split or split})"
    names_files = bool(_files_matching_path(spec))
    sheet = spec.name if names_files else None
    name += f", sheet {sheet!r}" if sheet else ""
    files = tuple(splits[split])
    classes = {} if names_files else _read_class_labels(_dataset_root(spec, files[0]), spec.name)
    return DataSource(spec, name, files, (parsed[2], parsed[3]), sheet, classes)


def _downloaded(spec: DatasetSpec) -> DatasetSpec:
    """Returns a source that is a URL as its local copy, and any other as it is."""
    if not is_url(spec.path):
        return spec
    if path := local_path_of(spec.path):
        return dataclasses.replace(spec, path=path)
    patterns = [spec.data_files] if isinstance(spec.data_files, str) else spec.data_files or []

    def is_wanted(name: str) -> bool:
        """Rows may name images, so only data files are left out."""
        is_named = any(re.match(glob_translate(pattern), name) for pattern in patterns)
        return is_named or not patterns or not file_format(Path(name))

    return dataclasses.replace(spec, path=str(fetch_dataset(spec.path, is_wanted)))


def split_sheets(source: DataSource, options: ReadOptions) -> list[DataSource]:
    """Returns a source for each sheet of a workbook whose sheets differ in their columns, and one for the rest."""
    workbooks = [path for path in source.files if file_format(path) == "workbook"]
    if source.sheet or options.has_legacy_rules or not workbooks:
        return [source]
    from qlora_dist.data.read.workbook import format_sheets_flag, sheet_columns

    mixed = {}
    for path in workbooks:
        notes: list[str] = []
        sheets = sheet_columns(path, dataclasses.replace(options, note=notes.append))
        if len(set(sheets.values())) > 1:
            mixed[path] = list(sheets)
            for note in notes:  # No reader of one sheet will tell which others are left out.
                options.note(note)
    if mixed and (source.spec.limit or any(source.bounds)):
        path, titles = next(iter(mixed.items()))
        raise InputError(
            f"The sheets {titles} of {path} have different columns, so a limit or slice can't count through them.",
            f"Give each sheet its own, in {format_sheets_flag(path, titles)}.",
        )
    rest = tuple(path for path in source.files if path not in mixed)
    return [dataclasses.replace(source, files=rest)] * bool(rest) + [
        dataclasses.replace(source, name=f"{path}, sheet {title!r}", files=(path,), sheet=title)
        for path, titles in mixed.items()
        for title in titles
    ]


def find_eval_splits(training: list[DataSource]) -> list[DataSource]:
    """Returns the validation or test split of each source that has one and is not being trained on."""
    taken = {path for source in training for path in source.files}
    found: list[DataSource] = []
    for spec in (source.spec for source in training):
        splits = _source_splits(spec, ())
        split = next((name for name in _HELD_OUT_SPLITS if name in splits), None)
        if split is not None:
            source = resolve_source(dataclasses.replace(spec, split=split, limit=None, weight=1.0))
            is_new = all((it.files, it.spec.flags) != (source.files, spec.flags) for it in found)
            if is_new and taken.isdisjoint(source.files):
                found.append(source)
    return found


def report_skipped_files(sources: list[DataSource], has_legacy_rules: bool) -> None:
    """Names the files in the sources' folders that none of them reads, and refuses those that look like data."""
    read = {path for source in sources for path in source.files}
    for spec in {(it.spec.path, it.spec.name): it.spec for it in sources}.values():
        folder = Path(spec.path).expanduser() / (spec.name or "")
        if folder.is_dir() and not spec.data_files:
            if not has_legacy_rules:
                _check_unread_data_files(folder, read)
            _report_unread_files(folder, read)


def is_local_source(spec: DatasetSpec) -> bool:
    """Whether the source is on this machine, so that reading it downloads nothing."""
    return Path(spec.path).expanduser().is_dir() or bool(_files_matching_path(spec))


def _dataset_root(spec: DatasetSpec, file: Path) -> Path:
    """Returns the top folder of a local or hub data set, where its card lies."""
    if (local := Path(spec.path).expanduser()).is_dir():
        return local
    return next((it for it in file.parents if it.parent.name == "snapshots"), file.parent)


def _files_matching_path(spec: DatasetSpec) -> list[Path]:
    path = Path(spec.path).expanduser()
    if path.exists():
        return [] if path.is_dir() else [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    return [it for it in matches if not it.is_dir() and not it.name.startswith("~$")]  # Excel's lock


def _source_splits(spec: DatasetSpec, needed: tuple[str, ...]) -> dict[str, list[Path]]:
    """Returns the files of each split. Of a hub data set, at least the `needed` splits are downloaded."""
    path = Path(spec.path).expanduser()
    patterns = [spec.data_files] if isinstance(spec.data_files, str) else spec.data_files
    if path.is_dir():
        if patterns:
            return {"train": _resolve_data_files(path, patterns, spec.path)}
        return _folder_splits(path, spec.name)
    if files := _files_matching_path(spec):
        if patterns:
            raise InputError(f"{spec.path} names its files already.", "Leave out `data_files`.")
        if spec.name is not None and any(file_format(file) != "workbook" for file in files):
            raise InputError(
                f"{spec.path} is a file, so it has no subset {spec.name!r}.", "Leave out `name`."
            )
        if unknown := next((file for file in files if not file_format(file) or not file.is_file()), None):
            raise InputError(
                f"{unknown} is not a data file of a known format.",
                f"Save it as one of {', '.join(FILE_FORMATS)}; an .xls or .ods spreadsheet as .xlsx.",
            )
        return {"train": files}
    if file_format(path) or not _HUB_NAME.fullmatch(spec.path) or ("/" in spec.path and path.parent.is_dir()):
        raise InputError(f"No file or folder matches {spec.path}.", f"Check the path, from {Path.cwd()}.")
    if patterns:
        folder = _download_hub_files(spec.path, ["README.md", *patterns])
        return {"train": _resolve_data_files(folder, patterns, spec.path)}
    return _folder_splits(_download_hub_splits(spec.path, spec.name, needed), spec.name)


def _slice_bound_index(bound: str | None, total: int) -> int | None:
    # Not datasets' ReadInstruction: it reads [10:50%] as [10%:50%], and [-5%:] of a few rows as all of them.
    if bound is None:
        return None
    position = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
    return max(total + position, 0) if bound.startswith("-") else position


def _folder_splits(folder: Path, name: str | None) -> dict[str, list[Path]]:
    """Returns the files of each split of the subset `name`."""
    if (patterns := _readme_split_patterns(folder, name)) is not None:
        return {split: _glob_data_files(folder, globs) for split, globs in patterns.items()}
    if name is not None:
        if not (folder / name).is_dir():
            raise InputError(f"{folder} has no subset named {name!r}.", "Leave out `name`, or correct it.")
        folder = folder / name
    if (folder / "dataset_dict.json").is_file():
        splits = _read_saved_dataset_list(folder / "dataset_dict.json", "splits")
        return {split: _save_to_disk_files(folder / split) for split in splits}
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return {"train": _save_to_disk_files(folder)}
    return _splits_from_file_names(folder)


def _report_unread_files(folder: Path, read: set[Path]) -> None:
    """Names the files of a folder that no source takes. Notes and other programs' files call for no warning."""
    unread: dict[bool, list[str]] = {True: [], False: []}
    # Rows may name a folder's images. Plain text can't.
    has_rows = any(file_format(path) != "text" for path in read)
    for path in (it for it in _all_files(folder) if not (has_rows and is_image_reference(it.name))):
        by_program = _path_part_matches(path, folder, _JUNK_FILE)
        if path not in read and (file_format(path) or not by_program):
            is_metadata = (
                path.name in _DATASET_METADATA_FILES
                or _is_dataset_state_file(path)
                or _is_readme_like(path, folder, _README_LIKE_STRICT)
            )
            unread[is_metadata].append(str(path.relative_to(folder)))
    for is_metadata, names in unread.items():
        if names:
            more = f" and {len(names) - _MAX_FILES_LISTED:,} more" if len(names) > _MAX_FILES_LISTED else ""
            text = f"Not read in {folder}: {names[:_MAX_FILES_LISTED]}{more}."
            if is_metadata:
                logger.info(text)
            else:
                images = " An image is read where a row names it." * is_image_reference(names)
                logger.warning(f"{text} To train on a file, list it in --dataset.{images}")


def _check_unread_data_files(folder: Path, read: set[Path]) -> None:
    """Refuses a spreadsheet beside rows, or a document beside texts, that no file there is the export of."""
    files = [it for it in _all_files(folder) if not _path_part_matches(it, folder, _JUNK_FILE)]
    own = [it for it in files if it in read]
    if not own or _readme_metadata(folder).get("configs"):
        return
    kinds = _SPREADSHEET_SUFFIXES + _DOCUMENT_SUFFIXES * all(file_format(it) == "text" for it in own)
    # Beside other workbooks, one that is not read is of another split.
    if any(file_format(it) == "workbook" for it in own):
        kinds = tuple(it for it in kinds if it not in FILE_FORMATS)
    exports = [it.name.lower() for it in files if file_format(it) and it.suffix.lower() not in kinds]
    for path in (it for it in files if it not in read and it.suffix.lower() in kinds):
        is_exported = any(name.startswith(path.stem.lower()) for name in exports)
        if not is_exported and not _is_readme_like(path, folder, _README_LIKE_STRICT):
            step = "list it in --dataset too" if file_format(path) else "save it as .txt, .csv or .xlsx"
            patterns = json.dumps(list(dict.fromkeys(str(it.with_name(f"*{it.suffix}")) for it in own)))
            raise InputError(
                f"{path} looks like data, and would not be read with the rest of {folder}.",
                f"To train on it, {step}. To leave it out, move it away or name the others: --dataset"
                f" {shlex.quote(patterns)}, with any held-out files in --eval_dataset instead.",
            )


def _read_class_labels(folder: Path, name: str | None) -> dict[str, ClassLabelNames]:
    """Returns the names of each column's classes, if the data set's card lists them."""
    try:
        card = _readme_metadata(folder)
    except InputError:  # Naming the data files is the way past a damaged card.
        return {}
    configs = [it for it in card.get("configs") or () if isinstance(it, dict) and it.get("default")]
    return class_labels_from_readme(
        card.get("dataset_info"), name or next((it.get("config_name") for it in configs), "default")
    )


def _download_hub_splits(repository: str, name: str | None, splits: tuple[str, ...]) -> Path:
    """Fetches a hub data set's own files, which our readers then take like any others.

    The `datasets` loaders would infer types for CSV and JSON values, and turn "007" into 7.
    """
    patterns = _readme_split_patterns(_download_hub_files(repository, ["README.md"]), name)
    if patterns is None:
        wanted = [f"{name + '/' if name else ''}*{suffix}*" for suffix in FILE_FORMATS]
    else:
        wanted = ["README.md", *(it for split in splits for it in patterns.get(split, []))]
    return _download_hub_files(repository, wanted)


def _download_hub_files(repository: str, patterns: list[str]) -> Path:
    """Returns the folder of a hub data set, in which at least the files of `patterns` lie."""
    from huggingface_hub import snapshot_download

    from qlora_dist.runtime.hub import raise_if_hub_outage

    # In the hub's patterns a single * already crosses folders.
    allowed = [it.replace("**/", "*") for it in patterns]
    try:
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=allowed))
    except Exception as error:  # A broken transfer raises the error of whichever HTTP library is in use.
        raise_if_hub_outage(error, f"download the data set {repository}, which is no file or folder here")
        if not isinstance(error, OSError | ValueError):
            raise
        raise InputError(
            f"{repository} is no file or folder here, and the hub did not give a data set of that name "
            f"({type(error).__name__}).",
            "Check the spelling and the network. A private or gated data set needs `hf auth login`.",
        ) from None


def _resolve_data_files(folder: Path, patterns: list[str], source: str) -> list[Path]:
    """Returns the files that a source's `data_files` names, in that order."""
    files = []
    for pattern in patterns:
        if _escapes_folder(pattern) or not (found := _glob_data_files(folder, [pattern])):
            raise InputError(
                f"{source} has no data file that matches {pattern!r}.",
                f"Give `data_files` as paths within it, which end in {', '.join(FILE_FORMATS)}.",
            )
        files += found
    return list(dict.fromkeys(files))


def _readme_metadata(folder: Path) -> dict[str, Any]:
    """Returns the YAML at the top of a data set's card."""
    path = folder / "README.md"
    text = path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""
    if not text.lstrip().startswith("---"):
        return {}
    from huggingface_hub import DatasetCard

    try:
        return DatasetCard(text).data.to_dict()
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The YAML at the top of {path} cannot be read: {error}", "Correct it, or name the data files."
        ) from None


def _readme_split_patterns(folder: Path, name: str | None) -> dict[str, list[str]] | None:
    """Returns the file patterns of each split, if the data set's card lists them."""
    if not (listed := _readme_metadata(folder).get("configs")):
        return None
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    try:
        configs = MetadataConfigs({it["config_name"]: it for it in listed})
        config = configs.get(name or configs.get_default_config_name(), {})
        patterns = sanitize_patterns(config.get("data_files") or {})
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The `configs` at the top of {folder / 'README.md'} cannot be read: {error}",
            "Correct them, or name the data files.",
        ) from None
    if configs and not config:
        raise InputError(
            f"The data set in {folder} has the subsets {list(configs)}.",
            f"Name one: --dataset '{{path: ..., name: {next(iter(configs))}}}'.",
        )
    prefix = f"{config['data_dir']}/" if "data_dir" in config else ""
    return {split: [f"{prefix}{it}" for it in globs] for split, globs in patterns.items()} or None


def _glob_data_files(folder: Path, patterns: list[str]) -> list[Path]:
    for pattern in patterns:
        if _escapes_folder(pattern):
            raise InputError(f"The card in {folder} points outside it, to {pattern}.", "Name the data files.")
    # Unlike Path.glob before Python 3.13, this lets a trailing ** match files.
    names = {name for it in patterns for name in glob.glob(it, root_dir=folder, recursive=True)}  # noqa: PTH207
    return _filter_data_files([folder / name for name in sorted(names)])


def _escapes_folder(pattern: str) -> bool:
    return pattern.startswith("/") or ".." in Path(pattern).parts


def _filter_data_files(paths: list[Path]) -> list[Path]:
    """Keeps the data files. A workbook beside other formats is left out: most often those are its exports."""
    exported = [path for path in paths if file_format(path) not in (None, "workbook")]
    return exported or [path for path in paths if file_format(path)]


def _all_files(folder: Path) -> list[Path]:
    """Lists the files under a folder, except those of a run, which may well lie beside its data."""
    files = [path for path in sorted(folder.rglob("*")) if not path.is_dir()]
    runs = {path.parent for path in files if path.name == "qlora_dist.json"} - {folder}
    return [path for path in files if runs.isdisjoint(path.parents)] if runs else files


def _path_part_matches(path: Path, folder: Path, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.match, path.relative_to(folder).parts))


def _is_readme_like(path: Path, folder: Path, pattern: re.Pattern[str]) -> bool:
    return file_format(path) in (None, "text") and _path_part_matches(path, folder, pattern)


def _is_dataset_state_file(path: Path) -> bool:
    return path.name == "state.json" and path.with_name("dataset_info.json").exists()


def _read_saved_dataset_list(path: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read: {error}", "Save the data set again with save_to_disk."
        ) from None


def _save_to_disk_files(folder: Path) -> list[Path]:
    entries = _read_saved_dataset_list(folder / "state.json", "_data_files")
    return [folder / entry["filename"] for entry in entries]


def _splits_from_file_names(folder: Path) -> dict[str, list[Path]]:
    from datasets.data_files import SPLIT_KEYWORDS

    # With the words alone: the library's own search would drop, unsaid, each file that has none of them.
    split_of = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
    own = [path for path in _all_files(folder) if not _path_part_matches(path, folder, _JUNK_FILE)]
    has_rows = any(file_format(path) not in (None, "text", "workbook") for path in own)
    notes = _README_LIKE if has_rows else _README_LIKE_STRICT
    files = _filter_data_files(
        [it for it in own if not (_is_readme_like(it, folder, notes) or _is_dataset_state_file(it))]
    )
    splits: dict[str, list[Path]] = {}
    for path in files:
        words = re.findall(r"[a-z]+", str(path.relative_to(folder)).lower())
        splits.setdefault(next((split_of[it] for it in words if it in split_of), ""), []).append(path)
    unnamed = splits.pop("", [])
    notes_beside_data = {file_format(path) == "text" for path in files} == {True, False}
    if unnamed and ("train" in splits or notes_beside_data):
        odd = next((path for path in unnamed if file_format(path) == "text"), unnamed[0])
        raise InputError(
            f"It is unclear whether {odd} belongs to the training data in {folder}.",
            f"Move it away, or name the files, for example --dataset '{folder}/*{files[-1].suffix}'.",
        )
    return {"train": unnamed, **splits} if unnamed else splits
