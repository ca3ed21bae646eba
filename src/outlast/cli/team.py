"""The commands of a shared server's users."""

import json
from typing import Annotated, Any

import typer

from outlast.cli.arguments import AsJson, JobFile, Overrides
from outlast.cli.text import clock_time, print_table
from outlast.text import clock_text, plain

app = typer.Typer()

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The id that outlast submit printed.")]


@app.command()
def submit(job: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Send a job and its local files to the server at OUTLAST_URL, with the key in OUTLAST_KEY.

    It reserves budget.time x ranks from your budget, and what the run does not use is refunded. Safe to repeat: an
    identical job gives the same run, and is not charged again.

    \b
      outlast submit job.yaml budget.time=30min
    """
    from outlast.job.loader import read_job
    from outlast.server.client import Client, submit_job

    entry = submit_job(Client(), read_job(job, overrides or ()))
    if as_json:
        print(json.dumps(entry))
        return
    print(f"{'' if entry['new'] else 'This job was submitted before. '}{_entry_text(entry)}\n\nNext:")
    steps = [("status", "where it is"), ("logs -f", "what it prints"), ("download", "its model, once it has ended")]
    if entry["state"] in ("stopped", "failed", "out_of_budget"):
        steps[1] = ("requeue", "continue it")
    print_table([(f"outlast {command} {entry['run']}", text) for command, text in steps], indent="  ")


@app.command()
def queue(
    every: Annotated[bool, typer.Option("--all", help="Ended runs too, newest first.")] = False, as_json: AsJson = False
) -> None:
    """Show your runs on the server, their places in the queue, and your balance."""
    from outlast.server.client import Client

    client = Client()
    entries = client.queue(every)
    if as_json:
        print(json.dumps(entries))
        return
    rows = [
        [
            *(entry[key] for key in ("run", "name", "user")),
            entry["state"].replace("_", " ") + f" ({entry['position']})" * bool(entry["position"]),
            str(entry["ranks"]),
            *(clock_text(entry[key]) if entry[key] else "" for key in ("reserved_seconds", "charged_seconds")),
            clock_time(entry["submitted"]),
            entry["waiting"],
        ]
        for entry in entries
    ]
    head = ["run", "name", "user", "state", "ranks", "reserved", "charged", "submitted", ""]
    nothing = "No runs." if every else "No unfinished runs. --all shows the others."
    print_table([head, *rows]) if rows else print(nothing)
    print()
    print_accounts([client.account()])


@app.command()
def cancel(run: RunId, as_json: AsJson = False) -> None:
    """Take a run out of the server's queue, or save and stop it. What it has not used is refunded."""
    from outlast.server.client import Client

    entry = Client().open(run).cancel()
    print(json.dumps(entry) if as_json else _entry_text(entry))


@app.command()
def requeue(
    run: RunId,
    time: Annotated[str | None, typer.Option(metavar="TIME", help="A new total for budget.time, such as 3h.")] = None,
    as_json: AsJson = False,
) -> None:
    """Continue a server's run that was cancelled, failed or ran out of budget, from its last checkpoint.

    For a run that is waiting, --time sets a new total, and the run keeps its place.
    """
    from outlast.server.client import Client

    entry = Client().open(run).requeue(time)
    print(json.dumps(entry) if as_json else _entry_text(entry))


def _entry_text(entry: dict[str, Any]) -> str:
    amount = "reserved" if entry["reserved_seconds"] else "charged"
    state, time = entry["state"].replace("_", " "), clock_text(entry[f"{amount}_seconds"])
    return plain(f"{entry['run']} ({entry['name']}) is {state}, with {time} {amount}. {entry['waiting']}".strip())


def print_accounts(accounts: list[dict[str, Any]]) -> None:
    amounts = ("budget", "charged", "reserved", "balance")
    rows = []
    for account in accounts:
        times = ["-" * (each < 0) + clock_text(abs(each)) for each in (account[f"{k}_seconds"] for k in amounts)]
        rows.append([account["name"], *times, ", ".join(filter(account.get, ("admin", "trusted", "revoked")))])
    print_table([["user", *amounts, ""], *rows])
