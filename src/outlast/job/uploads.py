"""Rules for the paths of a job whose files are sent along with it, to a team's server or into a container."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

UPLOAD_PREFIX = "upload://"
"""Begins each path of a submitted job that names files which were sent with the job."""
MAX_UPLOADED_FILES = 2000
# There are no pickled weights here, no Python, and no adapter_config.json, which names another model to load.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
)
_MAX_NAME_BYTES = 255
_MAX_UPLOADED_PATH_BYTES = 1024
_MAX_PATH_LENGTH = 4096
_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_CONFIG_AND_SPLIT = re.compile(r"(:[\w.\[\]%-]*)+$")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")


def is_model_file(name: str) -> bool:
    """Return whether `name` is a file of a model's folder that an untrusted user may upload."""
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in MODEL_FILES)


def is_inner_path(name: str) -> bool:
    """Return whether the relative path `name`, joined to a folder, stays inside it and can be created there."""
    if _CONTROL_OR_SURROGATE.search(name) or len(name.encode()) > _MAX_UPLOADED_PATH_BYTES:
        return False
    return all(part not in ("", ".", "..") and len(part.encode()) <= _MAX_NAME_BYTES for part in name.split("/"))


def without_split(path: str) -> str:
    """Return a dataset's name or folder without any `:CONFIG:SPLIT` at its end."""
    return _CONFIG_AND_SPLIT.sub("", path) if len(path) < _MAX_PATH_LENGTH else path


def is_allowed(path: str, allowed: Iterable[str]) -> bool:
    """Return whether a path, URL or hub name lies within the folders, URLs or name patterns in `allowed`."""
    if ".." in path.split("/") or _CONTROL_OR_SURROGATE.search(path):
        return False
    if "://" in path:
        return "%" not in path and any("://" in prefix and f"{path}/".startswith(f"{prefix}/") for prefix in allowed)
    if path.startswith("/"):
        real_path = PurePosixPath(os.path.realpath(path))
        return any(folder.startswith("/") and real_path.is_relative_to(folder) for folder in allowed)
    if not _HUB_NAME.fullmatch(path):
        return False
    # Anybody can open a pull request on a hub repository, so only a pattern with its own `@` allows a revision.
    return any(("@" in pattern) == ("@" in path) and fnmatchcase(path, pattern) for pattern in allowed)
