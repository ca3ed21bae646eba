"""`outlast sweep`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import JobFile
from outlast.cli.text import print_table
from outlast.storage.records import Json
from outlast.text import score_text, strip_control_characters

app = typer.Typer()

_AXES = "The values to try. One value is a plain override."
_DIR = "The folder or URL to hold the runs.  [default: runs]"
_CSV = "Where to write the table.  [default: <name>-sweep.csv]"


@app.command()
def sweep(
    job: JobFile,
    axes: Annotated[list[str], typer.Argument(metavar="KEY=A,B,C...", help=_AXES)],
    folder: Annotated[str | None, typer.Option("--dir", metavar="FOLDER", help=_DIR)] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run them on the server at OUTLAST_URL.")] = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help=_CSV)] = None,
) -> None:
    """Run every combination of some settings, and rank the runs.

    Safe to repeat, also with more values: it does only what is left. Runs are ranked by best.metric, or else by the
    task's own metric, such as accuracy, and never by the test rows. A = marks the runs that are tied for the lead. Runs
    whose scores do not compare, as of different rows, are listed without a rank.

    \b
      outlast sweep job.yaml train.lr=1e-4,3e-4,1e-3 model.lora.rank=8,32
      outlast sweep job.yaml 'train.betas=[0.9,0.95],[0.9,0.999]' budget.time=20min --submit
    """
    from outlast.api.display import default_display
    from outlast.api.sweep.runner import run_and_rank

    table = run_and_rank(job, axes, folder, submit, csv or True, default_display())
    print()
    _print_ranking(table)
    for note in table.notes:
        print(strip_control_characters(f"\n{note}"))
    sys.stdout.flush()
    for name, message in table.messages.items():
        print(strip_control_characters(f"\n{name}: {message}"), file=sys.stderr)
    print(strip_control_characters(f"\nThe table is in {table.csv}."))
    raise typer.Exit(table.exit_status)


def _print_ranking(table: "outlast.SweepTable") -> None:
    """Print the table. If all its scores are of one metric, its name heads them, and the `metric` column is hidden."""
    metrics = {row["metric"] for row in table if row["metric"]}
    hidden = ["low", "high", "tied"] if len(metrics) > 1 else ["low", "high", "tied", "metric"]
    columns = [column for column in table[0] if column not in hidden]
    header = list(columns)
    if len(metrics) == 1:
        header[columns.index("score")] = metrics.pop()
    print_table([header, *([_cell_text(column, row) for column in columns] for row in table)])


def _cell_text(column: str, row: Json) -> str:
    """Format one value of a sweep's table, as suits its column."""
    value = row[column]
    if value is None:
        return ""
    if column == "flops":
        return f"{value:.3g}"
    if column in ("parameters", "tokens"):
        return f"{value:,.0f}"
    if column == "rank" and row["tied"]:
        return f"{value}="
    return score_text(value, row) if column == "score" else str(value)
