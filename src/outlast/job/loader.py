"""Reading a job file or dict, with its overrides, into a checked `Job`."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from pydantic import ValidationError

from outlast.errors import InputError
from outlast.job.identity import name_from_settings
from outlast.job.limits import MAX_CHARACTERS, MAX_DEPTH, TOO_DEEP, expanded_size
from outlast.job.mistakes import describe_mistakes
from outlast.job.paths import PathKind, absolute, map_paths
from outlast.job.settings.job import Job, place_of
from outlast.job.settings.schemas import read_schema
from outlast.job.stored.files import stored_files_in
from outlast.job.stored.frames import is_frame
from outlast.job.stored.objects import stored_setting, with_objects_stored
from outlast.job.yaml_files import parse_yaml, read_text
from outlast.storage.records import Json

JobSource = str | os.PathLike[str] | Mapping[str, Any]
"""The path of a job file, or a dict of the same settings, which may also hold frames and functions."""

Overrides = str | Sequence[str] | Mapping[str, Any]
"""Settings that replace a job's own: one or several `key=value` texts, or a dict of values by their dotted keys."""

_COMMAND_LINE = "command line"
# An override's value is YAML only if it is in brackets or quotes, or a single word: `name=a: b #1` is text.
_YAML_VALUE = re.compile(r"""[\[{"'].*|[\w.+-]*""", re.DOTALL)
_URL_WITH_CREDENTIALS = re.compile(r"://[^/]*@|\?.*=")


@runtime_checkable
class _Run(Protocol):
    """A run that has been opened. As a setting's value, it stands for its folder or URL."""

    path: str

    def read_state(self) -> object: ...


def read_job(source: JobSource, overrides: Overrides = (), default_model: str | None = None) -> Job:
    """Read a job file or dict, apply the overrides, and return the checked job with absolute paths.

    Frames and functions in a dict are written to the cache, and the job names them by `stored://` paths.
    `default_model` is the `model.pretrained` of a job that has no `model` section.
    """
    if isinstance(source, Mapping):
        tree = _as_json(with_objects_stored(source), "job")
        places = {"": "job"}
        base = Path.cwd()
    elif is_frame(source) or isinstance(source, list):
        raise InputError("These are rows, and a job is wanted. Make one for them with outlast.init(rows).")
    else:
        tree, places = _read_file(Path(source))
        base = Path(source).absolute().parent
    if default_model and not tree.get("model"):
        _apply_overrides(tree, places, {"model.pretrained": default_model})
    _apply_overrides(tree, places, overrides)

    def make_absolute(key: str, kind: PathKind, path: str) -> str:
        place = place_of(key, places)
        if "://" in path and _URL_WITH_CREDENTIALS.search(path):
            raise InputError(f"{place}: {key}: a URL must not hold credentials. Put them in the environment.")
        return absolute(path, kind, Path.cwd() if place == _COMMAND_LINE else base)

    _read_schema_files(tree, places, make_absolute)
    # A section that is left empty, or set to null by an override, takes its defaults.
    sections = {key: value for key, value in tree.items() if value is not None or key not in Job.model_fields}
    job = validate_job(map_paths({"workdir": str(base)} | sections, make_absolute), places)
    if "name" not in sections and stored_files_in(sections):
        # Editing a cell and running it again then starts a new run, and an unchanged cell continues its own.
        return job.model_copy(update={"name": name_from_settings(job)})
    return job


def validate_job(tree: Json, places: dict[str, str]) -> Job:
    """Check a job's settings and return them as a `Job`. `places` says where each dotted key was written."""
    expanded_size(tree, place_of("", places))
    try:
        return Job.model_validate(tree).with_places(places)
    except ValidationError as error:
        raise InputError(describe_mistakes(error, tree, places)) from None


def _read_schema_files(tree: Json, places: dict[str, str], make_absolute: Callable[[str, PathKind, str], str]) -> None:
    """Put each schema file's content in place of its path, so that the job is recorded and sent with the schema."""
    evals = tree.get("evals")
    for name, spec in evals.items() if isinstance(evals, dict) else ():
        if not isinstance(spec, dict) or spec.get("type") != "generate" or not isinstance(spec.get("schema"), str):
            continue
        key = f"evals.{name}.schema"
        path = make_absolute(key, "file", spec["schema"])
        try:
            if "://" in path:
                raise InputError(f"{path} is a URL. Save the schema in a local file.")
            spec["schema"] = read_schema(Path(path))
        except InputError as error:
            raise InputError(f"{place_of(key, places)}: {key}: {error}", key) from None


