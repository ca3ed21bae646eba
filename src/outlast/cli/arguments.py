"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file (YAML or JSON).")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings laid over the file's, such as train.lr=2e-5."),
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL, or its name under ./runs.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_STEP = "A kept checkpoint; 0 is the starting model. By default the best, or the last."
Step = Annotated[int | None, typer.Option(min=0, metavar="N", help=_STEP)]
ExportName = Annotated[str | None, typer.Option("--export", metavar="NAME", help="One of the run's exports.")]
