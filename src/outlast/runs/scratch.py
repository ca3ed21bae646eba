"""Temporary folders that do not outlive their process for long, however it ends.

A process keeps its folders in one of its own, and holds a lock on a file there. The kernel drops the lock with the
process, so a free lock proves its death. A process id would not: ids are reused, and containers each have their own.
"""

import atexit
import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = "lock"
_held: dict[Path, int] = {}
"""This process's own folders, with the descriptors of their locks."""


def folder() -> Path:
    """A new, empty folder. It goes when this process ends, or after a kill at the next `sweep`."""
    parent = Path(tempfile.gettempdir())
    # A system's cleaner may have removed one that was idle for days.
    own = next((path for path in list(_held) if path.parent == parent and (path / _LOCK).exists()), None)
    return Path(tempfile.mkdtemp(dir=own or _claim()))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A `folder` that also goes at the end of the block."""
    path = folder()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def holds(path: Path) -> bool:
    return any(part.startswith(_prefix()) for part in path.parts)


def sweep() -> None:
    """Remove the folders of this user's dead processes on this host."""
    for path in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        with suppress(OSError):
            if path not in _held and not path.is_symlink() and path.stat().st_uid == os.geteuid():
                lock = _take_lock(path)
                shutil.rmtree(path, ignore_errors=True)
                os.close(lock)


def _prefix() -> str:
    # Hosts may share a temporary folder on a file system whose locks hold only within each of them.
    return f"outlast-scratch-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _claim() -> Path:
    sweep()
    while True:
        path = Path(tempfile.mkdtemp(prefix=_prefix()))
        # Until it is locked, another process may sweep it.
        with suppress(BlockingIOError, FileNotFoundError):
            _held[path] = _take_lock(path)
            break
    atexit.register(_remove, path)
    os.register_at_fork(after_in_child=_disown)
    return path


def _take_lock(path: Path) -> int:
    lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(lock), (path / _LOCK).stat()):
            raise FileNotFoundError(path / _LOCK)
    except OSError:
        os.close(lock)
        raise
    return lock


def _remove(path: Path) -> None:
    if path in _held:
        shutil.rmtree(path, ignore_errors=True)


def _disown() -> None:
    """A forked child neither keeps its parent's folders alive, nor removes them when it ends."""
    while _held:
        os.close(_held.popitem()[1])
