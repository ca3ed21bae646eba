"""Choosing the local files that a job needs on a server, or in a container.

Each path in the job gets a folder of the upload to itself, named after its setting. So the uploaded job is the same
wherever its files lie on the user's machine, and does not reveal where that is.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from outlast.errors import InputError
from outlast.job.paths import PathKind, map_paths
from outlast.job.settings.job import Job
from outlast.job.settings.matches import Function
from outlast.job.stored.files import StoredFile
from outlast.job.uploads import MAX_UPLOADED_FILES, UPLOAD_PREFIX, is_allowed, is_model_file, without_split
from outlast.job.yaml_files import parse_yaml, read_text
from outlast.runs import layout
from outlast.runs.views.reader import open_reader
from outlast.storage.records import Json

_WORKDIR = "workdir"
# A folder that has one of these is a run, a virtual environment or a server's folder.
_MARKS_OF_A_SKIPPED_FOLDER = {layout.JOURNAL, "pyvenv.cfg", "server.lock"}


def collect_upload(job: Job, account: Json, include_stored: bool = True) -> tuple[Json, dict[str, Path]]:
    """Return the job's settings with local paths changed to `upload://`, and the local files by their uploaded names.

    `account["trusted"]` says whether the user may run code there. `account["allowed"]` lists the folders that the other
    machine can read by itself, whose files are not uploaded. Without `include_stored`, neither are the frames and
    functions that the job names by `stored://` paths, for a machine that finds those in the run folder.
    """
    tree = job.model_dump(mode="json", exclude_unset=True)
    workdir = Path(tree.pop("workdir", None) or ".")
    upload = _Upload(workdir, account["trusted"], account["allowed"], include_stored)
    tree = map_paths(tree, upload.add_path)
    for name, settings in job.evals.items():
        if settings.type == "gauntlet":
            key = f"evals.{name}.data_root"
            if upload.add_gauntlet_data(key, settings.tasks, settings.data_root):
                tree["evals"][name]["data_root"] = f"{UPLOAD_PREFIX}{key}"
    eval_texts = _eval_texts_that_may_name_files(job)
    needs_workdir = _runs_users_code(job) or bool(eval_texts)
    if account["trusted"] and needs_workdir and upload.add_workdir([job.params, *eval_texts]):
        tree["workdir"] = f"{UPLOAD_PREFIX}{_WORKDIR}"
    return tree, upload.files


class _Upload:
    """Collects the files to upload for one job."""

    def __init__(self, workdir: Path, is_trusted: bool, allowed: list[str], include_stored: bool) -> None:
        self._workdir = workdir
        self._is_trusted = is_trusted
        self._allowed = allowed
        self._include_stored = include_stored
        self.files: dict[str, Path] = {}
        """The local path of each file, by its name in the upload."""

    def add_path(self, key: str, kind: PathKind, path: str) -> str:
        """Add the files that the setting `key` names by `path`, and return the value for the setting to have instead.

        A hub's name, a URL and a path that the other machine can read are returned unchanged.
        """
        if kind == "code" and not self._is_trusted:
            return path  # Code that may not run is not sent: the server refuses the setting.
        if stored := StoredFile.named_by(path):
            return self._add_stored(key, stored, path) if self._include_stored else path
        name = _file_part(path, kind)
        suffix = path.removeprefix(name)
        local = Path(name)
        if not local.is_absolute() or is_allowed(name, self._allowed):
            return path
        if kind == "code" and local.is_file():
            return self._add_code(key, local) + suffix
        if key.endswith(".data_root") and local.is_dir():
            return path  # `add_gauntlet_data` adds only the files that the tasks name.
        if kind == "model" and (local / layout.JOURNAL).is_dir():
            local = _hf_export_of(local, key)
        if local.is_file():
            self._add_files(key, local.parent, [local.name])
            return f"{UPLOAD_PREFIX}{key}/{local.name}"
        if local.is_dir():
            self._add_folder(key, local, is_model=kind == "model")
            return f"{UPLOAD_PREFIX}{key}{suffix}"
        if kind == "data" and (pattern := self._add_glob(key, local)):
            return f"{UPLOAD_PREFIX}{key}/{pattern}"
        if self._is_trusted:
            return path  # It may exist on the server.
        raise InputError(f"{key}: {path} does not exist here, and is not in a folder that the server allows.", key)

    def add_gauntlet_data(self, key: str, tasks: str, data_root: str | None) -> bool:
        """Add the data files that a gauntlet's file of tasks names, under `key`, and return whether there were any."""
        if not Path(tasks).is_file() or is_allowed(data_root or tasks, self._allowed):
            return False
        roots = [Path(data_root)] if data_root else [Path(tasks).parent, self._workdir]
        found = dict(_gauntlet_files(Path(tasks), roots))
        self.files |= {f"{key}/{name}": file for name, file in found.items()}
        return bool(found)

    def add_workdir(self, values: list[object]) -> bool:
        """Add the working folder's Python files, and the files there that any text in `values` names.

        Returns whether the upload now has any file of the working folder.
        """
        names = [*_walk(self._workdir, ".py"), *_files_named_in(values, self._workdir)]
        self._add_files(_WORKDIR, self._workdir, names)
        return any(name.startswith(f"{_WORKDIR}/") for name in self.files)

    def _add_stored(self, key: str, stored: StoredFile, path: str) -> str:
        """Add the cached file of a frame or function that was given from Python as `path`, and return its new path."""
        file = stored.require_cached(key)
        self._add_files(key, file.parent, [file.name])
        return f"{UPLOAD_PREFIX}{key}/{file.name}{path.removeprefix(stored.url)}"

    def _add_code(self, key: str, file: Path) -> str:
        """Add a Python file, with all those under its folder or the working directory, and return its new path."""
        if file.is_relative_to(self._workdir):
            folder, root = _WORKDIR, self._workdir
        else:
            folder, root = key, file.parent
        name = str(file.relative_to(root))
        self._add_files(folder, root, [name, *_walk(root, ".py")])
        return f"{UPLOAD_PREFIX}{folder}/{name}"

    def _add_folder(self, key: str, folder: Path, is_model: bool) -> None:
        """Add a folder's files. Of a model only the top level goes, and for an untrusted user only its model files."""
        names = list(_walk(folder, deep=not is_model))
        if is_model and not self._is_trusted:
            names = [name for name in names if is_model_file(name)]
        if not names:
            raise InputError(f"{key}: {folder} holds no {'model' if is_model else 'file'}. Check the path.", key)
        self._add_files(key, folder, names)

    def _add_glob(self, key: str, path: Path) -> str | None:
        """Add the files that match a glob, and return the glob relative to their folder, or None if none matches."""
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern = str(path.relative_to(root))
        matches = glob.iglob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        names = list(islice((name for name in matches if (root / name).is_file()), MAX_UPLOADED_FILES + 1))
        if not names:
            return None
        self._add_files(key, root, names)
        return pattern

    def _add_files(self, folder: str, root: Path, names: Iterable[str]) -> None:
        """Add files, named relative to the local `root`, to a folder of the upload. Refuses too many files."""
        for name in islice(names, MAX_UPLOADED_FILES + 1):
            self.files[f"{folder}/{name}"] = root / name
        if len(self.files) > MAX_UPLOADED_FILES:
            raise InputError(
                f"{root}: a job may upload {MAX_UPLOADED_FILES:,} files. Join small ones, or use a shared folder."
            )


