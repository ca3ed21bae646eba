"""Hugging Face datasets, from the hub or from a folder, which are copied into the cache as JSON Lines."""

import json
import logging
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi

from outlast.data.readers.files import DataFile
from outlast.data.readers.rows import Row
from outlast.errors import InputError
from outlast.job.stored.nulls import without_nulls
from outlast.models.hub.files import is_commit
from outlast.models.hub.retries import transient_error, with_retries
from outlast.storage.cache import CacheEntry, cache_folder, file_content, hash_values, replace_file
from outlast.system.scratch import folder_beside
from outlast.text import needs_extra

log = logging.getLogger("outlast")

_ROWS_FILE = "rows.jsonl"
_FILES_OF_SAVED_SPLIT = ("dataset_info.json", "state.json")
# NAME, NAME:SPLIT or NAME:CONFIG:SPLIT, where a split may have a slice, as in `train[:10%]`.
_DATASET_PATH = re.compile(r"(?P<name>.*?)(?::(?P<config>[\w.-]+))??(?::(?P<split>\w+(?:\[[\d:%-]*\])?))?", re.S)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?")
_DATASET_CARD = re.compile(rb"---\s.*^(configs|dataset_info):", re.S | re.M)


class _DatasetSplit(NamedTuple):
    name: str
    """A folder, or a name on the hub."""
    config: str | None
    split: str


def _parse_path(path: str) -> _DatasetSplit:
    """Take a path such as `NAME:CONFIG:SPLIT` apart. A path that exists on disk is a name as it stands."""
    if Path(path).exists():
        return _DatasetSplit(path, None, "train")
    parts = _DATASET_PATH.fullmatch(path)
    assert parts
    return _DatasetSplit(parts["name"], parts["config"], parts["split"] or "train")


def is_dataset(path: str) -> bool:
    """Return whether a job's path names a Hugging Face dataset, as opposed to plain files.

    A dataset is a name on the hub, or a folder that is followed by a split, has a dataset card, or was written by
    `save_to_disk`.
    """
    name = _parse_path(path).name
    folder = Path(name)
    if not folder.is_dir():
        # A job's local paths are absolute, so none looks like a name on the hub.
        return not folder.exists() and bool(_HUB_NAME.fullmatch(name))
    if name != path or _was_saved_to_disk(folder):
        return True
    card = folder / "README.md"
    return card.is_file() and bool(_DATASET_CARD.match(card.read_bytes()))


def dataset_file(path: str, key: str | None) -> DataFile:
    """Return one split of a dataset as a JSON Lines file in the cache.

    The file is written once, so that later starts need neither the `datasets` library nor its download.
    """
    dataset = _parse_path(path)
    if Path(dataset.name).is_dir():
        entry = _cached_rows(dataset, _folder_digest(Path(dataset.name)), key)
    else:
        name, _, revision = dataset.name.partition("@")
        entry = _cached_hub_rows(dataset._replace(name=name), revision or None, key)
    return DataFile(path, entry.folder / _ROWS_FILE, entry, is_our_copy=True)


def _was_saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all((folder / name).exists() for name in _FILES_OF_SAVED_SPLIT)


def _cached_rows(dataset: _DatasetSplit, version: str, key: str | None) -> CacheEntry:
    """Return the cache entry with a split's rows. `version` is a commit on the hub, or the digest of a folder."""

    def write_rows(folder: Path) -> None:
        # The library's own cache would be a second copy, and it misses changes to a local folder's files.
        with folder_beside(folder / _ROWS_FILE) as library_cache:
            rows = _load_rows(dataset, version, str(library_cache), key)
            with (folder / _ROWS_FILE).open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(without_nulls(row), default=str) + "\n" for row in rows)
        name = dataset.name
        if Path(name).is_dir() and _folder_digest(Path(name)) != version:
            raise InputError(f"{name} has changed since it was first read. Put it back, or start a new run.", key)

    return CacheEntry("datasets", [version, dataset.config, dataset.split], write_rows)


def _folder_digest(folder: Path) -> str:
    """Hash the names and contents of a folder's files, except hidden files and the `datasets` library's caches."""
    files = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    data_files = [file for file in files if not any(part.startswith((".", "cache-")) for part in file.parts)]
    return hash_values([(str(file), file_content(folder / file).hash) for file in data_files])


def _cached_hub_rows(dataset: _DatasetSplit, revision: str | None, key: str | None) -> CacheEntry:
    """Return the cache entry with a split's rows, at the commit that `revision` now stands for on the hub.

    While the hub cannot serve that commit, the one that this machine last downloaded is used.
    """
    if revision and is_commit(revision):
        return _cached_rows(dataset, revision, key)
    commit_file = cache_folder("dataset_commits") / hash_values(dataset.name, revision, dataset.config, dataset.split)
    noted = commit_file.read_text(errors="replace") if commit_file.exists() else ""
    last_commit = noted if is_commit(noted) else None
    commit = _current_commit(dataset.name, revision, last_commit, key)
    try:
        entry = _cached_rows(dataset, commit, key)
    except InputError as error:
        if not last_commit or last_commit == commit or not transient_error(error):
            raise
        log.warning(
            "The hub does not serve the newest %s, so this machine's copy is used: commit %s.",
            dataset.name,
            last_commit,
        )
        return _cached_rows(dataset, last_commit, key)
    if commit != last_commit:
        replace_file(commit_file, commit.encode())
    return entry


def _current_commit(name: str, revision: str | None, fallback: str | None, key: str | None) -> str:
    """Ask the hub which commit a dataset's revision is at. With a `fallback` commit, a failure is not waited out."""
    look_up = partial(HfApi().dataset_info, name, revision=revision, timeout=10)
    try:
        info = look_up() if fallback else with_retries(look_up)
    except Exception as error:  # offline, refused or unknown: each is its own class, in two libraries
        if fallback:
            return fallback
        if transient_error(error):
            fix = "Try again later"
        else:
            fix = "Check the name, and set HF_TOKEN for a private or gated one"
        problem = f"no such folder, and no dataset of that name can be read from the hub ({type(error).__name__})"
        raise InputError(f"{name}: {problem}. {fix}.", key) from None
    return str(info.sha)


def _load_rows(dataset: _DatasetSplit, version: str, library_cache: str, key: str | None) -> Iterable[Row]:
    """Load a split with the `datasets` library, which may keep its downloads in the folder `library_cache`."""
    name, config, split = dataset
    try:
        import datasets
    except ImportError:
        raise InputError(f"{name}: a Hugging Face dataset {needs_extra('datasets')}", key) from None
    try:
        if not _was_saved_to_disk(Path(name)):
            revision = None if Path(name).is_dir() else version
            return with_retries(
                partial(datasets.load_dataset, name, config, split=split, revision=revision, cache_dir=library_cache)
            )
        saved = datasets.load_from_disk(name)
        splits = saved if isinstance(saved, dict) else {"train": saved}
        if split not in splits:
            raise ValueError(f"it has no split {split}, only {', '.join(splits)}")
        return splits[split]
    except Exception as error:  # the library's errors share no base class
        cause = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        fix = "Try again later" if transient_error(error) else "Name a dataset as NAME, NAME:SPLIT or NAME:CONFIG:SPLIT"
        raise InputError(f"{name}: {cause}. {fix}.", key) from error
