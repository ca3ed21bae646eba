"""A data file, and what its name says."""

from dataclasses import dataclass
from pathlib import Path, PurePath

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
