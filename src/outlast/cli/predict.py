"""`outlast predict`."""

from pathlib import Path
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import ExportName, RunName, SchemaFile, Step
from outlast.text import counted

app = typer.Typer()

_MODEL = "Another model or adapter, in place of the run's."
_MAX_NEW_TOKENS = "The longest answer. By default as long as a training row, or 256."
_MIN_CONFIDENCE = "For a classifier: leave a row without a label if its confidence is below P, from 0 to 1."
_SKIP_BAD_ROWS = "Give no answer to a row that is empty or cannot be read, and go on."


@app.command()
def predict(
    run: RunName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows with the columns that the job reads.")],
    to: Annotated[Path, typer.Option(metavar="OUT", help="A new .jsonl or .csv file.")],
    step: Step = None,
    export: ExportName = None,
    model: Annotated[str | None, typer.Option(metavar="FOLDER_OR_NAME", help=_MODEL)] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help=_MAX_NEW_TOKENS)] = None,
    column: Annotated[str, typer.Option(metavar="NAME", help="The column for the answers.")] = "prediction",
    min_confidence: Annotated[float | None, typer.Option(metavar="P", help=_MIN_CONFIDENCE)] = None,
    schema: SchemaFile = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The encoding of FILE, such as cp1252.")] = "utf-8",
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help=_SKIP_BAD_ROWS)] = False,
) -> None:
    """Answer every row of a file, through the job's format, system prompt and chat template.

    \b
    OUT has the file's rows in their order, each with its greedy answer. A classifier's
    answer is always a label, with a confidence beside it. After a kill, repeat the command.
      outlast predict my-run new.csv --to labelled.csv --min-confidence 0.9
      outlast predict my-run new.jsonl --to answers.jsonl --export small
    """
    written = outlast.open(run).predict(
        file,
        to=to,
        step=step,
        export=export,
        model=model,
        max_new_tokens=max_new_tokens,
        column=column,
        min_confidence=min_confidence,
        schema=schema,
        encoding=encoding,
        skip_bad_rows=skip_bad_rows,
    )
    print(f"Wrote {written.path}: {counted(written.rows, 'row')}, answered by {written.model}.")
