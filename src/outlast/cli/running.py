"""`outlast run` and `stop`."""

import typer

app = typer.Typer()
