"""`outlast run`."""

import sys
from typing import Annotated

import typer

from outlast.cli.arguments import Overrides, Parent

app = typer.Typer()

_JOB = "The job file (YAML or JSON), or the folder or URL of a run to continue under its own settings."
_DIR = "The run's folder or s3:// URL.  [default: runs/<name>]"
_DRY_RUN = "Print what Slurm, Kubernetes or Modal would be sent, and contact nothing."


@app.command()
def run(
    job: Annotated[str, typer.Argument(metavar="JOB", help=_JOB)],
    overrides: Overrides = None,
    folder: Annotated[str | None, typer.Option("--dir", metavar="RUN", help=_DIR)] = None,
    take_over: Annotated[bool, typer.Option("--take-over", help="Claim the run from a live supervisor.")] = False,
    parent: Parent = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help=_DRY_RUN)] = False,
) -> None:
    """Start a job or continue it, to the end of its exports.

    Safe to repeat at any time: it continues from the last checkpoint, and does only what is left. Ctrl-C, SIGTERM and
    SIGUSR1 save and exit 75; a second Ctrl-C exits at once.

    \b
      outlast run job.yaml
      outlast run job.yaml train.lr=2e-5 name=gentler
      outlast run job.yaml --dir s3://bucket/first
      outlast run job.yaml --from first@1200 name=second train.lr=1e-4
      outlast run runs/from-a-notebook
    """
    from outlast.api import launch

    if dry_run:
        submission = launch.dry_run(job, overrides or (), dir=folder)
        if submission.text:
            print(submission.text)
        print(submission.note, file=sys.stderr)
        return
    _, exit_status = launch.run_to_end(job, overrides or (), folder, take_over, parent)
    raise typer.Exit(exit_status)
