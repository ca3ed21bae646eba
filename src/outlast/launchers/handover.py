"""Handing a run to another of our processes, perhaps on another machine, and getting its outcome back."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from outlast.errors import InputError, OutlastError
from outlast.job.loader import validate_job
from outlast.launchers.interface import RunRequest
from outlast.launchers.process.spawner import Spawner
from outlast.runs import lease
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.migrate import upgrade_job
from outlast.storage.records import Json, Message
from outlast.storage.store import open_store
from outlast.system.signals import Signals, StoppedError

log = logging.getLogger("outlast")
_ERROR_CLASS_BY_STATUS = {error.exit_status: error for error in (InputError, StoppedError, OutlastError)}


def command(launcher: str, *arguments: str) -> list[str]:
    """Return the command line that calls `main(arguments, supervision)` in the module of the named launcher."""
    return [sys.executable, "-P", "-m", "outlast.supervisor", launcher, *arguments]


@dataclass(frozen=True, kw_only=True)
class Handover(Message):
    """A `RunRequest` in a form that can be stored, or sent to another process."""

    job: Json
    places: dict[str, str]
    """Where each setting stands in the user's job file, for error messages."""
    url: str
    """The run's path or URL."""
    take_over: bool
    parent: str | None = None

    @classmethod
    def from_request(cls, request: RunRequest, **subclass_fields: Any) -> Self:
        return cls(
            job=request.job.model_dump(mode="json"),
            places=request.job.places,
            url=request.store.url,
            take_over=request.take_over,
            parent=request.parent,
            **subclass_fields,
        )

    @contextmanager
    def open_request(self) -> Iterator[RunRequest]:
        """Rebuild the request in this process. During the `with` block, stop signals are caught into its `signals`."""
        job = validate_job(upgrade_job(self.job), self.places)
        with Signals().caught() as signals, closing(Spawner(job)) as spawner:
            yield RunRequest(job, open_store(self.url), spawner, signals, self.take_over, self.parent)


@dataclass(frozen=True)
class Outcome(Message):
    """How some work ended, in a form that can be sent to another process: an exit status, and any error's message."""

    status: int
    error: str | None = None

    @classmethod
    def capture(cls, work: Callable[[], int]) -> Self:
        """Call `work`, and return the exit status that it returns or the OutlastError that it raises."""
        try:
            return cls(work())
        except OutlastError as error:
            return cls(error.exit_status, str(error))

    def result(self) -> int:
        """Return the exit status, or raise the error again if the work raised one."""
        if self.error is None:
            return self.status
        raise _ERROR_CLASS_BY_STATUS[self.status](self.error)

    def print_error(self) -> int:
        """Print the error, if there is one, so that it is in the scheduler's log. Return the status to exit with."""
        if self.error:
            print(self.error, flush=True)
        return self.status

    def as_run_ended(self) -> RunEnded:
        """Return the journal entry that ends the run with this outcome."""
        return RunEnded("failed" if self.status else "completed", self.error or "", self.status)


def wait_for_previous_supervisor(request: RunRequest, journal: Journal) -> None:
    """Wait, for up to `compute.hang_timeout`, until no other supervisor has the run.

    A platform may start our processes again while the supervisor from its last start is still saving.
    """
    state = journal.state
    deadline = time.monotonic() + request.job.compute.hang_timeout.amount
    if request.take_over or not lease.is_supervised(request.store, state):
        return
    log.warning("Waiting for process %s on %s to leave the run.", state.holder["pid"], state.holder["host"])
    while lease.is_supervised(request.store, state) and time.monotonic() < deadline:
        if request.signals.first:
            raise StoppedError("Stopped while waiting for the run.")
        time.sleep(0.2 if request.store.is_local else 1)
        journal.refresh()
