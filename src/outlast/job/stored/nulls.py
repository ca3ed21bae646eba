"""Removing the nulls that Arrow adds to nested objects, in Parquet files, datasets and frames alike."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from outlast.storage.records import Json


def without_nulls(row: Json) -> Json:
    """Return a row without the null values in its nested objects.

    Arrow gives each nested object every key that any row has, and fills in null where the row had none. A null that
    the row did have looks the same. Only a tool's schema can tell them apart: a call has every required argument, so
    the nulls of those stay.
    """
    required = _required_arguments(row.get("tools") or row.get("functions"))
    return {column: _cleaned(cell, required) for column, cell in row.items()}


def _cleaned(value: Any, required: Mapping[str, Sequence[str]], kept_keys: Sequence[str] = ()) -> Any:
    if isinstance(value, list):
        return [_cleaned(item, required) for item in value]
    if not isinstance(value, dict):
        return value
    arguments_of_call = required.get(str(value.get("name")), ())
    cleaned = {}
    for key, item in value.items():
        if item is not None or key in kept_keys:
            cleaned[key] = _cleaned(item, required, arguments_of_call if key == "arguments" else ())
    return cleaned


def _required_arguments(tools: Any) -> dict[str, Sequence[str]]:
    """Return each tool's required arguments by its name. Malformed tools have none, and are refused when read."""
    required: dict[str, Sequence[str]] = {}
    try:
        listed = json.loads(tools) if isinstance(tools, str) else tools or []
        for tool in listed:
            function = tool.get("function") or tool
            parameters = function.get("parameters") or {}
            required[function["name"]] = list(parameters.get("required") or ())
    except (ValueError, RecursionError, TypeError, AttributeError, KeyError):
        return {}
    return required
