"""What reading a file of any kind gives, and the limits that all kinds share."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import IO, Any

MAX_ROW_CHARS = 16 << 20
MAX_EXAMPLE_CHARS = 1 << 20
"""For what cannot be tokenized in pieces. The tokenizer needs some 300 bytes for each token."""
TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARS >> 20} Mi characters (split it, or save long text as .txt)"
_NOT_UTF8 = re.compile("[\ud800-\udfff]|\0")


class BadRow(Exception):
    """One row cannot be used, and the rows after it still can."""


class Unreadable(Exception):
    """The file cannot be read past this line."""

    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


@dataclass(frozen=True)
class Piece:
    """Part of a document. Tokenized after `context`, the text just before it, it gives the whole document's tokens."""

    text: str
    context: str = ""
    first: bool = True
    last: bool = True


Item = dict[str, Any] | Piece | BadRow


def encoding_problem(text: str) -> re.Match[str] | None:
    return _NOT_UTF8.search(text) if not text.isascii() or "\0" in text else None


def require_utf8(text: str, first_line: int) -> None:
    if problem := encoding_problem(text):
        line = first_line + text.count("\n", 0, problem.start())
        raise Unreadable(line, "the text is not UTF-8, or holds a NUL byte. Save the file as UTF-8.")


def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        raise BadRow(f"the key {next(name for name in value if counts[name] > 1)!r} is given twice")
    return value


def limited_line(text: IO[str]) -> str:
    """The next line; or only its start, if that is already longer than `MAX_ROW_CHARS`."""
    return text.readline(MAX_ROW_CHARS + 1)


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object every key that any row has. Those that it made up are null."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: clean(item) for name, item in value.items() if item is not None}
        return [clean(item) for item in value] if isinstance(value, list) else value

    return {name: clean(value) for name, value in row.items()}
