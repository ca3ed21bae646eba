"""`outlast diff`."""

import json
import math
from typing import TYPE_CHECKING, Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson, RunName
from outlast.cli.text import place_text, print_fields
from outlast.storage.records import Json

if TYPE_CHECKING:
    from outlast.api.diff.result import EvalDiff
    from outlast.runs.views.pairing import RowPair

app = typer.Typer()

_A = "The other run; or, before B, a step (0 is the starting model) or an export's name."
_B = "Another step or export of RUN."
_VERDICTS = {True: " (right)", False: " (wrong)", None: ""}


@app.command()
def diff(
    run: RunName,
    a: Annotated[str, typer.Argument(metavar="RUN_B|A", help=_A)],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help=_B)] = None,
    only: Annotated[str | None, typer.Option("--eval", metavar="NAME", help="Only this eval.")] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="Rows to show for each eval; --json has all.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Say which of two models is better, and show the rows that they answer differently.

    Two runs are compared on the rows that neither trained on. A model is loaded only to score rows that its run has no
    prediction for.

    \b
      outlast diff old-run new-run                 what the two runs ship
      outlast diff old-run@small new-run@200       an export, and a step
      outlast diff my-run 0 200                    what training changed
      outlast diff my-run model small --eval copa  what quantizing changed
    """
    found = outlast.diff(run, a, b, eval=only)
    rows = [{"eval": each.name, "a": pair.a, "b": pair.b} for each in found.evals for pair in each.pairs]
    if as_json and b is None:
        print(
            json.dumps({"a": found.a, "b": found.b, "verdict": found.verdict, "metrics": found.metrics, "rows": rows})
        )
    elif as_json:
        for row in rows:
            print(json.dumps(row))
    else:
        for compared in found.evals:
            _print_eval(compared, *found.labels, limit)
        print("\n".join(found.lines()))


def _print_eval(compared: "EvalDiff", a: str, b: str, limit: int) -> None:
    """Print how many of an eval's rows differ and how many became right or wrong, and then the first `limit` rows."""
    pairs = compared.pairs
    print(compared.summary(a, b))
    for pair in pairs[:limit]:
        print()
        _print_pair(pair, a, b)
    if len(pairs) > limit:
        print(f"\n  {len(pairs) - limit} more; raise --limit, or use --json.")
    print()


def _print_pair(pair: "RowPair", label_a: str, label_b: str) -> None:
    """Print a row's input, its right answer if it has one, and what each model made of it, in aligned columns."""
    lines = [(f"row {pair.a['id']}", pair.a["input"])]
    if pair.b.get("line"):
        lines.append(("at", place_text(pair.b)))
    if "answer" in pair.a:
        lines.append(("answer", pair.a["answer"]))
    for label, row in ((label_a, pair.a), (label_b, pair.b)):
        lines.append((label + _VERDICTS[row.get("correct")], _outcome_text(row)))
    print_fields(lines)


def _outcome_text(row: Json) -> str:
    """Return a stored row's prediction, or its loss if its eval predicts nothing."""
    if "prediction" not in row:
        return f"loss {row.get('loss', math.nan):.4f}"
    return "(no match)" if row["prediction"] is None else str(row["prediction"])
