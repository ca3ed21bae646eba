"""Which settings of a job are paths, and how they are made absolute."""

import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

PathKind = Literal["file", "data", "model", "code"]
"""What a path names: a plain file or folder, rows, a model, or a function."""

# These keys leave list indices out, and `*` stands for one name of the user's.
_KEYS_BY_KIND: dict[PathKind, tuple[str, ...]] = {
    "file": ("workdir", "data.chat_template", "evals.*.dataset_uri", "evals.*.gauntlet", "evals.*.data_root"),
    "data": (
        "data.train",
        "data.train.path",
        "data.validation",
        "data.test",
        "evals.*.data",
        "evals.*.data.*",
        "exports.*.calibration",
    ),
    "model": ("model.pretrained", "model.tokenizer", "train.teacher", "evals.*.tasks"),
    "code": (
        "entrypoint",
        "evals.*.function",
        "evals.*.match.function",
        "train.rewards.function",
        "train.rewards.match.function",
        "evals.*.rewards.function",
        "evals.*.rewards.match.function",
    ),
}
_SHARE = r"[\d.]+(e-?\d+)? ?%?"
# At these keys, text of this form is a keyword or a share, and not a path.
_OTHER_VALUES = {
    "model.tokenizer": "bytes",
    "data.chat_template": "none",
    "data.validation": _SHARE,
    "data.test": _SHARE,
    "exports.*.calibration": "none",
}
_HUB_NAMES: dict[PathKind, str] = {
    "model": r"\w[\w.-]*(/[\w.-]+)?",
    "data": r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?(:[\w.:\[\]%-]+)?",
}
_FILE_ENDING = r"\.(jsonl?|ndjson|txt|md|csv|tsv|parquet|arrow|npy|ya?ml|gz|bz2|xz|zst|zip)$"


def kind_of(names: Sequence[str], value: str | None = None) -> PathKind | None:
    """Return the kind of path that the setting with these names holds, or None if it holds no path.

    With a `value`, the answer is also None where that value is a keyword or a share, such as `none` or `5%`.
    """
    key = ".".join(names)
    for kind, patterns in _KEYS_BY_KIND.items():
        for pattern in patterns:
            if pattern.count(".") != len(names) - 1 or not fnmatchcase(key, pattern):
                continue
            if value is None or pattern not in _OTHER_VALUES or not re.fullmatch(_OTHER_VALUES[pattern], value):
                return kind
    return None


def map_paths(tree: Any, change: Callable[[str, PathKind, str], str], key: tuple[str | int, ...] = ()) -> Any:
    """Return a copy of a job's settings in which each path is replaced by `change(dotted key, kind, path)`."""
    if isinstance(tree, dict):
        return {name: map_paths(value, change, (*key, str(name))) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_paths(value, change, (*key, index)) for index, value in enumerate(tree)]
    if not isinstance(tree, str):
        return tree
    kind = kind_of([part for part in key if isinstance(part, str)], tree)
    return change(".".join(map(str, key)), kind, tree) if kind else tree


def absolute(path: str, kind: PathKind, base: Path) -> str:
    """Return `path` as seen from the folder `base`. URLs, hub names and module names stay as they are."""
    if "://" in path:
        return path
    if kind == "code":
        file, _, function = path.rpartition(":")
        return f"{absolute(file, 'file', base)}:{function}" if file.endswith(".py") else path
    if _is_hub_name(path, kind, base):
        return path
    return os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111 (Path raises for an unknown ~user)


def _is_hub_name(path: str, kind: PathKind, base: Path) -> bool:
    """Return whether `path` has the form of a name on the hub, and names nothing in the folder `base`."""
    if kind not in _HUB_NAMES or not re.fullmatch(_HUB_NAMES[kind], path) or re.search(_FILE_ENDING, path):
        return False
    return not os.path.lexists(base / path.partition(":")[0])
