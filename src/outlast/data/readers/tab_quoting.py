"""Whether the quotes in a table with tabs enclose its cells, as pandas and Excel write it, or are text, as in GLUE."""

import csv
import io

from outlast.data.readers.rows import Unreadable


def cells_of(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")


class TabQuoting:
    """What the rows of one file have shown. `sample` is its start, and `is_whole` whether that is all of it."""

    def __init__(self, sample: str, is_whole: bool) -> None:
        lines = list(io.StringIO(sample))
        names = cells_of(lines[0]) if lines else []
        self._width = len(names)
        signs = {self._sign(row, cells) for row, cells in _rows(lines, is_whole)}
        if all(name.startswith('"') for name in names):
            signs.add(True)
        self.is_used: bool | None = True if True in signs else False if False in signs else None
        """Whether quotes enclose cells. None until a row shows it."""

    def ends_at(self, lines: list[str], cells: list[str] | None, line: int) -> bool:
        """Whether this row shows that quotes are text. It has no `cells` if its quotes do not pair up as in CSV."""
        if self.is_used is None:
            self.is_used = self._sign(lines, cells)
        if self.is_used is None and cells and len(lines) > 1:
            raise Unreadable(
                line,
                f"the quotes here and on line {line + len(lines) - 1} may enclose one cell, or be text in several "
                'rows. If they are text, put both cells in quotes, and write each " in them as "". If it is one cell, '
                "save the table with commas, or as JSON Lines.",
            )
        return self.is_used is False

    def _sign(self, lines: list[str], cells: list[str] | None) -> bool | None:
        """True if only a writer that quotes cells gives this row, and False if only one that does not."""
        if not any('"' in line for line in lines):
            return None
        if cells is None:
            return False if self._is_row(lines[0]) else None
        if len(lines) > 1:
            return None if self._is_row(lines[0]) and self._is_row(lines[-1]) else True
        written = cells_of(lines[0])
        if len(written) != len(cells):
            return len(cells) == self._width
        if any('"' in cell and not cell.lstrip().startswith('"') for cell in written):
            return False
        return True if any(cell != given and '"' in cell for cell, given in zip(cells, written, strict=True)) else None

    def _is_row(self, line: str) -> bool:
        """A line that begins with a tab is more likely indented code in a cell."""
        return len(cells_of(line)) == self._width and not line.startswith("\t")


def _rows(lines: list[str], is_whole: bool) -> list[tuple[list[str], list[str] | None]]:
    """The lines and the cells of each row, up to the first whose quotes do not pair up."""
    reader = csv.reader(lines, delimiter="\t", strict=True)
    rows: list[tuple[list[str], list[str] | None]] = []
    start = 0
    try:
        for cells in reader:
            rows.append((lines[start : reader.line_num], cells))
            start = reader.line_num
    except csv.Error:
        rows.append((lines[start : reader.line_num], None))
    is_cut = not is_whole and reader.line_num == len(lines)
    return rows[:-1] if is_cut else rows
