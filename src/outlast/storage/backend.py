"""What a `Store` needs of the file system or bucket beneath it, and how their errors are read."""

import errno
from pathlib import Path
from typing import NamedTuple, Protocol


class FileInfo(NamedTuple):
    """A file in a listing."""

    size: int
    identity: object
    """A value that is equal for the hard links of one file, and differs between files."""


class Backend(Protocol):
    """Makes one try of each operation of `Store`, whose methods of the same names say what the operations do.

    A missing file raises FileNotFoundError, and creating a file that exists raises FileExistsError. Any other OSError
    is a fault, which `Store` may retry.
    """

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes: ...
    def size(self, path: str) -> int: ...
    def files(self, folder: str) -> dict[str, FileInfo]: ...
    def names(self, folder: str) -> list[str]: ...
    def write(self, path: str, data: bytes | memoryview | Path, durable: bool) -> None: ...
    def create(self, path: str, data: bytes) -> None: ...
    def delete(self, path: str) -> None: ...
    def remove_partial_files(self, folder: str) -> None: ...
    def stale_seconds(self) -> float: ...


def is_fault(error: BaseException) -> bool:
    """Return whether an error is a failure of storage. That a file is missing, or exists, is an ordinary answer."""
    return isinstance(error, OSError) and not isinstance(error, FileNotFoundError | FileExistsError)


def explained(error: OSError) -> str:
    """Return an OSError's reason for a message, saying plainly when the cause is a full disk or quota."""
    reason = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({reason})"
    return reason
