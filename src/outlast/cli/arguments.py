"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from outlast.server.protocol import is_run_id


def is_on_server(run: str) -> bool:
    return is_run_id(run) and not any((folder / run / "journal").is_dir() for folder in (Path(), Path("runs")))


def _runs(incomplete: str) -> list[str]:
    """For the shell to complete. With none, it offers files."""
    names = (journal.parent.name for journal in Path("runs").glob("*/journal"))
    return sorted(name for name in names if name.startswith(incomplete))


JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file (YAML or JSON).")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings laid over the file's, such as train.lr=2e-5."),
]
_RUN = "A run's folder or URL, or its name under ./runs."
RunName = Annotated[str, typer.Argument(metavar="RUN", help=_RUN, autocompletion=_runs)]
_ANY_RUN = "A run's folder or URL, its name under ./runs, or an id from outlast submit."
AnyRun = Annotated[str, typer.Argument(metavar="RUN", help=_ANY_RUN, autocompletion=_runs)]
_FROM = "Start from that checkpoint, under other settings."
Parent = Annotated[str | None, typer.Option("--from", metavar="RUN[@STEP]", help=_FROM, autocompletion=_runs)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_STEP = "A kept checkpoint; 0 is the starting model. By default the best, or the last."
Step = Annotated[int | None, typer.Option(min=0, metavar="N", help=_STEP)]
ExportName = Annotated[str | None, typer.Option("--export", metavar="NAME", help="One of the run's exports.")]
