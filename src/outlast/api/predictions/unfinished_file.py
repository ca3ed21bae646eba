"""A file that is written a part at a time, and continued after a kill. No byte of it is ever cut or replaced."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from xxhash import xxh3_128

from outlast.errors import InputError
from outlast.storage.cache import replace_file


@dataclass(frozen=True)
class Marker:
    """What stands beside the file. It is written before each part is, so it knows every byte that we may have added."""

    key: str
    """A hash of all that decides the file's content."""
    size: int = 0
    hash: str = xxh3_128().hexdigest()
    """Of the file's first `size` bytes."""
    last_part: str = ""
    """The text that follows those. A kill may have left any start of it in the file."""
    counts: dict[str, int] = field(default_factory=dict)
    """The writer's own, with the last part included."""


def marker_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.unfinished")


def require_new_or_unfinished(path: Path) -> Marker | None:
    """The file's marker, if some of the file has been written."""
    is_written = path.exists() and (not path.is_file() or path.stat().st_size > 0)
    marker = marker_of(path)
    if not marker.exists():
        if is_written:
            raise InputError(f"{path} exists, and nothing is overwritten. Name a new file with --to.")
        return None
    try:
        found = Marker(**json.loads(marker.read_bytes()))
    except (OSError, ValueError, TypeError):
        cause = f"{marker} is not a record that this command can continue from, and nothing is overwritten."
        raise InputError(f"{cause} Name a new file with --to.") from None
    return found if is_written else None


class UnfinishedFile:
    def __init__(self, path: Path, key: str) -> None:
        self._path = path
        self._key = key
        self._hasher = xxh3_128()
        self._size = 0
        self.counts: dict[str, int] = {}
        marker = require_new_or_unfinished(path)
        if marker:
            self._continue(marker)

    def append(self, text: str, counts: dict[str, int]) -> None:
        marker = Marker(self._key, self._size, self._hasher.hexdigest(), text, counts)
        replace_file(marker_of(self._path), json.dumps(asdict(marker)).encode())
        self._write(_encoded(text))
        self.counts = counts

    def finish(self) -> None:
        marker_of(self._path).unlink()

    def _continue(self, marker: Marker) -> None:
        if marker.key != self._key:
            cause = f"{self._path} was begun with another model, file or settings."
            raise InputError(f"{cause} Repeat that command, or name a new file with --to.")
        last_part = _encoded(marker.last_part)
        with self._path.open("rb") as file:
            for start in range(0, marker.size, 1 << 20):
                self._note(file.read(min(1 << 20, marker.size - start)))
            rest = file.read(len(last_part) + 1)
        if self._hasher.hexdigest() != marker.hash or not last_part.startswith(rest):
            raise self._changed()
        self._note(rest)
        self._write(last_part[len(rest) :])
        self.counts = marker.counts

    def _write(self, data: bytes) -> None:
        # An editor saves by replacing the file, so it is opened anew each time.
        with self._path.open("ab") as file:
            if file.tell() != self._size:
                raise self._changed()
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._note(data)

    def _note(self, data: bytes) -> None:
        self._hasher.update(data)
        self._size += len(data)

    def _changed(self) -> InputError:
        cause = f"{self._path} has been changed since it was begun, so it is left as it is."
        return InputError(f"{cause} Undo the change to continue, or name a new file with --to.")


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
