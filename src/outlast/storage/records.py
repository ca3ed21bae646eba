"""Converting dataclasses to JSON and back, by their type annotations.

This does not use pydantic, because importing pydantic would slow `outlast status`.
"""

from collections.abc import Callable
from dataclasses import is_dataclass
from enum import EnumType
from functools import cache
from types import UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

Json = dict[str, Any]
"""A JSON object."""
Decoder = Callable[[Any], Any]


class Message:
    """Base class of a dataclass that one process writes as JSON and another reads, perhaps under another release.

    A field that is None is not written, and a field that the reader does not know is ignored.
    """

    @classmethod
    def load(cls, saved: Json) -> Self:
        """Build the message from its parsed JSON."""
        return decoder(cls)(saved)  # type: ignore[arg-type]


def fields_of(value: Any) -> Json:
    """Return a dataclass's fields as a dict, for use as `default` in `json.dumps`. A `Message` omits those set to None.

    `dataclasses.asdict` is not used because it makes deep copies, which take seconds for the state of a long run.
    """
    if not is_dataclass(value):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    if isinstance(value, Message):
        return {name: item for name, item in vars(value).items() if item is not None}
    return dict(vars(value))


@cache
def decoder(annotation: Any) -> Decoder:
    """Return a function that turns parsed JSON into a value of the annotated type.

    It builds dataclasses and enums, also inside `list[X]`, `dict[str, X]` and `X | None`, and returns any other value
    as it is.
    """
    if isinstance(annotation, type) and is_dataclass(annotation):
        return _dataclass_decoder(annotation)
    if isinstance(annotation, EnumType):
        return annotation
    container = get_origin(annotation)
    if container not in (UnionType, list, dict):
        return _unchanged
    arguments = get_args(annotation)
    decode_item = decoder(arguments[1] if container is dict else arguments[0])
    if decode_item is _unchanged:
        return _unchanged
    if container is list:
        return lambda saved: [decode_item(item) for item in saved]
    if container is dict:
        return lambda saved: {key: decode_item(item) for key, item in saved.items()}
    return lambda saved: None if saved is None else decode_item(saved)


def _dataclass_decoder(cls: type) -> Decoder:
    """Return a decoder for a dataclass. An unknown field is ignored in a `Message`, and otherwise raises TypeError."""
    field_decoders = {name: decoder(hint) for name, hint in get_type_hints(cls).items()}
    ignores_unknown_fields = issubclass(cls, Message)

    def decode(saved: Json) -> Any:
        arguments = {}
        for name, value in saved.items():
            if name in field_decoders:
                arguments[name] = field_decoders[name](value)
            elif not ignores_unknown_fields:
                raise TypeError(f"{cls.__name__} has no field {name}")
        return cls(**arguments)

    return decode


def _unchanged(value: Any) -> Any:
    return value
