"""The runs to fit, from a table."""

import math
from collections.abc import Iterator
from typing import Any

from outlast.data.readers.file_formats import read_file
from outlast.data.readers.sources import find_files
from outlast.errors import InputError
from outlast.scaling.sources import Row


def in_table(source: str, notes: list[str]) -> Iterator[Row]:
    for file in find_files(source, None)[0]:
        count, sizes, losses = 0, 0.0, 0.0
        for line, item, _ in read_file(file):
            if not isinstance(item, dict):
                cause = item if isinstance(item, Exception) else "this is no table. Give a CSV file or a folder of runs"
                raise InputError(f"{file.place(line)}: {cause}")
            row, place = {name.strip().lower(): cell for name, cell in item.items()}, file.place(line)
            if row.get("state", "completed") != "completed":
                notes.append(f"{place} is left out: its run has not completed.")
                continue
            _require_shared_loss(row, place)
            parameters, loss = _number(row, place, "parameters"), _number(row, place, "loss", "score")
            if count > 2 and math.isclose(parameters, sizes) and loss > 0.99 * losses:
                notes.append(f"{place} is left out: it is the total of the rows above.")
                continue
            count, sizes, losses = count + 1, sizes + parameters, losses + loss
            work = _number(row, place, "tokens", "flops")
            tokens = work if _has(row, "tokens") else work / (6 * parameters)
            yield (
                parameters,
                tokens,
                _number(row, place, "flops") if _has(row, "flops") else 6 * parameters * tokens,
                loss,
            )


def _require_shared_loss(row: dict[str, Any], place: str) -> None:
    """A sweep's table says what its scores are, and leaves out the rank of runs that do not compare."""
    if _has(row, "loss") or not (_has(row, "score") and _has(row, "metric")):
        return
    if not str(row["metric"]).endswith(("loss", "cross_entropy", "bits_per_byte")):
        raise InputError(f"{place}: the score is {row['metric']!s:.40}, not a loss. Give the folder of the runs.")
    if "rank" in row and not _has(row, "rank"):
        raise InputError(f"{place}: the sweep found that its runs' scores do not compare. Give the folder of the runs.")


def _has(row: dict[str, Any], name: str) -> bool:
    return row.get(name) not in (None, "")


def _number(row: dict[str, Any], place: str, *names: str) -> float:
    if not (name := next((name for name in names if _has(row, name)), None)):
        raise InputError(f"{place}: the row has no {' or '.join(names)}. Give it one, or remove the row.")
    try:
        if 0 < (number := float(row[name])) < math.inf:
            return number
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{place}: {name} is {row[name]!r:.40}. Write a number above 0 with no commas, such as 2.5 or 1e9."
    )
