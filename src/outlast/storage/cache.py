"""This machine's cache. An entry is named by a hash of what it was made from, and is made again if it is damaged."""

import fcntl
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from filelock import FileLock

from outlast.errors import InputError, OutlastError
from outlast.storage import envelope
from outlast.storage.local_store import LocalStore, sync

BLOCK_BYTES = 16 << 10
SMALL_BYTES = 1 << 20
"""A file under this size is hashed whenever it is opened. A larger one is known by its size and times."""
SETTLED_SECONDS = 2
"""A file written more recently can change again within one tick of the file system's clock."""
IN_USE = "outlast-in-use.lock"
"""Whoever uses the cache holds a shared lock on this file, and freeing it takes the lock alone."""
_SEAL = "hashes.json"
_held: dict[Path, int] = {}
"""The descriptor of this process's lock on each cache that it has used."""


class Repairs:
    """What this process found damaged in the cache, and made again."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered for a repair, which can take as long as a hang."""

    def add(self, problem: str) -> None:
        self.notes.append(f"The cache was damaged: {problem}. It was rebuilt.")

    def take(self) -> list[str]:
        notes, self.notes = self.notes, []
        return list(dict.fromkeys(notes))


repairs = Repairs()


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def root() -> Path:
    return Path(os.environ.get("OUTLAST_CACHE") or Path.home() / ".cache" / "outlast").absolute()


def cache_folder(kind: str) -> Path:
    """Whoever gets a folder may read it at any later time, so the cache is in use until this process ends."""
    cache = root()
    try:
        (cache / kind).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{cache}: {error.strerror}. Set OUTLAST_CACHE to a folder that you can write.") from error
    if cache not in _held or not (cache / IN_USE).exists():
        with suppress(OSError):  # A cache that cannot be written cannot be freed either.
            _held[cache] = _lock(cache)
    return cache / kind


@contextmanager
def in_use() -> Iterator[None]:
    """For a supervisor: what set-up has cached must last until the run's last worker has read it."""
    with ExitStack() as stack:
        with suppress(OSError):  # Set-up reports a cache that cannot be written.
            root().mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, _lock(root()))
        yield


def release() -> None:
    """Say that this process reads nothing more of what it has taken from the cache."""
    while _held:
        os.close(_held.popitem()[1])


def _lock(cache: Path) -> int:
    """It waits while the cache is being freed."""
    descriptor = os.open(cache / IN_USE, os.O_RDONLY | os.O_CREAT, 0o666)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def replace_file(file: Path, data: bytes) -> None:
    """For an entry that can change. A process that reads it meanwhile sees the old bytes or the new."""
    LocalStore(file.parent).write(file.name, data, durable=True)


class Content(NamedTuple):
    size: int
    hash: str