def _read_file(path: Path) -> tuple[Json, dict[str, str]]:
    """Return a job file's settings, named after the file unless they have a name, and the place of each key."""
    parsed, places = parse_yaml(read_text(path), str(path))
    if not isinstance(parsed, dict):
        raise InputError(f"{path}:1: a job file is a mapping of sections, such as model: and data:.")
    tree = _as_json(parsed, str(path))
    if tree.get("name") is None:
        tree["name"] = path.stem
    return tree, places


def _as_json(tree: Mapping[str, Any], source: str) -> Json:
    """Return a copy of the settings that has been through JSON, so that the first attempt sees what later ones will."""
    expanded_size(tree, source)
    plain = {name: _plain_value(value, str(name), source) for name, value in tree.items()}
    try:
        return dict(json.loads(json.dumps(plain)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: settings hold only text, numbers, lists and mappings ({error}).") from None


def _plain_value(value: Any, key: str, source: str) -> Any:
    """Return a setting with each path and run in it as text, and each NumPy value or series as Python's own values."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: _plain_value(item, f"{key}.{name}", source) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_value(item, f"{key}.{index}", source) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, _Run):
        return value.path
    to_list = getattr(value, "tolist", None) or getattr(value, "to_list", None)
    if callable(to_list) and not isinstance(value, type):
        return _plain_value(to_list(), key, source)
    cause = f"{key} is of type {type(value).__name__}"
    raise InputError(f"{source}: {cause}, and settings hold only text, numbers, lists and mappings.")


def _apply_overrides(tree: Json, places: dict[str, str], overrides: Overrides) -> None:
    """Set each override in `tree` and `places`, within the limit on a job's size."""
    room = MAX_CHARACTERS - expanded_size(tree, places[""])
    for key, value in _keys_and_values(tree, overrides):
        source = f"{_COMMAND_LINE}, {key:.200}"
        if key.count(".") >= MAX_DEPTH:
            raise InputError(f"{source}: {TOO_DEEP}")
        room -= expanded_size({key: value}, source, room)
        _set_value(tree, key, _as_json({key: value}, _COMMAND_LINE)[key])
        _place_on_command_line(places, key)


def _keys_and_values(tree: Json, overrides: Overrides) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each override of the settings `tree`."""
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            yield str(key), stored_setting(tree, str(key), value)
    elif isinstance(overrides, str):
        yield _parse_override(overrides)
    else:
        yield from map(_parse_override, overrides)


def _parse_override(override: object) -> tuple[str, Any]:
    """Return the key and the value of a `key=value` text."""
    key, equals, text = str(override).partition("=")
    if not isinstance(override, str) or not equals or not key:
        raise InputError(f"{_COMMAND_LINE}: {override!r:.200} is not key=value, as in train.lr=2e-5.")
    if not _YAML_VALUE.fullmatch(text):
        return key, text
    value, _ = parse_yaml(text, f"{_COMMAND_LINE}, {key:.200}")
    return key, value


def _set_value(tree: Json, key: str, value: Any) -> None:
    """Set the value at a dotted key, making any section on the way that is missing."""
    node: Any = tree
    *sections, last = key.split(".")
    try:
        for name in sections:
            if isinstance(node, dict) and not isinstance(node.get(name), dict | list):
                node[name] = {}
            node = node[int(name) if isinstance(node, list) else name]
        node[int(last) if isinstance(node, list) else last] = value
    except (ValueError, IndexError, TypeError):
        raise InputError(f"{_COMMAND_LINE}: {key} goes through a list. Name an index that it has, from 0.") from None


def _place_on_command_line(places: dict[str, str], key: str) -> None:
    """Record that `key`, all under it, and any section around it that the file lacks came from the command line."""
    for replaced in [name for name in places if name.startswith(f"{key}.")]:
        del places[replaced]
    places[key] = _COMMAND_LINE
    sections = key.split(".")[:-1]
    for depth in range(1, len(sections) + 1):
        places.setdefault(".".join(sections[:depth]), _COMMAND_LINE)
