"""A run's folder, on a disk or in a bucket, with retries that last through an outage."""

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
from typing import TYPE_CHECKING, Any, TypeVar

from outlast.errors import InputError, StorageError
from outlast.storage.backend import Backend, FileInfo, is_fault
from outlast.storage.local_store import LocalStore
from outlast.storage.records import Message, fields_of
from outlast.system.secrets import has_url_credentials

if TYPE_CHECKING:
    from outlast.storage.retries import Outage

T = TypeVar("T")
Item = TypeVar("Item")
M = TypeVar("M", bound=Message)
log = logging.getLogger("outlast")
READER_PATIENCE_SECONDS = 5.0
_DEFAULT_PATIENCE_SECONDS = 900
_PARALLEL_OPERATIONS = 32
UNMOUNTED = (
    "the drive's mount has gone. Mount it again (in Colab, with drive.mount and force_remount=True), "
    "and repeat the command."
)


class Store:
    """The files under one folder or URL. Paths are relative and use `/`. A file appears whole or not at all.

    An operation that fails is repeated for `patience_seconds`, and then raises StorageError. A missing file raises
    FileNotFoundError at once.
    """

    def __init__(self, url: str, backend: Backend, patience_seconds: float) -> None:
        self.url = url
        self.is_local = "://" not in url
        self.patience_seconds = patience_seconds
        self.errors = 0
        """The number of tries that have failed so far, including those that a retry made good."""
        self._backend = backend
        self._last_futile_wait = -math.inf
        self._has_lost_drive = False
        if patience_seconds > READER_PATIENCE_SECONDS:
            # Import now: the outage to be survived may take the disk with the installed packages too.
            _import_retries()

    @property
    def uploads_late(self) -> bool:
        """Whether the folder is on a cloud drive, so that any of the last minutes' writes is lost with this machine."""
        return isinstance(self._backend, LocalStore) and self._backend.is_on_cloud_drive

    @property
    def fences_other_machines(self) -> bool:
        """Whether `create` has one winner even among several machines. This is known only after a call of `create`."""
        return not (isinstance(self._backend, LocalStore) and self._backend.lacks_hard_links)

    def location(self, path: str) -> str:
        """Return the absolute path or URL of a file in the store."""
        return f"{self.url}/{path}"

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        """Return `size` bytes of a file from offset `start`; by default, the whole file."""
        return self._with_retries(path, lambda: self._backend.read(path, start, size))

    def read_json(self, path: str) -> Any:
        """Return a file's parsed JSON, or None if the file is missing or was cut short by a power failure."""
        try:
            return json.loads(self.read(path))
        except (FileNotFoundError, ValueError):
            return None

    def read_message(self, path: str, kind: type[M]) -> M | None:
        """Return a JSON file as a message of that class, or None if the file is missing, empty or cut short."""
        saved = self.read_json(path)
        return kind.load(saved) if saved else None

    def stale_seconds(self) -> float:
        """Return how long a file that another machine has written may still look absent here."""
        return self._backend.stale_seconds()

    def check_mounted(self) -> None:
        """Fail as any operation would if the folder's mount has gone. Call this before making a folder by its path."""
        self._with_retries("", lambda: None)

    def size(self, path: str) -> int:
        """Return a file's size in bytes."""
        return self._with_retries(path, lambda: self._backend.size(path))

    def files(self, folder: str = "") -> dict[str, FileInfo]:
        """Return all files under `folder`, by their paths in the store. A symbolic link is listed and not followed."""
        return self._with_retries(folder, lambda: self._backend.files(folder))

    def total_size(self, folder: str = "") -> int:
        """Return the bytes of all files under `folder`. The hard links of one file count once."""
        return sum(file.size for file in set(self.files(folder).values()))

    def exists(self, path: str) -> bool:
        """Return whether a file is visible now. For a file that ought to be there, ask `appears`."""
        try:
            self.size(path)
        except FileNotFoundError:
            return False
        return True

    def appears(self, path: str) -> bool:
        """Return whether a file that ought to be there exists. Ask this before reporting a file as missing.

        A network file system may hide another machine's new file for a minute, so there an answer of False takes that
        long. Elsewhere it takes no time. Of many missing files in a row, only the first is waited for.
        """
        began = time.monotonic()
        if self.exists(path):
            return True
        stale_seconds = self._backend.stale_seconds()
        if began - self._last_futile_wait < stale_seconds:
            return False
        if self.uploads_late:
            log.warning("Waiting up to a minute for the drive to show %s.", self.location(path))
        while time.monotonic() - began < stale_seconds:
            time.sleep(0.25)
            if self.exists(path):
                return True
        self._last_futile_wait = time.monotonic()
        return False

    def names(self, folder: str = "") -> list[str]:
        """Return the sorted names of the files and folders directly in `folder`. A missing folder has none."""
        return sorted(self._with_retries(folder, lambda: self._backend.names(folder)))

    def write(self, path: str, data: bytes | memoryview | Path, durable: bool = True) -> None:
        """Create or replace a file, with `data` or with the contents of a local file.

        A local file may be stored as a hard link, so it must not be changed afterwards. A write that is not `durable`
        is faster on a disk, and a power failure may lose it.
        """
        self._refuse_after_lost_drive()
        self._with_retries(path, lambda: self._backend.write(path, data, durable))

    def write_json(self, path: str, value: object, durable: bool = True) -> None:
        """Create or replace a file with `value` as JSON. The value may hold dataclasses."""
        self.write(path, to_json(value).encode(), durable)

    def create(self, path: str, data: bytes) -> bool:
        """Write a file unless it exists, and return whether this caller wrote it. Of several rivals, one wins.

        `data` must be unique to the caller. If the answer to a write is lost, the retry finds the file taken, and
        only the contents show that the write was our own.
        """

        def create_once() -> bool:
            with suppress(FileExistsError):
                self._backend.create(path, data)
                return True
            try:
                return self.read(path) == data
            except FileNotFoundError:
                # S3 also refuses while a rival's write is under way, and that write may then fail.
                raise OSError("the file can be neither created nor read") from None

        self._refuse_after_lost_drive()
        return self._with_retries(path, create_once)

    def delete(self, path: str) -> None:
        """Remove a file or a whole folder, if it is there."""
        assert path.strip("/"), "the run folder itself is never deleted"
        self._refuse_after_lost_drive()
        self._with_retries(path, lambda: self._backend.delete(path))

    def map_in_parallel(self, operation: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """Return the results of `operation` on the items, in order, running many at once in threads.

        This is for small storage operations, which spend nearly all their time waiting for an answer.
        """
        items = list(items)
        if len(items) < 4:
            return [operation(item) for item in items]
        with ThreadPoolExecutor(_PARALLEL_OPERATIONS) as pool:
            return list(pool.map(operation, items))

    def remove_partial_files(self, folder: str = "") -> None:
        """Remove the unfinished files that killed writers left under `folder`. A live writer just starts again."""
        self._backend.remove_partial_files(folder)

    def _refuse_after_lost_drive(self) -> None:
        """Change nothing on a cloud drive's next mount. It may lack the last writes, which a new command repairs."""
        if self._has_lost_drive:
            raise StorageError(f"{self.url}: {UNMOUNTED}")

    def _with_retries(self, path: str, operation: Callable[[], T]) -> T:
        """Return the result of an operation on `path`, repeating the operation for as long as storage fails."""

        def counting_errors() -> T:
            try:
                if isinstance(self._backend, LocalStore):
                    self._backend.check_mounted()
                return operation()
            except OSError as error:
                if is_fault(error):
                    self.errors += 1
                if error.errno == errno.ENOTCONN and self.uploads_late:
                    self._has_lost_drive = True
                    raise StorageError(f"{self.url}: {UNMOUNTED}") from None
                raise

        try:
            return counting_errors()
        except OSError as error:
            if not is_fault(error):
                raise
            first_error = error
        outage = _import_retries()(self.location(path), self.patience_seconds)
        return outage.retry(counting_errors, first_error)


def _import_retries() -> type["Outage"]:
    """Import the retry policy. This is put off because tenacity imports asyncio, which would slow `outlast status`."""
    from outlast.storage.retries import Outage

    return Outage


def open_store(location: str | os.PathLike[str], patience_seconds: float | None = None) -> Store:
    """Return the store for a local folder or for an s3://, az:// or gs:// URL. Nothing is read or created yet.

    The patience defaults to OUTLAST_STORAGE_PATIENCE, or else to 15 minutes.
    """
    url = os.fspath(location).removeprefix("file://")
    if patience_seconds is None:
        patience_seconds = float(os.environ.get("OUTLAST_STORAGE_PATIENCE", _DEFAULT_PATIENCE_SECONDS))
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

    url = url.rstrip("/")
    return Store(url, ObjectStore(url), patience_seconds)


def open_to_read(location: str | os.PathLike[str]) -> Store:
    """Return a store that gives up after a few seconds, for a person who would rather hear of an outage than wait."""
    return open_store(location, READER_PATIENCE_SECONDS)


def to_json(value: object) -> str:
    """Serialize a value, which may hold dataclasses, as compact and strict JSON: NaN and the infinities become null."""
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"), default=fields_of)
    except ValueError:
        with_nans = json.dumps(value, default=fields_of)
        return to_json(json.loads(with_nans, parse_constant=lambda _: None))
