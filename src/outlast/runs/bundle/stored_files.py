"""A run's own copies of the frames and functions that its job was given as Python objects.

Processes read these files from their machine's cache. The copy in `RUN/inputs` fills a cache that lacks one.
"""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from outlast.errors import DamagedError
from outlast.job.stored.files import StoredFile, partial_file, put_in_cache, stored_files_in
from outlast.runs import layout
from outlast.storage.hashed_files import check_file, scratch_folder, size_and_hash
from outlast.storage.records import Json
from outlast.storage.store import Store


def keep_stored_files(store: Store, job: Json) -> None:
    """Copy the job's stored files from the cache into the run, unless the run has intact copies."""
    for key, file in stored_files_in(job).items():
        if store.exists(_path_in_run(file)) and not _damage(store, file):
            continue
        with scratch_folder(store, layout.INPUTS) as scratch:
            # On a disk the store makes a hard link, and damage to the cache must not reach the run.
            copy = shutil.copyfile(file.require_cached(key), scratch / file.hash)
            store.write(_path_in_run(file), copy)


def link_stored_files(folder: Path, job: Json) -> None:
    """Link the job's cached files into a task's temporary folder, for a worker that has another cache to fetch."""
    (folder / layout.INPUTS).mkdir(exist_ok=True)
    for file in set(stored_files_in(job).values()):
        try:
            (folder / _path_in_run(file)).symlink_to(file.cache_path)
        except OSError:  # TMPDIR is on a file system without links.
            with suppress(FileNotFoundError):
                shutil.copyfile(file.cache_path, folder / _path_in_run(file))


def fetch_stored_files(store: Store, job: Json) -> None:
    """Copy the job's stored files from the run into the cache, unless the cache has intact copies.

    A file that is intact in neither place is left out of the cache, so that only work which reads it is refused.
    """
    for file in set(stored_files_in(job).values()):
        if file.cache_path.is_file() and size_and_hash(file.cache_path)["hash"] == file.hash:
            continue
        path = _path_in_run(file)
        with partial_file() as partial:
            try:
                check_file(store, path, {"size": store.size(path), "hash": file.hash}, copy_to=partial)
            except (FileNotFoundError, DamagedError):
                file.cache_path.unlink(missing_ok=True)
            else:
                put_in_cache(partial, file)


def damaged_stored_files(store: Store, job: Json) -> Iterator[str]:
    """Yield a sentence for each of the job's stored files that the run lacks, or holds with the wrong hash."""
    for key, file in stored_files_in(job).items():
        if problem := _damage(store, file):
            yield f"{problem}. It is the run's copy of {key}"


def _damage(store: Store, file: StoredFile) -> str | None:
    path = _path_in_run(file)
    try:
        check_file(store, path, {"size": store.size(path), "hash": file.hash})
    except FileNotFoundError:
        return f"{store.location(path)} is missing"
    except DamagedError as error:
        return str(error)
    return None


def _path_in_run(file: StoredFile) -> str:
    return f"{layout.INPUTS}/{file.hash}"
