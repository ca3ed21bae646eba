"""`outlast gc`."""

from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AnyRun, Yes
from outlast.cli.deleting import print_outcome, show_and_ask

app = typer.Typer()

_ALL = "Also those of checkpoint.keep_every, and the only unquantized weights."


@app.command()
def gc(run: AnyRun, yes: Yes = False, everything: Annotated[bool, typer.Option("--all", help=_ALL)] = False) -> None:
    """Free an ended run's checkpoints, and keep its exports, scores and curves.

    It says what would go, and asks. The best and the last checkpoint stay, unless an export that is still there holds
    their weights unquantized. Once either has gone, the run cannot be continued.
    """
    print_outcome(outlast.gc(run, yes=yes, all=everything, ask=show_and_ask), was_shown=not yes)
