"""Telling the files that a run wrote from those that somebody else put in its folder.

A checkpoint's manifest and an export's entry list their files. All other files are recognised by the form of their
paths, which `_PATHS` gives for every writer. A file that is neither listed nor recognised is never deleted.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from outlast.runs import layout
from outlast.runs.journal.entries import Files
from outlast.runs.journal.messages import ExitReport
from outlast.runs.journal.state import RunState
from outlast.runs.maintenance.export_links import is_as_written
from outlast.runs.manifest import files_of
from outlast.storage.backend import FileInfo
from outlast.storage.store import Store

_TASK = r"(attempts/\d+|evals/[^/]+/\d+|exports/_tries/\d+)"
_PROCESS = r"(rank-\d+|eval|export|score)"
_SEGMENT = r"\d{6}\.jsonl"
_HASH = "[0-9a-f]{32}"
_PATHS = (
    rf"journal/(\d{{8}}\.json|probe-{_HASH})",
    r"snapshots/\d{8}\.json",
    r"claims/(\d+/(lease|stop|waiting)|set-up)\.json",
    r"nodes/(leader|node)-[0-9a-f]{16}\.json",
    r"slurm/(\d+\.json|slurm-\d+\.out)",
    r"requests/([a-z0-9-]+-[0-9a-f]{10}|ap-[\w-]+)\.json",  # a Kubernetes job's name, or a Modal app's id
    rf"inputs/({_HASH}|files\.json)",
    r"set-aside/[0-9a-f]{8}/.+",
    rf"prompts/{_HASH}\.npy",
    r"audit/latest\.json",
    rf"dependents/{_HASH}\.json",
    rf"{_TASK}/(task\.json|endings/{_PROCESS}\.json|logs/{_PROCESS}/{_SEGMENT})",
    rf"({_TASK}|inputs)/scratch-[0-9a-f]{{8}}/.+",
    rf"attempts/\d+/(progress\.json|rendezvous\.json|(metrics|rollouts)/{_SEGMENT})",
    r"attempts/\d+/(columns/\d{6}\.f64|receipts/\d{8}-\d+\.json)",
    r"evals/(?P<eval>[^/]+)/\d+/rows/(?P=eval)\.(jsonl|details\.json)",
    r"trackers/(wandb|tensorboard|webhook)-(follower|caught-up|cursor)\.json",
    r"trackers/tensorboard/(train|evals)/events\.out\.tfevents\.[\d.]+",
    r"trackers/wandb/((offline-)?run-[^/]+/.+|latest-run|debug[\w.-]*\.log)",
    rf"(.+/)?\.{_HASH}\.outlast-partial",
)
_KNOWN_PATH = re.compile("|".join(_PATHS), re.DOTALL)
_IN_CHECKPOINT = re.compile(r"attempts/(\d+)/checkpoints/(\d{8})/(.+)", re.DOTALL)
_FILE_OF_A_RANK = re.compile(r"\w*-(\d+)\.safetensors|part-(\d+)\.json|folder-(\d+)/.+", re.DOTALL)
_IN_EXPORT = re.compile(r"(exports/_tries/\d+)/model/(.+)", re.DOTALL)
_ROWS_OF_EXPORT = re.compile(r"exports/_tries/\d+/rows/([^/]+)\.(?:jsonl|details\.json)")
# The second form is a named folder that a newer export has pushed aside.
_IN_NAMED_FOLDER = re.compile(r"exports/(?:([^/_][^/]*)|_([^/]+)-before-step-\d+-[0-9a-f]{6})/(.+)", re.DOTALL)


@dataclass(frozen=True)
class Inventory:
    """The files under some folders of a run, by their paths in the run."""

    own: dict[str, FileInfo]
    """The files that the run wrote."""
    foreign: dict[str, FileInfo]
    """The files that somebody else wrote or changed."""

    @property
    def own_bytes(self) -> int:
        """The bytes that deleting the run's own files would free. A file with a foreign hard link frees nothing."""
        staying = {file.identity for file in self.foreign.values()}
        return sum(file.size for file in set(self.own.values()) if file.identity not in staying)

    def has_own_files_in(self, folder: str) -> bool:
        """Return whether any file that the run wrote lies under `folder`."""
        return any(path.startswith(f"{folder}/") for path in self.own)

    def deletions(self, folder: str) -> list[str]:
        """Return the fewest paths whose deletion removes the run's own files from `folder`, and no other files."""
        if folder in self.foreign:
            return []
        with_foreign_files = _folders_above(self.foreign)
        if folder not in with_foreign_files:
            return [folder]
        paths = {_highest_outside(path, with_foreign_files) for path in self.own if path.startswith(f"{folder}/")}
        # Manifests and exit reports list the run's files. They go last, so that a killed deletion can be repeated.
        return sorted(paths, key=lambda path: (path.endswith((layout.MANIFEST, "/endings")), path))

    def foreign_names(self) -> list[str]:
        """Return a short list of the foreign files for people. A folder with no file of the run's is named as one."""
        runs_folders = _folders_above(self.own) | set(layout.FOLDERS)
        return sorted({_highest_outside(path, runs_folders) for path in self.foreign})


