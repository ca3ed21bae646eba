"""A data file, and what its name says."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from outlast.data.readers.checked import CheckedFile
from outlast.errors import InputError
from outlast.storage.cache import CacheEntry, file_content

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
CONTAINERS = {".txt": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
CONTAINERS |= {".xlsx": "xlsx", ".parquet": "parquet", ".npy": "tokens"}
PROSE = (".txt", ".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex", ".text")
OTHER_TEXT = (
    *(".html", ".htm", ".xml", ".log", ".srt", ".vtt"),
    *(".py", ".js", ".ts", ".c", ".h", ".cpp", ".java", ".go", ".rs", ".sh", ".sql"),
)
ENDINGS = f"{', '.join(CONTAINERS)}, .md, each also with {', '.join(COMPRESSIONS)}"


@dataclass(frozen=True)
class DataFile:
    name: str
    """What the user calls it: a path, a URL or a dataset."""
    path: Path
    copy: CacheEntry | None = None
    """Where a remote file is kept."""
    is_dataset: bool = False
    """Whether the file is our copy of a dataset's rows, which is UTF-8 whatever the job's files are."""

    @cached_property
    def checked(self) -> CheckedFile:
        """The file as it is now. Every read goes through this, so none can see a later change."""
        if self.copy:
            return CheckedFile.in_cache(self.copy, self.path.name)
        return CheckedFile(self.path, file_content(self.path), self._refuse)

    def _refuse(self, error: OSError | None) -> None:
        if error and not isinstance(error, FileNotFoundError):
            raise error  # a disk's fault may pass, so another attempt is worth making
        raise InputError(
            f"{self.name} has changed or gone since it was first read. Put the original back and repeat the command; "
            "or, once the file is as you want it, start a new run."
        )

    @property
    def compression(self) -> str:
        return suffix if (suffix := self.path.suffix.lower()) in COMPRESSIONS else ""

    @property
    def ending(self) -> str:
        return _ending(self.path.name)

    @property
    def container(self) -> str:
        return "text" if self.ending in PROSE + OTHER_TEXT else CONTAINERS.get(self.ending, "")

    def place(self, line: int, number: int = 0) -> str:
        """`file:line`, with the row's number where rows share lines."""
        return f"{self.name}:{line}" + (f" (row {number})" if number > line else "")


def _ending(name: str) -> str:
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix


def choose_files(names: list[str]) -> tuple[list[str], list[str]]:
    """Of a folder's files, those to read and those passed over. The likes of `.git/` and `_SUCCESS` are neither."""
    seen = [name for name in names if not any(part.startswith(".") for part in name.split("/"))]
    # Excel keeps a file named ~$... beside a workbook that is open.
    usable = [name for name in seen if not any(part.startswith(("_", "~$")) for part in name.split("/"))]
    endings = {_ending(name) for name in usable if not PurePath(name).name.lower().startswith("readme.")}
    # Beside rows, Markdown is their README and a workbook their source; and beside prose, code is its tooling.
    rows = CONTAINERS.keys() - {".xlsx"}
    wanted: Collection[str]
    if endings & (rows - {".txt"}):
        wanted = rows
    elif ".xlsx" in endings and not endings & set(PROSE):
        wanted = [".xlsx"]
    else:
        wanted = PROSE if any(_ending(name) in PROSE for name in usable) else OTHER_TEXT
    chosen = dict.fromkeys(name for name in usable if _ending(name) in wanted)
    return list(chosen), [
        name for name in seen if name not in chosen and (_ending(name) or not PurePath(name).name.startswith("_"))
    ]
