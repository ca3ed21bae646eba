"""Writing a sweep's table as CSV, over nothing but an earlier table of the same sweep."""

import csv
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from outlast.api.sweep.table import FIRST_COLUMNS, INTERVAL_COLUMNS, LAST_COLUMNS, as_number
from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.runs.views.spreadsheets import write_csv
from outlast.storage.records import Json

_NUMERIC_COLUMNS = ("rank", "steps", "parameters", "tokens", "flops", "score", "low", "high")
_MAX_TABLE_BYTES = 16 << 20


def require_own_table(file: Path, is_own_run: Callable[[str], bool]) -> None:
    """Raise `InputError` if the file cannot be written, or if it holds anything but a table of this sweep's runs."""
    is_writable = os.access(file if file.exists() else file.parent, os.W_OK)
    if file.is_dir() or not file.parent.is_dir() or not is_writable:
        raise InputError(f"{file} cannot be written. Give --csv a file in a folder that exists.")
    if file.is_file() and file.stat().st_size and not _is_own_table(file, is_own_run):
        raise InputError(f"{file} is not this sweep's table, and nothing is overwritten. Name a new file with --csv.")


def write_table(rows: Sequence[Json], file: Path) -> None:
    """Write the rows as CSV, replacing the file. Call `require_own_table` first."""
    text = io.StringIO()
    write_csv(list(rows[0]), (list(row.values()) for row in rows), text)
    try:
        file.write_text(text.getvalue(), encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Repeat the command with another --csv.") from None


def _is_own_table(file: Path, is_own_run: Callable[[str], bool]) -> bool:
    """Return whether the file is a table as this sweep writes it. An added column, row or note makes it the user's."""
    if file.stat().st_size > _MAX_TABLE_BYTES:
        return False
    try:
        with file.open(encoding="utf-8", newline="") as text:
            header, *lines = csv.reader(text)
        rows = [dict(zip(header, cells, strict=True)) for cells in lines]
    except (OSError, ValueError, csv.Error):
        return False
    last_columns = LAST_COLUMNS + INTERVAL_COLUMNS if "tied" in header else LAST_COLUMNS
    swept_keys = header[len(FIRST_COLUMNS) : -len(last_columns)]
    if header != [*FIRST_COLUMNS, *swept_keys, *last_columns]:
        return False
    if any(key.partition(".")[0] not in Job.model_fields for key in swept_keys):
        return False
    # A name that begins like a formula was written with a quote before it.
    return all(is_own_run(row["run"].removeprefix("'")) and _has_only_numbers(row) for row in rows)


def _has_only_numbers(row: dict[str, str]) -> bool:
    """Return whether each of a row's numeric columns is empty or holds a number, and `tied` a truth value."""
    has_text = any(isinstance(as_number(row.get(column) or "0"), str) for column in _NUMERIC_COLUMNS)
    return not has_text and row.get("tied", "") in ("", "True", "False")
