"""A file's bytes as text, in the encoding that the user named. Nothing is detected, and no other encoding is tried."""

import io
import re
from typing import IO

from outlast.data.readers.rows import Unreadable
from outlast.errors import InputError
from outlast.job.settings.columns import text_encoding

_UNDECODED = re.compile("[\ud800-\udfff]")
_BYTE_ORDER_MARK = "\ufeff"


def checked_encoding(name: str) -> str:
    """Python's own name for the value of `--encoding`."""
    try:
        return text_encoding(name)
    except ValueError as error:
        raise InputError(f"--encoding: {error}.") from None


class Text:
    """A stream of text that ends in `Unreadable` at the first sign of another encoding.

    The fault is the whole file's: its other rows could decode by chance, to the wrong letters. `encoding` is None
    where the user has no setting for it, and the file must be UTF-8.
    """

    def __init__(self, stream: IO[bytes], encoding: str | None) -> None:
        self._encoding = encoding
        # Bytes that do not decode become lone surrogates, so that the error can name their line.
        self._decoded = io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape")
        self._line = 1
        self._ahead = ""
        self._ahead = self.read(1).removeprefix(_BYTE_ORDER_MARK)

    def peek(self, size: int) -> str:
        """The next `size` characters, which will be read again."""
        start = self.read(size)
        self._ahead = start + self._ahead
        return start

    def read(self, size: int) -> str:
        start = self._take(size)
        return start + self._decode(size - len(start), to_end_of_line=False)

    def readline(self, size: int) -> str:
        start = self._take(self._ahead.find("\n", 0, size) + 1 or size)
        if start.endswith("\n"):
            return start
        return start + self._decode(size - len(start), to_end_of_line=True)

    def _take(self, size: int) -> str:
        start = self._ahead[:size]
        self._ahead = self._ahead[size:]
        return start

    def _decode(self, size: int, to_end_of_line: bool) -> str:
        try:
            text = self._decoded.readline(size) if to_end_of_line else self._decoded.read(size)
        except UnicodeError:
            raise self._refusal(self._line) from None
        # UTF-16 that is read a byte at a time has a NUL beside each Latin letter, and may decode without a fault.
        if self._line == 1 and "\0" in text.partition("\n")[0]:
            raise self._refusal(1)
        undecoded = None if text.isascii() else _UNDECODED.search(text)
        if undecoded:
            raise self._refusal(self._line + text.count("\n", 0, undecoded.start()))
        self._line += text.count("\n")
        return text

    def _refusal(self, line: int) -> Unreadable:
        if self._encoding is None:
            return Unreadable(line, "the text is not UTF-8. Save the file as UTF-8.")
        return Unreadable(
            line,
            f"the text is not {self._encoding.upper()}. Name the file's encoding, such as cp1252, utf-16 or utf-8, in "
            "data.encoding (for init and predict, with --encoding).",
        )
