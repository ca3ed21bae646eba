"""`outlast scaling`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import outlast
from outlast.cli.arguments import AsJson
from outlast.cli.text import print_table

if TYPE_CHECKING:
    from outlast.scaling.law import ScalingReport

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
    report = outlast.fit_scaling_law(source, flops=flops, chart=chart)
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)


def _print_report(report: "ScalingReport") -> None:
    """Print the law's constants, each budget's best size, the law's error on held-out runs, and any forecast."""
    print(f"L = E + A / parameters^alpha + B / tokens^beta, from {report['runs']} runs")
    _print_estimates(report)
    if report["isoflop"]:
        print("\nThe lowest point of each budget")
        rows = [["flops", "parameters", "loss"]]
        for minimum in report["isoflop"]:
            values = (minimum["flops"], minimum["parameters"], minimum["loss"])
            rows.append([f"{value:.4g}" if value else "outside its runs" for value in values])
        print_table(rows, "  ")
    if held_out := report["left_out"]:
        errors = f"{held_out['mean_error']:.1%} on average, and {held_out['largest_error']:.1%} at most"
        print(f"\nFitted without the {held_out['runs']} largest runs, it misses their loss by {errors}.")
    else:
        print("\nWithout the largest runs there are too few to fit, so no forecast was checked. Add a smaller budget.")
    if "optimal" in report:
        print(f"\nThe best run for {report['optimal']['flops']:.4g} flops")
        _print_estimates(report["optimal"])


def _print_estimates(estimates: Mapping[str, Any]) -> None:
    """Print a table of each value in `estimates` that has an interval under its key `intervals`."""
    rows = [("", "estimate", "95% interval")]
    for name, (low, high) in estimates["intervals"].items():
        rows.append((name, f"{estimates[name]:.4g}", f"{low:.4g} to {high:.4g}"))
    print_table(rows, "  ")
