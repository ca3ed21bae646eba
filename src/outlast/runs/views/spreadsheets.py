"""CSV in which users' text stays text."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import TextIO


class Unguarded(str):
    """Text that is written as it is, even if it starts like a formula."""

    __slots__ = ()


def write_csv(names: Sequence[str] | None, rows: Iterable[Sequence[object]], file: TextIO | None = None) -> None:
    def cell(value: object) -> object:
        if isinstance(value, Unguarded):
            return value
        # A spreadsheet runs text that starts like a formula.
        is_formula = isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r\n")
        return f"'{value}" if is_formula and not re.fullmatch(r"-[\d.]+", str(value)) else value

    # csv quotes only the characters of its line ending, and a bare CR in a cell would start a new row.
    def write(line: str) -> None:
        (file or sys.stdout).write(line.removesuffix("\r\n").encode(errors="backslashreplace").decode() + "\n")

    writer = csv.writer(SimpleNamespace(write=write), lineterminator="\r\n")
    if names is not None:
        writer.writerow(map(cell, names))
    writer.writerows(map(cell, row) for row in rows)
