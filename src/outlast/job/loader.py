"""From a job file and overrides to a checked `Job`."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from outlast.errors import InputError
from outlast.job.limits import MAX_CHARACTERS, MAX_DEPTH, TOO_DEEP, expanded_size
from outlast.job.paths import Kind, absolute, map_paths
from outlast.job.settings.job import Job, place_of
from outlast.job.settings.section import Section
from outlast.job.yaml_files import parse_yaml, read_text

_OVERRIDE = "command line"
_EXPLAINED = 200  # of a job's mistakes: finding the key that was meant takes milliseconds


def read_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    """Read a job file, or take a dict, and lay `key=value` overrides over it. Paths come back absolute."""
    if isinstance(source, Mapping):
        tree, places, base = _as_json(source, "job"), {"": "job"}, Path.cwd()
    else:
        path = Path(source)
        tree, places = parse_yaml(read_text(path), str(path))
        if not isinstance(tree, dict):
            raise InputError(f"{path}:1: a job file is a mapping of sections, such as model: and data:.")
        tree, base = _as_json(tree, str(path)), path.absolute().parent
        tree["name"] = path.stem if tree.get("name") is None else tree["name"]
    room = MAX_CHARACTERS - expanded_size(tree, places[""])
    for override in overrides:
        room -= _override(tree, places, override, room)

    def resolve(key: str, kind: Kind, path: str) -> str:
        place = place_of(key, places)
        if "://" in path and re.search(r"://[^/]*@|\?.*=", path):
            raise InputError(f"{place}: {key}: a URL must not hold credentials. Put them in the environment.")
        return absolute(path, kind, Path.cwd() if place == _OVERRIDE else base)

    # A section left empty, or set to null by an override, takes its defaults.
    sections = {key: value for key, value in tree.items() if value is not None or key not in Job.model_fields}
    return validate_job(map_paths({"workdir": str(base)} | sections, resolve), places)


def validate_job(tree: dict[str, Any], places: dict[str, str]) -> Job:
    expanded_size(tree, place_of("", places))
    try:
        return Job.model_validate(tree).placed(places)
    except ValidationError as error:
        # Each member of a union complains about the same key; the first is enough.
        problems = dict(reversed([_explain(detail, tree) for detail in error.errors()[:_EXPLAINED]]))
        lines = [f"{place_of(key, places)}: {text}" for key, text in reversed(problems.items())]
        raise InputError("\n".join(lines[:10])) from None


def _as_json(tree: Mapping[str, Any], source: str) -> dict[str, Any]:
    """A job is stored as JSON, so the first attempt sees what every later one will."""
    expanded_size(tree, source)
    try:
        return dict(json.loads(json.dumps(dict(tree), default=os.fspath)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: settings hold only text, numbers, lists and mappings ({error}).") from None


def _override(tree: dict[str, Any], places: dict[str, str], override: str, room: int) -> int:
    """Returns the characters that it adds, which may be `room` at most."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{_OVERRIDE}: {override!r:.200} is not key=value, as in train.lr=2e-5.")
    source = f"{_OVERRIDE}, {key:.200}"
    if key.count(".") >= MAX_DEPTH:
        raise InputError(f"{source}: {TOO_DEEP}")
    # Only brackets, quotes and single words are YAML: `name=a: b #1` is text.
    value = parse_yaml(text, source)[0] if re.fullmatch(r"""[\[{"'].*|[\w.+-]*""", text, re.S) else text
    size = expanded_size({key: value}, source, room)
    value = _as_json({key: value}, _OVERRIDE)[key]
    node: Any = tree
    *sections, last = key.split(".")
    try:
        for name in sections:
            if isinstance(node, dict) and not isinstance(node.get(name), dict | list):
                node[name] = {}
            node = node[int(name) if isinstance(node, list) else name]
        node[int(last) if isinstance(node, list) else last] = value
    except (ValueError, IndexError, TypeError):
        raise InputError(f"{_OVERRIDE}: {key} goes through a list. Name an index that it has, from 0.") from None
    for stale in [name for name in places if name.startswith(f"{key}.")]:
        del places[stale]
    places[key] = _OVERRIDE
    for depth in range(1, len(sections) + 1):
        places.setdefault(".".join(sections[:depth]), _OVERRIDE)
    return size


def _explain(detail: ErrorDetails, tree: Any) -> tuple[str, str]:
    """The key at fault, and what to say about it."""
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, InputError) and cause.key:
        return cause.key, f"{cause}."
    # pydantic's location also names union members; keep only what the user wrote.
    parts = []
    for part in detail["loc"]:
        if (isinstance(tree, dict) and part in tree) or (isinstance(tree, list) and isinstance(part, int)):
            parts.append(str(part))
            tree = tree[part]  # type: ignore[index]
    key = ".".join(parts)
    match detail["type"]:
        case "extra_forbidden":
            return key, f"unknown key {key}. {_suggest(parts)}"
        case "missing":
            return f"{key}.{detail['loc'][-1]}", f"{key} needs {detail['loc'][-1]}."
        case "union_tag_not_found":
            return key, f"{key} needs a type, such as type: loss."
        case "union_tag_invalid":
            return f"{key}.type", f"{key}.type must be one of {detail['ctx']['expected_tags']}."
        case "model_type" | "dict_type" | "model_attributes_type":
            return key, f"{key} must be a mapping of keys and values, not {detail['input']!r:.60}."
    if cause:
        return key, f"{key}: {cause}."
    return key, f"{key}: {detail['msg'][0].lower()}{detail['msg'][1:]}, not {detail['input']!r:.60}."


_OTHER_NAMES = {
    **{"learning_rate": "train.lr", "r": "model.lora.rank"},
    **dict.fromkeys(("epochs", "num_train_epochs", "max_steps", "steps"), "train.duration"),
    **dict.fromkeys(("max_length", "max_seq_len"), "data.seq_len"),
}


def _suggest(parts: list[str]) -> str:
    *section, name = parts
    named = section[:1] in (["evals"], ["exports"])
    prefix = [part for index, part in enumerate(section) if not part.isdigit() and not (named and index == 1)]
    keys = list(_keys(Job))
    siblings = {key[-1]: ".".join((*section, key[-1])) for key in keys if list(key[:-1]) == prefix and key[-1] != name}
    elsewhere = {key[-1]: ".".join(key) for key in reversed(keys) if key[0] not in ("evals", "exports")}
    for known in (siblings, _OTHER_NAMES | elsewhere):
        if close := difflib.get_close_matches(name, known, n=1, cutoff=0.7):
            return f"Did you mean {known[close[0]]}?"
    return f"The keys here are {', '.join(siblings)}."


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _keys(section: type[Section]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        for inner in sections_in(field.annotation):
            yield from ((name, *key) for key in _keys(inner))
