"""This machine's cache of things that can be made again, such as tokenized rows and compiled kernels.

An entry is a folder named by a hash of what it was made from. It has a manifest of its files' hashes, and is rebuilt
if it is found damaged.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import xxhash
from filelock import FileLock

from outlast.errors import InputError, OutlastError
from outlast.storage import envelope
from outlast.storage.local_store import LocalStore
from outlast.system.files import lock_shared, sync_path

BLOCK_BYTES = 16 << 10
"""A large file also has a hash for each block of this size, so that a reader can check only the parts it reads."""
SMALL_BYTES = 1 << 20
"""A file under this size is hashed whenever it is opened. A larger file is recognised by its size and times."""
SETTLED_SECONDS = 2
"""A file written more recently than this could change again without its times changing, so they are not trusted."""
IN_USE = "outlast-in-use.lock"
"""Whoever uses the cache holds a shared lock on this file. Freeing the cache takes the exclusive lock."""
_MANIFEST = "hashes.json"
_locks: dict[Path, int] = {}
"""The descriptor of this process's shared lock on each cache that it has used."""


class Repairs:
    """Collects warnings about the cache entries that this process found damaged and rebuilt."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered around each repair. A rank replaces it, so that a long repair is not taken for a hang."""

    def add(self, problem: str) -> None:
        """Note a repair. `problem` says what was wrong, as in `<file> had changed`."""
        self.notes.append(f"The cache was damaged: {problem}. It was rebuilt.")

    def take(self) -> list[str]:
        """Return the distinct warnings noted since the last call, and forget them."""
        notes = self.notes
        self.notes = []
        return list(dict.fromkeys(notes))


repairs = Repairs()


def hash_values(*values: object) -> str:
    """Return a hash of JSON values, for naming what is made from them. The order of a dict's keys does not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def root() -> Path:
    """Return the cache's folder: OUTLAST_CACHE, or else ~/.cache/outlast."""
    return Path(os.environ.get("OUTLAST_CACHE") or Path.home() / ".cache" / "outlast").absolute()


def cache_folder(kind: str) -> Path:
    """Return the cache's folder for one kind of entry, creating it if need be.

    The caller may read the folder at any later time, so this also marks the cache as in use until the process ends.
    """
    cache = root()
    try:
        (cache / kind).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{cache}: {error.strerror}. Set OUTLAST_CACHE to a folder that you can write.") from error
    if cache not in _locks or not (cache / IN_USE).exists():
        with suppress(OSError):  # A cache that cannot be written cannot be freed either.
            _locks[cache] = _lock_as_in_use(cache)
    return cache / kind


@contextmanager
def in_use() -> Iterator[None]:
    """Keep the cache from being freed during the block.

    A supervisor holds this, because what set-up has cached must last until the run's last worker has read it.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # Set-up reports a cache that cannot be written.
            root().mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, _lock_as_in_use(root()))
        yield


def release() -> None:
    """Drop the locks that `cache_folder` took. The process must read nothing more of what it got from the cache."""
    while _locks:
        _, descriptor = _locks.popitem()
        os.close(descriptor)


def _lock_as_in_use(cache: Path) -> int:
    """Take the cache's shared lock, waiting while the cache is being freed, and return the lock's descriptor."""
    descriptor = os.open(cache / IN_USE, os.O_RDONLY | os.O_CREAT, 0o666)
    lock_shared(descriptor)
    return descriptor


def replace_file(file: Path, data: bytes) -> None:
    """Write a file atomically: a process that reads it meanwhile sees all of the old bytes, or all of the new."""
    LocalStore(file.parent).write(file.name, data, durable=True)


class Content(NamedTuple):
    """The size and hash that identify a file's bytes."""

    size: int
    hash: str


class _FileRecord(TypedDict):
    """What an entry's manifest says of one file."""

    content: Any
    """The fields of a `Content`, as a list."""
    stamp: list[int]


class _Manifest(TypedDict):
    id: str
    """Different for each build of the entry, so that a process can tell when another has rebuilt it."""
    files: dict[str, _FileRecord]


