"""A job's local files, for machines that share only the run folder with its user.

They are stored there by their hashes, and on every machine they lie in the same folder, since the journal and the
tasks name them by path. On the user's own machine that folder holds links.
"""

import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from outlast.errors import InputError
from outlast.job.loader import validate_job
from outlast.job.paths import map_paths
from outlast.job.settings.job import Job
from outlast.job.uploads import UPLOAD, is_inner_path
from outlast.runs import layout
from outlast.runs.bundle.files import pack
from outlast.storage.hashed_files import check_file, digest, scratch_folder, size_and_hash
from outlast.storage.records import Json
from outlast.storage.store import Store

_LISTING = f"{layout.INPUTS}/files.json"
_FOLDER = r"/tmp/outlast-inputs-[0-9a-f]{16}"


@dataclass(frozen=True)
class Luggage:
    job: Job
    """With its paths in `folder`."""
    folder: Path
    files: dict[str, Path]

    @classmethod
    def of(cls, job: Job, url: str, shared: list[str]) -> "Luggage":
        """What lies in a `shared` folder stays there."""
        tree, files = pack(job, {"trusted": True, "allowed": shared})
        folder = Path(f"/tmp/outlast-inputs-{digest(url.encode())[:16]}")
        placed = map_paths(tree, lambda _key, _kind, path: re.sub(f"^{UPLOAD}", f"{folder}/", path))
        return cls(validate_job(placed, job.places), folder, files)

    def link(self) -> None:
        """So that set-up here sees just what the other machines will."""
        _clear(self.folder, set(self.files))
        for name, file in self.files.items():
            (partial := _beside(self.folder / name)).symlink_to(file)
            partial.replace(self.folder / name)

    def in_own_words(self, message: str) -> str:
        """With the user's paths."""
        for name in sorted(self.files, key=len, reverse=True):
            message = message.replace(str(self.folder / name), str(self.files[name]))
        return message

    def send(self, store: Store) -> None:
        listing = {name: size_and_hash(file) for name, file in self.files.items()}
        there = set(store.names(layout.INPUTS))
        for hash, file in {each["hash"]: self.files[name] for name, each in listing.items()}.items():
            if hash not in there:
                with scratch_folder(store, layout.INPUTS) as scratch:
                    # On a disk the stored file is a hard link, and its user may go on to edit theirs.
                    store.write(
                        f"{layout.INPUTS}/{hash}", shutil.copyfile(file, scratch / hash) if store.is_local else file
                    )
        runnable = [name for name, file in self.files.items() if os.access(file, os.X_OK)]
        store.write_json(_LISTING, {"folder": str(self.folder), "files": listing, "executable": runnable})


def fetch_inputs(store: Store, job: Json) -> None:
    """Put the files in place that `job`, a run's own, names. For a job that has not travelled, nothing."""
    if not re.search(_FOLDER, str(job)) or not (listing := store.read_json(_LISTING)):
        return
    folder, files = Path(listing["folder"]), listing["files"]
    if not re.fullmatch(_FOLDER, str(folder)) or not all(map(is_inner_path, files)):
        raise InputError(f"{store.location(_LISTING)} names a file outside the job's own folder.")
    _clear(folder, set(files))
    for name, stored in files.items():
        if not (folder / name).is_file() or size_and_hash(folder / name) != stored:
            check_file(store, f"{layout.INPUTS}/{stored['hash']}", stored, copy_to=(partial := _beside(folder / name)))
            partial.chmod(0o755 if name in listing["executable"] else 0o644)
            partial.replace(folder / name)


def _clear(folder: Path, wanted: set[str]) -> None:
    """A file that has left a folder of data must not be read from an earlier visit."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise InputError(
            f"{folder} belongs to another user of this machine, and this run needs it. Ask them to remove it."
        )
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names if not name.startswith(".")):
            if file.relative_to(folder).as_posix() not in wanted:
                file.unlink(missing_ok=True)


def _beside(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{uuid.uuid4().hex}")
