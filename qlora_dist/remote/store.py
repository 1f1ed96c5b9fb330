"""The objects under one URL, through fsspec. It offers only what every store does well: no rename, no append."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from qlora_dist.config.flags import local_path_of
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.runtime.logs import exception_chain, summarize_error

_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
}
# The clouds' libraries share no class of errors, but their names say when the credentials or the URL are at fault.
_PERMANENT_ERROR = re.compile(
    "Permission|NotFound|NotADirectory|NotImplemented|Credential|Auth|ParamValidation"
)
_DENIED_STATUSES = (401, 403)
_ACCESS_FIX = (
    "Check the URL, that its bucket exists, and the credentials and endpoint in the environment: AWS_* for S3,"
    " GOOGLE_APPLICATION_CREDENTIALS for GCS, AZURE_STORAGE_* for Azure."
)
# For a request that carries little. The libraries' own retries would take up to seven minutes.
REQUEST_SECONDS = 30.0
_SMALL_BYTES = 2**20
_CHUNK_BYTES = 2**25

ObjectInfo = dict[str, Any]
"""What fsspec knows of an object: its `size`, and whatever else the store tells."""


class StoreError(ExplainedError):
    """A request to a store failed."""

    def __init__(self, cause: str, *, is_permanent: bool = False) -> None:
        super().__init__(
            cause, "Check the network, the store and its free space, then run the same command again."
        )
        self.is_permanent = is_permanent
        """Whether the store has answered that the URL or the credentials are wrong."""


@contextlib.contextmanager
def refusing_denied_access() -> Iterator[None]:
    """Makes a wrong URL or credential bad input, which no launcher retries. An outage stays a crash."""
    try:
        yield
    except StoreError as error:
        if error.is_permanent:
            raise InputError(error.cause, _ACCESS_FIX) from None
        raise


def is_safe_key(key: str) -> bool:
    """Whether a name that a store has given stays inside the folder that it is joined to."""
    return bool(key) and not key.startswith("/") and ".." not in PurePosixPath(key).parts


def require_store_package(url: str) -> None:
    """Refuses a URL whose protocol nothing here speaks. It asks no server."""
    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InputError(
            f"{protocol}:// names no known kind of store.",
            "Give s3://, gs://, az://, file:// or another of fsspec's.",
        ) from None
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        raise InputError(
            f"The package that speaks {protocol}:// isn't installed.",
            f'In the folder of qlora-dist, run pip install ".[{extra}]".' if extra else f"{error}.",
        ) from None


class Store:
    """The objects under a URL, by their keys relative to it. One thread uses it at a time."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        require_store_package(url)
        with refusing_denied_access(), self._requesting("open", "", permanent=(ValueError, TypeError)):
            # Other jobs write here too, so no listing may come from a cache.
            self._fs, root = fsspec.core.url_to_fs(
                local_path_of(url) or url, skip_instance_cache=True, use_listings_cache=False
            )
        self._root: str = root.rstrip("/")

    def url_of(self, key: str) -> str:
        return f"{self.url}/{key}" if key else self.url

    def make_root(self) -> None:
        """Where there are folders, makes the URL's own. Its parent must exist, as a bucket must."""
        if not self._has_folders:
            return
        with self._requesting("write", ""):
            if has_parent := self._fs.isdir(self._root.rpartition("/")[0] or "/"):
                self._fs.makedirs(self._root, exist_ok=True)
        if not has_parent:
            raise InputError(
                f"{self.url.rpartition('/')[0]} doesn't exist.",
                "Check its spelling and that its storage is mounted. If both are right, create that folder.",
            )

    def read(self, key: str) -> bytes | None:
        with self._requesting("read", key), contextlib.suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(key), **self._deadline))
        return None

    def digest(self, key: str, on_progress: Callable[[], None]) -> str:
        """The object's SHA-256. Stores keep none that can be relied on, so it is read."""
        digest = hashlib.sha256()
        with self._requesting("read", key), self._fs.open(self._path(key), "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                on_progress()
        return digest.hexdigest()

    def write(self, key: str, content: bytes) -> None:
        with self._requesting("write", key):
            deadline = self._deadline if len(content) < _SMALL_BYTES else {}
            self._fs.pipe_file(self._path_to_write(key), content, **deadline)

    def download(self, key: str, target: Path) -> bool:
        """Returns whether the object exists."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._requesting("read", key), contextlib.suppress(FileNotFoundError):
            self._fs.get_file(self._path(key), str(target))
            return True
        return False

    def upload(self, source: Path, key: str, on_progress: Callable[[], None]) -> None:
        callback = fsspec.Callback(hooks={"progress": lambda *_: on_progress()})
        with self._requesting("write", key):
            self._fs.put_file(str(source), self._path_to_write(key), callback=callback)

    def copy(self, source: str, key: str) -> None:
        """Copies inside the store or, if it can't, through this machine."""
        with self._requesting("write", key):
            try:
                self._fs.cp_file(self._path(source), self._path_to_write(key))
            except NotImplementedError:
                self._fs.pipe_file(self._path(key), self._fs.cat_file(self._path(source)))

    def delete(self, key: str) -> None:
        with self._requesting("delete", key), contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(key), **self._deadline)
        for parent in PurePosixPath(key).parents[:-1] if self._has_folders else ():
            with contextlib.suppress(OSError):  # It isn't empty.
                self._fs.rmdir(self._path(str(parent)))

    def info(self, key: str) -> ObjectInfo | None:
        """None if there is no such object. A folder is none."""
        with self._requesting("read", key), contextlib.suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            info = self._fs.info(self._path(key), **self._deadline)
            return info if info["type"] == "file" else None
        return None

    def size(self, key: str) -> int | None:
        return int(info["size"]) if (info := self.info(key)) else None

    def names_in(self, folder: str) -> list[str]:
        """The names of the objects and folders directly in `folder`."""
        with self._requesting("list", folder), contextlib.suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            listed = self._fs.ls(self._path(folder), detail=False, **self._deadline)
            paths = {path.rstrip("/") for path in listed}
            return sorted(path.rpartition("/")[2] for path in paths - {self._path(folder)})
        return []

    def find(self, pattern: str) -> dict[str, ObjectInfo]:
        """The objects whose keys match a glob."""
        with self._requesting("list", pattern):
            found = self._fs.glob(self._path(pattern), detail=True)
        keys = {path.removeprefix(f"{self._root}/"): it for path, it in found.items() if it["type"] == "file"}
        return {key: info for key, info in keys.items() if is_safe_key(key) and not key.endswith("/")}

    @property
    def _has_folders(self) -> bool:
        """The clouds' stores have none, and would take a request for one as a request for a new bucket."""
        return not self._fs.async_impl

    @property
    def _deadline(self) -> dict[str, float]:
        """fsspec takes one for any call of an asynchronous store."""
        return {"timeout": REQUEST_SECONDS} if self._fs.async_impl else {}

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def _path_to_write(self, key: str) -> str:
        if self._has_folders:
            self._fs.makedirs(self._path(key).rpartition("/")[0], exist_ok=True)
        return self._path(key)

    @contextlib.contextmanager
    def _requesting(self, verb: str, key: str, permanent: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's library raises its own kinds.
            is_silent = isinstance(error, TimeoutError)
            why = "the store doesn't answer" if is_silent else summarize_error(error)[:300].rstrip(".")
            is_permanent = isinstance(error, permanent) or (not is_silent and _is_denial(error))
            raise StoreError(f"Can't {verb} {self.url_of(key)}: {why}.", is_permanent=is_permanent) from None


def _is_denial(error: Exception) -> bool:
    return any(
        _PERMANENT_ERROR.search(type(it).__name__)
        or any(getattr(it, name, None) in _DENIED_STATUSES for name in ("status_code", "status", "code"))
        or str(it).startswith("Forbidden")  # gcsfs's 403
        for it in exception_chain(error)
    )