def take_inventory(store: Store, state: RunState, folders: Iterable[str] = ("",)) -> Inventory:
    """List the files under some folders of a run, or all its files, and sort them into its own and foreign ones."""
    files = {path: file for folder in folders for path, file in store.files(folder).items()}
    ownership = _Ownership(store, state)
    own = {path: file for path, file in files.items() if ownership.is_own(path, file)}
    foreign = {path: file for path, file in files.items() if path not in own}
    return Inventory(own, foreign)


def _folders_above(paths: Iterable[str]) -> set[str]:
    """Return every folder that contains one of the paths, at any depth."""
    return {str(folder) for path in paths for folder in PurePosixPath(path).parents}


def _highest_outside(path: str, folders: set[str]) -> str:
    """Return the highest folder above `path` that is not one of `folders`, or else `path` itself."""
    from_the_top = (str(folder) for folder in reversed(PurePosixPath(path).parents[:-1]))
    return next((folder for folder in from_the_top if folder not in folders), path)


class _Ownership:
    """Decides whether a run wrote a file. It caches the manifests that it has read and the hashes it has checked."""

    def __init__(self, store: Store, state: RunState) -> None:
        self._store = store
        self._state = state
        self._manifests: dict[str, set[str] | None] = {}
        self._unchanged: dict[tuple[FileInfo, str], bool] = {}
        self._exports: defaultdict[str, list[Files]] = defaultdict(list)
        self._evals = set(state.job.get("evals", ()))
        for result in state.results.values():
            if result.work.kind == "export":
                self._exports[result.work.name].append(result.files)
            else:
                self._evals.add(result.work.name)

    def is_own(self, path: str, file: FileInfo) -> bool:
        """Return whether the run wrote the file at `path`. An export's file must also be unchanged since."""
        if _KNOWN_PATH.fullmatch(path):
            return True
        if match := _IN_CHECKPOINT.fullmatch(path):
            attempt, step, name = match.groups()
            return self._is_of_checkpoint(int(attempt), int(step), name)
        if match := _IN_EXPORT.fullmatch(path):
            try_path, name = match.groups()
            return self._is_of_export(try_path, name, file)
        if match := _ROWS_OF_EXPORT.fullmatch(path):
            return match[1] in self._evals
        if match := _IN_NAMED_FOLDER.fullmatch(path):
            export, export_moved_aside, name = match.groups()
            versions = self._exports.get(export or export_moved_aside, [])
            return any(self._is_listed(path, file, name, files) for files in versions)
        return self._is_link_to_export(path)

    def _is_of_checkpoint(self, attempt: int, step: int, name: str) -> bool:
        """Return whether a file belongs to a checkpoint, by its manifest, or else by being named as a rank's file."""
        if listed := self._manifest_names(layout.checkpoint(attempt, step)):
            return name in listed
        match = _FILE_OF_A_RANK.fullmatch(name)
        if not match:
            return name == layout.MANIFEST
        rank = int(match[1] or match[2] or match[3])
        return all(rank < recorded.ranks for recorded in self._state.attempts if recorded.number == attempt)

    def _manifest_names(self, folder: str) -> set[str] | None:
        """Return the names of a checkpoint's files, its manifest included, or None if it has no readable manifest."""
        if folder not in self._manifests:
            manifest = self._store.read_json(f"{folder}/{layout.MANIFEST}")
            try:
                self._manifests[folder] = {layout.MANIFEST, *files_of(manifest["ranks"])}
            except (TypeError, KeyError):  # The save was cut short, or its manifest is damaged.
                self._manifests[folder] = None
        return self._manifests[folder]

    def _is_of_export(self, try_path: str, name: str, file: FileInfo) -> bool:
        """Return whether a file belongs to an export's try, by the journal, or else by the worker's exit report."""
        path = f"{layout.exported(try_path)}/{name}"
        for result in self._state.results.values():
            if result.path == try_path and result.files:
                return self._is_listed(path, file, name, result.files)
        report = self._store.read_message(layout.exit_report(try_path, "export"), ExitReport)
        if report and report.files:
            return name == layout.CARD or self._is_listed(path, file, name, report.files)
        # If the export was never written whole, nobody was told of its folder, so all that is there is the run's.
        return try_path not in self._state.published

    def _is_listed(self, path: str, file: FileInfo, name: str, files: Files) -> bool:
        """Return whether `files` lists the file under `name`, with the size and hash that the file has now.

        People edit an export's card and save other weights over its own. A file that was changed is theirs.
        """
        if name not in files or file.size != files[name]["size"]:
            return False
        key = (file, files[name]["hash"])
        if key not in self._unchanged:
            self._unchanged[key] = is_as_written(self._store, path, files[name])
        return self._unchanged[key]

    def _is_link_to_export(self, path: str) -> bool:
        """Return whether `path` is `exports/<name>`, and is a symbolic link to a try of this run."""
        if not self._store.is_local or path.removeprefix("exports/") not in self._exports:
            return False
        link = Path(self._store.location(path))
        return link.is_symlink() and link.resolve().is_relative_to(self._store.location(layout.EXPORT_TRIES))
