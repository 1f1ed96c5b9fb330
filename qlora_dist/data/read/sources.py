"""From what `--dataset` names to files, and the rows to take from them."""

import dataclasses
import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from qlora_dist.config.data import SourceSpec
from qlora_dist.data.read.files import FORMATS, format_of, read_rows
from qlora_dist.data.read.folders import (
    HELD_OUT_SPLITS,
    card_classes,
    chosen_files,
    download,
    fetch,
    folder_splits,
    refuse_unread_data,
    report_unread_files,
)
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.rows.values import Row
from qlora_dist.errors import InputError

_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Source:
    """The rows that one entry of `--dataset` or `--eval_dataset` stands for."""

    spec: SourceSpec
    name: str
    files: tuple[Path, ...]
    bounds: tuple[str | None, str | None] = (None, None)  # of a slice, each a count or a percentage
    sheet: str | None = None
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # from its card

    def own_options(self, options: ReadOptions) -> ReadOptions:
        return dataclasses.replace(options, sheet=self.sheet, class_names=self.class_names)

    def rows(self, options: ReadOptions) -> Iterator[tuple[Path, Row]]:
        """Yields each row within the slice and the limit, with its file."""
        options = self.own_options(options)

        def every_row() -> Iterator[tuple[Path, Row]]:
            return ((path, row) for path in self.files for row in read_rows(path, options))

        relative = any(bound and (bound.startswith("-") or bound.endswith("%")) for bound in self.bounds)
        total = sum(1 for _ in every_row()) if relative else 0
        start, stop = (_position(bound, total) for bound in self.bounds)
        return islice(islice(every_row(), start, stop), self.spec.limit)


def find_source(spec: SourceSpec, *, held_out: bool = False) -> Source:
    """With no split named, that is `train`, or for held-out data the split that is meant for it."""
    parsed = _SPLIT.fullmatch((spec.split or "train").replace(" ", ""))
    if not parsed:
        raise InputError(
            f"The split {spec.split!r} cannot be read.",
            "Write it like train, train[:1000] or train[10%:20%].",
        )
    wanted: tuple[str, ...] = (*HELD_OUT_SPLITS, "train") if held_out and spec.split is None else (parsed[1],)
    splits = _splits(spec, wanted)
    if spec.split is None and len(splits) == 1 and not held_out and set(splits).isdisjoint(HELD_OUT_SPLITS):
        wanted = tuple(splits)
        splits = _splits(spec, wanted)
    split = next((name for name in wanted if splits.get(name)), None)
    if split is None and not splits:
        raise InputError(f"{spec.path} holds no data files.", f"Their names end in {', '.join(FORMATS)}.")
    if split is None:
        raise InputError(
            f"{spec.path} has no files for the split {wanted[0]!r}; its splits are {list(splits)}.",
            f"Name one, like '{{path: {spec.path}, split: {next(iter(splits))}}}'.",
        )
    name = spec.path if spec.split is None and len(splits) == 1 else f"{spec.path} ({spec.split or split})"
    sheet = spec.name if _named_files(spec) else None
    name += f", sheet {sheet!r}" if sheet else ""
    files = tuple(splits[split])
    classes = {} if _named_files(spec) else card_classes(_top_folder(spec, files[0]), spec.name)
    return Source(spec, name, files, (parsed[2], parsed[3]), sheet, classes)


def split_sheets(source: Source, options: ReadOptions) -> list[Source]:
    """Returns a source for each sheet of a workbook whose sheets differ in their columns, and one for the rest."""
    workbooks = [path for path in source.files if format_of(path) == "workbook"]
    if source.sheet or options.is_lenient or not workbooks:
        return [source]
    from qlora_dist.data.read.workbook import sheet_advice, sheet_columns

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
            f"Give each sheet its own, in {sheet_advice(path, titles)}.",
        )
    rest = tuple(path for path in source.files if path not in mixed)
    return [dataclasses.replace(source, files=rest)] * bool(rest) + [
        dataclasses.replace(source, name=f"{path}, sheet {title!r}", files=(path,), sheet=title)
        for path, titles in mixed.items()
        for title in titles
    ]


