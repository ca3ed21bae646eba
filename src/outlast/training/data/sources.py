"""From a path in a job to the local files that hold its rows."""

import glob
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path, PurePath

import xxhash

from outlast.errors import InputError
from outlast.training.data.cache import digest, remembered

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
CONTAINERS = {
    ".txt": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".npy": "tokens",
}
ENDINGS = f"{', '.join(CONTAINERS)}, each also with {', '.join(COMPRESSIONS)}"


@dataclass(frozen=True)
class DataFile:
    name: str
    """What the user calls it: a path, a URL or a dataset."""
    path: Path

    @property
    def compression(self) -> str:
        return suffix if (suffix := self.path.suffix.lower()) in COMPRESSIONS else ""

    @property
    def ending(self) -> str:
        return _ending(self.path.name)

    @property
    def container(self) -> str:
        # Markdown is text when asked for by name. In a folder it is the README.
        return "text" if self.ending == ".md" else CONTAINERS.get(self.ending, "")

    def place(self, line: int, number: int = 0) -> str:
        """`file:line`, with the row's number where rows share lines."""
        return f"{self.name}:{line}" + (f" (row {number})" if number > line else "")


def _ending(name: str) -> str:
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix


def holds_data(relative: str) -> bool:
    """Whether a file met in a folder is read: hidden files and the likes of `_SUCCESS` and README.md are not."""
    return _ending(relative) in CONTAINERS and not any(part.startswith((".", "_")) for part in relative.split("/"))


def find_files(path: str, key: str | None) -> list[DataFile]:
    """The files of a path, in order of name. Remote ones are downloaded into the cache."""
    from outlast.training.data import remote

    try:
        if "://" in path:
            files = remote.stored_files(path, key)
        elif remote.is_dataset(path):
            files = [remote.dataset_file(path, key)]
        else:
            files = [DataFile(str(file), file) for file in _local_files(path, key)]
        for file in files:
            file.path.open("rb").close()
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}. Check the path.", key) from None
    if not files:
        raise InputError(f"{path}: no data file is there. Data files end in {ENDINGS}.", key)
    for file in files:
        if not file.container:
            fix = "Save the sheet as CSV UTF-8." if ".xls" in file.ending else f"Data files end in {ENDINGS}."
            raise InputError(f"{file.name}: the name does not say what kind of file this is. {fix}", key)
    return files


def _local_files(path: str, key: str | None) -> list[Path]:
    if Path(path).is_file():
        return [Path(path)]
    if Path(path).is_dir():
        inside = (file for file in Path(path).rglob("*") if holds_data(file.relative_to(path).as_posix()))
        return sorted(file for file in inside if not file.is_dir())
    if Path(path).exists():
        raise InputError(f"{path}: a pipe or a device cannot be read again on resume. Save it to a file.", key)
    if not re.search(r"[*?[]", path):
        raise InputError(f"{path}: no such file or folder. Check the path; it is relative to the job file.", key)
    # The folders that exist are taken as written, so a job under `runs [old]/` can still use a glob.
    root = next(parent for parent in Path(path).parents if parent.is_dir())
    matches = glob.glob(str(Path(path).relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (hides dotfiles)
    return sorted(root / match for match in matches if (root / match).is_file())


def content_hash(path: Path) -> str:
    """A large file is hashed once, and after that known by its size and times."""

    def compute() -> str:
        hasher = xxhash.xxh3_128()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
        return hasher.hexdigest()

    stat = path.stat()
    # A file written a moment ago can change again within one tick of the file system's clock.
    if stat.st_size < 1 << 20 or time.time() - stat.st_mtime < 2:
        return compute()
    return remembered("hashes", [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns], compute)


def file_digest(path: str | os.PathLike[str]) -> str:
    """A hash of the content of any local file, or of all the files that a data path names."""
    if Path(path).is_file():
        return content_hash(Path(path))
    return digest([content_hash(file.path) for file in find_files(str(path), None)])
