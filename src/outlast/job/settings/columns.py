"""The settings that say how a file's rows are read: its encoding, and which of its columns are our fields."""

import codecs
from typing import Annotated

import pydantic

FIELDS = (
    *("text", "prompt", "completion", "instruction", "input", "output", "messages", "conversations"),
    *("chosen", "rejected", "preferred_output", "non_preferred_output", "system", "tools", "history", "good"),
)
_TEXT_FIELDS = ("text", "prompt", "completion", "instruction", "input", "output", "chosen", "rejected", "system")


def _our_fields(columns: dict[str, str]) -> dict[str, str]:
    for ours, theirs in columns.items():
        if ours not in FIELDS:
            fix = f"Write {theirs}: {ours}" if theirs in FIELDS else f"They are {', '.join(FIELDS)}"
            raise ValueError(f"the keys are our field names, and {ours} is not one. {fix}")
    return columns


def _text_fields(patterns: dict[str, str]) -> dict[str, str]:
    for ours in patterns.keys() - set(_TEXT_FIELDS):
        raise ValueError(f"{ours} is not a field of text. They are {', '.join(_TEXT_FIELDS)}")
    return patterns


def text_encoding(name: str) -> str:
    """Python's own name for an encoding, so that two spellings of it are one setting."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name[:40]!r} is no text encoding. Try utf-8, cp1252, utf-16 or shift_jis") from None
    return codecs.lookup(name).name


Columns = Annotated[dict[str, str], pydantic.AfterValidator(_our_fields)]
Patterns = Annotated[dict[str, str], pydantic.AfterValidator(_text_fields)]
Encoding = Annotated[str, pydantic.AfterValidator(text_encoding)]
