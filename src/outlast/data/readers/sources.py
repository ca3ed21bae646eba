"""From a path in a job to the local files that hold its rows."""

import glob
import re
from pathlib import Path

from outlast.data.readers.files import ENDINGS, DataFile, choose_files
from outlast.data.readers.remote.buckets import stored_files
from outlast.data.readers.remote.hub_datasets import dataset_file, is_dataset
from outlast.errors import InputError
from outlast.job.stored.files import StoredFile


def find_files(path: str, key: str | None) -> tuple[list[DataFile], list[str]]:
    """The files of a path, in order of name, and any that it passes over. Remote ones are downloaded into the cache."""
    passed: list[str] = []
    try:
        if stored := StoredFile.named_by(path):
            files = [DataFile(path, stored.require_cached(key), is_dataset=True)]
        elif "://" in path:
            files, passed = stored_files(path, key)
        elif is_dataset(path):
            files = [dataset_file(path, key)]
        elif Path(path).is_dir():
            inside = [file.relative_to(path).as_posix() for file in sorted(Path(path).rglob("*")) if not file.is_dir()]
            names, passed = choose_files(inside)
            files = [DataFile(str(Path(path, name)), Path(path, name)) for name in names]
        else:
            files = [DataFile(str(file), file) for file in _local_files(path, key)]
        for file in files:
            file.path.open("rb").close()
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}. Check the path.", key) from None
    if not files:
        raise InputError(f"{path}: no data file is there. Data files end in {ENDINGS}.", key)
    for file in files:
        if not file.container:
            fix = (
                "Save the sheet as .xlsx."
                if file.ending.startswith((".xls", ".ods"))
                else f"Data files end in {ENDINGS}."
            )
            raise InputError(f"{file.name}: the name does not say what kind of file this is. {fix}", key)
    return files, passed


def _local_files(path: str, key: str | None) -> list[Path]:
    if Path(path).is_file():
        return [Path(path)]
    if Path(path).exists():
        raise InputError(f"{path}: a pipe or a device cannot be read again on resume. Save it to a file.", key)
    if not re.search(r"[*?[]", path):
        raise InputError(f"{path}: no such file or folder. Check the path; it is relative to the job file.", key)
    # The folders that exist are taken as written, so a job under `runs [old]/` can still use a glob.
    root = next(parent for parent in Path(path).parents if parent.is_dir())
    matches = glob.glob(str(Path(path).relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (hides dotfiles)
    return sorted(root / match for match in matches if (root / match).is_file())
