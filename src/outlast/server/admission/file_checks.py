"""Checks of the uploaded files that can name other files, or code: models, dataset folders and files of tasks."""

import json
from collections.abc import Mapping
from pathlib import Path

from outlast.errors import InputError
from outlast.job.paths import PathKind, map_paths
from outlast.job.uploads import UPLOAD_PREFIX, is_allowed, is_inner_path, is_model_file
from outlast.job.yaml_files import parse_yaml, read_text
from outlast.server.admission.job_checks import check_config, check_generation_kwargs, needs_trust
from outlast.server.config import ServerConfig
from outlast.storage.records import Json

_MAX_CONFIG_BYTES = 4 << 20
_CONFIG_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
_SHARD_INDEX = "model.safetensors.index.json"


def check_uploads(stored_job: Json, file_by_name: Mapping[str, Path], server_config: ServerConfig) -> None:
    """Refuse a job whose uploaded files could make it run code, or read files that it has not been allowed.

    This is for users who are not trusted. The job must have passed `job_checks` already.
    """

    def check(key: str, kind: PathKind, path: str) -> str:
        if not path.startswith(UPLOAD_PREFIX):
            return path
        name = path.removeprefix(UPLOAD_PREFIX)
        if key.startswith("evals.") and key.split(".")[2] == "tasks":
            _check_task_file(key, name, file_by_name, server_config)
        elif kind == "model":
            _check_model(key, _files_in_folder(name, file_by_name))
        elif kind == "data" or key.endswith(".dataset_uri"):
            _check_data_folder(key, _files_in_folder(name, file_by_name))
        return path

    map_paths(stored_job, check)


def _files_in_folder(folder: str, file_by_name: Mapping[str, Path]) -> dict[str, Path]:
    """Return the uploaded files that lie under `folder`, by their names relative to it."""
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): file for name, file in file_by_name.items() if name.startswith(prefix)}


def _check_model(key: str, file_by_name: Mapping[str, Path]) -> None:
    """Refuse an uploaded model unless it is only safetensors weights, a tokenizer, and configs that load no code."""
    for name in file_by_name:
        if not is_model_file(name):
            raise needs_trust(key, f"an uploaded model is safetensors, configs and a tokenizer. Leave out {name}")
    has_safetensors = "model.safetensors" in file_by_name or _SHARD_INDEX in file_by_name
    if key != "model.tokenizer" and not has_safetensors:
        raise needs_trust(key, "the folder has no model.safetensors, and pickled weights can run code. Convert them")
    for name in file_by_name.keys() & _CONFIG_FILES:
        try:
            check_config(_read_config(key, name, file_by_name[name]), key, name)
        except RecursionError:
            raise InputError(f"{key}: {name} is nested too deeply.", key) from None
    if _SHARD_INDEX in file_by_name:
        shard_by_weight = _read_config(key, _SHARD_INDEX, file_by_name[_SHARD_INDEX]).get("weight_map")
        uploaded_shards = [name for name in file_by_name if name.endswith(".safetensors")]
        if not isinstance(shard_by_weight, dict) or any(
            shard not in uploaded_shards for shard in shard_by_weight.values()
        ):
            raise needs_trust(key, f"{_SHARD_INDEX} must name only .safetensors files beside it. Mend it")


def _read_config(key: str, name: str, file: Path) -> Json:
    """Return the JSON object in an uploaded file, or raise InputError if the file is too large or holds no object."""
    try:
        config = json.loads(file.read_bytes()) if file.stat().st_size <= _MAX_CONFIG_BYTES else None
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InputError(f"{key}: {name} must be a JSON object of at most {_MAX_CONFIG_BYTES >> 20} MiB.", key)
    return config


def _check_data_folder(key: str, file_by_name: Mapping[str, Path]) -> None:
    """Refuse a folder of data that has a dataset card, or the metadata of a saved dataset.

    Such a folder is read by the `datasets` library, which follows whatever paths and URLs those files hold.
    """
    for name, file in file_by_name.items():
        with file.open("rb") as content:
            is_dataset_card = name.casefold() == "readme.md" and content.read(3) == b"---"
        if is_dataset_card or name.casefold() in ("dataset_dict.json", "state.json"):
            cause = f"{name} makes this a dataset folder, which can name other files. Give its data files"
            raise needs_trust(key, cause)


def _check_task_file(key: str, name: str, file_by_name: Mapping[str, Path], server_config: ServerConfig) -> None:
    """Refuse a YAML file of eval tasks if a task's data lies outside the upload and the places that are allowed."""
    for task in _read_tasks(key, name, file_by_name):
        check_generation_kwargs(task.get("generation_kwargs"), key)
        uri = task.get("dataset_uri")
        if not isinstance(uri, str):
            raise InputError(f"{key}: each task needs a dataset_uri that is text.", key)
        is_absolute = uri.startswith("/") or "://" in uri
        is_readable = is_allowed(uri, server_config.allowed) if is_absolute else is_inner_path(uri.removeprefix("./"))
        if not is_readable:
            raise needs_trust(key, f"dataset_uri {uri} leaves the upload. Make it a relative path without `..`")


def _read_tasks(key: str, name: str, file_by_name: Mapping[str, Path]) -> list[Json]:
    """Return the list under `icl_tasks` in an uploaded YAML file. Errors call the file by the user's name for it."""
    if name not in file_by_name:
        raise InputError(f"{key}: {name} is a folder. Give the YAML file of tasks.", key)
    file = file_by_name[name]
    try:
        content = parse_yaml(read_text(file), name)[0]
    except InputError as error:
        raise InputError(str(error).replace(str(file), name), key) from None
    tasks = content.get("icl_tasks") if isinstance(content, dict) else None
    if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        raise InputError(f"{key}: a file of tasks needs a list under icl_tasks.", key)
    return tasks
