"""Replacing the frames and functions in a job's dict with paths, so that the job can be checked and recorded."""

import difflib
from collections.abc import Mapping
from typing import Any

from outlast.job.paths import kind_of
from outlast.job.settings.training import Source
from outlast.job.stored.frames import is_frame, is_rows, is_series, json_rows_of, store_rows
from outlast.job.stored.functions import function_path

KeyPath = tuple[str | int, ...]

# Nothing in these sections is a path, and `params` may be large.
_UNSEARCHED = ("params", "model", "compute")
_LONGEST_KEY = len(("evals", "name", "rewards", 0, "match", "function"))


def with_objects_stored(job: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the job in which a path stands for each frame, list of rows and function."""
    stored = dict(job)
    for section, value in job.items():
        if section not in _UNSEARCHED:
            stored[section] = _replaced(value, (str(section),), _ignored_columns(job))
    return stored


def stored_setting(job: Mapping[str, Any], key: str, value: Any) -> Any:
    """Return a new value for the job's dotted key, in which a path stands for each frame, list of rows and function."""
    section, *inner_names = key.split(".")
    if section in _UNSEARCHED:
        return value
    key_path = (section, *(int(name) if name.isdecimal() else name for name in inner_names))
    return _replaced(value, key_path, _ignored_columns(job))


def _ignored_columns(job: Mapping[str, Any]) -> list[str]:
    """Return the names under `data.ignore`, of a job that has not been checked yet."""
    data = job.get("data")
    ignored = data.get("ignore") if isinstance(data, Mapping) else None
    names = ignored if isinstance(ignored, list | tuple) else [ignored]
    return [name for name in names if isinstance(name, str)]


def _replaced(value: Any, key_path: KeyPath, ignored_columns: list[str]) -> Any:
    key = ".".join(map(str, key_path))
    names = [part for part in key_path if isinstance(part, str)]
    if _is_given_as_rows(value, names):
        return store_rows(value, key, lambda column: column in ignored_columns)
    if is_series(value) and _is_setting(names, "evals", "prompts"):
        return [cell for row in json_rows_of(value, key) for cell in row.values()]
    if callable(value) and (replaced := _replaced_function(value, key_path, names)):
        return replaced
    if len(key_path) >= _LONGEST_KEY or not _may_hold_objects(names):
        return value
    if isinstance(value, Mapping):
        return {name: _replaced(item, (*key_path, str(name)), ignored_columns) for name, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(key_path[-1], int):
        return [_replaced(item, (*key_path, index), ignored_columns) for index, item in enumerate(value)]
    return value


def _may_hold_objects(names: list[str]) -> bool:
    """Return whether rows or a function can lie under a setting. Free-form settings are left for the size limits."""
    if names[0] in ("evals", "exports"):
        return len(names) <= 2 or names[-1] in ("data", "match", "rewards")
    return len(names) == 1 or names[-1] in ("train", "validation", "test", "match", "rewards")


def _is_setting(names: list[str], section: str, setting: str) -> bool:
    """Return whether `names` is `<section>.<any name>.<setting>`."""
    return len(names) == 3 and names[0] == section and names[2] == setting


def _is_given_as_rows(value: object, names: list[str]) -> bool:
    takes_rows = kind_of(names) == "data" or _is_setting(names, "evals", "dataset_uri")
    if not takes_rows or not is_rows(value):
        return False
    if is_frame(value) or names != ["data", "train"]:
        return True
    assert isinstance(value, list | tuple)
    return not all(map(_is_source, value))


def _is_source(item: object) -> bool:
    """Return whether an item of a list under `data.train` is a source of a mix, and not a row.

    A source is a path, a frame, or a dict with `path` and only a source's keys. A misspelt key counts as one of those,
    so that its error suggests the right spelling.
    """
    if not isinstance(item, Mapping):
        return True
    if "path" not in item:
        return False
    if is_rows(item["path"]):
        return True
    return all(difflib.get_close_matches(str(name), Source.model_fields, cutoff=0.8) for name in item)


def _replaced_function(function: Any, key_path: KeyPath, names: list[str]) -> Any:
    """Return the settings that stand for a function at this key, or None if no function belongs there."""
    key = ".".join(map(str, key_path))
    if kind_of(names) == "code":
        return function_path(function, key)
    if kind_of([*names, "function"]) != "code" or names[-1] not in ("match", "rewards"):
        return None
    section = {"function": function_path(function, key)}
    is_only_reward = key_path[-1] == "rewards"
    return [section] if is_only_reward else section
