"""Excel workbooks, with each cell as the text that its user sees."""

import datetime
import re
import warnings
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from typing import IO, Any
from xml.parsers import expat

from outlast.data.readers.headers import SAMPLE_ROWS
from outlast.data.readers.rows import ReadOptions, Unreadable
from outlast.data.readers.tables import Lines, NoValue, Table, start_of
from outlast.errors import OutlastError

_DIGITS = 15  # all that Excel keeps of a number
_FIXED = re.compile(r"(?P<before>[^#0?]*)(?P<whole>[#0,]*0)(?:\.(?P<places>0+))?(?P<after>[^#0?,.]*)")
_MASK = re.compile(r"[0() -]+")
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]')


def xlsx_table(stream: IO[bytes], options: ReadOptions) -> Table:
    rows = _rows(stream)
    sample = list(islice(rows, SAMPLE_ROWS))
    # A sheet stores no empty cells at the end of a row, so its rows are given the width that they show.
    shown = max(map(len, sample), default=0)
    start = start_of([_padded(cells, shown) for cells in sample], options)
    width = max(map(len, sample[start.row :]), default=0)

    def lines() -> Lines:
        for number, cells in islice(enumerate(chain(sample, rows), 1), start.row, None):
            if any(cell.strip() for cell in cells):
                yield number, _padded(cells, width)

    return Table(lines(), start.names)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _rows(stream: IO[bytes]) -> Iterator[list[str]]:
    """Every row of the one sheet that has data, blank ones too."""
    number = 1
    try:
        values = _workbook(stream, values=True)
        formulas = _workbook(stream, values=False)
        names = [sheet.title for sheet in formulas.worksheets if sheet.sheet_state == "visible" and _has_data(sheet)]
        if len(names) > 1:
            listed = ", ".join(repr(name) for name in names[:8])
            raise Unreadable(1, f"several sheets have data ({listed}). Hide or delete all but the one to read.")
        for name in names:
            merged = _MergedCells(formulas[name])
            for shown, written in zip(values[name].iter_rows(), formulas[name].iter_rows(), strict=True):
                cells = [_cell_text(*pair) for pair in zip(shown, written, strict=True)]
                merged.fill(number, cells)
                while cells and not cells[-1]:
                    cells.pop()
                yield cells
                number += 1
    except (Unreadable, OutlastError, OSError):
        raise
    except Exception as error:  # the errors of a damaged workbook share no base class
        cause = f"not readable as a workbook ({str(error)[:120]})"
        raise Unreadable(number, f"{cause}. Save it again as .xlsx, with no password.") from None


def _workbook(stream: IO[bytes], values: bool) -> Any:
    """With the values of its formulas, or the formulas themselves. Only both together show one that has no value."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=values)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs state too small a size, which would hide rows
    return workbook


class _MergedCells:
    """A cell that is merged down a column is the value of each of its rows, and the sheet stores it in the first."""

    def __init__(self, sheet: Any) -> None:
        self._starting: dict[int, list[tuple[int, int]]] = {}
        """By their first row, the column and the last row of each."""
        self._open: dict[int, tuple[int, str]] = {}
        """By column, the last row and the text of the latest."""
        # A sheet that openpyxl streams does not list its merges, which come after its rows.
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._note
        with sheet._get_source() as source:
            parser.ParseFile(source)

    def _note(self, tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            from openpyxl.utils import range_boundaries

            left, top, right, bottom = range_boundaries(attributes["ref"])
            if left and top and bottom and left == right:  # a wider one is a title
                self._starting.setdefault(top, []).append((left - 1, bottom))

    def fill(self, number: int, cells: list[str]) -> None:
        """Takes each row in turn. One that has no cell of its own stays blank."""
        for column, bottom in self._starting.get(number, ()):
            self._open[column] = (bottom, cells[column] if column < len(cells) else "")
        for column, (bottom, text) in self._open.items() if any(cells) else ():
            if number <= bottom:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text


def _has_data(sheet: Any) -> bool:
    return any(value is not None and str(value).strip() for row in sheet.iter_rows(values_only=True) for value in row)


def _cell_text(cell: Any, written: Any) -> str:
    value = cell.value
    if value is None:
        is_uncalculated = written.data_type == "f" and cell.data_type != "str"
        return NoValue(getattr(written.value, "text", written.value)) if is_uncalculated else ""
    if cell.data_type == "e":
        return NoValue(value)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format or "General")
    if isinstance(value, datetime.datetime):
        has_time = value.time() != datetime.time() and bool(re.search("[hHsS]", _LITERAL.sub("", cell.number_format)))
        return value.isoformat(" ", "seconds") if has_time else value.date().isoformat()
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    # Excel stores a carriage return as _x000D_. As in a text file, every line break is read as \n.
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _number_text(value: float, number_format: str) -> str:
    """With the zeros, places, thousands, per cent sign and unit of its format. Other formats give all its digits."""
    number = Decimal(value if isinstance(value, int) else f"{value:.{_DIGITS}g}")
    first = number_format.partition(";")[0]
    pattern = _LITERAL.sub(lambda found: "".join(filter(None, found.groups())), first)
    fixed = _FIXED.fullmatch(pattern)
    if fixed:
        scaled = abs(number) * (100 if "%" in _LITERAL.sub("", first) else 1)
        grouping = "," if "," in fixed["whole"] else ""
        with localcontext(rounding=ROUND_HALF_UP):
            digits = f"{scaled:{grouping}.{len(fixed['places'] or '')}f}"
        zeros = "0" * (fixed["whole"].count("0") - len(digits.partition(".")[0]))
        return f"{'-' * (number < 0)}{fixed['before']}{zeros}{digits}{fixed['after']}".strip()
    if _MASK.fullmatch(pattern) and isinstance(value, int) and 0 <= value < 10 ** pattern.count("0"):
        places = iter(f"{value:0{pattern.count('0')}}")
        return re.sub("0", lambda _: next(places), pattern)
    return f"{number:f}"
