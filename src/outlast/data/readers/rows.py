"""The types that the readers of all file formats return, and the limits that they share."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_ROW_CHARS = 16 << 20
MAX_EXAMPLE_CHARS = 1 << 20
"""The limit for a row that cannot be tokenized in pieces. The tokenizer needs some 300 bytes for each token."""
TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARS >> 20} Mi characters (split it, or save long text as .txt)"
HAS_NUL = "the text holds a NUL byte"

Row = dict[str, Any]
"""One row of a user's file: its cells, by the names of their columns."""
NamedCell = tuple[str, Any]
"""A column's name and a cell's value. Unlike the keys of a `Row`, such names may be empty or repeated."""


class BadRow(Exception):
    """One row cannot be used, and the rows after it still can."""


class UnreadableFile(Exception):
    """The file cannot be read past `line`, for the reason in `message`."""

    def __init__(self, line: int, message: str) -> None:
        self.line = line
        self.message = message


@dataclass(frozen=True)
class TextPiece:
    """A document of running text, or a part of a long document. By default the piece is the whole document."""

    text: str
    context: str = ""
    """The characters just before `text`. Tokenized after them, the piece gives the tokens that it has in the whole."""
    is_first: bool = True
    is_last: bool = True


Item = Row | TextPiece | BadRow
"""What a reader gives for one row: its cells, a piece of a text file, or the reason why the row cannot be used."""


@dataclass(frozen=True)
class ReadOptions:
    """The settings of a job that affect how its files are read."""

    encoding: str | None = None
    """The encoding of text files. None where the user has no setting for it, and text must be UTF-8."""
    header: Sequence[str] = ()
    """The names to give the columns of a table that has no header."""
    named_columns: Sequence[str] = ()
    """The columns that the job names. They help to tell a table's header from a title above it."""
    needs_names: bool = True
    """Whether an unnamed or repeated column is an error. If not, such columns appear only in `Record.cells`."""
    needs_value: Callable[[str], bool] | None = None
    """Tells from a column's name whether a workbook's error cell in it makes a bad row. By default it always does."""


class Record(NamedTuple):
    """One row of a file as its reader found it, good or bad."""

    line: int
    item: Item
    cells: Iterable[NamedCell] | None
    """Every cell that the file holds for the row, to be iterated once. None for running text or an oversized row."""


def repeated_names(names: Iterable[str]) -> list[str]:
    """Return the names that occur more than once, other than the empty name."""
    return [name for name, count in Counter(names).items() if name and count > 1]
