"""Reading the runs that a law is fitted to from the rows of a table, such as a sweep's."""

import math
from collections.abc import Iterable, Iterator

from outlast.errors import InputError
from outlast.scaling.sources import RunPoint
from outlast.storage.records import Json


def points_in_table(rows: Iterable[tuple[str, Json]], notes: list[str]) -> Iterator[RunPoint]:
    """Yield a run for each row of one table. Each row comes with its place, such as `runs.csv:4`, for messages.

    A row that has not completed, or that is a spreadsheet's total, is left out with a sentence appended to `notes`.
    """
    count = 0
    total_parameters = 0.0
    total_loss = 0.0
    for place, cells in rows:
        row = {name.strip().lower(): cell for name, cell in cells.items()}
        if row.get("state", "completed") != "completed":
            notes.append(f"{place} is left out: its run has not completed.")
            continue
        _require_comparable_loss(row, place)
        parameters = _positive_number(row, place, "parameters")
        loss = _positive_number(row, place, "loss", "score")
        if count > 2 and math.isclose(parameters, total_parameters) and loss > 0.99 * total_loss:
            notes.append(f"{place} is left out: it is the total of the rows above.")
            continue
        count += 1
        total_parameters += parameters
        total_loss += loss
        tokens, flops = _tokens_and_flops(row, place, parameters)
        yield RunPoint(parameters, tokens, flops, loss)


def _tokens_and_flops(row: Json, place: str, parameters: float) -> tuple[float, float]:
    """Return a row's tokens and FLOPs. If it has only one, the other follows from FLOPs = 6 x parameters x tokens."""
    tokens_or_flops = _positive_number(row, place, "tokens", "flops")
    if not _has(row, "tokens"):
        return tokens_or_flops / (6 * parameters), tokens_or_flops
    if not _has(row, "flops"):
        return tokens_or_flops, 6 * parameters * tokens_or_flops
    return tokens_or_flops, _positive_number(row, place, "flops")


def _require_comparable_loss(row: Json, place: str) -> None:
    """Refuse a row of a sweep's table whose score is not a loss, or which has no rank as its score does not compare."""
    if _has(row, "loss") or not (_has(row, "score") and _has(row, "metric")):
        return
    if not str(row["metric"]).endswith(("loss", "cross_entropy", "bits_per_byte")):
        raise InputError(f"{place}: the score is {row['metric']!s:.40}, not a loss. Give the folder of the runs.")
    if "rank" in row and not _has(row, "rank"):
        raise InputError(f"{place}: the sweep found that its runs' scores do not compare. Give the folder of the runs.")


def _has(row: Json, column: str) -> bool:
    return row.get(column) not in (None, "")


def _positive_number(row: Json, place: str, *columns: str) -> float:
    """Return the value of the first of `columns` that the row fills. Raises `InputError` unless it is above 0."""
    column = next((name for name in columns if _has(row, name)), None)
    if not column:
        raise InputError(f"{place}: the row has no {' or '.join(columns)}. Give it one, or remove the row.")
    try:
        number = float(row[column])
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        fix = "Write a number above 0 with no commas, such as 2.5 or 1e9."
        raise InputError(f"{place}: {column} is {row[column]!r:.40}. {fix}")
    return number
