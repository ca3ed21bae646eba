"""`outlast scaling`."""

import json
import math
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from outlast.cli.arguments import AsJson
from outlast.cli.text import print_table
from outlast.errors import InputError
from outlast.text import needs_extra, plain

app = typer.Typer()


@app.command()
def scaling(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder or URL of runs, or a CSV file.")],
    flops: Annotated[float | None, typer.Option(metavar="C", help="Forecast the best run for this compute.")] = None,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the curves into this SVG file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a scaling law to small runs, and forecast a large one.

    A CSV file needs parameters, tokens or flops, and loss or score. The table of outlast sweep has them.
    """
    if flops is not None and not 0 < flops < math.inf:
        raise InputError("--flops must be above 0, as in --flops 1e18.")
    if chart and chart.suffix.lower() != ".svg":
        raise InputError(f"--chart writes SVG. Name the file {chart.stem}.svg.")
    if chart and chart.is_file() and not _is_ours(chart):
        raise InputError(f"{chart} is not this command's chart, so it is not replaced. Give --chart another name.")
    if not find_spec("scipy"):
        raise InputError(f"outlast scaling {needs_extra('scaling')}")
    from outlast.runs.views.index import RunsInFolder
    from outlast.scaling.chart import draw
    from outlast.scaling.law import analyse
    from outlast.scaling.sources import best_of, in_folders
    from outlast.scaling.tables import in_table
    from outlast.storage.store import open_to_read

    notes: list[str] = []
    if Path(source).is_dir() or ("://" in source and not source.lower().endswith(".csv")):
        runs = best_of(in_folders(RunsInFolder(open_to_read(source))(), notes))
    else:
        runs = best_of(in_table(source, notes))
    for note in notes:
        print(plain(note), file=sys.stderr)
    report = analyse(runs, flops)
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)
    if chart:
        try:
            chart.write_text(draw(runs, report))
        except OSError as error:
            raise InputError(f"{chart}: {error.strerror}. Give --chart a file that can be written.") from None


def _is_ours(chart: Path) -> bool:
    with suppress(OSError):
        content = chart.read_bytes()
        return not content or b">Loss by parameters, for each budget<" in content
    return False


def _show(report: dict[str, Any]) -> None:
    print(f"L = E + A / parameters^alpha + B / tokens^beta, from {report['runs']} runs")
    _estimates(report)
    if report["isoflop"]:
        print("\nThe lowest point of each budget")
        rows = [[f"{it:.4g}" if it else "outside its runs" for it in each.values()] for each in report["isoflop"]]
        print_table([["flops", "parameters", "loss"], *rows], "  ")
    if left := report["left_out"]:
        errors = f"{left['mean_error']:.1%} on average, and {left['largest_error']:.1%} at most"
        print(f"\nFitted without the {left['runs']} largest runs, it misses their loss by {errors}.")
    else:
        print("\nWithout the largest runs there are too few to fit, so no forecast was checked. Add a smaller budget.")
    if "optimal" in report:
        print(f"\nThe best run for {report['optimal']['flops']:.4g} flops")
        _estimates(report["optimal"])


def _estimates(values: dict[str, Any]) -> None:
    rows = [(key, f"{values[key]:.4g}", f"{low:.4g} to {high:.4g}") for key, (low, high) in values["intervals"].items()]
    print_table([("", "estimate", "95% interval"), *rows], "  ")
