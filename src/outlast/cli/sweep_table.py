"""A sweep's runs, ranked: in the terminal and as CSV."""

import csv
import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from outlast.api.sweep_grid import Point
from outlast.cli.text import print_table
from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.runs.views.comparison import Comparison, Entrant, compare
from outlast.runs.views.spreadsheets import write_csv
from outlast.storage.records import Json
from outlast.text import number_text, plain

_FIRST_COLUMNS = ["rank", "run"]
_LAST_COLUMNS = ["state", "steps", "parameters", "tokens", "flops", "metric", "score"]
_NUMBERS = ("rank", "steps", "parameters", "tokens", "flops", "score")
_MOST_TABLE_BYTES = 16 << 20


def require_own_table(file: Path, is_own_run: Callable[[str], bool]) -> None:
    """Refuse a file that cannot be written, or that holds anything but a table of this sweep's runs."""
    if file.is_dir() or not file.parent.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(f"{file} cannot be written. Give --csv a file in a folder that exists.")
    if file.is_file() and file.stat().st_size and not _is_own_table(file, is_own_run):
        raise InputError(f"{file} is not this sweep's table, and nothing is overwritten. Name a new file with --csv.")


def _is_own_table(file: Path, is_own_run: Callable[[str], bool]) -> bool:
    """A table to which its user has added a column, a row or a note is no longer ours."""
    if file.stat().st_size > _MOST_TABLE_BYTES:
        return False
    try:
        with file.open(encoding="utf-8", newline="") as text:
            names, *rows = csv.reader(text)
        table = [dict(zip(names, cells, strict=True)) for cells in rows]
    except (OSError, ValueError, csv.Error):
        return False
    swept = names[len(_FIRST_COLUMNS) : -len(_LAST_COLUMNS)]
    return (
        names == [*_FIRST_COLUMNS, *swept, *_LAST_COLUMNS]
        and all(key.partition(".")[0] in Job.model_fields for key in swept)
        and all(is_own_run(row["run"].removeprefix("'")) for row in table)
        and not any(isinstance(_as_number(row[name] or "0"), str) for row in table for name in _NUMBERS)
    )


def show(points: Sequence[Point], statuses: Mapping[str, Json]) -> list[Json]:
    """Print the table, and return its rows. A status has its run's work keys under `keys`."""
    found = [statuses.get(point.job.name, {"state": "not run"}) for point in points]
    entrants = [
        Entrant(status, status.get("keys", {}), point.job.model_dump(mode="json")["evals"])
        for point, status in zip(points, found, strict=True)
    ]
    comparison = compare(entrants)
    rows = _ranked(points, found, comparison)
    metrics = {row["metric"] for row in rows if row["metric"]}
    shown = [name for name in rows[0] if name != "metric" or len(metrics) > 1]
    head = [next(iter(metrics)) if name == "score" and len(metrics) == 1 else name for name in shown]
    print()
    print_table([head, *([_text(name, row[name]) for name in shown] for row in rows)])
    if comparison.differing:
        print(plain(f"\n{_explanation(comparison, ' and '.join(sorted(metrics)))}"))
    unscored = [row["run"] for row in rows if row["state"] == "completed" and row["score"] is None]
    if unscored and metrics:
        print(plain(f"\nNo finite score, as after training has diverged: {', '.join(unscored)}."))
    sys.stdout.flush()
    for name, status in statuses.items():
        if status["state"] != "completed" and status["message"]:
            print(plain(f"\n{name}: {status['message']}"), file=sys.stderr)
    return rows


def write_table(rows: list[Json], file: Path) -> None:
    text = io.StringIO()
    write_csv(list(rows[0]), (list(row.values()) for row in rows), text)
    try:
        file.write_text(text.getvalue(), encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Repeat the command with another --csv.") from None
    print(plain(f"\nThe table is in {file}."))


def _explanation(comparison: Comparison, metric: str) -> str:
    differing = ", ".join(comparison.differing)
    if comparison.is_shared:
        return f"The runs are ranked by {metric}, since their losses do not compare. These differ: {differing}."
    return (
        f"The runs are not ranked, since their {metric} does not compare. These differ: {differing}.\n"
        "To rank them, give data.validation or an eval a file of its own, and name in best.metric a score of it that "
        "these do not decide, such as accuracy or bits_per_byte."
    )


def _ranked(points: Sequence[Point], statuses: Sequence[Json], comparison: Comparison) -> list[Json]:
    """Best first, and then the runs that have no rank, in the grid's order."""
    with_score: list[tuple[float, Json]] = []
    others: list[Json] = []
    for point, status, figure in zip(points, statuses, comparison.figures, strict=True):
        facts = status.get("facts", {})
        tokens = status.get("latest", {}).get("tokens")
        row = {
            "rank": None,
            "run": status.get("run", point.job.name),
            **{key: _as_number(value) for key, value in point.values.items()},
            "state": status["state"],
            "steps": status.get("step"),
            "parameters": facts.get("parameters"),
            "tokens": tokens,
            "flops": tokens * facts["flops_per_token"] if tokens and facts.get("flops_per_token") else None,
            "metric": figure and figure.metric,
            "score": figure and figure.value,
        }
        if figure and comparison.is_shared:
            with_score.append((figure.value if figure.lower_is_better else -figure.value, row))
        else:
            others.append(row)
    with_score.sort(key=lambda pair: pair[0])
    return [row | {"rank": rank} for rank, (_, row) in enumerate(with_score, 1)] + others


def _as_number(value: str) -> Any:
    """So that a spreadsheet gets -1 as a number, and not as guarded text."""
    for kind in (int, float):
        try:
            return kind(value)
        except ValueError:
            continue
    return value


def _text(name: str, value: Any) -> str:
    if value is None:
        return ""
    if name == "flops":
        return f"{value:.3g}"
    return (
        f"{value:,.0f}" if name in ("parameters", "tokens") else number_text(value) if name == "score" else str(value)
    )
