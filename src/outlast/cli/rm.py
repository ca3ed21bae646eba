"""`outlast rm`."""

import typer

import outlast
from outlast.cli.arguments import AnyRun, Yes
from outlast.cli.deleting import print_outcome, show_and_ask

app = typer.Typer()


@app.command()
def rm(run: AnyRun, yes: Yes = False) -> None:
    """Delete a run, with its checkpoints and exports.

    It says what would go, and asks. Files that the run did not write stay. It refuses a live run, and one that another
    run still needs.
    """
    from outlast.api.reading import is_on_server

    is_local = not is_on_server(run)
    print_outcome(outlast.rm(run, yes=yes, ask=show_and_ask), was_shown=not yes)
    if is_local:
        print("The cache may still hold its rows. outlast cache shows and frees it.")
