"""A file's bytes as text, in the encoding that the user named. Nothing is detected, and no other encoding is tried."""

import io
import re
from typing import IO

from outlast.data.readers.rows import UnreadableFile
from outlast.errors import InputError
from outlast.job.settings.columns import text_encoding

SKIP_CHARS = 1 << 20
"""How many characters are read at a time from a row that is too long to keep."""
_UNDECODED_BYTE = re.compile("[\ud800-\udfff]")
_BYTE_ORDER_MARK = "\ufeff"


def checked_encoding(name: str) -> str:
    """Return Python's own name for the value of `--encoding`. Raises `InputError` if it is no text encoding."""
    try:
        return text_encoding(name)
    except ValueError as error:
        raise InputError(f"--encoding: {error}.") from None


class TextReader:
    """Decodes a binary stream, and raises `UnreadableFile` at the first sign that it has another encoding.

    The whole file is refused, and not just one row, because its other rows could decode by chance to the wrong
    letters. `encoding` is None where the user has no setting for it, and the file must be UTF-8.
    """

    def __init__(self, stream: IO[bytes], encoding: str | None) -> None:
        self._encoding = encoding
        # Bytes that do not decode become lone surrogates, so that the error can name their line.
        self._decoder = io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape")
        self._line = 1
        self._peeked = self._decode(1, to_end_of_line=False).removeprefix(_BYTE_ORDER_MARK)
        """Text that has been decoded, and is still to be read."""

    def peek(self, size: int) -> str:
        """Return the next `size` characters, and leave them to be read again."""
        text = self.read(size)
        self._peeked = text + self._peeked
        return text

    def read(self, size: int) -> str:
        start = self._take_peeked(size)
        return start + self._decode(size - len(start), to_end_of_line=False)

    def readline(self, size: int) -> str:
        """Return the next line with its line break, or only its first `size` characters."""
        line_break = self._peeked.find("\n", 0, size)
        if line_break >= 0:
            return self._take_peeked(line_break + 1)
        start = self._take_peeked(size)
        return start + self._decode(size - len(start), to_end_of_line=True)

    def skip_rest_of_line(self, start: str) -> None:
        """Discard what is left of a line, of which `start` has been read, without holding it in memory."""
        chunk = start
        while chunk and not chunk.endswith("\n"):
            chunk = self.readline(SKIP_CHARS)

    def _take_peeked(self, size: int) -> str:
        text = self._peeked[:size]
        self._peeked = self._peeked[size:]
        return text

    def _decode(self, size: int, to_end_of_line: bool) -> str:
        """Decode up to `size` more characters of the stream, and refuse any that show another encoding."""
        try:
            text = self._decoder.readline(size) if to_end_of_line else self._decoder.read(size)
        except UnicodeError:
            raise self._wrong_encoding(self._line) from None
        # UTF-16 that is read a byte at a time has a NUL beside each Latin letter, and may decode without a fault.
        if self._line == 1 and "\0" in text.partition("\n")[0]:
            raise self._wrong_encoding(1)
        undecoded = None if text.isascii() else _UNDECODED_BYTE.search(text)
        if undecoded:
            raise self._wrong_encoding(self._line + text.count("\n", 0, undecoded.start()))
        self._line += text.count("\n")
        return text

    def _wrong_encoding(self, line: int) -> UnreadableFile:
        if self._encoding is None:
            return UnreadableFile(line, "the text is not UTF-8. Save the file as UTF-8.")
        return UnreadableFile(
            line,
            f"the text is not {self._encoding.upper()}. Name the file's encoding, such as cp1252, utf-16 or utf-8, in "
            "data.encoding (for init and predict, with --encoding).",
        )
