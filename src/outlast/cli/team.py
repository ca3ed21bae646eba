"""The commands of a shared server."""

import typer

app = typer.Typer()
