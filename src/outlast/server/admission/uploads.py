"""Uploaded files. Each is stored once for its user under its SHA-256, and hard-linked into the runs that use it.

Only plain files arrive, one a request: there is no archive to unpack, and so no link or `..` inside one.
"""

import hashlib
import os
import shutil
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Container, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from starlette.concurrency import run_in_threadpool

from outlast.errors import InputError
from outlast.job.uploads import is_inner_path
from outlast.server.protocol import RefusedError
from outlast.storage.local_store import sync

PARTIAL = ".partial"


async def receive(folder: Path, sha256: str, chunks: AsyncIterator[bytes], limit: int, executable: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    partial, hasher = folder / f"{uuid.uuid4().hex}{PARTIAL}", hashlib.sha256()
    try:
        with partial.open("wb") as file:
            async for chunk in chunks:
                hasher.update(chunk)
                await run_in_threadpool(file.write, chunk)
            if hasher.hexdigest() != sha256:
                raise InputError("The file does not have that SHA-256. Did it change while it was sent? Try again.")
            file.flush()
            await run_in_threadpool(os.fsync, file.fileno())
        partial.chmod(0o555 if executable else 0o444)
        with suppress(FileExistsError):
            os.link(partial, folder / sha256)
    finally:
        partial.unlink(missing_ok=True)
    await run_in_threadpool(_drop_unused, folder, limit)


def _drop_unused(folder: Path, limit: int) -> None:
    """Files that no run uses may fill one job's limit; beyond that the oldest go."""
    unused = []
    for file in os.scandir(folder):
        with suppress(FileNotFoundError):
            if not file.name.endswith(PARTIAL) and (stat := file.stat()).st_nlink == 1:
                unused.append((stat.st_mtime_ns, stat.st_size, file.name))
    for _, size, name in sorted(unused, reverse=True):
        limit -= size
        if limit < 0:
            (folder / name).unlink(missing_ok=True)


def only_of(inputs: Path) -> dict[int, int]:
    """The size of each of a run's uploads that no other run uses, by its inode."""
    stats = [file.stat() for file in inputs.rglob("*") if file.is_file()]
    links = Counter(stat.st_ino for stat in stats)
    return {stat.st_ino: stat.st_size for stat in stats if stat.st_nlink <= links[stat.st_ino] + 1}


def drop(folder: Path, inodes: Container[int]) -> None:
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            if (stat := file.stat()).st_ino in inodes and stat.st_nlink == 1:
                file.unlink()


def check_names(files: Mapping[str, str]) -> None:
    for name in files:
        if not is_inner_path(name):
            raise InputError(f"{name!r:.200} cannot name an uploaded file. Use a short relative path without `..`.")
    # Some file systems take A and a for one name, and a check of the one would then miss the other.
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
    if len({name.casefold() for name in (*files, *folders)}) < len(files) + len(folders):
        raise InputError("Two uploaded files or folders have one name, or differ only in case. Rename one.")


def stored(folder: Path, files: Mapping[str, str], limit: int) -> dict[str, Path]:
    """Where each of a job's files is, once they have all arrived."""
    sizes = {}
    for sha256 in set(files.values()):
        with suppress(FileNotFoundError):
            sizes[sha256] = (folder / sha256).stat().st_size
    if sum(sizes.values()) > limit:
        raise RefusedError(413, f"The job's files are over this server's limit of {limit / 1e6:,.0f} MB.")
    if missing := sorted(set(files.values()) - sizes.keys()):
        raise RefusedError(409, "Upload the missing files, and submit the job again.", missing=missing)
    return {name: folder / sha256 for name, sha256 in files.items()}


def install(files: Mapping[str, Path], inputs: Path) -> None:
    shutil.rmtree(inputs, ignore_errors=True)  # left by a server that was killed before its commit
    inputs.mkdir(parents=True)
    for name, file in files.items():
        (inputs / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file, inputs / name)
        except FileNotFoundError:
            raise RefusedError(
                409, "A file has been dropped to make room. Upload it again.", None, [file.name]
            ) from None
    for folder in {inputs.parent, inputs, *(inputs / parent for name in files for parent in Path(name).parents)}:
        sync(folder)
