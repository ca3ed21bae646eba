"""The `outlast` command: its list of commands, its help, and the exit status that an error gives."""

import errno
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import outlast
from outlast.cli import (
    audit,
    cache,
    cancel,
    chat,
    check,
    dashboard,
    diff,
    download,
    eval,
    events,
    export,
    gc,
    host,
    import_job,
    init,
    logs,
    ls,
    metrics,
    predict,
    queue,
    requeue,
    rm,
    run,
    scaling,
    serve,
    status,
    stop,
    submit,
    sweep,
    update,
    user,
    verify,
)
from outlast.errors import OutlastError
from outlast.wording import as_command

HELP = """Take a language model from data to a scored export, and survive whatever happens on the way.

\b
  outlast init train.jsonl    write a job.yaml for your file
  outlast run job.yaml        train, evaluate and export; repeat it to continue
  outlast chat job            try the result

Exit status: 0 done, 1 failed, 2 the input is wrong, 75 stopped and able to continue.
"""
TASKS = {
    "Begin": ("init", "import", "check"),
    "Train": ("run", "stop", "update", "sweep", "scaling"),
    "Watch": ("ls", "status", "logs", "events", "metrics", "dashboard"),
    "Use the model": ("chat", "predict", "host", "eval", "diff", "audit", "export", "download"),
    "Look after runs": ("verify", "gc", "rm", "cache"),
    "Use a team's server": ("submit", "queue", "cancel", "requeue"),
    "Keep a team's server": ("serve", "user"),
}


_COMMAND_MODULES = (
    init,
    import_job,
    check,
    run,
    stop,
    update,
    sweep,
    scaling,
    ls,
    status,
    logs,
    events,
    metrics,
    dashboard,
    chat,
    predict,
    host,
    eval,
    diff,
    audit,
    export,
    download,
    verify,
    gc,
    rm,
    cache,
    submit,
    queue,
    cancel,
    requeue,
    serve,
    user,
)
_NAME_WIDTH = 9


class _GroupedByTask(TyperGroup):
    """A group of commands whose help lists them under the headings of `TASKS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for task, names in TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(_NAME_WIDTH), self.commands[name].short_help) for name in names])


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"outlast {outlast.__version__}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
) -> None:
    """Declare the options that come before a command's name. Their callbacks do all the work."""


def build_app() -> typer.Typer:
    """Return the typer application with every command."""
    app = typer.Typer(
        cls=_GroupedByTask, help=HELP, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    app.callback()(_global_options)
    for module in _COMMAND_MODULES:
        app.add_typer(module.app)
    return app


def _use_whole_summaries(group: Any) -> None:
    """Make each subcommand's summary the whole first paragraph of its help, which typer would cut at a line's end."""
    for command in getattr(group, "commands", {}).values():
        first_paragraph = command.help.split("\n\n")[0]
        command.short_help = " ".join(first_paragraph.split())
        _use_whole_summaries(command)


def main() -> None:
    """Run the command in `sys.argv`, and exit. An `OutlastError` is printed without a traceback."""
    command = typer.main.get_command(build_app())
    _use_whole_summaries(command)
    try:
        with as_command():
            command(prog_name="outlast")
    except OutlastError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:  # as in `outlast metrics RUN | head`
        os._exit(0)
    except OSError as error:
        if error.errno != errno.ENOTCONN or not error.filename:
            raise
        sys.exit(f"{error.filename}: its mount has gone ({error.strerror}). Mount it again, and repeat the command.")
