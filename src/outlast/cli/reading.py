"""The commands that read a run."""

import typer

app = typer.Typer()
