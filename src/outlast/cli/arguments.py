"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def _complete_run_name(incomplete: str) -> list[str]:
    """Return the names under ./runs that begin with `incomplete`. If there are none, the shell offers files."""
    names = (journal.parent.name for journal in Path("runs").glob("*/journal"))
    return sorted(name for name in names if name.startswith(incomplete))


_RUN = "A run's folder or URL, or its name under ./runs."
_ANY_RUN = "A run's folder or URL, its name under ./runs, or an id from outlast submit."
_OVERRIDES = "Settings laid over the file's, such as train.lr=2e-5."
_PARENT = "Start from that checkpoint, under other settings."
_STEP = "A kept checkpoint; 0 is the starting model. By default the best, or the last."
_DATABASE = (
    "postgresql://USER@HOST/NAME, which the folder remembers. Give a password only through the environment. "
    "By default SQLite, in the folder."
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file (YAML or JSON).")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help=_OVERRIDES)]
RunName = Annotated[str, typer.Argument(metavar="RUN", help=_RUN, autocompletion=_complete_run_name)]
AnyRun = Annotated[str, typer.Argument(metavar="RUN", help=_ANY_RUN, autocompletion=_complete_run_name)]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The id that outlast submit printed.")]
Parent = Annotated[
    str | None, typer.Option("--from", metavar="RUN[@STEP]", help=_PARENT, autocompletion=_complete_run_name)
]
Step = Annotated[int | None, typer.Option(min=0, metavar="N", help=_STEP)]
SchemaFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="A JSON schema for the answers, or none. By default the job's own.")
]
ExportName = Annotated[str | None, typer.Option("--export", metavar="NAME", help="One of the run's exports.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsJsonLines = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
ServerFolder = Annotated[
    Path, typer.Option("--dir", metavar="FOLDER", help="The server's folder: runs, uploads and database.")
]
Database = Annotated[str | None, typer.Option(envvar="OUTLAST_DATABASE_URL", metavar="URL", help=_DATABASE)]
