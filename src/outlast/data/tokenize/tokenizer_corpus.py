"""The sample of the training text that a run's own tokenizer is trained on."""

from collections.abc import Iterator
from copy import copy
from itertools import chain

from outlast.data.formats.stream import Source
from outlast.data.readers.files import DataFile
from outlast.data.readers.rows import BadRow, Piece
from outlast.errors import InputError
from outlast.models.chat.byte_level import train_merges
from outlast.storage.cache import remembered

SAMPLE_CHARS = 100_000_000
MOST_FILES = 200


def learn_merges(sources: list[Source], vocab_size: int) -> str:
    """From the start of each file, or of `MOST_FILES` that are evenly spaced. Each gives as much as another."""
    files = [(source, file) for source in sources for file in source.files]
    for source, file in files:
        if file.container == "tokens":
            cause = f"{file.name} holds tokens, which a new tokenizer would not match."
            raise InputError(f"{cause} Set model.tokenizer to the one that made it.", source.key)
    files = files[:: -(-len(files) // MOST_FILES)]
    texts = chain.from_iterable(_start_of(source, file, SAMPLE_CHARS // len(files)) for source, file in files)
    made_from = [(file.checked.content.hash, repr(source.columns)) for source, file in files]
    return remembered("tokenizers", [made_from, vocab_size, SAMPLE_CHARS], lambda: train_merges(texts, vocab_size))


def _start_of(source: Source, file: DataFile, room: int) -> Iterator[str]:
    """Bad rows are reported when the data is prepared."""
    alone = copy(source)
    alone.found = [file], []
    for entry in alone.entries():
        if isinstance(meaning := entry.meaning, BadRow):
            continue
        turns = () if isinstance(meaning, Piece) else meaning[0].messages
        for text in [meaning.text] if isinstance(meaning, Piece) else [turn.get("content") for turn in turns]:
            if isinstance(text, str):
                yield text[:room]
                if (room := room - len(text)) <= 0:
                    return
