"""Handing a request to another of our processes as JSON, and its outcome back."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from outlast.errors import InputError, OutlastError
from outlast.job.reading import validate_job
from outlast.runs.entries import Json
from outlast.runs.store import open_store
from outlast.supervisor.launchers.spawning import Spawner
from outlast.supervisor.request import Request
from outlast.supervisor.signals import Signals, StoppedError


def command(module: str, *arguments: str) -> list[str]:
    """The command line of a module in this package."""
    return [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments]


def to_hand_over(request: Request) -> Json:
    job = request.job
    return {
        "job": job.model_dump(mode="json"),
        "places": job._places,
        "url": request.store.url,
        "take_over": request.take_over,
        "parent": request.parent,
    }


@contextmanager
def taken_over(handed: Json) -> Iterator[Request]:
    job = validate_job(handed["job"], handed["places"])
    with Signals().caught() as signals, closing(Spawner(job)) as spawner:
        yield Request(job, open_store(handed["url"]), spawner, signals, handed["take_over"], handed["parent"])


def outcome_of(work: Callable[[], int]) -> Json:
    try:
        return {"status": work(), "error": None}
    except OutlastError as error:
        return {"status": error.exit_status, "error": str(error)}


def exit_status(outcome: Json) -> int:
    """Returns or raises what the work did."""
    if outcome["error"] is None:
        return int(outcome["status"])
    kinds = {kind.exit_status: kind for kind in (InputError, StoppedError, OutlastError)}
    raise kinds[outcome["status"]](outcome["error"])