class CacheEntry:
    """A checked folder in the cache, named by its `kind` and by the JSON value that it is `made_from`.

    If the folder is missing or damaged, one process calls `fill` on an empty folder to build it, and the others wait.
    """

    def __init__(self, kind: str, made_from: object, fill: Callable[[Path], object]) -> None:
        self.folder = _entry_folder(kind, made_from)
        self._fill = fill
        manifest = self._read_manifest()
        if manifest and not self._find_problem(manifest):
            self._manifest = manifest
        else:
            self._rebuild_if_needed()

    def content(self, name: str) -> Content:
        """Return the size and hash that one of the entry's files had when the entry was built."""
        return Content(*self._manifest["files"][name]["content"])

    def check(self) -> None:
        """Repair the entry if it has been damaged or rebuilt since it was opened, as far as sizes and times show."""
        if problem := self._find_problem(self._manifest):
            self.repair(problem)
        elif not self._is_our_build(self._read_manifest()):
            self.repair(f"a file in {self.folder} was missing or changed")

    def repair(self, problem: str) -> None:
        """Rebuild the entry because the caller has found `problem` in it, unless another process has just done so."""
        with repairs.waiting():
            self._rebuild_if_needed(problem)

    def _rebuild_if_needed(self, reported_problem: str = "") -> None:
        """Under the entry's lock, build the entry unless it is now intact, and adopt its manifest.

        `reported_problem` is damage that the caller saw in the build that it had open. If another process has replaced
        that build meanwhile, the new build is checked afresh.
        """
        with _reporting_write_errors(self.folder), FileLock(self.folder.with_suffix(".lock")):
            manifest = self._read_manifest()
            existed = self.folder.exists()
            if reported_problem and self._is_our_build(manifest):
                problem = reported_problem
            else:
                problem = self._find_problem(manifest)
            if problem or not manifest:
                # Remove the manifest first: if this repair is killed, the next process repeats it before reading.
                (self.folder / _MANIFEST).unlink(missing_ok=True)
                manifest = self._build()
            self._manifest = manifest
        if reported_problem or (problem and existed):
            repairs.add(reported_problem or problem)

    def _build(self) -> _Manifest:
        """Fill a temporary folder, write its manifest, rename it to the entry's folder, and return the manifest."""
        partial = self.folder.with_suffix(".partial")
        old = self.folder.with_suffix(f".{uuid.uuid4().hex}.old")
        shutil.rmtree(partial, ignore_errors=True)  # A killed process may have left it.
        partial.mkdir()
        try:
            self._fill(partial)
            manifest = _Manifest(id=uuid.uuid4().hex, files={})
            for path in sorted(path for path in partial.rglob("*") if path.is_file()):
                sync_path(path)
                content, _ = hash_file(path)
                manifest["files"][path.relative_to(partial).as_posix()] = {"content": content, "stamp": stamp_of(path)}
            (partial / _MANIFEST).write_bytes(envelope.encode(manifest))
            sync_path(partial / _MANIFEST)
            # On NFS a folder cannot be removed while its files are open, but it can be renamed.
            if self.folder.exists():
                self.folder.rename(old)
            partial.rename(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            shutil.rmtree(old, ignore_errors=True)
        return manifest

    def _read_manifest(self) -> _Manifest | None:
        return _read_envelope(self.folder / _MANIFEST)

    def _is_our_build(self, manifest: _Manifest | None) -> bool:
        """Return whether `manifest` belongs to the same build of the entry as this process has open."""
        return manifest is not None and manifest["id"] == self._manifest["id"]

    def _find_problem(self, manifest: _Manifest | None) -> str:
        """Return a description of the first file that differs from the manifest, or an empty string if none does.

        A large file is hashed only if its size or times have changed.
        """
        if not manifest:
            return f"{self.folder / _MANIFEST} was missing or changed"
        for name, record in manifest["files"].items():
            path = self.folder / name
            expected = Content(*record["content"])
            try:
                stamp = stamp_of(path)
                size = stamp[0]
                if size != expected.size:
                    return f"{path} had {size:,} of its {expected.size:,} bytes"
                if size < SMALL_BYTES or stamp != record["stamp"]:
                    with repairs.waiting():
                        if file_content(path) != expected:
                            return f"{path} had changed"
            except OSError as error:
                return f"{path} could not be read ({error.strerror})"
        return ""


def _entry_folder(kind: str, made_from: object) -> Path:
    return cache_folder(kind) / f"{hash_values(made_from)}-sealed"


@contextmanager
def _reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError in the block, which writes `path` in the cache, into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise OutlastError(f"{path.parent}: {error.strerror}. Free some space, or set OUTLAST_CACHE.") from None


def cached_folder(kind: str, made_from: object, fill: Callable[[Path], object]) -> Path:
    """Return the checked folder of a cache entry, calling `fill` on an empty folder first if the entry is not there."""
    return CacheEntry(kind, made_from, fill).folder


def cached_text(kind: str, made_from: object, compute: Callable[[], str]) -> str:
    """Return the text that `compute` gives, calling it only if the cache has no intact entry for `made_from`."""
    folder = cached_folder(kind, made_from, lambda folder: (folder / "value").write_text(compute()))
    return (folder / "value").read_text()


def save_json(kind: str, name: str, value: object) -> None:
    """Store a JSON value in the cache under a name, replacing any earlier value. Readers must be able to do without."""
    replace_file(cache_folder(kind) / name, envelope.encode(value))


def load_json(kind: str, name: str) -> Any:
    """Return the JSON value that is stored in the cache under a name, or None if it is missing or damaged."""
    return _read_envelope(cache_folder(kind) / name)


def _read_envelope(file: Path) -> Any:
    """Return the body of a checksummed JSON file, or None if the file is missing, damaged or of a newer format."""
    try:
        return envelope.decode(file.read_bytes(), file)
    except (OSError, InputError):
        return None


def stamp_of(path: Path) -> list[int]:
    """Return a file's size, mtime and ctime. While they stay the same, its bytes are assumed to be the same too."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def block_hashes(data: bytes) -> bytes:
    """Return the 8-byte hashes of the consecutive blocks of `data`, joined."""
    view = memoryview(data)
    starts = range(0, len(data), BLOCK_BYTES)
    return b"".join(xxhash.xxh3_64_digest(view[start : start + BLOCK_BYTES]) for start in starts)


def block_hashes_file(content: Content) -> Path:
    """Return where the cache keeps the block hashes of a large file with this content.

    That file has no checksum of its own. If it disagrees with a block, the hash of the whole large file shows which
    of the two is wrong.
    """
    return cache_folder("blocks") / content.hash


def hash_file(path: Path) -> tuple[Content, bytes]:
    """Read a whole file. Return its size and hash, and a hash for each of its blocks.

    The block hashes let a reader check only the parts that it reads. For a large file they are also saved in the cache.
    """
    hasher = xxhash.xxh3_128()
    hashes_by_chunk = []
    size = 0
    with path.open("rb") as file:
        while chunk := file.read(64 * BLOCK_BYTES):
            hasher.update(chunk)
            hashes_by_chunk.append(block_hashes(chunk))
            size += len(chunk)
    content = Content(size, hasher.hexdigest())
    hashes = b"".join(hashes_by_chunk)
    if size >= SMALL_BYTES:
        hashes_file = block_hashes_file(content)
        with _reporting_write_errors(hashes_file):
            replace_file(hashes_file, hashes)
    return content, hashes


def file_content(path: Path) -> Content:
    """Return a file's size and hash. A large file is read once, and after that recognised by its size and times."""
    stamp = stamp_of(path)
    size, *times_ns = stamp
    was_just_written = abs(time.time() - max(times_ns) / 1e9) < SETTLED_SECONDS
    if size < SMALL_BYTES or was_just_written:
        return hash_file(path)[0]
    cached = cached_text("hashes", [str(path.resolve()), *stamp], lambda: json.dumps(hash_file(path)[0]))
    return Content(*json.loads(cached))


def forget_content(path: Path) -> None:
    """Drop the cached hash of a file whose bytes have changed although its size and times have not."""
    shutil.rmtree(_entry_folder("hashes", [str(path.resolve()), *stamp_of(path)]), ignore_errors=True)
