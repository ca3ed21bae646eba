"""Dataclasses to JSON and back, by their annotations. It does not use pydantic, whose import would slow `status`."""

from collections.abc import Callable
from dataclasses import is_dataclass
from enum import EnumType
from functools import cache
from types import UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

Json = dict[str, Any]


class Message:
    """For a dataclass that one process writes and another reads, perhaps of another release.

    A field that is None is left out, and one that the reader does not know is passed over.
    """

    @classmethod
    def load(cls, saved: Json) -> Self:
        return decoder(cls)(saved)  # type: ignore[arg-type]


def fields_of(value: Any) -> Json:
    """As `default` for `json.dumps`. `dataclasses.asdict` makes deep copies, which take seconds for a long run."""
    if not is_dataclass(value):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return {name: item for name, item in vars(value).items() if item is not None or not isinstance(value, Message)}


@cache
def decoder(kind: Any) -> Callable[[Any], Any]:
    """What makes a `kind` of its JSON. A dataclass that is no `Message` raises TypeError for an unknown field."""
    if isinstance(kind, type) and is_dataclass(kind):
        fields = {name: decoder(hint) for name, hint in get_type_hints(kind).items()}
        is_strict = not issubclass(kind, Message)
        return lambda saved: kind(**{k: fields.get(k, _same)(v) for k, v in saved.items() if is_strict or k in fields})
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (UnionType, list, dict) and (inner := decoder(arguments[origin is dict])) is not _same:
        if origin is UnionType:
            return lambda saved: None if saved is None else inner(saved)
        return lambda saved: list(map(inner, saved)) if origin is list else {k: inner(v) for k, v in saved.items()}
    return kind if isinstance(kind, EnumType) else _same


def _same(value: Any) -> Any:
    return value
