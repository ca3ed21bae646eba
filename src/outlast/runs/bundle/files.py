"""Choosing the local files that a job needs on a server, or in a container.

Each path gets a folder of the upload to itself, named for its setting. So the same job is identical wherever its
files lie, and nothing says where that is.
"""

import glob
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from outlast.errors import InputError
from outlast.job.paths import Kind, map_paths
from outlast.job.settings.job import Job
from outlast.job.settings.matches import Function
from outlast.job.uploads import MOST_FILES, UPLOAD, is_allowed, is_model_file, without_split
from outlast.job.yaml_files import parse_yaml, read_text
from outlast.runs import layout
from outlast.runs.views.reader import open_run
from outlast.storage.records import Json

_WORKDIR = "workdir"


def pack(job: Job, account: Json) -> tuple[Json, dict[str, Path]]:
    """The job with `upload://` paths, and the files by their names in the upload."""
    tree, files = job.model_dump(mode="json", exclude_unset=True), dict[str, Path]()
    workdir, trusted = Path(tree.pop("workdir", None) or "."), account["trusted"]

    def send(folder: str, root: Path, names: Any) -> None:
        files.update({f"{folder}/{name}": root / name for name in islice(names, MOST_FILES + 1)})
        if len(files) > MOST_FILES:
            raise InputError(f"{root}: a job may upload {MOST_FILES:,} files. Join small ones, or use a shared folder.")

    def packed(key: str, kind: Kind, path: str) -> str:
        name = path.rpartition(":")[0] if kind == "code" else path
        name = without_split(name) if kind == "data" and not os.path.lexists(name) else name
        local, suffix = Path(name), path.removeprefix(name)
        # Code that may not run is not sent: the server refuses the setting.
        if not local.is_absolute() or (kind == "code" and not trusted) or is_allowed(name, account["allowed"]):
            return path
        if kind == "code" and local.is_file():
            folder, root = (_WORKDIR, workdir) if local.is_relative_to(workdir) else (key, local.parent)
            send(folder, root, [local.relative_to(root), *_walk(root, ".py")])
            return f"{UPLOAD}{folder}/{local.relative_to(root)}{suffix}"
        if key.endswith(".data_root") and local.is_dir():
            return path  # replaced below, by only the files that the tasks name
        if kind == "model" and (local / layout.JOURNAL).is_dir():
            local = _export_of(local, key)
        if local.is_file():
            send(key, local.parent, [local.name])
            return f"{UPLOAD}{key}/{local.name}"
        if local.is_dir():
            is_model = kind == "model"
            names = [name for name in _walk(local, deep=not is_model) if trusted or not is_model or is_model_file(name)]
            if not names:
                raise InputError(f"{key}: {local} holds no {'model' if is_model else 'file'}. Check the path.", key)
            send(key, local, names)
            return f"{UPLOAD}{key}{suffix}"
        root = next(parent for parent in local.parents if parent.is_dir())
        pattern = str(local.relative_to(root))
        matches = glob.iglob(pattern, root_dir=root, recursive=True) if kind == "data" else ()  # noqa: PTH207
        if names := list(islice((name for name in matches if (root / name).is_file()), MOST_FILES + 1)):
            send(key, root, names)
            return f"{UPLOAD}{key}/{pattern}"
        if trusted:
            return path  # it may be on the server
        raise InputError(f"{key}: {path} does not exist here, and is not in a folder that the server allows.", key)

    tree = map_paths(tree, packed)
    mentioned = [job.params]
    for name, spec in job.evals.items():
        if spec.type == "gauntlet" and Path(spec.tasks).is_file():
            root, key = spec.data_root, f"evals.{name}.data_root"
            if is_allowed(root or spec.tasks, account["allowed"]):
                continue
            roots = [Path(root)] if root else [Path(spec.tasks).parent, workdir]
            if found := dict(_task_data(Path(spec.tasks), roots)):
                files |= {f"{key}/{uri}": file for uri, file in found.items()}
                tree["evals"][name]["data_root"] = f"{UPLOAD}{key}"
        elif spec.type == "harness":
            texts = (read_text(Path(task)) for task in spec.tasks if Path(task).is_absolute() and Path(task).is_file())
            mentioned += [{"words": re.findall(r"[\w./-]+", text)} for text in texts]
        elif spec.type in ("python", "command"):
            mentioned.append(spec.model_dump(include={"params", "argv"}))
    runs_code = (
        job.entrypoint
        or len(job.model_evals) < len(job.evals)
        or any(map(_scores_by_code, (job.train, *job.evals.values())))
    )
    if trusted and (runs_code or len(mentioned) > 1):
        send(_WORKDIR, workdir, [*_walk(workdir, ".py"), *_named_files(mentioned, workdir)])
        if any(name.startswith(f"{_WORKDIR}/") for name in files):
            tree["workdir"] = f"{UPLOAD}{_WORKDIR}"
    return tree, files


def _scores_by_code(spec: object) -> bool:
    return isinstance(getattr(spec, "match", None), Function) or any(each.code for each in getattr(spec, "rewards", ()))


def _walk(root: Path, ending: str = "", deep: bool = True) -> Iterator[str]:
    """Relative names, passing over what is hidden, runs, virtual environments and a server's folder."""
    for folder, folders, names in os.walk(root):
        if folder != str(root) and {layout.JOURNAL, "pyvenv.cfg", "server.lock"} & {*folders, *names}:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if deep and not name.startswith((".", "__pycache__")))
        files = (Path(folder, name) for name in sorted(names) if name.endswith(ending) and not name.startswith("."))
        yield from (file.relative_to(root).as_posix() for file in files if file.is_file())


def _export_of(run: Path, key: str) -> Path:
    for export in open_run(run).status()["exports"]:
        if export["format"] == "hf":
            return Path(export["path"])
    raise InputError(f"{key}: the run {run} has no hf export. Make one with outlast export.", key)


def _task_data(tasks: Path, roots: list[Path]) -> Iterator[tuple[str, Path]]:
    """Each task's file, where the gauntlet would find it, under the name by which it will."""
    tree = parse_yaml(read_text(tasks), str(tasks))[0]
    listed = tree.get("icl_tasks") if isinstance(tree, dict) else None
    for task in listed if isinstance(listed, list) else ():
        uri = Path(str(task.get("dataset_uri")) if isinstance(task, dict) else "")
        candidates = (root / path for path in (uri, uri.name) for root in roots)
        if file := next((file for file in candidates if os.path.isfile(file)), None):  # noqa: PTH113 (never raises)
            yield uri.name if uri.is_absolute() or ".." in uri.parts else uri.as_posix(), file


def _named_files(value: Any, workdir: Path) -> Iterator[str]:
    """The files under `workdir` that a text in `value` names, by themselves or by their folder."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named_files(item, workdir)
    elif isinstance(value, str) and (path := Path(value)).parts and not path.is_absolute() and ".." not in path.parts:
        if os.path.isfile(workdir / path):  # noqa: PTH113 (never raises)
            yield path.as_posix()
        elif os.path.isdir(workdir / path):  # noqa: PTH112
            yield from (f"{path.as_posix()}/{name}" for name in _walk(workdir / path))
