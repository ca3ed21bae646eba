"""What all sections of a job have in common."""

from collections.abc import Iterator
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints


class Section(BaseModel):
    """A frozen group of settings that rejects unknown keys. A field's docstring is its entry in the manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    """Yield each `Section` class in a field's type, at any depth of unions, lists and dicts."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def as_list(value: Any) -> Any:
    """Wrap a single value in a list, so that a setting which takes several can be given just one."""
    return value if isinstance(value, list | tuple) else [value]


OneOrMore = BeforeValidator(as_list)
Texts = Annotated[list[str], OneOrMore]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=64)]
"""The name of an eval, an export or a reward, which becomes part of paths and of the names of metrics."""
