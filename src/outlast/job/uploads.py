"""The paths of a job whose files are sent along with it."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

UPLOAD = "upload://"
"""Starts a path, in a submitted job, that names files which were sent with it."""
MOST_FILES = 2000
# No pickled weights, no Python, and no adapter_config.json, which names a model to load.
MODEL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors.index.json", "*.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "chat_template.jinja"),
)
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SPLIT = re.compile(r"(:[\w.\[\]%-]*)+$")


def is_model_file(name: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in MODEL_FILES)


def is_inner_path(name: str) -> bool:
    """Whether `name`, joined to a folder, stays inside it and can be created there."""
    parts = name.split("/")
    is_plain = all(part not in ("", ".", "..") and len(part.encode(errors="replace")) <= 255 for part in parts)
    return not _NOT_TEXT.search(name) and len(name.encode()) <= 1024 and is_plain


def without_split(path: str) -> str:
    """A dataset's name or folder, without `:CONFIG:SPLIT`."""
    return _SPLIT.sub("", path) if len(path) < 4096 else path


def is_allowed(path: str, allowed: Iterable[str]) -> bool:
    """Whether a path, URL or hub name is among those that the administrator allows."""
    if ".." in path.split("/") or _NOT_TEXT.search(path):
        return False
    if "://" in path:
        return "%" not in path and any("://" in prefix and f"{path}/".startswith(f"{prefix}/") for prefix in allowed)
    if path.startswith("/"):
        real = PurePosixPath(os.path.realpath(path))
        return any(folder.startswith("/") and real.is_relative_to(folder) for folder in allowed)
    # Anybody can open a pull request on a hub repository, so a revision is allowed only by name.
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", path)) and any(
        ("@" in pattern) == ("@" in path) and fnmatchcase(path, pattern) for pattern in allowed
    )
