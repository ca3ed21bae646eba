"""Which settings are paths, and making them absolute."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

Kind = Literal["file", "data", "model", "code"]

# List indices are left out of these keys.
_KINDS: dict[Kind, tuple[str, ...]] = {
    "file": ("workdir", "data.chat_template", "evals.*.dataset_uri", "evals.*.gauntlet", "evals.*.data_root"),
    "data": (
        "data.train",
        "data.train.path",
        "data.validation",
        "evals.*.data",
        "evals.*.data.*",
        "exports.*.calibration",
    ),
    "model": ("model.pretrained", "model.tokenizer", "train.teacher", "evals.*.tasks"),
    "code": (
        "entrypoint",
        "evals.*.function",
        "evals.*.match.function",
        *(f"{owner}.rewards.{key}" for owner in ("train", "evals.*") for key in ("function", "match.function")),
    ),
}
_NOT_PATHS = {"model.tokenizer": "bytes", "data.chat_template": "none", "data.validation": r"[\d.]+(e-?\d+)? ?%?"}
_NOT_PATHS |= {"exports.*.calibration": "none"}
_FILE_ENDING = r"\.(jsonl?|ndjson|txt|md|csv|tsv|parquet|arrow|npy|ya?ml|gz|bz2|xz|zst|zip)$"
# Azure writes the container where other URLs have a user's name.
_AZURE_CONTAINER = re.compile(
    r"\b(?:abfss?|az)://[\w$-]+@[\w-]+\.(?:dfs|blob)\.(?:core\.windows\.net|fabric\.microsoft\.com)(?![\w.:@-])"
)


def names_a_user(text: str) -> bool:
    """Whether a URL in the text has a user's name, a key or a password before its host."""
    return bool(re.search(r"://[^/\n]*@", _AZURE_CONTAINER.sub("", text)))


def map_paths(tree: Any, change: Callable[[str, Kind, str], str], key: tuple[str | int, ...] = ()) -> Any:
    """A copy of the job's `tree` with each path replaced by `change(dotted key, kind, path)`."""
    if isinstance(tree, dict):
        return {name: map_paths(value, change, (*key, str(name))) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_paths(value, change, (*key, index)) for index, value in enumerate(tree)]
    names = [part for part in key if isinstance(part, str)]
    for kind, patterns in _KINDS.items() if isinstance(tree, str) else ():
        for each in patterns:
            is_it = each.count(".") == len(names) - 1 and fnmatchcase(".".join(names), each)
            if is_it and not re.fullmatch(_NOT_PATHS.get(each, "(?!)"), tree):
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
