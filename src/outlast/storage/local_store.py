"""A run folder on a file system, which other machines may be writing to as well.

An NFS client answers "no such file" from memory for as long as it trusts the attributes of the folder (`acdirmax` in
nfs(5), 60 s by default). Opening a folder makes the client fetch its attributes, and forget the folder's entries if
they have changed.
"""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from outlast.storage.backend import FileInfo
from outlast.system.files import CLOUD_DRIVES, file_system_type, has_trash, refresh_folder, stale_seconds, sync_path

T = TypeVar("T")
_PARTIAL_SUFFIX = ".outlast-partial"
# NFS and FUSE give a name of this form to a file that is deleted or replaced while a process still has it open.
_DELETED_BUT_OPEN = re.compile(r"\.(nfs|fuse_hidden)[0-9a-f]{8,}")
_ERRORS_WITHOUT_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class LocalStore:
    """The `Backend` for a folder. It writes each file under a temporary name, and then renames or links it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lacks_hard_links = False
        """Whether `create` has had to do without a hard link. It then keeps apart only this machine's processes."""

    @property
    def is_on_cloud_drive(self) -> bool:
        return self._first_type in CLOUD_DRIVES

    @cached_property
    def _first_type(self) -> str:
        """The type of the folder's file system when it was first used."""
        return file_system_type(self.root)

    def check_mounted(self) -> None:
        """Raise the error of a dead FUSE mount if the folder was on such a mount, and that has been taken away.

        The bare disk beneath would answer that the run's files are missing, and take new ones that a remount hides.
        """
        first_type = self._first_type
        # Beneath an automounter, the next access brings the mount back.
        if first_type.startswith("fuse") and file_system_type(self.root) not in (first_type, "autofs"):
            raise OSError(errno.ENOTCONN, "its file system is no longer mounted")

    def read(self, path: str, start: int = 0, size: int = -1) -> bytes:
        def read_range(target: Path) -> bytes:
            with target.open("rb") as file:
                file.seek(start)
                return file.read(size)

        return _bypassing_nfs_cache(read_range, self.root / path)

    def size(self, path: str) -> int:
        return _bypassing_nfs_cache(Path.stat, self.root / path).st_size

    def files(self, folder: str) -> dict[str, FileInfo]:
        found = {}
        for parent, folders, names in os.walk(self.root / folder):
            links_to_folders = [name for name in folders if Path(parent, name).is_symlink()]
            for name in (*names, *links_to_folders):
                if _DELETED_BUT_OPEN.fullmatch(name):
                    continue
                file = Path(parent, name)
                with suppress(FileNotFoundError):
                    stat = file.lstat()
                    found[file.relative_to(self.root).as_posix()] = FileInfo(stat.st_size, (stat.st_dev, stat.st_ino))
        return found

    def names(self, folder: str) -> list[str]:
        try:
            names: list[str] = _bypassing_nfs_cache(os.listdir, self.root / folder)
        except FileNotFoundError:
            return []
        return [name for name in names if not name.endswith(_PARTIAL_SUFFIX) and not _DELETED_BUT_OPEN.fullmatch(name)]

    def write(self, path: str, data: bytes | memoryview | Path, durable: bool) -> None:
        with self._partial_file(path, data, durable) as partial:
            partial.replace(self.root / path)

    def create(self, path: str, data: bytes) -> None:
        """Write a new file, or raise FileExistsError. Unlike a rename, a hard link fails if the name is taken."""
        with self._partial_file(path, data, durable=True) as partial:
            # rclone refuses a link with the error of a failing disk, so no link is tried on a cloud drive.
            self.lacks_hard_links = self.is_on_cloud_drive or not _try_link(partial, self.root / path)
            if self.lacks_hard_links:
                _rename_if_absent(partial, self.root / path)

    def delete(self, path: str) -> None:
        target = self.root / path
        with suppress(FileNotFoundError):
            _bypassing_nfs_cache(Path.lstat, target)
            if self.is_on_cloud_drive and has_trash(self.root):
                _empty_files_under(target)
            if target.is_symlink() or not target.is_dir():
                target.unlink()
                return
            shutil.rmtree(target, ignore_errors=True)
            # A file that NFS keeps for a reader goes by itself later. For any other leftover, raise the real error.
            if any(not _DELETED_BUT_OPEN.fullmatch(file.name) for file in _files_under(target)):
                shutil.rmtree(target)

    def remove_partial_files(self, folder: str) -> None:
        for file in _files_under(self.root / folder):
            if file.name.endswith(_PARTIAL_SUFFIX):
                with suppress(OSError):
                    file.unlink()

    def stale_seconds(self) -> float:
        """Return how long a new file may stay hidden. On FUSE, or on NFS with `nocto`, only waiting makes it appear."""
        return stale_seconds(self.root)

    @contextmanager
    def _partial_file(self, path: str, data: bytes | memoryview | Path, durable: bool) -> Iterator[Path]:
        """Yield a complete copy of `data` under a temporary name beside `path`, for the caller to put in place.

        If `durable`, the copy is flushed to the disk before the block, and the folders that lead to it after the block.
        """
        folder = (self.root / path).parent
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}"
        try:
            if isinstance(data, Path):
                link_or_copy(data, partial)
            else:
                partial.write_bytes(data)
            if durable:
                sync_path(partial)
            yield partial
            if durable:
                for parent in Path(path).parents:
                    sync_path(self.root / parent)
        except FileNotFoundError:
            if isinstance(data, Path) and not data.exists():
                raise
            # Another process removed the copy as a dead writer's, or NFS sent the rename twice. In both cases writing
            # again is right, so raise an error that is retried.
            raise OSError("the file went away while it was written") from None
        finally:
            partial.unlink(missing_ok=True)


