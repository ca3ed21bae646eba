"""Writing CSV in which users' text stays text when a spreadsheet opens it."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Unguarded(str):
    """Text that is written as it is, even if it starts like a formula."""

    __slots__ = ()


def write_csv(names: Sequence[str] | None, rows: Iterable[Sequence[object]], file: TextIO | None = None) -> None:
    """Write a header of `names`, unless that is None, and then the rows, to `file` or to standard output."""
    # The csv module quotes a line break only if it is in its own line ending, and a bare CR in a cell would start a
    # new row. So the writer is told to end lines with CRLF, and `_UnixLines` turns that into LF.
    writer = csv.writer(_UnixLines(file or sys.stdout), lineterminator="\r\n")
    if names is not None:
        writer.writerow(map(_guard_cell, names))
    for row in rows:
        writer.writerow(map(_guard_cell, row))


def _guard_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula. A negative number needs none."""
    if not isinstance(value, str) or isinstance(value, Unguarded):
        return value
    if value.lstrip(" ").startswith(_FORMULA_STARTS) and not re.fullmatch(r"-[\d.]+", value):
        return f"'{value}"
    return value


class _UnixLines:
    """Passes a CSV writer's lines on to a file, ending with LF, and with any lone surrogate escaped."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, line: str) -> None:
        self._file.write(line.removesuffix("\r\n").encode(errors="backslashreplace").decode() + "\n")
