"""Uploaded files. Each is stored once for its user under its SHA-256, and hard-linked into the runs that use it.

Only plain files arrive, one in each request. There is no archive to unpack, and so no link or `..` inside one.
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
from outlast.system.files import sync_file, sync_path

PARTIAL_SUFFIX = ".partial"


def require_hard_links(file: Path) -> None:
    """Raise InputError unless a file in the server's folder can be linked, as uploads are linked into their runs."""
    link = file.with_suffix(".link")
    link.unlink(missing_ok=True)
    try:
        os.link(file, link)
    except OSError:
        raise InputError(f"{file.parent} has no hard links, which a server needs. Choose another --dir.") from None
    link.unlink()


async def receive(
    uploads_folder: Path, sha256: str, chunks: AsyncIterator[bytes], max_unused_bytes: int, executable: bool
) -> None:
    """Store a request's body as a read-only file named `sha256`, or raise InputError if that is not its hash."""
    uploads_folder.mkdir(parents=True, exist_ok=True)
    partial = uploads_folder / f"{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    hasher = hashlib.sha256()
    try:
        with partial.open("wb") as file:
            async for chunk in chunks:
                hasher.update(chunk)
                await run_in_threadpool(file.write, chunk)
            if hasher.hexdigest() != sha256:
                raise InputError("The file does not have that SHA-256. Did it change while it was sent? Try again.")
            await run_in_threadpool(sync_file, file)
        partial.chmod(0o555 if executable else 0o444)
        with suppress(FileExistsError):
            os.link(partial, uploads_folder / sha256)
    finally:
        partial.unlink(missing_ok=True)
    await run_in_threadpool(_delete_oldest_unused, uploads_folder, max_unused_bytes)


def _delete_oldest_unused(uploads_folder: Path, max_unused_bytes: int) -> None:
    """Delete the oldest uploads that no run links to, until the remaining ones fit in `max_unused_bytes`."""
    unused = []
    for file in os.scandir(uploads_folder):
        if file.name.endswith(PARTIAL_SUFFIX):
            continue
        with suppress(FileNotFoundError):
            stat = file.stat()
            if stat.st_nlink == 1:
                unused.append((stat.st_mtime_ns, stat.st_size, file.name))
    total_bytes = 0
    for _, size, name in sorted(unused, reverse=True):
        total_bytes += size
        if total_bytes > max_unused_bytes:
            (uploads_folder / name).unlink(missing_ok=True)


def unshared_sizes(inputs_folder: Path) -> dict[int, int]:
    """Return the size, by inode, of each of a run's uploaded files that no other run uses."""
    stats = [file.stat() for file in inputs_folder.rglob("*") if file.is_file()]
    links_in_this_run = Counter(stat.st_ino for stat in stats)
    # One further link is the copy in the user's folder of uploads.
    return {stat.st_ino: stat.st_size for stat in stats if stat.st_nlink <= links_in_this_run[stat.st_ino] + 1}


def delete_if_unused(uploads_folder: Path, inodes: Container[int]) -> None:
    """Delete the uploads that have these inodes, unless a run links to them."""
    for file in uploads_folder.glob("*"):
        with suppress(FileNotFoundError):
            stat = file.stat()
            if stat.st_ino in inodes and stat.st_nlink == 1:
                file.unlink()


def check_names(hash_by_name: Mapping[str, str]) -> None:
    """Raise InputError if the name of a job's file would leave the run's folder, or collide with another name."""
    for name in hash_by_name:
        if not is_inner_path(name):
            raise InputError(f"{name!r:.200} cannot name an uploaded file. Use a short relative path without `..`.")
    # Some file systems take A and a for one name, and a check of the one file would then miss the other.
    folders = {str(parent) for name in hash_by_name for parent in PurePosixPath(name).parents}
    all_names = [*hash_by_name, *folders]
    if len({name.casefold() for name in all_names}) < len(all_names):
        raise InputError("Two uploaded files or folders have one name, or differ only in case. Rename one.")


def locate(uploads_folder: Path, hash_by_name: Mapping[str, str], max_bytes: int) -> dict[str, Path]:
    """Return the stored path of each of a job's files, by name. Refuse the job if any are missing, or too large."""
    hashes = set(hash_by_name.values())
    size_by_hash = {}
    for sha256 in hashes:
        with suppress(FileNotFoundError):
            size_by_hash[sha256] = (uploads_folder / sha256).stat().st_size
    if sum(size_by_hash.values()) > max_bytes:
        raise RefusedError(413, f"The job's files are over this server's limit of {max_bytes / 1e6:,.0f} MB.")
    if missing := sorted(hashes - size_by_hash.keys()):
        raise RefusedError(409, "Upload the missing files, and submit the job again.", missing=missing)
    return {name: uploads_folder / sha256 for name, sha256 in hash_by_name.items()}


def link_into_run(file_by_name: Mapping[str, Path], inputs_folder: Path) -> None:
    """Hard-link uploaded files into a run's folder of inputs, under the job's names, and flush the links to disk."""
    shutil.rmtree(inputs_folder, ignore_errors=True)  # A server that was killed before its commit may have left one.
    inputs_folder.mkdir(parents=True)
    changed_folders = {inputs_folder.parent, inputs_folder}
    for name, file in file_by_name.items():
        link = inputs_folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        changed_folders.update(inputs_folder / parent for parent in Path(name).parents)
        try:
            os.link(file, link)
        except FileNotFoundError:
            message = "A file has been dropped to make room. Upload it again."
            raise RefusedError(409, message, missing=[file.name]) from None
    for folder in changed_folders:
        sync_path(folder)
