"""Temporary files and folders that do not outlive their process for long, however the process ends.

A process keeps its temporary folders inside one root folder, and holds a lock on a file there. The kernel releases
the lock when the process dies, so a free lock proves that the root may be removed. A process id would not prove it:
ids are reused, and each container has its own.
"""

import atexit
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
from typing import IO

from outlast.system.files import belongs_to_this_user, lock

SAME_ON_EVERY_MACHINE = "/tmp"
"""A temporary folder whose path does not depend on TMPDIR, for files that machines name to each other by path."""
_LOCK_FILE = "lock"
_roots: dict[Path, int] = {}
"""This process's root folders, each with the descriptor that holds its lock."""


def folder() -> Path:
    """Return a new, empty folder. It is removed when this process ends, or after a kill by the next `sweep`."""
    for root in list(_roots):
        # The system's cleaner may have removed a root that was idle for days.
        if _is_in_temporary_folder(root) and (root / _LOCK_FILE).exists():
            return Path(tempfile.mkdtemp(dir=root))
    root = _make_root(Path(tempfile.gettempdir()), _root_prefix())
    return Path(tempfile.mkdtemp(dir=root))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a new, empty folder that is removed at the end of the block, or after a kill by the next `sweep`."""
    path = folder()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def temporary_file(parent: Path | None = None) -> IO[bytes]:
    """Return an open, nameless file that vanishes when it is closed. `parent` chooses the disk that it is on."""
    return tempfile.TemporaryFile(dir=parent)


def temporary_text_file() -> IO[str]:
    """Return an open UTF-8 file that vanishes when it is closed. Line endings are written as they are given."""
    return tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="")


@contextmanager
def folder_beside(target: Path) -> Iterator[Path]:
    """Yield a hidden folder next to `target`, in which to build something that is then renamed to `target`.

    The folder is removed at the end of the block, also on SIGTERM. After a SIGKILL, the next call for a target in the
    same parent folder removes it.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with exiting_on_signals():
        root = _make_root(target.parent, f".{_root_prefix()}")
        try:
            (root / "work").mkdir()
            yield root / "work"
        finally:
            _remove_root(root)
            os.close(_roots.pop(root))
            # The folder holds a lock file, which NFS keeps while it is open. So remove again, now that it is closed.
            shutil.rmtree(root, ignore_errors=True)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """During the block, make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that clean-up code runs.

    A signal that already has a handler, or is ignored, is left as it is.
    """

    def exit_process(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # A second signal must not cut the clean-up short.
        raise SystemExit(128 + number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if in_main_thread and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, exit_process)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def is_temporary_path(path: Path) -> bool:
    """Return whether `path` lies in a temporary folder that this module made, in any process on this host."""
    return any(part.startswith(_root_prefix()) for part in path.parts)


def reread_tmpdir() -> None:
    """Forget where temporary files go, so that a forked process follows the TMPDIR of its new environment."""
    tempfile.tempdir = None


def sweep() -> None:
    """Remove the temporary folders of this user's dead processes on this host."""
    _remove_dead_roots(Path(tempfile.gettempdir()), _root_prefix())


def sweep_inside(parent: Path) -> None:
    """Remove the folders that `folder_beside` made in `parent` for this user's dead processes on this host."""
    _remove_dead_roots(parent, f".{_root_prefix()}")


def _remove_dead_roots(parent: Path, prefix: str) -> None:
    for root in parent.glob(f"{prefix}*"):
        with suppress(OSError):  # Among others, the error of a lock that a live process holds.
            if root not in _roots and belongs_to_this_user(root):
                descriptor = _lock_root(root)
                shutil.rmtree(root, ignore_errors=True)
                os.close(descriptor)


def _root_prefix() -> str:
    """Return how the names of this host's root folders begin.

    Several hosts may share a temporary folder on a file system whose locks work only within each host.
    """
    return f"outlast-scratch-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _is_in_temporary_folder(root: Path) -> bool:
    return root.parent == Path(tempfile.gettempdir()) and root.name.startswith(_root_prefix())


def _make_root(parent: Path, prefix: str) -> Path:
    """Make and lock a root folder for this process in `parent`, after removing those of dead processes."""
    _remove_dead_roots(parent, prefix)
    while True:
        root = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        # Until the folder is locked, another process may take it for a dead one's and remove it.
        with suppress(BlockingIOError, FileNotFoundError):
            _roots[root] = _lock_root(root)
            break
    atexit.register(_remove_root, root)
    os.register_at_fork(after_in_child=_forget_parents_roots)
    return root


def _lock_root(root: Path) -> int:
    """Lock a root folder and return the descriptor that holds the lock. Raises OSError if it is locked or removed."""
    descriptor = os.open(root / _LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        lock(descriptor)
        if not os.path.samestat(os.fstat(descriptor), (root / _LOCK_FILE).stat()):
            raise FileNotFoundError(root / _LOCK_FILE)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_root(root: Path) -> None:
    if root in _roots:
        shutil.rmtree(root, ignore_errors=True)


def _forget_parents_roots() -> None:
    """Close a forked child's copies of the locks, so that it neither keeps its parent's folders nor removes them."""
    while _roots:
        _, descriptor = _roots.popitem()
        os.close(descriptor)
