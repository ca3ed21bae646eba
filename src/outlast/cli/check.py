"""`outlast check`."""

import typer

app = typer.Typer()
