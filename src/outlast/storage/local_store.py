"""A run folder on a file system, which may be one that other machines write too.

An NFS client answers "no such file" from memory for as long as it trusts the attributes of the folder (`acdirmax` in
nfs(5), 60 s by default). Opening a folder makes it fetch them, and forget the folder's entries if they have changed.
"""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

T = TypeVar("T")
_PARTIAL = ".outlast-partial"
# What NFS renames a deleted or replaced file to while a process has it open.
_STILL_OPEN = re.compile(r"\.nfs[0-9a-f]{8,}")
_NETWORK_FILE_SYSTEM = re.compile(r"nfs4?|cifs|smb3|smbfs|fuse|fuse\.(?!fuse-overlayfs).*")


class FileInfo(NamedTuple):
    size: int
    identity: object
    """Equal for the hard links of one file."""


class LocalStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        def read(target: Path) -> bytes:
            with target.open("rb") as file:
                file.seek(start)
                return file.read(size)

        return _uncached(read, self.root / path)

    def size(self, path: str) -> int:
        return _uncached(Path.stat, self.root / path).st_size

    def files(self, folder: str) -> dict[str, FileInfo]:
        found = {}
        for parent, folders, names in os.walk(self.root / folder):
            links = [name for name in folders if Path(parent, name).is_symlink()]
            for file in (Path(parent, name) for name in (*names, *links) if not _STILL_OPEN.fullmatch(name)):
                with suppress(FileNotFoundError):
                    stat = file.lstat()
                    found[file.relative_to(self.root).as_posix()] = FileInfo(stat.st_size, (stat.st_dev, stat.st_ino))
        return found

    def names(self, folder: str) -> list[str]:
        try:
            names: list[str] = _uncached(os.listdir, self.root / folder)
        except FileNotFoundError:
            return []
        return [name for name in names if not name.endswith(_PARTIAL) and not _STILL_OPEN.fullmatch(name)]

    def write(self, path: str, data: bytes | memoryview | Path, durable: bool) -> None:
        with self._partial(path, data, durable) as partial:
            partial.replace(self.root / path)

    def create(self, path: str, data: bytes) -> None:
        with self._partial(path, data, durable=True) as partial:
            try:
                os.link(partial, self.root / path)
            except OSError as error:
                if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise NotImplementedError("the file system has no hard links") from None
                raise

    def delete(self, path: str) -> None:
        target = self.root / path
        with suppress(FileNotFoundError):
            _uncached(Path.lstat, target)
            if target.is_symlink() or not target.is_dir():
                return target.unlink()
            shutil.rmtree(target, ignore_errors=True)
            # A file that NFS keeps for its reader goes by itself. Anything else that is left has an error to show.
            if any(not _STILL_OPEN.fullmatch(file.name) for file in _files(target)):
                shutil.rmtree(target)

    def remove_partial_files(self, folder: str) -> None:
        for file in _files(self.root / folder):
            if file.name.endswith(_PARTIAL):
                with suppress(OSError):
                    file.unlink()

    def stale_seconds(self) -> float:
        """Opening a folder does not help on NFS with `nocto`, or on FUSE. There only time does."""
        mounts = [mount for mount in psutil.disk_partitions(all=True) if self.root.is_relative_to(mount.mountpoint)]
        ours = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
        if not ours or not _NETWORK_FILE_SYSTEM.fullmatch(ours.fstype):
            return 0
        option = re.search(r"\bacdirmax=(\d+)", ours.opts)
        return (int(option[1]) if option else 60) + 1

    @contextmanager
    def _partial(self, path: str, data: bytes | memoryview | Path, durable: bool) -> Iterator[Path]:
        """A complete copy of `data` beside `path`, for the caller to put in place."""
        folder = (self.root / path).parent
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}{_PARTIAL}"
        try:
            if isinstance(data, Path):
                link_or_copy(data, partial)
            else:
                partial.write_bytes(data)
            if durable:
                sync(partial)
            yield partial
            if durable:
                for parent in Path(path).parents:
                    sync(self.root / parent)
        except FileNotFoundError:
            if isinstance(data, Path) and not data.exists():
                raise
            # It was taken for a dead writer's, or NFS sent a rename twice. Writing again is right in both cases.
            raise OSError("the file went away while it was written") from None
        finally:
            partial.unlink(missing_ok=True)


def _uncached(operation: Callable[[Path], T], target: Path) -> T:
    """Does not take the client's word that `target` is absent, or that it was replaced under us."""
    try:
        return operation(target)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE) or target == target.parent:
            raise
    with suppress(PermissionError):  # a folder above the run may let us through and not in
        _uncached(lambda folder: os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)), target.parent)
    return operation(target)


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:
        with suppress(shutil.SameFileError):  # NFS sent the link twice, and reported the second answer
            shutil.copyfile(source, target)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
