"""Uploaded files that can name other files, or code: models, dataset folders and files of tasks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outlast.errors import InputError
from outlast.job.paths import Kind, map_paths
from outlast.job.uploads import UPLOAD, is_allowed, is_inner_path, is_model_file
from outlast.job.yaml_files import parse_yaml, read_text
from outlast.server.admission.job_checks import check_config, check_generation, forbidden
from outlast.server.rules import Rules
from outlast.storage.records import Json

_MOST_CONFIG_BYTES = 4 << 20
_CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
_INDEX = "model.safetensors.index.json"


def inspect_uploads(stored: Json, files: Mapping[str, Path], rules: Rules) -> None:
    """For a user who is not trusted, after `admission` has passed the job."""

    def inspect(key: str, kind: Kind, path: str) -> str:
        if path.startswith(UPLOAD):
            name = path.removeprefix(UPLOAD)
            inside = {n.removeprefix(f"{name}/"): file for n, file in files.items() if n.startswith(f"{name}/")}
            if key.startswith("evals.") and key.split(".")[2] == "tasks":
                _tasks(key, name, files, rules)
            elif kind == "model":
                _model(key, inside)
            elif kind == "data" or key.endswith(".dataset_uri"):
                _data_folder(key, inside)
        return path

    map_paths(stored, inspect)


def _model(key: str, files: Mapping[str, Path]) -> None:
    for name in files:
        if not is_model_file(name):
            raise forbidden(key, f"an uploaded model is safetensors, configs and a tokenizer. Leave out {name}")
    if key != "model.tokenizer" and not files.keys() & {"model.safetensors", _INDEX}:
        raise forbidden(key, "the folder has no model.safetensors, and pickled weights can run code. Convert them")
    for name in files.keys() & _CONFIGS:
        try:
            check_config(_json(key, name, files[name]), key, name)
        except RecursionError:
            raise InputError(f"{key}: {name} is nested too deeply.", key) from None
    if _INDEX in files:
        shards = _json(key, _INDEX, files[_INDEX]).get("weight_map")
        own = [name for name in files if name.endswith(".safetensors")]
        if not isinstance(shards, dict) or not all(shard in own for shard in shards.values()):
            raise forbidden(key, f"{_INDEX} must name only .safetensors files beside it. Mend it")


def _json(key: str, name: str, file: Path) -> dict[str, Any]:
    try:
        tree = json.loads(file.read_bytes()) if file.stat().st_size <= _MOST_CONFIG_BYTES else None
    except (ValueError, RecursionError):
        tree = None
    if not isinstance(tree, dict):
        raise InputError(f"{key}: {name} must be a JSON object of at most {_MOST_CONFIG_BYTES >> 20} MiB.", key)
    return tree


def _data_folder(key: str, files: Mapping[str, Path]) -> None:
    """These make the `datasets` library read the folder, and it follows whatever paths and URLs they hold."""
    for name, file in files.items():
        with file.open("rb") as content:
            is_card = name.casefold() == "readme.md" and content.read(3) == b"---"
        if is_card or name.casefold() in ("dataset_dict.json", "state.json"):
            raise forbidden(key, f"{name} makes this a dataset folder, which can name other files. Give its data files")


def _tasks(key: str, name: str, files: Mapping[str, Path], rules: Rules) -> None:
    if name not in files:
        raise InputError(f"{key}: {name} is a folder. Give the YAML file of tasks.", key)
    try:
        tree = parse_yaml(read_text(files[name]), name)[0]
    except InputError as error:
        raise InputError(str(error).replace(str(files[name]), name), key) from None
    tasks = tree.get("icl_tasks") if isinstance(tree, dict) else None
    if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        raise InputError(f"{key}: a file of tasks needs a list under icl_tasks.", key)
    for task in tasks:
        check_generation(task.get("generation_kwargs"), key)
        uri = task.get("dataset_uri")
        if not isinstance(uri, str):
            raise InputError(f"{key}: each task needs a dataset_uri that is text.", key)
        is_absolute = uri.startswith("/") or "://" in uri
        if not (is_allowed(uri, rules.allowed) if is_absolute else is_inner_path(uri.removeprefix("./"))):
            raise forbidden(key, f"dataset_uri {uri} leaves the upload. Make it a relative path without `..`")
