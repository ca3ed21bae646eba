"""`stored://` paths, and the files in this machine's cache that they name.

A path holds only the hash of its file's content, so it means the same on every machine: `stored://HASH.jsonl` for
rows, and `stored://HASH.py:name` for a function.
"""

import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xxhash import xxh3_128

from outlast.errors import InputError, OutlastError
from outlast.job.paths import PathKind, map_paths
from outlast.storage import cache
from outlast.storage.records import Json

STORED = "stored://"
_CACHE_FOLDER = "inputs"
_STORED_PATH = re.compile(rf"{STORED}([0-9a-f]{{32}})(\.jsonl|\.py)(:\w+)?")

FileExtension = Literal[".jsonl", ".py"]


@dataclass(frozen=True)
class StoredFile:
    """A frame's rows or a function's source, known by the hash of its content."""

    hash: str
    extension: FileExtension

    @classmethod
    def named_by(cls, path: str) -> "StoredFile | None":
        """Return the file that a path of a job names, or None if it is not a `stored://` path."""
        match = _STORED_PATH.fullmatch(path)
        if not match:
            return None
        return cls(match[1], ".py" if match[2] == ".py" else ".jsonl")

    @property
    def url(self) -> str:
        return f"{STORED}{self.hash}{self.extension}"

    @property
    def cache_path(self) -> Path:
        """Where this machine keeps the file. A function's file needs a name of its own, which its module takes."""
        name = f"function_{self.hash}.py" if self.extension == ".py" else "rows.jsonl"
        return cache.root() / _CACHE_FOLDER / self.hash / name

    def require_cached(self, key: str | None) -> Path:
        """Return the file's path in the cache, or raise `InputError` about the setting `key` if it is not there."""
        if not self.cache_path.is_file():
            raise self.missing(key)
        return self.cache_path

    def missing(self, key: str | None) -> InputError:
        """Return the error for a file that neither the cache nor the run has."""
        what = "function" if self.extension == ".py" else "frame"
        return InputError(
            f"{key or self.url}: the stored copy of this {what} is missing or damaged. "
            f"Repeat the call from Python with the same {what}, which stores it again.",
            key,
        )


def stored_files_in(job: Json) -> dict[str, StoredFile]:
    """Return the stored files that a job names, by the dotted keys of their settings."""
    files: dict[str, StoredFile] = {}

    def collect(key: str, _kind: PathKind, path: str) -> str:
        if file := StoredFile.named_by(path):
            files[key] = file
        return path

    map_paths(job, collect)
    return files


def write_to_cache(chunks: Iterable[bytes], extension: FileExtension) -> StoredFile:
    """Write the chunks to a file in the cache, under the hash of their content."""
    hasher = xxh3_128()
    with partial_file() as partial:
        with partial.open("wb") as output:
            for chunk in chunks:
                hasher.update(chunk)
                output.write(chunk)
        file = StoredFile(hasher.hexdigest(), extension)
        put_in_cache(partial, file)
    return file


@contextmanager
def partial_file() -> Iterator[Path]:
    """Yield a free path in the cache to write to, and remove the file afterwards unless it has been moved."""
    folder = cache.root() / _CACHE_FOLDER
    partial = folder / f".{uuid.uuid4().hex}.outlast-partial"
    with cache.in_use():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                yield partial
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise OutlastError(f"{folder}: {error.strerror}. Free some space, or set OUTLAST_CACHE.") from None


def put_in_cache(partial: Path, file: StoredFile) -> None:
    """Move a finished file to its place. A process that is reading the old copy goes on reading the same bytes."""
    file.cache_path.parent.mkdir(exist_ok=True)
    partial.replace(file.cache_path)
