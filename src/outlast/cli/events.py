"""`outlast events`."""

import json

import typer

import outlast
from outlast.cli.arguments import AnyRun, AsJsonLines, Follow
from outlast.cli.text import clock_time
from outlast.text import strip_control_characters

app = typer.Typer()


@app.command()
def events(run: AnyRun, follow: Follow = False, as_json: AsJsonLines = False) -> None:
    """Print every decision in a run's journal: attempts, commits, evals, faults and endings."""
    for event in outlast.events(run, follow=follow):
        if as_json:
            print(json.dumps(event), flush=follow)
        else:
            print(f"{clock_time(event['happened'])} {strip_control_characters(event['text'])}", flush=follow)
