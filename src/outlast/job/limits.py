"""How large settings may be. Aliases, references and shared Python objects can make a few bytes stand for gigabytes."""

from collections.abc import Mapping
from typing import Any

from outlast.errors import InputError

MAX_BYTES = 256 * 1024
"""The size of a file of settings."""
MAX_VALUES = 50_000
"""The values in a file, with every alias expanded."""
MAX_DEPTH = 40
MAX_CHARACTERS = 8_000_000
"""The settings written out with each value under its whole dotted key, as a run's identity has them."""

TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels."
TOO_LARGE = (
    f"written out, with each value under its whole key, the settings are over the limit of {MAX_CHARACTERS:,} "
    "characters. Keep long texts and lists in files of their own."
)


def expanded_size(tree: Any, source: str, room: int = MAX_CHARACTERS) -> int:
    """Count the characters of nested settings, with each value under its whole dotted key, without copying anything.

    Raises an `InputError` about `source` as soon as the count exceeds `room` or the nesting is too deep.
    """
    size = 0

    def visit(value: Any, key_length: int, depth: int) -> None:
        nonlocal size
        size += key_length + (len(value) if isinstance(value, str) else 1)
        if size > room:
            raise InputError(f"{source}: {TOO_LARGE}")
        if depth > MAX_DEPTH:
            raise InputError(f"{source}: {TOO_DEEP}")
        if isinstance(value, Mapping | list | tuple):
            children = value.items() if isinstance(value, Mapping) else enumerate(value)
            for name, child in children:
                visit(child, key_length + 1 + len(str(name)), depth + 1)

    visit(tree, 0, 0)
    return size
