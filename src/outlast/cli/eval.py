"""`outlast eval`."""

import json
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson, JobFile, Overrides
from outlast.cli.text import print_table
from outlast.text import score_text

app = typer.Typer()

_MODEL = "A model or adapter folder, a run, or a hub name."
_INTERVALS = "With --json: a list with an object for each score, which has its rows and its 95% interval."


@app.command("eval")
def evaluate(
    job_file: JobFile,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(metavar="FOLDER_OR_NAME", help=_MODEL)] = None,
    as_json: AsJson = False,
    intervals: Annotated[bool, typer.Option("--intervals", help=_INTERVALS)] = False,
) -> None:
    """Run a job's evals on a model, with no training and no run folder.

    \b
    By default the model is the job's model.pretrained. With --model, the job file needs only its evals:
      outlast eval job.yaml --model runs/job/exports/small
      outlast eval job.yaml evals.copa.limit=20 --json
    """
    scores = outlast.evaluate(job_file, overrides or (), model=model)
    if as_json and intervals:
        print(json.dumps(scores))
        return
    if as_json:
        metrics: dict[str, dict[str, float | None]] = {name: {} for name in scores.predictions}
        for score in scores:
            metrics[score["eval"]][score["metric"]] = score["value"]
        print(json.dumps(metrics))
        return
    rows = [("metric", "rows", "score (95% interval)")]
    for score in scores:
        rows.append((f"{score['eval']}/{score['metric']}", str(score["rows"]), score_text(score["value"], score)))
    print_table(rows)
