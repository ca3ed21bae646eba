"""`outlast init`."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from outlast.cli.text import print_table
from outlast.errors import InputError
from outlast.text import plain

app = typer.Typer()


@app.command()
def init(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Your rows or text: a file, a folder or a dataset.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A hub name or folder. By default one that fits this machine.")
    ] = None,
    to: Annotated[Path, typer.Option(metavar="JOB", help="The job file to write.")] = Path("job.yaml"),
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The file's encoding, such as cp1252.")] = "utf-8",
    header: Annotated[
        bool | None,
        typer.Option(
            "--header/--no-header", help="Whether a table's first line names its columns, if that is unclear."
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=NAME", help="Which column is a field, as in prompt=question. A prompt may have several."
        ),
    ] = None,
    pattern: Annotated[
        list[str] | None,
        typer.Option(
            "--format", metavar="FIELD=TEXT", help="Build a field from columns, as in 'prompt=Ticket: {body}'."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A column to leave out, whatever its name says.")
    ] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Leave out the rows that cannot be read, whatever the cause.")
    ] = False,
) -> None:
    """Write a job file for your data, which runs as it is.

    It finds the columns, picks a model and settings that fit this machine, and a score that suits the rows. It never
    overwrites a file.

    \b
      outlast init tickets.csv
      outlast init chats.jsonl --model Qwen/Qwen3-1.7B --to chats.yaml
    """
    if to.exists() or to.is_symlink():
        raise InputError(f"{to} exists, and nothing is overwritten. Name a new file with --to.")

    from outlast.api.starter_job import Choices, write_job

    columns, formats = fields_from(column or [], pattern or [])
    choices = Choices(encoding, header, columns, ignore or [], skip_bad_rows, formats)
    text, warnings = write_job(file, model, to, choices)
    print(plain(f"Wrote {to}:\n\n{text}"))
    for warning in warnings:
        print(plain(f"Warning: {warning}"))
    job = shlex.quote(str(to))
    print("Next:")
    print_table([(f"outlast check {job}", "see the rows as the model will"), (f"outlast run {job}", "train")], "  ")


def fields_from(column: list[str], pattern: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The job's `data.columns` and `data.format`, from the values of `--column` and `--format`."""
    from outlast.data.inspect.guess_prompt import joined

    named = [_assignment("--column", each, "prompt=question") for each in column]
    built = [_assignment("--format", each, "'prompt=Ticket: {body}'") for each in pattern]
    prompt = [name for field, name in named if field == "prompt"]
    if len(prompt) > 1:
        named = [(field, name) for field, name in named if field != "prompt"]
        built.append(("prompt", joined(prompt)))
    for field, count in Counter(field for field, _ in named + built).items():
        if count > 1:
            raise InputError(f"{field} is given twice. To join columns, write --format '{field}={{one}} {{other}}'.")
    return dict(named), dict(built)


def _assignment(option: str, given: str, example: str) -> tuple[str, str]:
    field, _, value = given.partition("=")
    if not value:
        raise InputError(f"{option} {given} names no column. Write it as in {option} {example}.")
    return field, value
