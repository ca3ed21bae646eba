"""`outlast.fit_scaling_law`: fitting a scaling law to small runs, from their folders or from a table."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.api.arguments import PathLike, rows_location
from outlast.api.display import Display, default_display
from outlast.data.readers.file_formats import read_file
from outlast.data.readers.files import DataFile
from outlast.data.readers.sources import find_files
from outlast.errors import InputError
from outlast.job.stored.frames import Rows
from outlast.runs.views.index import RunsInFolder
from outlast.storage.records import Json
from outlast.storage.store import open_to_read
from outlast.wording import worded_for_python

# The package `scaling` imports SciPy, which takes long.
if TYPE_CHECKING:
    from outlast.scaling.law import Runs, ScalingReport


@worded_for_python
def fit_scaling_law(
    source: Rows | PathLike,
    *,
    flops: float | None = None,
    chart: PathLike | None = None,
    display: Display | None = None,
) -> "ScalingReport":
    """Fit a scaling law to small runs, and return what `outlast scaling --json` prints.

    `source` is a folder or URL of runs, or a table with `parameters`, `tokens` or `flops`, and `loss` or `score`: a
    CSV file, a frame, or what `outlast.sweep` returns. `flops` adds a forecast of the best run for that compute, under
    `optimal`. `chart` is an SVG file to draw the curves into.
    """
    display = display or default_display()
    if flops is not None and not 0 < flops < math.inf:
        raise InputError("--flops must be above 0, as in --flops 1e18.")
    from outlast.scaling.chart import draw_chart
    from outlast.scaling.law import fit_and_forecast

    chart_file = None if chart is None else _checked_chart_file(Path(chart))
    notes: list[str] = []
    runs = read_runs(source, notes)
    for note in notes:
        display.note(note)
    report = fit_and_forecast(runs, flops)
    if chart_file:
        try:
            chart_file.write_text(draw_chart(runs, report))
        except OSError as error:
            raise InputError(f"{chart_file}: {error.strerror}. Give --chart a file that can be written.") from None
    return report


def read_runs(source: Rows | PathLike, notes: list[str]) -> "Runs":
    """Return the runs to fit from a folder of runs or a table, appending a sentence to `notes` for each left out."""
    from outlast.scaling.sources import best_runs, points_in_folders
    from outlast.scaling.tables import points_in_table

    if isinstance(source, str | os.PathLike):
        location = os.fspath(source)
        is_bucket_of_runs = "://" in location and not location.lower().endswith(".csv")
        if is_bucket_of_runs or Path(location).is_dir():
            return best_runs(points_in_folders(RunsInFolder(open_to_read(location))(), notes))
    else:
        location = rows_location(source, "source")
    files, _ = find_files(location, None)
    return best_runs(point for file in files for point in points_in_table(_table_rows(file), notes))


def _table_rows(file: DataFile) -> Iterator[tuple[str, Json]]:
    """Yield each row of a table with its place, such as `runs.csv:4`. Raises `InputError` for anything but a row."""
    for line, item, _ in read_file(file):
        if isinstance(item, Exception):
            raise InputError(f"{file.place(line)}: {item}")
        if not isinstance(item, dict):
            raise InputError(f"{file.place(line)}: this is no table. Give a CSV file or a folder of runs")
        yield file.place(line), item


def _checked_chart_file(file: Path) -> Path:
    """Return `file` if a chart may be written there: it is an SVG file that is new, empty, or an earlier such chart."""
    from outlast.scaling.chart import SIZE_PANEL_TITLE

    if file.suffix.lower() != ".svg":
        raise InputError(f"--chart writes SVG. Name the file {file.stem}.svg.")
    if not file.is_file():
        return file
    try:
        content = file.read_bytes()
        is_replaceable = not content or f">{SIZE_PANEL_TITLE}<".encode() in content
    except OSError:
        is_replaceable = False
    if not is_replaceable:
        raise InputError(f"{file} is not this command's chart, so it is not replaced. Give --chart another name.")
    return file