def _bypassing_nfs_cache(operation: Callable[[Path], T], target: Path) -> T:
    """Return `operation(target)`. If the file seems missing or stale, refresh the folders above it and try again."""
    try:
        return operation(target)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE) or target == target.parent:
            raise
    with suppress(PermissionError):  # A folder above the run may allow passing through, but not opening.
        _bypassing_nfs_cache(refresh_folder, target.parent)
    return operation(target)


def _try_link(source: Path, target: Path) -> bool:
    """Make `target` a hard link to `source` and return True, or return False if the file system has no hard links."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _ERRORS_WITHOUT_LINKS:
            raise
        return False
    return True


def _rename_if_absent(partial: Path, target: Path) -> None:
    """Rename a partial file to `target` in the same folder, or raise FileExistsError if that name is taken.

    A rename replaces its target, so a rival must not rename between our look and our own rename. Each writer therefore
    first deletes all other partial files in the folder. Of two rivals, the later one to list the folder sees the
    other's file. Either it deletes that file, whose rename then fails and is tried again, or it finds `target` there.
    Unlike a lock, this lets no paused or killed writer hold the others up.
    """
    # `glob` and `exists` are not used, because they can take an error of the disk for a file's absence.
    for rival in list(partial.parent.iterdir()):
        if rival.name.endswith(_PARTIAL_SUFFIX) and rival != partial:
            rival.unlink(missing_ok=True)
    try:
        target.lstat()
    except FileNotFoundError:
        partial.rename(target)
    else:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))


def _empty_files_under(folder: Path) -> None:
    """Cut the files in a folder that is about to be deleted to no bytes, so that they take no room in the trash."""
    if folder.is_symlink():
        return
    for file in _files_under(folder):
        with suppress(FileNotFoundError):
            if not file.is_symlink() and not _DELETED_BUT_OPEN.fullmatch(file.name):
                os.truncate(file, 0)


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        for name in names:
            yield Path(parent, name)


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Make `target` a hard link to `source`, or a copy where a link cannot be made."""
    try:
        os.link(source, target)
    except OSError:
        # The link may exist after all: NFS can send the request twice, and report the second answer.
        with suppress(shutil.SameFileError):
            shutil.copyfile(source, target)
