"""The types of the settings that say how a file's rows are read: its encoding, and which columns hold which fields."""

import codecs
from typing import Annotated

import pydantic

FIELDS = (
    *("text", "prompt", "completion", "instruction", "input", "output", "messages", "conversations"),
    *("chosen", "rejected", "preferred_output", "non_preferred_output", "system", "tools", "history", "good"),
)
"""The names of the fields that outlast reads from a row."""
_TEXT_FIELDS = ("text", "prompt", "completion", "instruction", "input", "output", "chosen", "rejected", "system")


def _require_known_fields(columns: dict[str, str]) -> dict[str, str]:
    """Refuse a mapping from fields to columns that has an unknown field, as one written the wrong way round does."""
    for field, column in columns.items():
        if field not in FIELDS:
            fix = f"Write {column}: {field}" if column in FIELDS else f"They are {', '.join(FIELDS)}"
            raise ValueError(f"the keys are our field names, and {field} is not one. {fix}")
    return columns


def _require_text_fields(patterns: dict[str, str]) -> dict[str, str]:
    for field in patterns:
        if field not in _TEXT_FIELDS:
            raise ValueError(f"{field} is not a field of text. They are {', '.join(_TEXT_FIELDS)}")
    return patterns


def text_encoding(name: str) -> str:
    """Return Python's own name for a text encoding, so that two spellings of it are one setting."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name[:40]!r} is no text encoding. Try utf-8, cp1252, utf-16 or shift_jis") from None
    return codecs.lookup(name).name


Columns = Annotated[dict[str, str], pydantic.AfterValidator(_require_known_fields)]
Patterns = Annotated[dict[str, str], pydantic.AfterValidator(_require_text_fields)]
Encoding = Annotated[str, pydantic.AfterValidator(text_encoding)]
