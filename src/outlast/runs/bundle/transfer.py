"""Carrying a job's local files to machines that share nothing with its user but the run folder.

The files are stored in the run folder by their hashes. The journal and the tasks name them by path, so every machine
puts them in a local folder with the same path. On the user's own machine, that folder holds symbolic links.
"""

import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from outlast.errors import InputError
from outlast.job.loader import validate_job
from outlast.job.paths import map_paths
from outlast.job.settings.job import Job
from outlast.job.uploads import UPLOAD_PREFIX, is_inner_path
from outlast.runs import layout
from outlast.runs.bundle.files import collect_upload
from outlast.runs.bundle.stored_files import fetch_stored_files
from outlast.storage.hashed_files import check_file, digest, scratch_folder, size_and_hash
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.system.files import belongs_to_this_user
from outlast.system.scratch import SAME_ON_EVERY_MACHINE

_FOLDER_PREFIX = f"{SAME_ON_EVERY_MACHINE}/outlast-inputs-"
_FOLDER_PATTERN = _FOLDER_PREFIX + "[0-9a-f]{16}"


@dataclass(frozen=True)
class InputBundle:
    """A job together with the local files that have to travel with it."""

    job: Job
    """The job, with the paths of those files changed to point into `folder`."""
    folder: Path
    """Where every machine puts the files."""
    files: dict[str, Path]
    """The user's own path of each file, by its name in `folder`."""

    @classmethod
    def of(cls, job: Job, url: str, shared: list[str]) -> Self:
        """Collect the files that a job needs for the run at `url`. Files in a `shared` folder do not travel."""
        tree, files = collect_upload(job, {"trusted": True, "allowed": shared}, include_stored=False)
        folder = Path(_FOLDER_PREFIX + digest(url.encode())[:16])
        moved = map_paths(tree, lambda _key, _kind, path: re.sub(f"^{UPLOAD_PREFIX}", f"{folder}/", path))
        return cls(validate_job(moved, job.places), folder, files)

    def link(self) -> None:
        """Fill `folder` here with links to the user's files, so that set-up sees what other machines will."""
        _prepare_folder(self.folder, set(self.files))
        for name, file in self.files.items():
            partial = _partial_path(self.folder / name)
            partial.symlink_to(file)
            partial.replace(self.folder / name)

    def with_original_paths(self, message: str) -> str:
        """Return a message with each path in `folder` replaced by the path under which the user knows that file."""
        # Longest first, since one name may be the beginning of another.
        for name in sorted(self.files, key=len, reverse=True):
            message = message.replace(str(self.folder / name), str(self.files[name]))
        return message

    def send(self, store: Store) -> None:
        """Store the files that the run folder does not have yet, and then the list that `fetch_inputs` reads."""
        listing = {name: size_and_hash(file) for name, file in self.files.items()}
        file_by_hash = {stored["hash"]: self.files[name] for name, stored in listing.items()}
        already_stored = set(store.names(layout.INPUTS))
        for file_hash, file in file_by_hash.items():
            if file_hash in already_stored:
                continue
            with scratch_folder(store, layout.INPUTS) as scratch:
                # On a disk the stored file is a hard link to its source, and the user may go on to edit the original.
                source = shutil.copyfile(file, scratch / file_hash) if store.is_local else file
                store.write(f"{layout.INPUTS}/{file_hash}", source)
        executable = [name for name, file in self.files.items() if os.access(file, os.X_OK)]
        store.write_json(layout.INPUT_LISTING, {"folder": str(self.folder), "files": listing, "executable": executable})


def fetch_inputs(store: Store, job: Json) -> None:
    """Copy the files that travelled with a run's job from the run folder to the local paths that the job names.

    Files that are already in place are kept. The job's frames and functions from Python go to this machine's cache.
    """
    fetch_stored_files(store, job)
    if not re.search(_FOLDER_PATTERN, str(job)):
        return
    listing = store.read_json(layout.INPUT_LISTING)
    if not listing:
        return
    folder = Path(listing["folder"])
    files = listing["files"]
    if not re.fullmatch(_FOLDER_PATTERN, str(folder)) or not all(map(is_inner_path, files)):
        raise InputError(f"{store.location(layout.INPUT_LISTING)} names a file outside the job's own folder.")
    _prepare_folder(folder, set(files))
    for name, stored in files.items():
        target = folder / name
        if target.is_file() and size_and_hash(target) == stored:
            continue
        partial = _partial_path(target)
        check_file(store, f"{layout.INPUTS}/{stored['hash']}", stored, copy_to=partial)
        partial.chmod(0o755 if name in listing["executable"] else 0o644)
        partial.replace(target)


def _prepare_folder(folder: Path, wanted: set[str]) -> None:
    """Create the private folder for a job's files, and remove from it any file whose name is not `wanted`.

    Otherwise a file that the user has since removed from a folder of data would still be read.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    if not belongs_to_this_user(folder):
        raise InputError(
            f"{folder} belongs to another user of this machine, and this run needs it. Ask them to remove it."
        )
    for parent, _, names in os.walk(folder):
        for name in names:
            file = Path(parent, name)
            # A hidden file may be the partial copy that another process is writing.
            if not name.startswith(".") and file.relative_to(folder).as_posix() not in wanted:
                file.unlink(missing_ok=True)


def _partial_path(target: Path) -> Path:
    """Create the folder of `target`, and return an unused hidden path in it, to be renamed to `target` later."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{uuid.uuid4().hex}")
