"""File locks, flushing to disk, and the caches of network file systems."""

import fcntl
import os
import re
from pathlib import Path
from typing import IO

import psutil

_NETWORK_FILE_SYSTEM = re.compile(r"nfs4?|cifs|smb3|smbfs|fuse|fuse\.(?!fuse-overlayfs).*")
_DEFAULT_ACDIRMAX_SECONDS = 60


def lock(file: IO[str] | IO[bytes] | int) -> None:
    """Take the exclusive lock on an open file, or raise BlockingIOError if a lock on it is held elsewhere.

    The lock lasts until every copy of the descriptor is closed, so the kernel releases it when its holders die.
    """
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def try_lock(file: IO[str] | IO[bytes] | int) -> bool:
    """Take the exclusive lock on an open file without waiting, and return whether it was free."""
    try:
        lock(file)
    except BlockingIOError:
        return False
    return True


def lock_shared(file: IO[str] | IO[bytes] | int) -> None:
    """Take a shared lock on an open file, waiting for as long as somebody holds the exclusive lock."""
    fcntl.flock(file, fcntl.LOCK_SH)


def sync_file(file: IO[str] | IO[bytes]) -> None:
    """Flush an open file to the disk, so that its contents survive a power failure."""
    file.flush()
    os.fsync(file.fileno())


def sync_path(path: Path) -> None:
    """Flush a file's contents, or a folder's list of entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def belongs_to_this_user(path: Path) -> bool:
    """Return whether this user owns `path`. A symbolic link never counts, since anybody can point one at our files."""
    return not path.is_symlink() and path.stat().st_uid == os.geteuid()


def refresh_folder(folder: Path) -> None:
    """Make an NFS client ask the server about `folder`, and forget the entries it has cached if they have changed."""
    os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def stale_seconds(path: Path) -> float:
    """Return how long a file that another machine has written under `path` may still look absent here.

    That is 0 on a local disk. On a network file system it is the time for which the client trusts its cached
    attributes of a folder (`acdirmax` in nfs(5)), and one second more.
    """
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of several mounts at one place, the last one listed hides the others.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if not innermost or not _NETWORK_FILE_SYSTEM.fullmatch(innermost.fstype):
        return 0
    if option := re.search(r"\bacdirmax=(\d+)", innermost.opts):
        return int(option[1]) + 1
    return _DEFAULT_ACDIRMAX_SECONDS + 1
