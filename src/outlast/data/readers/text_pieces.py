"""Reading running text in pieces, so that a document of any length can be tokenized in little memory."""

import re
from collections.abc import Callable, Iterator

from outlast.data.readers.decoding import TextReader
from outlast.data.readers.rows import HAS_NUL, Record, TextPiece, UnreadableFile

PIECE_CHARS = 16 << 10
_MAX_BLOCKS = 16
"""How many blocks of `PIECE_CHARS` a piece may grow to while it has no safe place to be cut."""
# Between two words, or else at the start of a line: no tokenizer's token reaches across these.
_UP_TO_SAFE_CUT = (re.compile(r".*\w(?= \w)", re.S), re.compile(r".*\S\n(?=\S)", re.S))


def text_file_records(text: TextReader) -> Iterator[Record]:
    """Yield a whole text file as the pieces of one document."""
    line = 1
    for piece in _read_pieces(text.read):
        if "\0" in piece.text:
            line += piece.text.partition("\0")[0].count("\n")
            raise UnreadableFile(line, f"{HAS_NUL}. Remove it, or leave the file out if it is not text.")
        yield Record(line, piece, None)
        line += piece.text.count("\n")


def split_document(document: TextPiece) -> Iterator[TextPiece]:
    """Cut a long document from a row into pieces, just as a text file is cut. A short document stays whole."""
    text = document.text
    if len(text) <= _MAX_BLOCKS * PIECE_CHARS:
        return iter([document])
    blocks = (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
    return _read_pieces(lambda _: next(blocks, ""))


def _read_pieces(read: Callable[[int], str]) -> Iterator[TextPiece]:
    """Yield all the text that `read` gives, in pieces that end between two tokens wherever that is possible."""
    buffer = ""
    context = ""
    while True:
        block = read(PIECE_CHARS)
        buffer += block
        if len(block) < PIECE_CHARS:
            yield TextPiece(buffer, context, is_first=not context, is_last=True)
            return
        cut = _last_safe_cut(buffer)
        if not cut and len(buffer) >= _MAX_BLOCKS * PIECE_CHARS:
            cut = len(buffer)
        if cut:
            text = buffer[:cut]
            buffer = buffer[cut:]
            yield TextPiece(text, context, is_first=not context, is_last=False)
            context = text[-2:]


def _last_safe_cut(text: str) -> int:
    """Return the last position in `text` that no token reaches across, or 0 if there is none."""
    for pattern in _UP_TO_SAFE_CUT:
        if match := pattern.match(text):
            return match.end()
    return 0