def _file_part(path: str, kind: PathKind) -> str:
    """Return a setting's path without the `:function` after a Python file, or the `:split` after a dataset."""
    if kind == "code":
        return path.rpartition(":")[0]
    if kind == "data" and not os.path.lexists(path):
        return without_split(path)
    return path


def _eval_texts_that_may_name_files(job: Job) -> list[object]:
    """Return the words of the job's local harness tasks, and the parameters and arguments of its own evals."""
    texts: list[object] = []
    for settings in job.evals.values():
        if settings.type == "harness":
            for task in map(Path, settings.tasks):
                if task.is_absolute() and task.is_file():
                    texts.append(re.findall(r"[\w./-]+", read_text(task)))
        elif settings.type in ("python", "command"):
            texts.append(settings.model_dump(include={"params", "argv"}))
    return texts


def _runs_users_code(job: Job) -> bool:
    """Return whether the job has a loop, an eval, a match or a reward that the user wrote."""
    if job.entrypoint or len(job.model_evals) < len(job.evals):
        return True
    for section in (job.train, *job.evals.values()):
        if isinstance(getattr(section, "match", None), Function):
            return True
        if any(reward.function_path for reward in getattr(section, "rewards", ())):
            return True
    return False


def _walk(root: Path, suffix: str = "", deep: bool = True) -> Iterator[str]:
    """Yield the relative names of the files under `root` that end with `suffix`, in a fixed order.

    Hidden files and folders, runs, virtual environments and a server's folder are skipped.
    """
    for folder, subfolders, names in os.walk(root):
        if folder != str(root) and _MARKS_OF_A_SKIPPED_FOLDER & {*subfolders, *names}:
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if deep and not name.startswith((".", "__pycache__")))
        for name in sorted(names):
            file = Path(folder, name)
            if name.endswith(suffix) and not name.startswith(".") and file.is_file():
                yield file.relative_to(root).as_posix()


def _hf_export_of(run: Path, key: str) -> Path:
    """Return the folder of a run's first published `hf` export. `key` is the setting that names the run."""
    for export in open_reader(run).status()["exports"]:
        if export["format"] == "hf":
            return Path(export["path"])
    raise InputError(f"{key}: the run {run} has no hf export. Make one with outlast export.", key)


def _gauntlet_files(tasks: Path, roots: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yield each gauntlet task's data file, with the name under which the gauntlet will look for it in `data_root`.

    As in the gauntlet, a file is sought under each root by its `dataset_uri`, and then by its bare name. Anything
    malformed is skipped here, since set-up reports it.
    """
    tree = parse_yaml(read_text(tasks), str(tasks))[0]
    listed = tree.get("icl_tasks") if isinstance(tree, dict) else None
    if not isinstance(listed, list):
        return
    for task in listed:
        if not isinstance(task, dict):
            continue
        uri = Path(str(task.get("dataset_uri")))
        candidates = [root / path for path in (uri, uri.name) for root in roots]
        if file := next(filter(os.path.isfile, candidates), None):
            leaves_root = uri.is_absolute() or ".." in uri.parts
            yield (uri.name if leaves_root else uri.as_posix()), file


def _files_named_in(value: object, workdir: Path) -> Iterator[str]:
    """Yield the files under `workdir` that any text in a JSON value names, directly or by their folder."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _files_named_in(item, workdir)
    elif isinstance(value, str):
        path = Path(value)
        if not path.parts or path.is_absolute() or ".." in path.parts:
            return
        # Unlike Path's methods, these do not raise for text that cannot be a path.
        if os.path.isfile(workdir / path):  # noqa: PTH113
            yield path.as_posix()
        elif os.path.isdir(workdir / path):  # noqa: PTH112
            yield from (f"{path.as_posix()}/{name}" for name in _walk(workdir / path))
