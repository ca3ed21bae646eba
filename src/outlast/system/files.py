"""File locks, flushing to disk, and the ways in which network file systems and cloud drives differ from a disk."""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import psutil

_NETWORK_FILE_SYSTEM = re.compile(r"nfs4?|cifs|smb3|smbfs|fuse|fuse\.(?!fuse-overlayfs).*")
_DEFAULT_ACDIRMAX_SECONDS = 60
_GOOGLE_DRIVE = "fuse.drive"
"""The type of file system as which Colab mounts Google Drive."""
CLOUD_DRIVES = (_GOOGLE_DRIVE, "fuse.rclone")
"""The types of the mounts that keep writes on this machine, and upload them later in any order.

No call waits for an upload, not even fsync, so the changes of the last minutes may be lost with the machine.
"""


class _Mount(NamedTuple):
    fstype: str
    options: str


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


@contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """Hold the exclusive lock on a folder during the block, after waiting for whoever on this machine holds it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def sync_file(file: IO[str] | IO[bytes]) -> None:
    """Flush an open file to the disk, so that its contents survive a power failure."""
    file.flush()
    _sync(file.fileno())


def sync_path(path: Path) -> None:
    """Flush a file's contents, or a folder's list of entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    """Flush to the disk itself. On macOS, fsync stops at the drive's cache, which may lose or reorder the writes."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # Network file systems lack it.
                raise
    os.fsync(descriptor)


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
    mount = _mount_of(path)
    if not _NETWORK_FILE_SYSTEM.fullmatch(mount.fstype):
        return 0
    if option := re.search(r"\bacdirmax=(\d+)", mount.options):
        return int(option[1]) + 1
    return _DEFAULT_ACDIRMAX_SECONDS + 1


def file_system_type(path: Path) -> str:
    """Return the type of the file system that holds an absolute path now, such as `ext4` or `fuse.sshfs`."""
    return _mount_of(path).fstype


def has_trash(path: Path) -> bool:
    """Return whether a file that is deleted under `path` goes to a trash, where it still counts against the quota."""
    return _mount_of(path).fstype == _GOOGLE_DRIVE


def _mount_of(path: Path) -> _Mount:
    """Return the type and the options of the file system that holds an absolute path."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of several mounts at one place, the last one listed hides the others.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return _Mount(innermost.fstype, innermost.opts) if innermost else _Mount("", "")
