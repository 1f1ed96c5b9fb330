"""Inputs that are URLs: data sets, adapters and checkpoints, downloaded into a cache and then read as local ones."""

import functools
import hashlib
import json
import logging
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from filelock import FileLock
from huggingface_hub import constants

from qlora_dist.config.flags import is_url
from qlora_dist.errors import InputError
from qlora_dist.remote.lease import LEASES_FOLDER
from qlora_dist.remote.snapshots import Catalog, Snapshot, download_snapshot
from qlora_dist.remote.store import ObjectInfo, Store, StoreError, refusing_denied_access
from qlora_dist.runtime.files import remove

logger = logging.getLogger(__name__)

_GLOB = re.compile(r"[*?[]")
# Of the fields that the stores give of an object, those that change with its content.
_VERSION_FIELD = re.compile("etag|md5|hash|modified|mtime|created|updated|generation|blob_id", re.IGNORECASE)
_PART_OF_A_RUN = re.compile(r"best|checkpoint-\d+")
_ADAPTER_FILE = re.compile(r"adapter_model\.\w+|.*\.(json|jinja|model|txt|yaml)")
_RUN_RECORD_FILE = "qlora_dist.json"


def download_root() -> Path:
    return Path(constants.HF_HOME, "qlora-dist", "downloads")


def fetch_dataset(url: str, is_wanted: Callable[[str], bool]) -> Path:
    """Downloads a file, the matches of a glob, or a folder's wanted files. Returns what stands for the URL here."""
    protocol, _, path = url.rstrip("/").partition("://")
    parts = path.split("/")
    first_glob = next((at for at, part in enumerate(parts) if _GLOB.search(part)), len(parts) - 1)
    with refusing_denied_access():
        store, pattern = Store(url), ""
        if first_glob > 0:
            store = Store(f"{protocol}://{'/'.join(parts[:first_glob])}/")
            pattern = "/".join(parts[first_glob:])
        if pattern and (info := store.info(pattern)):
            objects = {pattern: info}
        elif _GLOB.search(pattern):
            objects = store.find(pattern)
        else:
            prefix = f"{pattern}/" if pattern else ""
            objects = _without_runs(store.find(f"{prefix}**"), prefix)
            objects = {key: info for key, info in objects.items() if is_wanted(key.removeprefix(prefix))}
        if not objects:
            raise InputError(f"No file or folder matches {url}.", "Check the URL, and the store's endpoint.")
        return _download_objects(store, objects) / pattern


def _without_runs(objects: Mapping[str, ObjectInfo], prefix: str) -> dict[str, ObjectInfo]:
    """Leaves out any run's URL that lies inside the data's: it is large, and changes as it is read."""
    paths = list(map(PurePosixPath, objects))
    runs = {it.parent for it in paths if it.name == _RUN_RECORD_FILE}
    runs |= {it.parent.parent for it in paths if it.parent.name == LEASES_FOLDER and it.stem[:6].isdigit()}
    runs.discard(PurePosixPath(prefix))
    return {key: info for key, info in objects.items() if runs.isdisjoint(PurePosixPath(key).parents)}


def locate_adapter(given: str) -> Path:
    """Returns the folder that --adapter or --init_adapter names, downloaded first if it is a URL."""
    if not is_url(given):
        return Path(given).expanduser()
    folder = _fetch_run_folder(given, is_for_resume=False)
    if folder and any(folder.glob("adapter_*")):
        return folder
    if folder and (folder / "config.json").exists():
        raise InputError(
            f"{given} is a whole model, not an adapter.", "Download it, and give that folder as --base_model."
        )
    raise InputError(
        f"{given} holds no adapter.",
        "Give a finished run's --remote_dir, that with /best or /checkpoint-STEP added, or a folder that peft saved.",
    )


def locate_adapter_if_any(given: str | None) -> Path | None:
    """As `locate_adapter`, for an initial adapter, which a run that has saved its own can do without."""
    if not (given and is_url(given)):
        return Path(given).expanduser() if given else None
    try:
        return _fetch_run_folder(given, is_for_resume=False)
    except InputError:
        return None


