"""This machine's cache. An entry is named by a hash of what it was made from, and is complete or absent."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from outlast.errors import InputError, OutlastError
from outlast.runs.local_store import LocalStore, sync


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def cache_folder(kind: str) -> Path:
    root = Path(os.environ.get("OUTLAST_CACHE") or Path.home() / ".cache" / "outlast")
    try:
        (root / kind).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{root}: {error.strerror}. Set OUTLAST_CACHE to a folder that you can write.") from error
    return root / kind


def cached_folder(kind: str, made_from: Any, fill: Callable[[Path], object]) -> Path:
    """The entry for `made_from`. If there is none, one process calls `fill` on an empty folder while others wait."""
    folder = cache_folder(kind) / digest(made_from)
    if folder.exists():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
                partial.mkdir()
                try:
                    fill(partial)
                    for path in partial.iterdir():
                        sync(path)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise OutlastError(f"{folder.parent}: {error.strerror}. Free some space, or set OUTLAST_CACHE.") from None
    return folder


def remembered(kind: str, made_from: Any, compute: Callable[[], str]) -> str:
    folder = cached_folder(kind, made_from, lambda folder: (folder / "value").write_text(compute()))
    return (folder / "value").read_text()


def replace_file(file: Path, data: bytes) -> None:
    """For an entry that can change. A process that reads it meanwhile sees the old bytes or the new."""
    LocalStore(file.parent).write(file.name, data, durable=True)


def content_hash(path: Path) -> str:
    """A large file is hashed once, and after that known by its size and times."""

    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()

    stat = path.stat()
    # A file written a moment ago can change again within one tick of the file system's clock.
    if stat.st_size < 1 << 20 or time.time() - stat.st_mtime < 2:
        return compute()
    return remembered("hashes", [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns], compute)
