"""Training a run's own tokenizer on a sample of its training text."""

from collections.abc import Iterator
from itertools import chain

from outlast.data.formats.source import Source
from outlast.data.readers.rows import TextPiece
from outlast.errors import InputError
from outlast.models.chat.byte_level import train_merges
from outlast.storage.cache import cached_text

SAMPLE_CHARS = 100_000_000
MAX_FILES = 200


def learn_merges(sources: list[Source], vocab_size: int) -> str:
    """Train a byte-level BPE on the sources, and return its merges. The cache remembers the result.

    The sample takes an equal share from the start of each file, or of `MAX_FILES` files that are evenly spaced.
    """
    files = [(source, file) for source in sources for file in source.files]
    for source, file in files:
        if file.file_format == "tokens":
            cause = f"{file.name} holds tokens, which a new tokenizer would not match."
            raise InputError(f"{cause} Set model.tokenizer to the one that made it.", source.key)
    stride = -(-len(files) // MAX_FILES)
    files = files[::stride]
    chars_per_file = SAMPLE_CHARS // len(files)
    texts = chain.from_iterable(_first_texts(source.with_only(file), chars_per_file) for source, file in files)
    made_from = [(file.checked.content.hash, repr(source.columns)) for source, file in files]
    return cached_text("tokenizers", [made_from, vocab_size, SAMPLE_CHARS], lambda: train_merges(texts, vocab_size))


def _first_texts(source: Source, max_chars: int) -> Iterator[str]:
    """Yield a source's texts from its start, until they have `max_chars` characters in all."""
    chars_left = max_chars
    for text in _texts(source):
        yield text[:chars_left]
        chars_left -= len(text)
        if chars_left <= 0:
            return


def _texts(source: Source) -> Iterator[str]:
    """Yield each document's text and each turn's content. Bad rows are reported later, when the data is tokenized."""
    for entry in source.entries():
        if isinstance(entry.parsed, TextPiece):
            yield entry.parsed.text
        elif isinstance(entry.parsed, tuple):
            yield from (turn["content"] for turn in entry.parsed[0].messages)