class CacheEntry:
    """A folder, sealed with its files' hashes. One process calls `fill` on an empty folder while the others wait."""

    def __init__(self, kind: str, made_from: Any, fill: Callable[[Path], object]) -> None:
        self.folder, self._fill = _entry_folder(kind, made_from), fill
        self._seal = self._read_seal()
        if self._problem(self._seal):
            self._settle()

    def content(self, name: str) -> Content:
        return Content(*self._seal["files"][name]["content"])

    def check(self) -> None:
        """Repair what has happened to an open entry, as far as sizes and times show it."""
        if problem := self._problem(self._seal):
            self.repair(problem)
        elif self._read_seal().get("id") != self._seal["id"]:
            self.repair(f"a file in {self.folder} was missing or changed")

    def repair(self, problem: str) -> None:
        with repairs.waiting():
            self._settle(problem)

    def _settle(self, found: str = "") -> None:
        """`found` is a fault in the entry as this process opened it, which another may have rebuilt since."""
        with _writing(self.folder), FileLock(self.folder.with_suffix(".lock")):
            encode, existed = self._read_seal(), self.folder.exists()
            problem = found if found and encode.get("id") == self._seal["id"] else self._problem(encode)
            if problem:
                # A repair can be killed. Without its seal, the next process takes it up before it reads a token.
                (self.folder / _SEAL).unlink(missing_ok=True)
                encode = self._build()
            self._seal = encode
        if found or (problem and existed):
            repairs.add(found or problem)

    def _build(self) -> dict[str, Any]:
        partial, old = self.folder.with_suffix(".partial"), self.folder.with_suffix(f".{uuid.uuid4().hex}.old")
        shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
        partial.mkdir()
        try:
            self._fill(partial)
            files = {}
            for path in sorted(path for path in partial.rglob("*") if path.is_file()):
                sync(path)
                files[path.relative_to(partial).as_posix()] = {"content": hash_file(path)[0], "stamp": stamp_of(path)}
            encode = {"id": uuid.uuid4().hex, "files": files}
            (partial / _SEAL).write_bytes(envelope.encode(encode))
            sync(partial / _SEAL)
            # On NFS a folder cannot be removed while its files are open, but it can be renamed.
            if self.folder.exists():
                self.folder.rename(old)
            partial.rename(self.folder)
        finally:
            for left in (partial, old):
                shutil.rmtree(left, ignore_errors=True)
        return encode

    def _read_seal(self) -> dict[str, Any]:
        return _unsealed(self.folder / _SEAL) or {}

    def _problem(self, encode: dict[str, Any]) -> str:
        if not encode:
            return f"{self.folder / _SEAL} was missing or changed"
        for name, sealed in encode["files"].items():
            path, content = self.folder / name, Content(*sealed["content"])
            try:
                stamp = stamp_of(path)
                if stamp[0] != content.size:
                    return f"{path} had {stamp[0]:,} of its {content.size:,} bytes"
                if content.size < SMALL_BYTES or stamp != sealed["stamp"]:
                    with repairs.waiting():
                        if file_content(path) != content:
                            return f"{path} had changed"
            except OSError as error:
                return f"{path} could not be read ({error.strerror})"
        return ""


def _entry_folder(kind: str, made_from: Any) -> Path:
    return cache_folder(kind) / f"{digest(made_from)}-sealed"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutlastError(f"{path.parent}: {error.strerror}. Free some space, or set OUTLAST_CACHE.") from None


def cached_folder(kind: str, made_from: Any, fill: Callable[[Path], object]) -> Path:
    return CacheEntry(kind, made_from, fill).folder


def remembered(kind: str, made_from: Any, compute: Callable[[], str]) -> str:
    folder = cached_folder(kind, made_from, lambda folder: (folder / "value").write_text(compute()))
    return (folder / "value").read_text()


def keep(kind: str, name: str, value: Any) -> None:
    """For JSON that its reader can do without."""
    replace_file(cache_folder(kind) / name, envelope.encode(value))


def kept(kind: str, name: str) -> Any:
    """None unless there is an intact copy."""
    return _unsealed(cache_folder(kind) / name)


def _unsealed(file: Path) -> Any:
    with suppress(OSError, InputError):
        return envelope.decode(file.read_bytes(), file)
    return None


def stamp_of(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def block_hashes(data: bytes) -> bytes:
    view = memoryview(data)
    return b"".join(xxhash.xxh3_64_digest(view[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES))


def block_hashes_file(content: Content) -> Path:
    """It needs no seal: where it and a block disagree, the hash of the whole file says which is wrong."""
    return cache_folder("blocks") / content.hash


def hash_file(path: Path) -> tuple[Content, bytes]:
    """Read all of a file, for its hash and those of its blocks. A large file's are kept in the cache."""
    whole, blocks, size = xxhash.xxh3_128(), [], 0
    with path.open("rb") as file:
        while data := file.read(64 * BLOCK_BYTES):
            whole.update(data)
            blocks.append(block_hashes(data))
            size += len(data)
    content, table = Content(size, whole.hexdigest()), b"".join(blocks)
    if size >= SMALL_BYTES:
        with _writing(hashes := block_hashes_file(content)):
            replace_file(hashes, table)
    return content, table


def file_content(path: Path) -> Content:
    """A large file is hashed once, and after that known by its size and times."""
    size, *times = stamp = stamp_of(path)
    if size < SMALL_BYTES or abs(time.time() - max(times) / 1e9) < SETTLED_SECONDS:
        return hash_file(path)[0]
    known = remembered("hashes", [str(path.resolve()), *stamp], lambda: json.dumps(hash_file(path)[0]))
    return Content(*json.loads(known))


def forget_content(path: Path) -> None:
    """For a file that has changed though its size and times have not."""
    shutil.rmtree(_entry_folder("hashes", [str(path.resolve()), *stamp_of(path)]), ignore_errors=True)
