"""How large settings may be. Aliases, references and shared Python objects can make a few bytes stand for gigabytes."""

from collections.abc import Mapping
from typing import Any

from outlast.errors import InputError

MAX_BYTES = 256 * 1024  # of a file
MAX_VALUES = 50_000  # in a file, with every alias expanded
MAX_DEPTH = 40
MAX_CHARACTERS = 8_000_000  # written out with each value under its whole dotted key, as a run's identity has them

TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels."
TOO_LARGE = (
    f"written out, with each value under its whole key, the settings are over the limit of {MAX_CHARACTERS:,} "
    "characters. Keep long texts and lists in files of their own."
)


def expanded_size(tree: Any, source: str, room: int = MAX_CHARACTERS) -> int:
    """The characters of `tree` written out. It is refused as soon as they exceed `room`, and nothing is copied."""
    size = 0

    def visit(value: Any, key_length: int, depth: int) -> None:
        nonlocal size
        size += key_length + (len(value) if isinstance(value, str) else 1)
        if size > room or depth > MAX_DEPTH:
            raise InputError(f"{source}: {TOO_LARGE if size > room else TOO_DEEP}")
        if isinstance(value, Mapping | list | tuple):
            for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(item, key_length + 1 + len(str(name)), depth + 1)

    visit(tree, 0, 0)
    return size
