"""From a path in a job to the local files that hold its rows."""

import glob
import re
from pathlib import Path

from outlast.data.readers.files import LISTED_ENDINGS, DataFile, choose_files
from outlast.data.readers.remote.buckets import download_objects
from outlast.data.readers.remote.hub_datasets import dataset_file, is_dataset
from outlast.errors import InputError
from outlast.job.stored.files import StoredFile


def find_files(path: str, key: str | None) -> tuple[list[DataFile], list[str]]:
    """Return the data files at `path` in order of name, and the names of the files there that were passed over.

    `path` is a file, a folder, a glob, a bucket's URL, a Hugging Face dataset or a stored frame. Remote files are
    downloaded into the cache. `key` is the job setting that gave the path, for errors.
    """
    passed_over: list[str] = []
    try:
        if stored := StoredFile.named_by(path):
            files = [DataFile(source_name(path, key), stored.require_cached(key), is_our_copy=True, is_frame=True)]
        elif "://" in path:
            files, passed_over = download_objects(path, key)
        elif is_dataset(path):
            files = [dataset_file(path, key)]
        elif Path(path).is_dir():
            files, passed_over = _files_in_folder(Path(path))
        else:
            files = [DataFile(str(file), file) for file in _matching_files(path, key)]
        for file in files:
            file.path.open("rb").close()
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}. Check the path.", key) from None
    if not files:
        raise InputError(f"{path}: no data file is there. Data files end in {LISTED_ENDINGS}.", key)
    for file in files:
        _require_known_file_format(file, key)
    return files, passed_over


def source_name(path: str, key: str | None) -> str:
    """Return what messages call the rows at `path`: that path, or for a stored frame the setting that was given it."""
    if not StoredFile.named_by(path):
        return path
    # `init` and `predict` take their rows as an argument, whose key is FILE.
    return key if key and key != "FILE" else "rows"


def _files_in_folder(folder: Path) -> tuple[list[DataFile], list[str]]:
    """Return the data files at any depth of a folder, and the names of those that were passed over."""
    names = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if not file.is_dir()]
    chosen, passed_over = choose_files(names)
    return [DataFile(str(folder / name), folder / name) for name in chosen], passed_over


def _matching_files(path: str, key: str | None) -> list[Path]:
    """Return the file at `path`, or the files that `path` matches as a glob."""
    if Path(path).is_file():
        return [Path(path)]
    if Path(path).exists():
        raise InputError(f"{path}: a pipe or a device cannot be read again on resume. Save it to a file.", key)
    if not re.search(r"[*?[]", path):
        raise InputError(f"{path}: no such file or folder. Check the path; it is relative to the job file.", key)
    # The folders that exist are taken as written, so a job under `runs [old]/` can still use a glob.
    root = next(parent for parent in Path(path).parents if parent.is_dir())
    pattern = str(Path(path).relative_to(root))
    matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (Path.glob would match dotfiles)
    return sorted(root / match for match in matches if (root / match).is_file())


def _require_known_file_format(file: DataFile, key: str | None) -> None:
    if file.file_format:
        return
    is_other_spreadsheet = file.ending.startswith((".xls", ".ods"))
    fix = "Save the sheet as .xlsx." if is_other_spreadsheet else f"Data files end in {LISTED_ENDINGS}."
    raise InputError(f"{file.name}: the name does not say what kind of file this is. {fix}", key)
