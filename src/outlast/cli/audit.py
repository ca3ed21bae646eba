"""`outlast audit`."""

import json
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson, ExportName, RunName, Step
from outlast.cli.text import place_text, print_fields
from outlast.runs.views.audits import Suspect
from outlast.storage.records import Json

app = typer.Typer()

_LIMIT = "How many rows to list. By default those likely wrong, and with --json some more."
_FEWEST_SHOWN = 3
_MOST_SHOWN = 20
_MOST_CONFLICTS_SHOWN = 10


@app.command()
def audit(
    run: RunName,
    step: Step = None,
    export: ExportName = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help=_LIMIT)] = None,
    as_json: AsJson = False,
) -> None:
    """List the rows of a run's files whose answers are likely wrong, and equal prompts with different answers.

    It reads the training, validation and test files as they are now, and changes none of them.
    """
    found = outlast.audit(run, step=step, export=export, limit=limit)
    if as_json:
        print(json.dumps(found.as_json()))
        return
    shown = found[: limit or min(max(found.likely, _FEWEST_SHOWN), _MOST_SHOWN)]
    print("The most suspect rows:")
    for suspect in shown:
        _print_suspect(suspect)
    if found.conflicts:
        print("\nEqual prompts with different answers:")
    for conflict in found.conflicts[:_MOST_CONFLICTS_SHOWN]:
        _print_conflict(conflict)
    print(f"\n{found.summary}")
    if found.likely > len(shown) or len(found.conflicts) > _MOST_CONFLICTS_SHOWN:
        print("Not all are shown. --json has them all.")


def _print_suspect(suspect: Suspect) -> None:
    remarks = [f"suspicion {suspect['suspicion']:.2f}", *(["held out"] if suspect["held_out"] else [])]
    print(f"\n{place_text(suspect)}  ({', '.join(remarks)})")
    lines = [("input", suspect["input"]), ("given", suspect["answer"]), ("model", suspect["prediction"])]
    if suspect["suggested"] and suspect["suggested"] != suspect["prediction"]:
        lines.append(("like rows", suspect["suggested"]))
    print_fields(lines)


def _print_conflict(conflict: Json) -> None:
    print()
    rows = conflict["rows"]
    first_of_answer = {row["answer"]: row for row in reversed(rows)}
    shown = rows if len(rows) <= _MOST_CONFLICTS_SHOWN else list(first_of_answer.values())[:_MOST_CONFLICTS_SHOWN]
    lines = [("input", conflict["input"]), *((place_text(row), row["answer"]) for row in shown)]
    if len(shown) < len(rows):
        lines.append(("", f"and {len(rows) - len(shown):,} more rows"))
    print_fields(lines)
