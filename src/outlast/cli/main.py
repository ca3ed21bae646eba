"""The `outlast` command. Command modules import their work lazily, so that `--help` and `status` are quick."""

import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import outlast
from outlast.cli import (
    check,
    dashboard,
    exporting,
    importing,
    init,
    models,
    reading,
    run,
    scaling,
    serving,
    stop,
    sweep,
    team,
    tidying,
    verify,
)
from outlast.errors import OutlastError

HELP = """Take a language model from data to a scored export, and survive whatever happens on the way.

\b
  outlast init train.jsonl    write a job.yaml for your file
  outlast run job.yaml        train, evaluate and export; repeat it to continue
  outlast chat job            try the result

Exit status: 0 done, 1 failed, 2 the input is wrong, 75 stopped and able to continue.
"""
TASKS = {
    "Begin": ("init", "import", "check"),
    "Train": ("run", "stop", "sweep", "scaling"),
    "Watch": ("ls", "status", "logs", "events", "metrics", "dashboard"),
    "Use the model": ("chat", "predict", "eval", "diff", "export", "download"),
    "Look after runs": ("verify", "gc", "rm", "cache"),
    "Use a team's server": ("submit", "queue", "cancel", "requeue"),
    "Keep a team's server": ("serve", "user"),
}


class _ByTask(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for task, names in TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(9), self.commands[name].short_help) for name in names])


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"outlast {outlast.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_ByTask, help=HELP, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    app.callback()(_options)
    for module in (
        init,
        run,
        stop,
        check,
        reading,
        verify,
        tidying,
        models,
        exporting,
        importing,
        dashboard,
        sweep,
        scaling,
        serving,
        team,
    ):
        app.add_typer(module.app)
    return app


def _with_whole_summaries(command: Any) -> Any:
    """A list of commands would cut each summary at the width of a line."""
    for each in getattr(command, "commands", {}).values():
        each.short_help = " ".join(each.help.split("\n\n")[0].split())
        _with_whole_summaries(each)
    return command


def main() -> None:
    try:
        _with_whole_summaries(typer.main.get_command(build_app()))(prog_name="outlast")
    except OutlastError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:  # `outlast metrics RUN | head`
        os._exit(0)