def find_own_held_out(training: list[Source]) -> list[Source]:
    """The validation or test split of each source that has one and is not being trained on."""
    taken = {path for source in training for path in source.files}
    found: list[Source] = []
    for spec in (source.spec for source in training):
        splits = _splits(spec, ())
        split = next((name for name in HELD_OUT_SPLITS if name in splits), None)
        if split is not None:
            source = find_source(dataclasses.replace(spec, split=split, limit=None, weight=1.0))
            is_new = all((it.files, it.spec.flags) != (source.files, spec.flags) for it in found)
            if is_new and taken.isdisjoint(source.files):
                found.append(source)
    return found


def report_left_out(sources: list[Source], rules: int) -> None:
    """Names the files in the sources' folders that none of them reads, and refuses those that look like data."""
    read = {path for source in sources for path in source.files}
    for spec in {(it.spec.path, it.spec.name): it.spec for it in sources}.values():
        folder = Path(spec.path).expanduser() / (spec.name or "")
        if folder.is_dir() and not spec.data_files:
            if rules >= 3:
                refuse_unread_data(folder, read)
            report_unread_files(folder, read)


def is_local(spec: SourceSpec) -> bool:
    """Whether the source is on this machine, so that reading it downloads nothing."""
    return Path(spec.path).expanduser().is_dir() or bool(_named_files(spec))


def _top_folder(spec: SourceSpec, file: Path) -> Path:
    """Of a folder or a hub data set, where its card lies."""
    if (local := Path(spec.path).expanduser()).is_dir():
        return local
    return next((it for it in file.parents if it.parent.name == "snapshots"), file.parent)


def _named_files(spec: SourceSpec) -> list[Path]:
    path = Path(spec.path).expanduser()
    if path.exists():
        return [] if path.is_dir() else [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    return [it for it in matches if not it.is_dir() and not it.name.startswith("~$")]  # Excel's lock


def _splits(spec: SourceSpec, needed: tuple[str, ...]) -> dict[str, list[Path]]:
    path = Path(spec.path).expanduser()
    patterns = [spec.data_files] if isinstance(spec.data_files, str) else spec.data_files
    if path.is_dir():
        return (
            {"train": chosen_files(path, patterns, spec.path)} if patterns else folder_splits(path, spec.name)
        )
    if files := _named_files(spec):
        if patterns:
            raise InputError(f"{spec.path} names its files already.", "Leave out `data_files`.")
        if spec.name is not None and any(format_of(file) != "workbook" for file in files):
            raise InputError(
                f"{spec.path} is a file, so it has no subset {spec.name!r}.", "Leave out `name`."
            )
        if unknown := next((file for file in files if not format_of(file) or not file.is_file()), None):
            raise InputError(
                f"{unknown} is not a data file of a known format.",
                f"Save it as one of {', '.join(FORMATS)}; an .xls or .ods spreadsheet as .xlsx.",
            )
        return {"train": files}
    if format_of(path) or not _HUB_NAME.fullmatch(spec.path) or ("/" in spec.path and path.parent.is_dir()):
        raise InputError(f"No file or folder matches {spec.path}.", f"Check the path, from {Path.cwd()}.")
    if patterns:
        return {"train": chosen_files(fetch(spec.path, ["README.md", *patterns]), patterns, spec.path)}
    return folder_splits(download(spec.path, spec.name, needed), spec.name)


def _position(bound: str | None, total: int) -> int | None:
    # Not datasets' ReadInstruction: it reads [10:50%] as [10%:50%], and [-5%:] of a few rows as all of them.
    if bound is None:
        return None
    position = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
    return max(total + position, 0) if bound.startswith("-") else position
