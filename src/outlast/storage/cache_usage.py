"""Showing and freeing this machine's cache."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from outlast.errors import InputError, OutlastError
from outlast.storage import cache
from outlast.storage.local_store import LocalStore
from outlast.system.files import lock

# What each of the cache's folders holds, for people.
KINDS = {
    "tokens": "tokenized rows",
    "shards": "unpacked token shards",
    "downloads": "data files from buckets",
    "datasets": "rows of hub datasets",
    "inputs": "frames and functions given from Python",
    "eval_rows": "the rows that evals score",
    "schema_checks": "how files' answers fit schemas",
    "reference": "DPO's reference scores",
    "models": "converted models",
    "exports": "exports from buckets",
    "tokenizers": "trained tokenizers, and hashes of others",
    "chat_templates": "copies of chat templates",
    "kernels": "compiled kernels",
    "blocks": "hashes of large files",
    "hashes": "hashes of large files",
    "model_digests": "hashes of models",
    "largest": "each shard's largest token",
    "dates": "the dates that chat templates saw",
    "dataset_commits": "the hub's answers",
    "hub_listings": "the hub's answers",
    "trials": "what each type of model was seen to support",
    "matmuls": "timings of this machine",
    "peak_flops": "timings of this machine",
}
# OUTLAST_CACHE may name a folder that holds other things too. Only names of these forms are counted and deleted.
_AFTER_THE_HASH = r"(\.lock|\.partial|\.[0-9a-f]{32}\.old)?"
_IN_ANY_FOLDER = re.compile(rf"[0-9a-f]{{32}}-sealed{_AFTER_THE_HASH}")
_IN_A_KNOWN_FOLDER = re.compile(rf"([0-9a-f]{{16}}){{1,2}}{_AFTER_THE_HASH}|\.[0-9a-f]{{32}}\.outlast-partial")


class CacheUsage(TypedDict):
    """Where this machine's cache is, and how many bytes it holds."""

    path: str
    bytes: int
    kinds: dict[str, int]
    """The bytes in each of the cache's folders, largest first."""


def cache_usage() -> CacheUsage:
    """Return the `path` of this machine's cache, its total `bytes`, and in `kinds` the bytes of each of its folders."""
    kinds: dict[str, int] = {}
    for entry in _entries():
        kinds[entry.parent.name] = kinds.get(entry.parent.name, 0) + _size(entry)
    largest_first = dict(sorted(kinds.items(), key=lambda item: -item[1]))
    return {"path": str(cache.root()), "bytes": sum(kinds.values()), "kinds": largest_first}


def free_cache() -> CacheUsage:
    """Empty this machine's cache, and return what it held. Raises `InputError` while a run or a command uses it."""
    root = cache.root()
    if not any(_entries()):
        return cache_usage()
    cache.release()
    try:
        with (root / cache.IN_USE).open("a") as in_use:
            lock(in_use)
            usage = cache_usage()
            for entry in list(_entries()):
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
    except BlockingIOError:
        raise InputError(
            f"{root} is in use by a run or another command, so nothing was deleted. Repeat this when it has ended."
        ) from None
    except OSError as error:
        raise OutlastError(f"{error.filename or root}: {error.strerror}. The cache was not wholly freed.") from None
    return usage


def _entries() -> Iterator[Path]:
    """Yield the files and folders in the cache that outlast made, going by the form of their names."""
    for folder in sorted(cache.root().glob("*/")):
        for entry in folder.glob("*"):
            is_known = folder.name in KINDS and _IN_A_KNOWN_FOLDER.fullmatch(entry.name)
            if is_known or _IN_ANY_FOLDER.fullmatch(entry.name):
                yield entry


def _size(entry: Path) -> int:
    """Return the bytes of a file, or of all files in a folder, without following symbolic links."""
    if entry.is_dir() and not entry.is_symlink():
        return sum(file.size for file in LocalStore(entry).files("").values())
    try:
        return os.lstat(entry).st_size
    except FileNotFoundError:  # A live run has just renamed this temporary file.
        return 0
