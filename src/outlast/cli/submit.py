"""`outlast submit`."""

import json

import typer

import outlast
from outlast.cli.arguments import AsJson, JobFile, Overrides
from outlast.cli.text import print_table, queue_entry_text

app = typer.Typer()


@app.command()
def submit(job: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Send a job and its local files to the server at OUTLAST_URL, with the key in OUTLAST_KEY.

    It reserves budget.time x ranks from your budget, and what the run does not use is refunded. Safe to repeat: an
    identical job gives the same run, and is not charged again.

    \b
      outlast submit job.yaml budget.time=30min
    """
    from outlast.job.loader import read_job
    from outlast.server.client import submit_job

    entry = submit_job(outlast.Client(), read_job(job, overrides or ()))
    if as_json:
        print(json.dumps(entry))
        return
    repeated = "" if entry["new"] else "This job was submitted before. "
    print(f"{repeated}{queue_entry_text(entry)}\n\nNext:")
    has_stopped = entry["state"] in ("stopped", "failed", "out_of_budget")
    next_commands = [
        ("status", "where it is"),
        ("requeue", "continue it") if has_stopped else ("logs -f", "what it prints"),
        ("download", "its model, once it has ended"),
    ]
    print_table([(f"outlast {command} {entry['run']}", text) for command, text in next_commands], indent="  ")
