"""`outlast eval`, `export`, `chat` and `diff`."""

import typer

app = typer.Typer()
