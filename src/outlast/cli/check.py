"""`outlast check`."""

import json
import shlex
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson, JobFile, Overrides, Parent

app = typer.Typer()

_GPU = "Plan for GPUs with this much, such as 80GB."


@app.command()
def check(
    job_file: JobFile,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=0, help="How many examples to show.")] = 2,
    gpu: Annotated[str | None, typer.Option(metavar="MEMORY", help=_GPU)] = None,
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
    from outlast.api.check.rendering import print_report

    overrides = overrides or []
    report = dict(outlast.check(job_file, overrides, samples=samples, gpu=gpu, parent=parent))
    if as_json:
        print(json.dumps(report))
        return
    run_command = ["outlast", "run", str(job_file), *overrides]
    if parent:
        run_command += ["--from", parent]
    print_report(report, shlex.join(run_command))
