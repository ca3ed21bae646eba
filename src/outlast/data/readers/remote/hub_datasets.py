"""Hugging Face datasets, from the hub or a folder, copied into the cache."""

import json
import logging
import re
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi

from outlast.data.readers.files import DataFile
from outlast.data.readers.rows import without_nulls
from outlast.errors import InputError
from outlast.models.hub.files import is_commit
from outlast.models.hub.retries import passing_fault, with_retries
from outlast.storage.cache import CacheEntry, cache_folder, digest, file_content, replace_file
from outlast.text import needs_extra

log = logging.getLogger("outlast")

_ROWS = "rows.jsonl"
_SAVED_SPLIT = ("dataset_info.json", "state.json")
_DATASET = re.compile(r"(?P<name>.*?)(?::(?P<config>[\w.-]+))??(?::(?P<split>\w+(?:\[[\d:%-]*\])?))?", re.S)


def _parts(path: str) -> tuple[str, str | None, str]:
    parts = _DATASET.fullmatch(path)
    assert parts
    return (path, None, "train") if Path(path).exists() else (parts["name"], parts["config"], parts["split"] or "train")


def _saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or all((folder / name).exists() for name in _SAVED_SPLIT)


def is_dataset(path: str) -> bool:
    """A hub name; or a folder that has a split named after it, a dataset card, or the files of `save_to_disk`."""
    name = _parts(path)[0]
    folder, card = Path(name), Path(name) / "README.md"
    if not folder.is_dir():
        # A job's local paths are absolute.
        return not folder.exists() and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", name))
    if name != path or _saved_to_disk(folder):
        return True
    return card.is_file() and bool(re.match(rb"---\s.*^(configs|dataset_info):", card.read_bytes(), re.S | re.M))


def dataset_file(path: str, key: str | None) -> DataFile:
    """One split, written out once as JSON Lines, so that later starts need neither the library nor its download."""
    name, config, split = _parts(path)
    if Path(name).is_dir():
        copy = _copy(name, config, split, _folder_version(Path(name)), key)
    else:
        name, _, revision = name.partition("@")
        copy = _hub_copy(name, revision or None, config, split, key)
    return DataFile(path, copy.folder / _ROWS, copy, is_dataset=True)


def _copy(name: str, config: str | None, split: str, version: str, key: str | None) -> CacheEntry:
    made_from = [version, config, split]

    def fill(folder: Path) -> None:
        # The library's own cache would be a second copy, and it misses changes to a local folder's files.
        with TemporaryDirectory(dir=folder) as scratch:
            rows = _load(name, config, split, version, scratch, key)
            with (folder / _ROWS).open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(without_nulls(row), default=str) + "\n" for row in rows)
        if Path(name).is_dir() and _folder_version(Path(name)) != version:
            raise InputError(f"{name} has changed since it was first read. Put it back, or start a new run.", key)

    return CacheEntry("datasets", made_from, fill)


def _folder_version(folder: Path) -> str:
    files = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    shown = [file for file in files if not any(part.startswith((".", "cache-")) for part in file.parts)]
    return digest([(str(file), file_content(folder / file).hash) for file in shown])


def _hub_copy(name: str, revision: str | None, config: str | None, split: str, key: str | None) -> CacheEntry:
    """The split at the dataset's commit now; without the hub, at the last commit that it was downloaded from."""
    if revision and is_commit(revision):
        return _copy(name, config, split, revision, key)
    note = cache_folder("dataset_commits") / digest(name, revision, config, split)
    noted = note.read_text(errors="replace") if note.exists() else ""
    last = noted if is_commit(noted) else None
    look_up = partial(HfApi().dataset_info, name, revision=revision, timeout=10)
    try:
        commit = str((look_up() if last else with_retries(look_up)).sha)
    except Exception as error:  # offline, refused or unknown: each is its own class, in two libraries
        if not last:
            fix = "Check the name, and set HF_TOKEN for a private or gated one"
            fix = "Try again later" if passing_fault(error) else fix
            problem = f"no such folder, and no dataset of that name can be read from the hub ({type(error).__name__})"
            raise InputError(f"{name}: {problem}. {fix}.", key) from None
        commit = last
    try:
        copy = _copy(name, config, split, commit, key)
    except InputError as error:
        if not last or last == commit or not passing_fault(error):
            raise
        log.warning("The hub does not serve the newest %s, so this machine's copy is used: commit %s.", name, last)
        return _copy(name, config, split, last, key)
    if commit != last:
        replace_file(note, commit.encode())
    return copy


def _load(name: str, config: str | None, split: str, version: str, scratch: str, key: str | None) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{name}: a Hugging Face dataset {needs_extra('datasets')}", key) from None
    try:
        if not _saved_to_disk(Path(name)):
            revision = None if Path(name).is_dir() else version
            options = {"split": split, "revision": revision, "cache_dir": scratch}
            return with_retries(partial(datasets.load_dataset, name, config, **options))
        saved = datasets.load_from_disk(name)
        splits = saved if isinstance(saved, dict) else {"train": saved}
        if split not in splits:
            raise ValueError(f"it has no split {split}, only {', '.join(splits)}")
        return splits[split]
    except Exception as error:  # the library's errors share no base class
        cause = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        fix = "Try again later" if passing_fault(error) else "Name a dataset as NAME, NAME:SPLIT or NAME:CONFIG:SPLIT"
        raise InputError(f"{name}: {cause}. {fix}.", key) from error
