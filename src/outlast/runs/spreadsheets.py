"""CSV in which users' text stays text."""

import csv
import sys
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import TextIO


def write_csv(names: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None) -> None:
    def cell(value: object) -> object:
        # A spreadsheet runs text that starts like a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r\n") else value

    # csv quotes only the characters of its line ending, and a bare CR in a cell would start a new row.
    def write(line: str) -> None:
        (file or sys.stdout).write(line.removesuffix("\r\n").encode(errors="backslashreplace").decode() + "\n")

    writer = csv.writer(SimpleNamespace(write=write), lineterminator="\r\n")
    writer.writerow(map(cell, names))
    writer.writerows(map(cell, row) for row in rows)
