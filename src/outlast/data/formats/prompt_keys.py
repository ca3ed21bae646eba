"""Hashes that tell whether two rows ask the same, whatever the file, the tokenizer and the chat template."""

import unicodedata
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

from outlast.data.formats.columns import Columns, Row
from outlast.data.formats.interpret import Meaning
from outlast.data.readers.rows import Piece

KEYS = np.dtype([("opening", "<u8"), ("prompt", "<u8"), ("cells", "<u8"), ("row", "<u8")])
"""`opening` is what the user says before the first learned reply, and `prompt` is all turns before the last reply.

The other two stay the same when `data.format` is reworded: `cells` is what it puts into the prompt, and `row` is the
whole row as its file has it. A document has a short start as its `opening`, and a longer start as the others.
"""
_OPENING_CHARS = 400
_DOCUMENT_CHARS = 4000
_PROMPT_FIELDS = ("prompt", "instruction", "input")


def keys_of(meaning: Meaning, row: Row | None, columns: Columns) -> np.ndarray:
    if isinstance(meaning, Piece):
        start = _key([meaning.text[:_DOCUMENT_CHARS]])
        return np.array((_key([meaning.text[:_OPENING_CHARS]]), start, start, start), KEYS)
    assert row is not None
    messages = meaning[0].messages
    learned = meaning[0].learned
    opening = _key(turn["content"] for turn in messages[: learned[0]] if turn["role"] == "user")
    prompt = _key(turn["content"] for turn in messages[: learned[-1]])
    cells = _cells_in_prompt(row, columns)
    whole = xxh3_64_intdigest("\0".join(sorted(map(str, row.values()))).encode(errors="replace"))
    return np.array((opening, prompt, _key(cells) if cells else prompt, whole), KEYS)


def _cells_in_prompt(row: Row, columns: Columns) -> list[str]:
    """In an order that no pattern changes."""
    patterns = {field: columns.formats[field] for field in _PROMPT_FIELDS if field in columns.formats}
    names = {name for name, _ in Columns(formats=patterns).named} if patterns else ()
    return sorted(str(columns.cell(row, name)) for name in names if columns.has(row, name))


def _key(texts: Iterable[str]) -> int:
    """Case, spacing, and whether an accent is a character of its own are ignored."""
    words = unicodedata.normalize("NFC", " ".join(texts)).casefold().split()
    return xxh3_64_intdigest(" ".join(words).encode(errors="replace"))
