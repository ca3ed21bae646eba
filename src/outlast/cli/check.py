"""`outlast check`."""

import json
from typing import Annotated

import typer

from outlast.cli.arguments import AsJson, JobFile, Overrides

app = typer.Typer()


@app.command()
def check(
    job_file: JobFile,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=0, help="How many examples to show.")] = 2,
    as_json: AsJson = False,
) -> None:
    """See a job's data as the model will, and what the run will need. Trains nothing.

    \b
    It makes every check that `outlast run` makes before training, and shows:
      - the model, its parameters, and the settings that were left to defaults
      - expected memory, beside what this machine has
      - the shape of the rows, their lengths, and what data.seq_len cuts
      - duplicates, and held-out rows that are also in the training data
      - examples, with the tokens that are learned marked

    The tokens are cached, so the run then starts at once. Exit status: 0, or 2 if the input is wrong.

    \b
      outlast check job.yaml data.seq_len=1024
      outlast check job.yaml --json | jq .data.truncation
    """
    from outlast.job.reading import read_job

    job = read_job(job_file, overrides or [])

    from outlast.cli.check_report import build_report
    from outlast.cli.check_view import print_report

    with job.locating():
        report = build_report(job, samples)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(report, ["outlast", "run", str(job_file), *(overrides or [])])
