"""A data file, what its name says about its file format, and which files of a folder are data."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from outlast.data.readers.checked_file import CheckedFile
from outlast.errors import InputError
from outlast.storage.cache import CacheEntry, file_content

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
FILE_FORMATS = {
    ".txt": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".npy": "tokens",
}
# Files with these endings are read as running text too.
PROSE = (".txt", ".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex", ".text")
MARKUP_AND_CODE = (
    *(".html", ".htm", ".xml", ".log", ".srt", ".vtt"),
    *(".py", ".js", ".ts", ".c", ".h", ".cpp", ".java", ".go", ".rs", ".sh", ".sql"),
)
LISTED_ENDINGS = f"{', '.join(FILE_FORMATS)}, .md, each also with {', '.join(COMPRESSIONS)}"


@dataclass(frozen=True)
class DataFile:
    """One file of data on this machine: the user's own, or a copy of a remote file in the cache."""

    name: str
    """What the user calls the file: a path, a URL, a dataset, or the setting that was given a frame."""
    path: Path
    cache_entry: CacheEntry | None = None
    """The entry that holds the copy of a remote file."""
    is_our_copy: bool = False
    """Whether we wrote the file, from a dataset's or a frame's rows. It is then UTF-8, whatever the job's files are."""
    is_frame: bool = False
    """Whether the user gave the rows as a Python object, and so knows them only by their positions."""

    @cached_property
    def checked(self) -> CheckedFile:
        """The file as it is when first asked for. Every read goes through this, so none can see a later change."""
        if self.cache_entry:
            return CheckedFile.in_cache(self.cache_entry, self.path.name)
        return CheckedFile(self.path, file_content(self.path), self._refuse_change)

    def _refuse_change(self, read_error: OSError | None) -> None:
        """Raise the error for a user's file that no longer reads as it did. Unlike a copy, it cannot be restored."""
        if read_error and not isinstance(read_error, FileNotFoundError):
            raise read_error  # a disk's fault may pass, so another attempt is worth making
        raise InputError(
            f"{self.name} has changed or gone since it was first read. Put the original back and repeat the command; "
            "or, once the file is as you want it, start a new run."
        )

    @property
    def compression(self) -> str:
        """The ending that names the file's compression, such as `.gz`, or an empty string."""
        suffix = self.path.suffix.lower()
        return suffix if suffix in COMPRESSIONS else ""

    @property
    def ending(self) -> str:
        """The ending before any compression, such as `.csv` for `rows.csv.gz`."""
        return _ending(self.path.name)

    @property
    def file_format(self) -> str:
        """The file format that the name stands for, such as `json` or `csv`, or an empty string if it is unknown."""
        return "text" if self.ending in PROSE + MARKUP_AND_CODE else FILE_FORMATS.get(self.ending, "")

    def place(self, line: int, row_number: int = 0) -> str:
        """Return `file:line` for a message, with the row's number too where several rows share a line."""
        if self.is_frame:
            # A frame is stored with one row a line, and its user counts from 0, as `iloc` does.
            return f"{self.name}, position {line - 1}"
        place = f"{self.name}:{line}"
        return f"{place} (row {row_number})" if row_number > line else place


def _ending(name: str) -> str:
    path = PurePath(name.lower())
    if path.suffix in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix


def choose_files(names: list[str]) -> tuple[list[str], list[str]]:
    """Divide the relative paths of a folder's files into those to read, and those to tell the user were passed over.

    Hidden files and markers, such as `.git/` and `_SUCCESS`, are in neither list.
    """
    visible = [name for name in names if not _has_part_starting_with(name, (".",))]
    # Excel keeps a file named ~$... beside a workbook that is open.
    candidates = [name for name in visible if not _has_part_starting_with(name, ("_", "~$"))]
    endings = _endings_to_read(candidates)
    chosen = dict.fromkeys(name for name in candidates if _ending(name) in endings)
    passed_over = [name for name in visible if name not in chosen and not _is_marker_file(name)]
    return list(chosen), passed_over


def _endings_to_read(names: list[str]) -> Collection[str]:
    """Return the endings of the files that are the data, in a folder that has these files.

    Beside files of rows, Markdown is their README and a workbook is their source. Beside prose, code is its tooling.
    """
    present = {_ending(name) for name in names if not PurePath(name).name.lower().startswith("readme.")}
    data_endings = FILE_FORMATS.keys() - {".xlsx"}
    if present & (data_endings - {".txt"}):
        return data_endings
    if ".xlsx" in present and not present & set(PROSE):
        return [".xlsx"]
    return PROSE if any(_ending(name) in PROSE for name in names) else MARKUP_AND_CODE


def _has_part_starting_with(path: str, prefixes: tuple[str, ...]) -> bool:
    return any(part.startswith(prefixes) for part in path.split("/"))


def _is_marker_file(path: str) -> bool:
    """Return whether the name is like `_SUCCESS`, which a tool leaves beside the data that it has written."""
    return PurePath(path).name.startswith("_") and not _ending(path)
