"""`outlast sweep`."""

import typer

app = typer.Typer()
