"""Files that are stored with a size and a hash, and checked against both whenever they are read."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict, TypeVar

from xxhash import xxh3_128

from outlast.errors import DamagedError, StorageError
from outlast.storage.backend import explained
from outlast.storage.store import Store
from outlast.system.scratch import temporary_folder

T = TypeVar("T")
_CHUNK_BYTES = 32 << 20


class StoredFile(TypedDict):
    """The size and hash that a file had when it was stored."""

    size: int
    hash: str


def digest(data: bytes | memoryview) -> str:
    """Return the hash by which stored files are checked: XXH3-128, as 32 hex digits."""
    return xxh3_128(data).hexdigest()


def size_and_hash(file: Path) -> StoredFile:
    """Read a local file, and return its size and hash."""
    with file.open("rb") as content:
        return {"size": file.stat().st_size, "hash": hashlib.file_digest(content, xxh3_128).hexdigest()}


def put_bytes(store: Store, path: str, data: bytes | memoryview) -> StoredFile:
    """Write a file to the store, and return the size and hash to check it by later."""
    store.write(path, data)
    return {"size": len(data), "hash": digest(data)}


def put_folder(store: Store, path: str, folder: Path) -> dict[str, StoredFile]:
    """Store every file of a local folder under `path`, and return their sizes and hashes by relative name.

    The files may be stored as hard links, so they must not be changed afterwards.
    """
    files: dict[str, StoredFile] = {}
    for file in sorted(file for file in folder.rglob("*") if file.is_file()):
        name = file.relative_to(folder).as_posix()
        files[name] = size_and_hash(file)
        store.write(f"{path}/{name}", file)
    return files


def read_checked(store: Store, path: str, expected_hash: str, start: int = 0, size: int = -1) -> bytes:
    """Return a file's bytes, or a range of them. Raises DamagedError if they are missing or have another hash."""

    def read() -> bytes:
        data = store.read(path, start, size)
        if digest(data) != expected_hash:
            raise DamagedError("has the wrong hash")
        return data

    return _with_second_chance(store, path, read)


def check_size(store: Store, path: str, size: int) -> None:
    """Raise DamagedError if a stored file is missing or does not have `size` bytes."""

    def check() -> None:
        actual_size = store.size(path)
        if actual_size != size:
            raise DamagedError(f"has {actual_size} bytes, not {size}")

    _with_second_chance(store, path, check)


def check_file(store: Store, path: str, stored: StoredFile, copy_to: Path | None = None) -> None:
    """Read a stored file in chunks, and raise DamagedError if it is missing or has another size or hash.

    With `copy_to`, the bytes are also written to that local file as they are read.
    """

    def check() -> None:
        hasher = xxh3_128()
        with Path(copy_to or os.devnull).open("wb") as copy:
            for start in range(0, stored["size"], _CHUNK_BYTES):
                chunk = store.read(path, start, min(_CHUNK_BYTES, stored["size"] - start))
                hasher.update(chunk)
                copy.write(chunk)
        if hasher.hexdigest() != stored["hash"]:
            raise DamagedError("has the wrong hash")

    check_size(store, path, stored["size"])
    with _reporting_write_errors(copy_to):
        if copy_to:
            copy_to.parent.mkdir(parents=True, exist_ok=True)
            # Never write into an existing file: it may be a hard link to a run's export, which must keep its bytes.
            if copy_to.is_file():
                copy_to.unlink()
        _with_second_chance(store, path, check)


def get_folder(store: Store, path: str, files: Mapping[str, StoredFile], folder: Path) -> None:
    """Copy the listed files from under `path` in the store into a local folder, checking each file's size and hash."""
    for name, stored in files.items():
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise DamagedError(f"{store.location(path)} lists a file outside itself: {name}", store.location(path))
        check_file(store, f"{path}/{name}", stored, copy_to=folder / name)


@contextmanager
def scratch_folder(store: Store, path: str) -> Iterator[Path]:
    """Yield an empty local folder in which to prepare files for the store. It is removed at the end of the block.

    If the store is on a disk, the folder lies under `path` in the store, so that storing its files copies nothing.
    A cloud drive would upload such a folder, so there it lies outside the store.
    """
    store.check_mounted()
    if not store.is_local or store.uploads_late:
        with temporary_folder() as temporary:
            yield temporary
        return
    folder = Path(store.location(path)) / f"scratch-{uuid.uuid4().hex[:8]}"
    with _reporting_write_errors(folder):
        folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _reporting_write_errors(target: Path | None) -> Iterator[None]:
    """Turn an OSError in the block into a StorageError that names the local file or folder being written."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{target}: {explained(error)}.") from None


def _with_second_chance(store: Store, path: str, read: Callable[[], T]) -> T:
    """Return the result of `read`, calling it a second time if the file was missing or failed its check.

    One bad read may be the network's fault. Two mean damage, and raise a DamagedError that names the file.
    """
    for _ in range(2):
        try:
            return read()
        except FileNotFoundError:
            problem = "is missing"
            if not store.appears(path):
                break
        except DamagedError as error:
            problem = str(error)
    raise DamagedError(f"{store.location(path)} {problem}", store.location(path))
