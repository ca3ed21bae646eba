"""A run's folder, wherever it is, with retries that last through an outage."""

import errno
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from outlast.errors import InputError, RefusedError, StorageError
from outlast.storage.local_store import FileInfo, LocalStore
from outlast.storage.records import Message, fields_of
from outlast.system.secrets import has_url_credentials

T = TypeVar("T")
M = TypeVar("M", bound=Message)
log = logging.getLogger("outlast")
_HOPELESS = (errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR)
READER_PATIENCE_SECONDS = 5.0
_AT_ONCE = 32


class Backend(Protocol):
    """One try of each operation. A missing file is FileNotFoundError, and a taken one FileExistsError."""

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes: ...
    def size(self, path: str) -> int: ...
    def files(self, folder: str) -> dict[str, FileInfo]: ...
    def names(self, folder: str) -> list[str]: ...
    def write(self, path: str, data: bytes | memoryview | Path, durable: bool) -> None: ...
    def create(self, path: str, data: bytes) -> None: ...
    def delete(self, path: str) -> None: ...
    def remove_partial_files(self, folder: str) -> None: ...
    def stale_seconds(self) -> float:
        """For how long a file that another machine has written may still look absent."""


class Store:
    """Paths are relative and use `/`. A file appears whole or not at all."""

    def __init__(self, url: str, backend: Backend, patience_seconds: float) -> None:
        self.url = url
        self.is_local = "://" not in url
        self.patience_seconds = patience_seconds
        self.errors = 0
        self._backend = backend
        self._waited_in_vain = -math.inf

    def location(self, path: str) -> str:
        return f"{self.url}/{path}"

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        return self._retry(path, lambda: self._backend.read(path, start, size))

    def read_json(self, path: str) -> Any:
        """None if the file is missing, or was cut short by a power failure."""
        try:
            return json.loads(self.read(path))
        except (FileNotFoundError, ValueError):
            return None

    def read_message(self, path: str, kind: type[M]) -> M | None:
        return kind.load(saved) if (saved := self.read_json(path)) else None

    def stale_seconds(self) -> float:
        return self._backend.stale_seconds()

    def size(self, path: str) -> int:
        return self._retry(path, lambda: self._backend.size(path))

    def files(self, folder: str = "") -> dict[str, FileInfo]:
        """All files under `folder`, by their paths in the store. A symbolic link is a file, and is not followed."""
        return self._retry(folder, lambda: self._backend.files(folder))

    def total_size(self, folder: str = "") -> int:
        """The bytes of all files under `folder`. Hard links count once."""
        return sum(file.size for file in set(self.files(folder).values()))

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            return self.size(path) >= 0
        return False

    def appears(self, path: str) -> bool:
        """Whether an expected file is there. A no takes a minute on a network file system, and no time elsewhere.

        Ask before calling a file missing. Of many missing files, only the first is waited for.
        """
        began, seconds = time.monotonic(), None
        while not self.exists(path):
            seconds = self._backend.stale_seconds() if seconds is None else seconds
            if began - self._waited_in_vain < seconds:
                return False
            if time.monotonic() - began >= seconds:
                self._waited_in_vain = time.monotonic()
                return False
            time.sleep(0.25)
        return True

    def names(self, folder: str = "") -> list[str]:
        """The files and folders directly in `folder`, sorted; none if it is missing."""
        return sorted(self._retry(folder, lambda: self._backend.names(folder)))

    def write(self, path: str, data: bytes | memoryview | Path, durable: bool = True) -> None:
        """Replace the file. A `Path` may become a hard link, so it must not be changed afterwards."""
        self._retry(path, lambda: self._backend.write(path, data, durable))

    def write_json(self, path: str, value: Any, durable: bool = True) -> None:
        self.write(path, to_json(value).encode(), durable)

    def create(self, path: str, data: bytes) -> bool:
        """Write the file unless it exists. `data` must be unique to the caller: a retry can lose to its own write."""

        def create() -> bool:
            with suppress(FileExistsError):
                self._backend.create(path, data)
                return True
            try:
                return self.read(path) == data
            except FileNotFoundError:  # S3 also refuses while a rival's write is under way, which may then fail
                raise OSError("the file can be neither created nor read") from None

        return self._retry(path, create)

    def delete(self, path: str) -> None:
        """Remove a file or a whole folder, if it is there."""
        assert path.strip("/"), "the run folder itself is never deleted"
        self._retry(path, lambda: self._backend.delete(path))

    def each(self, operation: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """For many small operations, which would spend their time waiting one after another."""
        if len(items := list(items)) < 4:
            return list(map(operation, items))
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(operation, items))

    def remove_partial_files(self, folder: str = "") -> None:
        """Remove what killed writes have left under `folder`. A live write that loses its file starts again."""
        self._backend.remove_partial_files(folder)

    def _retry(self, path: str, operation: Callable[[], T]) -> T:
        began, pause, warned = None, 0.05, False
        while True:
            try:
                return operation()
            except (FileNotFoundError, FileExistsError):
                raise
            except OSError as error:
                self.errors += 1
                began = began or time.monotonic()
                problem = f"{self.location(path)}: {explained(error)}"
                # Credentials and mounts come back too, but they are more often simply wrong.
                patience = min(self.patience_seconds, 3 if isinstance(error, PermissionError) else math.inf)
                if error.errno in _HOPELESS or time.monotonic() - began >= patience:
                    refused = error.errno in _HOPELESS or isinstance(error, PermissionError)
                    raise (RefusedError if refused else StorageError)(f"{problem}.") from None
                if pause >= 1 and not warned:
                    log.warning("%s. Trying again for up to %.0f s.", problem, patience)
                    warned = True
            time.sleep(pause)
            pause = min(pause * 2, 2)


def open_store(location: str | os.PathLike[str], patience_seconds: float | None = None) -> Store:
    url = os.fspath(location).removeprefix("file://")
    if patience_seconds is None:
        patience_seconds = float(os.environ.get("OUTLAST_STORAGE_PATIENCE", 900))
    if "://" not in url:
        root = Path(url).expanduser().resolve()
        return Store(str(root), LocalStore(root), patience_seconds)
    if has_url_credentials(url) or "?" in url:
        raise InputError(
            "A storage URL must not hold credentials or a query, because it is recorded and shown. "
            "Put them in the environment (AWS_ACCESS_KEY_ID, AZURE_STORAGE_SAS_KEY, ...)."
        )
    if url.lower().startswith(("memory:", "file:")):
        raise InputError(f"{url} cannot hold a run. Use a folder, or an s3://, az:// or gs:// URL.")
    from outlast.storage.object_store import ObjectStore

    return Store(url.rstrip("/"), ObjectStore(url.rstrip("/")), patience_seconds)


def open_to_read(location: str | os.PathLike[str]) -> Store:
    """For somebody who waits for an answer, and would rather hear of an outage than sit through it."""
    return open_store(location, READER_PATIENCE_SECONDS)


def explained(error: OSError) -> str:
    reason = error.strerror or str(error)
    return f"the disk is full ({reason})" if error.errno in (errno.ENOSPC, errno.EDQUOT) else reason


def to_json(value: Any) -> str:
    """Strict JSON: NaN and the infinities become null."""
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"), default=fields_of)
    except ValueError:
        return to_json(json.loads(json.dumps(value, default=fields_of), parse_constant=lambda _: None))
