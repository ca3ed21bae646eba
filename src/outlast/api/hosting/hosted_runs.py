"""The runs that a server is to host, and the names of their models."""

from collections.abc import Sequence
from typing import NamedTuple

from outlast.api.arguments import PathLike, location_of
from outlast.errors import InputError
from outlast.runs.views.reader import RunReader, open_reader

_FOLLOWED = "@best"


class HostedRun(NamedTuple):
    """A run, and the name by which clients ask for its model."""

    name: str
    run: RunReader
    is_followed: bool


def hosted_runs(runs: Sequence[RunReader | PathLike]) -> list[HostedRun]:
    """Open each run, or raise InputError if one cannot be opened or two have one name."""
    hosted: dict[str, HostedRun] = {}
    for given in runs:
        location = location_of(given)
        is_followed = location.endswith(_FOLLOWED)
        run = open_reader(location.removesuffix(_FOLLOWED))
        name = run.path.rstrip("/").rpartition("/")[2] + (_FOLLOWED if is_followed else "")
        if name in hosted:
            cause = f"{hosted[name].run.path} and {run.path} would both be the model {name}."
            raise InputError(f"{cause} Give each run once, and host runs of one name on two ports.")
        hosted[name] = HostedRun(name, run, is_followed)
    if not hosted:
        raise InputError("Give at least one run to host.")
    return list(hosted.values())
