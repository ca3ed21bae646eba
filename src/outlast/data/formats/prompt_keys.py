"""Hashes that tell whether two rows ask the same, whatever the file, the tokenizer and the chat template."""

import unicodedata
from bisect import bisect
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

from outlast.data.formats.columns import Columns, cell_of, columns_in_pattern, has_cell
from outlast.data.formats.conversation import ParsedRow
from outlast.data.readers.rows import Row, TextPiece

PROMPT_KEYS = np.dtype([("opening", "<u8"), ("prompt", "<u8"), ("cells", "<u8"), ("row", "<u8")])
"""The four hashes of a row.

- `opening` is of what the user says before the first learned reply.
- `prompt` is of all turns before the last reply.
- `cells` is of the cells that `data.format` puts into the prompt.
- `row` is of the whole row as its file has it.

The last two stay the same when `data.format` is reworded. For a document, `opening` is of a short start of its text,
and the other three are of a longer start.
"""
LATER_QUESTION = np.dtype("<u8")
_OPENING_CHARS = 400
_DOCUMENT_CHARS = 4000
_PROMPT_FIELDS = ("prompt", "instruction", "input")


def prompt_keys_of(parsed: ParsedRow, row: Row | None, columns: Columns) -> np.ndarray:
    """Return a row's hashes, as one record of `PROMPT_KEYS`. `row` is None for a text file."""
    if isinstance(parsed, TextPiece):
        opening = _hash_words([parsed.text[:_OPENING_CHARS]])
        start = _hash_words([parsed.text[:_DOCUMENT_CHARS]])
        return np.array((opening, start, start, start), PROMPT_KEYS)
    assert row is not None
    messages = parsed[0].messages
    learned_turns = parsed[0].learned_turns
    opening = _hash_words(turn["content"] for turn in messages[: learned_turns[0]] if turn["role"] == "user")
    prompt = _hash_words(turn["content"] for turn in messages[: learned_turns[-1]])
    cells = _cells_in_prompt(row, columns)
    return np.array((opening, prompt, _hash_words(cells) if cells else prompt, row_key(row)), PROMPT_KEYS)


def later_question_keys(parsed: ParsedRow) -> np.ndarray:
    """Return, for each question after a chat's first whose reply is learned, the `opening` of a row that asks it."""
    if isinstance(parsed, TextPiece):
        return np.empty(0, LATER_QUESTION)
    messages = parsed[0].messages
    questions = [index for index, turn in enumerate(messages) if turn["role"] == "user"]
    answered = {bisect(questions, reply) - 1 for reply in parsed[0].learned_turns}
    hashes = [_hash_words([messages[questions[number]]["content"]]) for number in sorted(answered) if number > 0]
    return np.array(hashes, LATER_QUESTION)


def row_key(row: Row) -> int:
    """Hash a whole row as its file has it, whatever the names and the order of its columns."""
    return xxh3_64_intdigest("\0".join(sorted(map(str, row.values()))).encode(errors="replace"))


def _cells_in_prompt(row: Row, columns: Columns) -> list[str]:
    """Return the cells that `data.format` puts into a row's prompt, sorted so that their order plays no part."""
    patterns = [columns.formats[field] for field in _PROMPT_FIELDS if field in columns.formats]
    names = {name for pattern in patterns for name in columns_in_pattern(pattern)}
    return sorted(str(cell_of(row, name)) for name in names if has_cell(row, name))


def _hash_words(texts: Iterable[str]) -> int:
    """Hash some texts, ignoring case, spacing, and whether an accent is a character of its own."""
    words = unicodedata.normalize("NFC", " ".join(texts)).casefold().split()
    return xxh3_64_intdigest(" ".join(words).encode(errors="replace"))
