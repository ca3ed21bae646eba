"""The `outlast` command. Command modules import their work lazily, so that `--help` and `status` are quick."""

import os
import sys

import typer

from outlast.cli import check, dashboard, exporting, importing, models, reading, running, serving, sweep, team
from outlast.errors import OutlastError

HELP = """Take a language model from data to a scored export, and survive whatever happens on the way.

\b
A job file needs only a model and a training file:
  model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 8}}
  data: {train: train.jsonl}

\b
  outlast check job.yaml    see the data as the model will
  outlast run job.yaml      train, evaluate and export; repeat it to continue
  outlast status job        read the run, from any terminal

Exit status: 0 done, 1 failed, 2 the input is wrong, 75 stopped and able to continue.
"""


def build_app() -> typer.Typer:
    app = typer.Typer(
        help=HELP, no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    for module in (running, check, reading, models, exporting, importing, dashboard, sweep, serving, team):
        app.add_typer(module.app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="outlast")
    except OutlastError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:  # `outlast metrics RUN | head`
        os._exit(0)
