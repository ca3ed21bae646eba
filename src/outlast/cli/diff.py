"""`outlast diff`."""

import json
import math
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson, RunName
from outlast.storage.records import Json
from outlast.text import escape_control_characters

if TYPE_CHECKING:
    from outlast.api.diff import EvalDiff, RowPair

app = typer.Typer()

Side = Annotated[str, typer.Argument(help="A step (0 is the starting model), or an export's name.")]
_SHOWN_CHARACTERS = 400
_VERDICTS = {True: " (right)", False: " (wrong)", None: ""}


@app.command()
def diff(
    run: RunName,
    a: Side,
    b: Side,
    only: Annotated[str | None, typer.Option("--eval", metavar="NAME", help="Only this eval.")] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="Rows to show for each eval; --json has all.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show the rows that two checkpoints or exports answer differently.

    \b
    It reads the predictions that the run stored, so it loads no model.
      outlast diff my-run 0 200                    what training changed
      outlast diff my-run model small --eval copa  what quantizing changed
    """
    for compared in outlast.diff(run, a, b, eval=only).evals:
        if as_json:
            for pair in compared.pairs:
                print(json.dumps({"eval": compared.name, "a": pair.a, "b": pair.b}))
        else:
            _print_eval(compared, a, b, limit)


def _print_eval(compared: "EvalDiff", a: str, b: str, limit: int) -> None:
    """Print how many of an eval's rows differ and how many became right or wrong, and then the first `limit` rows."""
    from outlast.api.diff import model_label

    pairs = compared.pairs
    print(compared.summary(a, b))
    for pair in pairs[:limit]:
        print()
        _print_pair(pair, model_label(a), model_label(b))
    if len(pairs) > limit:
        print(f"\n  {len(pairs) - limit} more; raise --limit, or use --json.")
    print()


def _print_pair(pair: "RowPair", label_a: str, label_b: str) -> None:
    """Print a row's input, its right answer if it has one, and what each model made of it, in aligned columns."""
    lines = [(f"row {pair.a['id']}", pair.a["input"])]
    if "answer" in pair.a:
        lines.append(("answer", pair.a["answer"]))
    for label, row in ((label_a, pair.a), (label_b, pair.b)):
        lines.append((label + _VERDICTS[row.get("correct")], _outcome_text(row)))
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        indented = textwrap.indent(_shortened(str(text)), " " * (width + 4))
        print(f"  {label:<{width}}  {indented.lstrip()}")


def _outcome_text(row: Json) -> str:
    """Return a stored row's prediction, or its loss if its eval predicts nothing."""
    if "prediction" not in row:
        return f"loss {row.get('loss', math.nan):.4f}"
    return "(no match)" if row["prediction"] is None else str(row["prediction"])


def _shortened(text: str) -> str:
    """Return a text with its control characters spelt out, and without its middle if it is long."""
    if len(text) > _SHOWN_CHARACTERS:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return escape_control_characters(text)
