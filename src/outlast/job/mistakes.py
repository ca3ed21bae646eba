"""Turning pydantic's errors into messages that name a job's key, its place and the likely fix."""

import difflib
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from outlast.errors import InputError
from outlast.job.settings.job import Job, place_of
from outlast.job.settings.section import Section, sections_in
from outlast.storage.records import Json

# Finding the key that was meant takes milliseconds, so only this many errors are looked at.
_MAX_EXPLAINED = 200
_MAX_SHOWN = 10
_SECTIONS_BY_NAME = ("evals", "exports")
# What other tools call some of our settings.
_OTHER_NAMES = {
    "learning_rate": "train.lr",
    "r": "model.lora.rank",
    "epochs": "train.duration",
    "num_train_epochs": "train.duration",
    "max_steps": "train.duration",
    "steps": "train.duration",
    "max_length": "data.seq_len",
    "max_seq_len": "data.seq_len",
}


def describe_mistakes(error: ValidationError, tree: Json, places: dict[str, str]) -> str:
    """Return a line for each key of the settings `tree` that failed validation, with its file and line in front."""
    explained = [_explain(detail, tree) for detail in error.errors()[:_MAX_EXPLAINED] if not _is_echo(detail, tree)]
    # Each member of a union complains about the same key, and its first complaint is enough.
    first_complaints = dict(reversed(explained))
    lines = [f"{place_of(key, places)}: {text}" for key, text in reversed(first_complaints.items())]
    return "\n".join(lines[:_MAX_SHOWN])


def _is_echo(detail: ErrorDetails, tree: Json) -> bool:
    """Return whether an error is about a setting that the `val` eval only copied from `train`, which reports it too."""
    match detail["loc"]:
        case ("evals", "val", "generate", "rewards" | "max_new_tokens" as setting, *_):
            is_in_train = _written_parts(("train", setting), tree) == ["train", setting]
            return is_in_train and setting not in _written_parts(detail["loc"], tree)
    return False


def _explain(detail: ErrorDetails, tree: Json) -> tuple[str, str]:
    """Return the dotted key that one of pydantic's errors is about, and a sentence that says what is wrong."""
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, InputError) and cause.key:
        return cause.key, f"{cause}."
    parts = _written_parts(detail["loc"], tree)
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


def _written_parts(location: tuple[int | str, ...], tree: Any) -> list[str]:
    """Return the parts of an error's location that the user wrote. pydantic also names the members of unions."""
    parts = []
    for part in location:
        if (isinstance(tree, dict) and part in tree) or (isinstance(tree, list) and isinstance(part, int)):
            parts.append(str(part))
            tree = tree[part]  # type: ignore[index]
    return parts


def _suggest(parts: list[str]) -> str:
    """Return a sentence that names the key which an unknown one probably meant, or else lists the valid keys there."""
    *section, name = parts
    known_keys = list(_all_keys(Job))
    section_in_schema = _without_names_and_indices(section)
    siblings = {}
    for *parents, last in known_keys:
        if parents == section_in_schema and last != name:
            siblings[last] = ".".join((*section, last))
    elsewhere = {key[-1]: ".".join(key) for key in reversed(known_keys) if key[0] not in _SECTIONS_BY_NAME}
    for candidates in (siblings, _OTHER_NAMES | elsewhere):
        if close := difflib.get_close_matches(name, candidates, n=1, cutoff=0.7):
            return f"Did you mean {candidates[close[0]]}?"
    return f"The keys here are {', '.join(siblings)}."


def _without_names_and_indices(section: list[str]) -> list[str]:
    """Drop list indices and the name of an eval or export from a key's parts, as the settings' classes lack them."""
    if section and section[0] in _SECTIONS_BY_NAME:
        section = [section[0], *section[2:]]
    return [part for part in section if not part.isdigit()]


def _all_keys(section: type[Section]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        for inner in sections_in(field.annotation):
            yield from ((name, *key) for key in _all_keys(inner))
