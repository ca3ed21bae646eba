"""Hashes that tell whether two rows ask the same, whatever the file, the tokenizer and the chat template."""

import unicodedata
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

from outlast.data.readers.rows import Piece
from outlast.data.shapes import Meaning

KEYS = np.dtype([("opening", "<u8"), ("prompt", "<u8")])
"""`opening` is what the user says before the first learned reply, and `prompt` is all turns before the last reply.

A document has a short start and a longer start in their place.
"""
_OPENING_CHARS = 400
_DOCUMENT_CHARS = 4000


def keys_of(meaning: Meaning) -> np.ndarray:
    if isinstance(meaning, Piece):
        return np.array((_key([meaning.text[:_OPENING_CHARS]]), _key([meaning.text[:_DOCUMENT_CHARS]])), KEYS)
    messages = meaning[0].messages
    learned = meaning[0].learned
    opening = (turn["content"] for turn in messages[: learned[0]] if turn["role"] == "user")
    prompt = (turn["content"] for turn in messages[: learned[-1]])
    return np.array((_key(opening), _key(prompt)), KEYS)


def _key(texts: Iterable[str]) -> int:
    """Case, spacing, and whether an accent is a character of its own are ignored."""
    words = unicodedata.normalize("NFC", " ".join(texts)).casefold().split()
    return xxh3_64_intdigest(" ".join(words).encode(errors="replace"))
