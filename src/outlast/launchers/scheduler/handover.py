"""Handing a request to another of our processes, and its outcome back."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from outlast.errors import InputError, OutlastError
from outlast.job.loader import validate_job
from outlast.launchers.interface import Request
from outlast.launchers.process.spawner import Spawner
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.migrate import upgraded
from outlast.storage.records import Json, Message
from outlast.storage.store import open_store
from outlast.system.signals import Signals, StoppedError


def command(launcher: str, *arguments: str) -> list[str]:
    """What calls that launcher's `main`."""
    return [sys.executable, "-P", "-m", "outlast.supervisor", launcher, *arguments]


@dataclass(frozen=True, kw_only=True)
class Handover(Message):
    job: Json
    places: dict[str, str]
    url: str
    take_over: bool
    parent: str | None = None

    @classmethod
    def of(cls, request: Request, **more: Any) -> Self:
        job, url = request.job.model_dump(mode="json"), request.store.url
        more |= {"take_over": request.take_over, "parent": request.parent}
        return cls(job=job, places=request.job.places, url=url, **more)

    @contextmanager
    def taken(self) -> Iterator[Request]:
        job = validate_job(upgraded(self.job), self.places)
        with Signals().caught() as signals, closing(Spawner(job)) as spawner:
            yield Request(job, open_store(self.url), spawner, signals, self.take_over, self.parent)


@dataclass(frozen=True)
class Outcome(Message):
    status: int
    error: str | None = None

    @classmethod
    def of(cls, work: Callable[[], int]) -> Self:
        try:
            return cls(work())
        except OutlastError as error:
            return cls(error.exit_status, str(error))

    def result(self) -> int:
        """Returns or raises what the work did."""
        if self.error is None:
            return self.status
        raise {kind.exit_status: kind for kind in (InputError, StoppedError, OutlastError)}[self.status](self.error)

    def printed(self) -> int:
        """The status to exit with, once any error is in the scheduler's log."""
        if self.error:
            print(self.error, flush=True)
        return self.status

    def ending(self) -> RunEnded:
        return RunEnded("failed" if self.status else "completed", self.error or "", self.status)
