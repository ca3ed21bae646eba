"""The kinds of argument that several public functions take, and their checks."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path

from outlast.errors import InputError
from outlast.job.paths import absolute
from outlast.job.stored.frames import ColumnTest, Rows, is_frame, store_rows
from outlast.runs.views.reader import RunReader

PathLike = str | os.PathLike[str]


def require_at_least(name: str, value: int | None, least: int) -> None:
    """Raise `InputError` unless the argument called `name` is None, or a whole number of at least `least`."""
    if value is not None and (not isinstance(value, Integral) or value < least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r:.60}.")


def check_step_and_export(step: int | None, export: str | None) -> None:
    """Raise `InputError` unless the two choose at most one of a run's models."""
    require_at_least("step", step, 0)
    if export and step is not None:
        raise InputError("Give --step or --export, not both: an export is of one step.")


def location_of(run_or_path: RunReader | PathLike) -> str:
    """Return a run's folder or URL, or a path or name as text."""
    if isinstance(run_or_path, RunReader):
        return run_or_path.path
    if not isinstance(run_or_path, str | os.PathLike):
        raise InputError(f"Give a Run, a path or a name here, not {run_or_path!r:.60}.")
    return os.fspath(run_or_path)


def model_location(model: RunReader | PathLike | None) -> str | None:
    """Return a hub name as it is, and a model's folder or a run as an absolute path."""
    if not model:
        return None
    return absolute(location_of(model), "model", Path.cwd())


def as_list(one_or_several: str | Iterable[str]) -> list[str]:
    """Return the strings as a list. A single string is one item, not a list of its characters."""
    if isinstance(one_or_several, str):
        return [one_or_several]
    return list(one_or_several)


def rows_location(rows: Rows | PathLike, argument: str, is_unread: ColumnTest | None = None) -> str:
    """Return a path that the readers take: a local path made absolute, or the stored copy of rows in memory.

    `argument` is what an error calls the rows. `is_unread` is as for `store_rows`.
    """
    if isinstance(rows, str | os.PathLike):
        return absolute(os.fspath(rows), "data", Path.cwd())
    if isinstance(rows, Mapping) and not is_frame(rows):
        fix = "For one row, put it in a list. For a dict of columns, give pandas.DataFrame(columns)"
        raise InputError(f"{argument} is a dict. {fix}.")
    if not is_frame(rows) and not isinstance(rows, list | tuple):
        kinds = "a path, a pandas or Polars frame, a Dataset or a list of dicts"
        raise InputError(f"{argument} must be {kinds}, not {rows!r:.60}.")
    return store_rows(rows, argument, is_unread)
