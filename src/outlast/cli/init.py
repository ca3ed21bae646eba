"""`outlast init`."""

import io
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

import outlast
from outlast.cli.text import print_table
from outlast.errors import InputError
from outlast.text import strip_control_characters

app = typer.Typer()

_MODEL = "A hub name or folder. By default one that fits this machine."
_HEADER = "Whether a table's first line names its columns, if that is unclear."
_COLUMN = "Which column is a field, as in prompt=question. A prompt may have several."
_FORMAT = "Build a field from columns, as in 'prompt=Ticket: {body}'."
_IGNORE = "A column to leave out, whatever its name says."
_SKIP_BAD_ROWS = "Leave out the rows that cannot be read, whatever the cause."


@app.command()
def init(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Your rows or text: a file, a folder or a dataset.")],
    model: Annotated[str | None, typer.Option(metavar="NAME", help=_MODEL)] = None,
    to: Annotated[Path, typer.Option(metavar="JOB", help="The job file to write.")] = Path("job.yaml"),
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The file's encoding, such as cp1252.")] = "utf-8",
    header: Annotated[bool | None, typer.Option("--header/--no-header", help=_HEADER)] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="FIELD=NAME", help=_COLUMN)] = None,
    pattern: Annotated[list[str] | None, typer.Option("--format", metavar="FIELD=TEXT", help=_FORMAT)] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_IGNORE)] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help=_SKIP_BAD_ROWS)] = False,
) -> None:
    """Write a job file for your data, which runs as it is.

    It finds the columns, picks a model and settings that fit this machine, and a score that suits the rows. It never
    overwrites a file.

    \b
      outlast init tickets.csv
      outlast init chats.jsonl --model Qwen/Qwen3-1.7B --to chats.yaml
    """
    from outlast.cli.displays import NotesToFile

    columns, formats = fields_from(column or [], pattern or [])
    warnings = io.StringIO()  # They are printed below the job.
    outlast.init(
        file,
        model=model,
        to=to,
        encoding=encoding,
        header=header,
        column=columns,
        format=formats,
        ignore=ignore or [],
        skip_bad_rows=skip_bad_rows,
        display=NotesToFile(warnings),
    )
    print(strip_control_characters(f"Wrote {to}:\n\n{to.read_text(encoding='utf-8')}"))
    print(warnings.getvalue(), end="")
    job = shlex.quote(str(to))
    print("Next:")
    print_table([(f"outlast check {job}", "see the rows as the model will"), (f"outlast run {job}", "train")], "  ")


def fields_from(column_flags: list[str], format_flags: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the job's `data.columns` and `data.format`, from the values of `--column` and `--format`."""
    from outlast.api.init.fields import columns_and_formats, given_twice

    columns = defaultdict(list)
    for flag in column_flags:
        field, name = _split_assignment("--column", flag, "prompt=question")
        columns[field].append(name)
    formats = {}
    for flag in format_flags:
        field, pattern = _split_assignment("--format", flag, "'prompt=Ticket: {body}'")
        if field in formats:
            raise given_twice(field)
        formats[field] = pattern
    return columns_and_formats(columns, formats)


def _split_assignment(option: str, given: str, example: str) -> tuple[str, str]:
    """Return the two sides of an option's `FIELD=VALUE`. If it has no value, the error shows `example`."""
    field, _, value = given.partition("=")
    if not value:
        raise InputError(f"{option} {given} names no column. Write it as in {option} {example}.")
    return field, value
