"""Which settings are paths, and making them absolute."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

Kind = Literal["file", "data", "model", "code"]

# List indices are left out of these keys.
_KINDS: dict[str, Kind] = {
    "workdir": "file",
    "entrypoint": "code",
    "model.pretrained": "model",
    "model.tokenizer": "model",
    "train.teacher": "model",
    "data.train": "data",
    "data.train.path": "data",
    "data.validation": "data",
    "data.chat_template": "file",
    "evals.*.data": "data",
    "evals.*.data.*": "data",
    "evals.*.dataset_uri": "file",
    "evals.*.tasks": "model",
    "evals.*.gauntlet": "file",
    "evals.*.data_root": "file",
    "evals.*.function": "code",
}
_NOT_PATHS = {"model.tokenizer": "bytes", "data.chat_template": "none", "data.validation": r"[\d.]+(e-?\d+)? ?%?"}
_FILE_ENDING = r"\.(jsonl?|ndjson|txt|md|csv|tsv|parquet|arrow|npy|ya?ml|gz|bz2|xz|zst|zip)$"


def map_paths(tree: Any, change: Callable[[str, Kind, str], str], key: tuple[str | int, ...] = ()) -> Any:
    """A copy of the job's `tree` with each path replaced by `change(dotted key, kind, path)`."""
    if isinstance(tree, dict):
        return {name: map_paths(value, change, (*key, str(name))) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_paths(value, change, (*key, index)) for index, value in enumerate(tree)]
    names = [part for part in key if isinstance(part, str)]
    if isinstance(tree, str) and not re.fullmatch(_NOT_PATHS.get(".".join(names), "(?!)"), tree):
        for pattern, kind in _KINDS.items():
            if pattern.count(".") == len(names) - 1 and fnmatchcase(".".join(names), pattern):
                return change(".".join(map(str, key)), kind, tree)
    return tree


def absolute(path: str, kind: Kind, base: Path) -> str:
    """`path` seen from `base`. URLs, hub names and module names stay as they are."""
    if "://" in path:
        return path
    if kind == "code":
        file, _, function = path.rpartition(":")
        return f"{absolute(file, 'file', base)}:{function}" if file.endswith(".py") else path
    full = os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111 (Path raises for an unknown ~user)
    hub_name = {"model": r"\w[\w.-]*(/[\w.-]+)?", "data": r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?(:[\w.:\[\]%-]+)?"}.get(kind)
    is_here = os.path.lexists(base / path.partition(":")[0])
    if hub_name and re.fullmatch(hub_name, path) and not re.search(_FILE_ENDING, path) and not is_here:
        return path
    return full