def locate_checkpoint(given: str) -> Path:
    """Returns the folder that --resume names. From a run's URL it comes with what lay beside it."""
    if not is_url(given):
        return Path(given).expanduser()
    if folder := _fetch_run_folder(given, is_for_resume=True):
        return folder
    raise InputError(
        f"{given} holds no checkpoint.", "Give a run's --remote_dir with /checkpoint-STEP added."
    )


def _fetch_run_folder(url: str, *, is_for_resume: bool) -> Path | None:
    root, _, part = url.rstrip("/").rpartition("/")
    if not _PART_OF_A_RUN.fullmatch(part):
        root, part = url, ""
    with refusing_denied_access():
        store = Store(root)
        if (catalog := Catalog.read(store)).whole:
            return _fetch_from_snapshots(store, catalog, part, is_for_resume=is_for_resume)
        store = Store(url)
        objects = store.find("*") | store.find("additional_chat_templates/*")
        objects = {key: it for key, it in objects.items() if is_for_resume or _ADAPTER_FILE.fullmatch(key)}
        return _download_objects(store, objects) if objects else None


def _fetch_from_snapshots(store: Store, catalog: Catalog, part: str, *, is_for_resume: bool) -> Path:
    """Downloads the finished model, or the folder `part`, from a snapshot, where no other job can have written."""
    snapshots = catalog.current
    if part.startswith("checkpoint-"):
        # A run that was set back to this checkpoint needs it again, if it is killed before it saves its own.
        snapshots = Catalog([it for it in catalog.whole if it.has_progress], [], []).current
        snapshot = next((it for it in snapshots if it.checkpoint == part), None)
    else:
        snapshot = snapshots[0] if snapshots[0].result_digest else None
    names = _names_under(snapshot, part) if snapshot else []
    if not (snapshot and names):
        held = " or ".join(dict.fromkeys(store.url_of(it.checkpoint) for it in snapshots if it.checkpoint))
        lack = f"has no {part}" if part.startswith("checkpoint-") or snapshot else "has not finished"
        raise InputError(
            f"The run in {store.url} {lack}.", f"Give {held}." if held else "Wait for a checkpoint."
        )
    names = (
        list(snapshot.files)
        if is_for_resume
        else [it for it in names if _ADAPTER_FILE.fullmatch(it.split("/")[-1])]
    )

    def download(target: Path) -> None:
        if damage := download_snapshot(store, snapshot, names, target):
            raise InputError(
                f"{store.url_of(part)} is damaged: {damage}.",
                "Give another checkpoint; or train again on a disk that has the run, which only uploads it.",
            )

    return _download_once(store.url, {name: snapshot.files[name].sha256 for name in names}, download) / part


def _names_under(snapshot: Snapshot, part: str) -> list[str]:
    if part:
        return [name for name in snapshot.files if name.startswith(f"{part}/")]
    return [name for name in snapshot.files if "/" not in name.removeprefix("additional_chat_templates/")]


def _download_objects(store: Store, objects: Mapping[str, ObjectInfo]) -> Path:
    def download(target: Path) -> None:
        for key, info in objects.items():
            if not store.download(key, target / key) or info["size"] not in (
                None,
                (target / key).stat().st_size,
            ):
                raise StoreError(f"{store.url_of(key)} changed while it was being downloaded.")

    return _download_once(store.url, {key: _version_of(info) for key, info in objects.items()}, download)


def _version_of(info: ObjectInfo) -> str:
    fields = {name: str(it) for name, it in info.items() if it and _VERSION_FIELD.search(name)}
    return json.dumps([info["size"], fields], sort_keys=True) if fields else _unknown_version()


@functools.cache
def _unknown_version() -> str:
    """Where a store can't tell whether an object has changed, each process downloads it anew."""
    return secrets.token_hex(8)


def _download_once(url: str, versions: Mapping[str, str], download: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for these versions of these files. It appears whole, and never changes."""
    name = hashlib.sha256(json.dumps([url, sorted(versions.items())]).encode()).hexdigest()[:16]
    folder = download_root() / name
    staging = folder.with_name(f".{name}.partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{name}.lock")):
        if not folder.exists():
            logger.info(f"Downloading {len(versions):,} file(s) from {url} to {folder}")
            remove(staging)
            download(staging)
            staging.rename(folder)
    return folder
