"""`outlast import`."""

import typer

app = typer.Typer()
