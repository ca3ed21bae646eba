"""Temporary folders that do not outlive their process for long, however it ends.

A process keeps its folders in one of its own, and holds a lock on a file there. The kernel drops the lock with the
process, so a free lock proves its death. A process id would not: ids are reused, and containers each have their own.
"""

import atexit
import fcntl
import os
import shutil
import signal
import socket
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LOCK = "lock"
_held: dict[Path, int] = {}
"""This process's own folders, with the descriptors of their locks."""


def folder() -> Path:
    """A new, empty folder. It goes when this process ends, or after a kill at the next `sweep`."""
    parent = Path(tempfile.gettempdir())
    # A system's cleaner may have removed one that was idle for days.
    own = next((path for path in list(_held) if _is_temporary(path) and (path / _LOCK).exists()), None)
    return Path(tempfile.mkdtemp(dir=own or _claim(parent, _prefix())))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A `folder` that also goes at the end of the block."""
    path = folder()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def folder_beside(target: Path) -> Iterator[Path]:
    """A hidden folder in which to build what will be renamed to `target`, so that it appears whole or not at all.

    It goes at the end of the block, also on SIGTERM. After a SIGKILL, the next one that is made there removes it.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with exiting_on_signals():
        own = _claim(target.parent, f".{_prefix()}")
        try:
            (own / "work").mkdir()
            yield own / "work"
        finally:
            _remove(own)
            os.close(_held.pop(own))
            # NFS keeps the lock's file, and so the folder, for as long as that is open.
            shutil.rmtree(own, ignore_errors=True)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """In the block, SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that its temporary folders go."""

    def leave(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # A second one must not cut the clean-up short.
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, leave))
        yield


def holds(path: Path) -> bool:
    return any(part.startswith(_prefix()) for part in path.parts)


def sweep() -> None:
    """Remove the temporary folders of this user's dead processes on this host."""
    _sweep(Path(tempfile.gettempdir()), _prefix())


def sweep_inside(parent: Path) -> None:
    """Remove each `folder_beside` that such a process has left in `parent`."""
    _sweep(parent, f".{_prefix()}")


def _sweep(parent: Path, prefix: str) -> None:
    for path in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            if path not in _held and not path.is_symlink() and path.stat().st_uid == os.geteuid():
                lock = _take_lock(path)
                shutil.rmtree(path, ignore_errors=True)
                os.close(lock)


def _prefix() -> str:
    # Hosts may share a temporary folder on a file system whose locks hold only within each of them.
    return f"outlast-scratch-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _is_temporary(path: Path) -> bool:
    return path.parent == Path(tempfile.gettempdir()) and path.name.startswith(_prefix())


def _claim(parent: Path, prefix: str) -> Path:
    _sweep(parent, prefix)
    while True:
        path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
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
