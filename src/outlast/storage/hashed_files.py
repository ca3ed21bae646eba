"""Files that are stored with a size and a hash, and checked whenever they are read."""

import hashlib
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict, TypeVar

from xxhash import xxh3_128

from outlast.errors import DamagedError, StorageError
from outlast.storage.store import Store, explained
from outlast.system.scratch import temporary_folder

T = TypeVar("T")
_CHUNK_BYTES = 32 << 20
_SCRATCH = "scratch-"


class Stored(TypedDict):
    size: int
    hash: str


def digest(data: bytes | memoryview) -> str:
    return xxh3_128(data).hexdigest()


def size_and_hash(file: Path) -> Stored:
    with file.open("rb") as content:
        return {"size": file.stat().st_size, "hash": hashlib.file_digest(content, xxh3_128).hexdigest()}


def put_bytes(store: Store, path: str, data: bytes | memoryview) -> Stored:
    store.write(path, data)
    return {"size": len(data), "hash": digest(data)}


def put_folder(store: Store, path: str, folder: Path) -> dict[str, Stored]:
    """Store every file under `folder`, which must not change afterwards."""
    files: dict[str, Stored] = {}
    for file in sorted(file for file in folder.rglob("*") if file.is_file()):
        name = file.relative_to(folder).as_posix()
        files[name] = size_and_hash(file)
        store.write(f"{path}/{name}", file)
    return files


def read_checked(store: Store, path: str, expected_hash: str, start: int = 0, size: int = -1) -> bytes:
    def read() -> bytes:
        data = store.read(path, start, size)
        if digest(data) != expected_hash:
            raise DamagedError("has the wrong hash")
        return data

    return _twice(store, path, read)


def check_size(store: Store, path: str, size: int) -> None:
    def check() -> None:
        if (found := store.size(path)) != size:
            raise DamagedError(f"has {found} bytes, not {size}")

    _twice(store, path, check)


def check_file(store: Store, path: str, stored: Stored, copy_to: Path | None = None) -> None:
    def check() -> None:
        hasher = xxh3_128()
        with Path(copy_to or "/dev/null").open("wb") as copy:
            for start in range(0, stored["size"], _CHUNK_BYTES):
                chunk = store.read(path, start, min(_CHUNK_BYTES, stored["size"] - start))
                hasher.update(chunk)
                copy.write(chunk)
        if hasher.hexdigest() != stored["hash"]:
            raise DamagedError("has the wrong hash")

    check_size(store, path, stored["size"])
    with _writing(copy_to):
        if copy_to:
            copy_to.parent.mkdir(parents=True, exist_ok=True)
            if copy_to.is_file():  # It may be a link to a run's export, which must keep its bytes.
                copy_to.unlink()
        _twice(store, path, check)


def get_folder(store: Store, path: str, files: Mapping[str, Stored], folder: Path) -> None:
    for name, stored in files.items():
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise DamagedError(f"{store.location(path)} lists a file outside itself: {name}", store.location(path))
        check_file(store, f"{path}/{name}", stored, copy_to=folder / name)


@contextmanager
def scratch_folder(store: Store, path: str) -> Iterator[Path]:
    """An empty local folder; beside `path` where it can be, so that storing its files copies nothing."""
    if not store.is_local:
        with temporary_folder() as temporary:
            yield temporary
        return
    folder = Path(store.location(path)) / f"{_SCRATCH}{uuid.uuid4().hex[:8]}"
    with _writing(folder):
        folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _writing(target: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"{target}: {explained(error)}.") from None


def _twice(store: Store, path: str, read: Callable[[], T]) -> T:
    """One bad read may be the network's fault; two are damage."""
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
