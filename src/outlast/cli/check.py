"""`outlast check`."""

import json
import re
from typing import Annotated

import typer

from outlast.cli.arguments import AsJson, JobFile, Overrides, Parent
from outlast.errors import InputError

app = typer.Typer()


@app.command()
def check(
    job_file: JobFile,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=0, help="How many examples to show.")] = 2,
    gpu: Annotated[
        str | None, typer.Option(metavar="MEMORY", help="Plan for GPUs with this much, such as 80GB.")
    ] = None,
    as_json: AsJson = False,
    parent: Parent = None,
) -> None:
    """See a job's data as the model will, and what the run will need. Trains nothing.

    \b
    It makes every check that `outlast run` makes before training, and shows:
      - the model, its parameters, and the settings that were left to defaults
      - expected memory, beside what this machine has, or with --gpu what such a GPU has
      - the shape of the rows, their lengths, and what data.seq_len cuts
      - duplicates, and held-out rows that are also in the training data
      - examples, with the tokens that are learned marked

    The tokens are cached, so the run then starts at once. Exit status: 0, or 2 if the input is wrong.

    \b
      outlast check job.yaml data.seq_len=1024
      outlast check job.yaml --gpu 80GB compute.nodes=4 compute.gpus_per_node=8
      outlast check job.yaml --from first@1200 train.duration=2000steps
      outlast check job.yaml --json | jq .data.truncation
    """
    from outlast.job.loader import read_job

    job, gpu_bytes = read_job(job_file, overrides or []), None if gpu is None else _gpu_bytes(gpu)

    from outlast.api.check_report import build_report
    from outlast.cli.check_view import print_report

    with job.locating():
        report = build_report(job, samples, gpu_bytes, parent)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(
            report, ["outlast", "run", str(job_file), *(overrides or []), *(["--from", parent] if parent else [])]
        )


def _gpu_bytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?G(i?)B?", text.strip(), re.IGNORECASE)
    if not found or float(found[1]) < 1:
        raise InputError(f"--gpu takes the memory of one GPU, such as 80GB or 24GiB, not {text!r}.")
    return int(float(found[1]) * (2**30 if found[2] else 10**9))
