"""A file that is written a part at a time, and continued after a kill. No byte of it is ever cut or replaced."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from xxhash import xxh3_128

from outlast.errors import InputError
from outlast.storage.cache import replace_file
from outlast.system.files import sync_file

_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Marker:
    """The record beside an unfinished file. It is written before each part, so it knows every byte that we wrote."""

    key: str
    """A hash of all that decides the file's content."""
    size: int = 0
    hash: str = xxh3_128().hexdigest()
    """The hash of the file's first `size` bytes."""
    last_part: str = ""
    """The text that follows those bytes. A kill may have left only a prefix of it in the file."""
    counts: dict[str, int] = field(default_factory=dict)
    """The writer's running totals, with the last part included."""


def marker_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.unfinished")


def require_new_or_unfinished(path: Path) -> Marker | None:
    """Return the marker of a file that is partly written, or None if the file is new or empty.

    Raises `InputError` if the path holds anything else, since nothing of the user's is overwritten.
    """
    has_content = path.exists() and (not path.is_file() or path.stat().st_size > 0)
    marker_file = marker_path(path)
    if not marker_file.exists():
        if has_content:
            raise InputError(f"{path} exists, and nothing is overwritten. Name a new file with --to.")
        return None
    try:
        marker = Marker(**json.loads(marker_file.read_bytes()))
    except (OSError, ValueError, TypeError):
        cause = f"{marker_file} is not a record that this command can continue from, and nothing is overwritten."
        raise InputError(f"{cause} Name a new file with --to.") from None
    return marker if has_content else None


class UnfinishedFile:
    """A file that is being appended to. Opening one that was begun under the same `key` continues it.

    `counts` holds the totals that came with the last appended part, from which the writer knows where to go on.
    """

    def __init__(self, path: Path, key: str) -> None:
        self._path = path
        self._key = key
        self._hasher = xxh3_128()
        self._size = 0
        self.counts: dict[str, int] = {}
        if marker := require_new_or_unfinished(path):
            self._continue_from(marker)

    def append(self, text: str, counts: dict[str, int]) -> None:
        """Record the text and the writer's new totals in the marker, and then append the text to the file."""
        marker = Marker(self._key, self._size, self._hasher.hexdigest(), text, counts)
        replace_file(marker_path(self._path), json.dumps(asdict(marker)).encode())
        self._write(_encoded(text))
        self.counts = counts

    def finish(self) -> None:
        """Remove the marker, after which the file is the user's and is never written again."""
        marker_path(self._path).unlink()

    def _continue_from(self, marker: Marker) -> None:
        """Check that the file holds only bytes that we wrote, and write whatever is missing of its last part."""
        if marker.key != self._key:
            cause = f"{self._path} was begun with another model, file or settings."
            raise InputError(f"{cause} Repeat that command, or name a new file with --to.")
        last_part = _encoded(marker.last_part)
        with self._path.open("rb") as file:
            for start in range(0, marker.size, _READ_BYTES):
                self._count_as_written(file.read(min(_READ_BYTES, marker.size - start)))
            tail = file.read(len(last_part) + 1)  # The further byte shows if anything was added after the last part.
        if self._hasher.hexdigest() != marker.hash or not last_part.startswith(tail):
            raise self._changed_error()
        self._count_as_written(tail)
        self._write(last_part[len(tail) :])
        self.counts = marker.counts

    def _write(self, data: bytes) -> None:
        """Append bytes durably. Raises `InputError` if the file's size is not what our earlier writes left."""
        # An editor saves by replacing the file, so it is opened anew each time.
        with self._path.open("ab") as file:
            if file.tell() != self._size:
                raise self._changed_error()
            file.write(data)
            sync_file(file)
        self._count_as_written(data)

    def _count_as_written(self, data: bytes) -> None:
        self._hasher.update(data)
        self._size += len(data)

    def _changed_error(self) -> InputError:
        cause = f"{self._path} has been changed since it was begun, so it is left as it is."
        return InputError(f"{cause} Undo the change to continue, or name a new file with --to.")


def _encoded(text: str) -> bytes:
    """Return text as UTF-8, with any lone surrogate spelt out, since UTF-8 cannot hold it."""
    return text.encode(errors="backslashreplace")
