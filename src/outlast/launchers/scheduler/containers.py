"""What Kubernetes and Modal have in common: the job's files travel, and a container that goes is started again."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from outlast.errors import InputError, OutlastError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Launcher, Request, Site, Supervision
from outlast.launchers.multinode.mailbox import Leader, follow
from outlast.launchers.scheduler.allocation import ScheduledLauncher, mask_output, read_handed
from outlast.launchers.scheduler.handover import Handover, Outcome
from outlast.launchers.scheduler.submit import Scheduler, end_queued, stopped
from outlast.launchers.torchrun import wait_for_last_supervisor
from outlast.runs import layout, lease
from outlast.runs.bundle.transfer import Luggage, fetch_inputs
from outlast.runs.journal import messages
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.storage.records import Json
from outlast.text import counted, size_text

log = logging.getLogger("outlast")
_WHERE_THE_BUCKET_IS = """AWS_ENDPOINT AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_REGION AWS_DEFAULT_REGION
    AWS_EC2_METADATA_DISABLED AZURE_STORAGE_ENDPOINT AZURE_STORAGE_ACCOUNT_NAME"""
UNSEEN = "Name the bucket's credentials in compute.secrets, unless the containers have their own."


@dataclass(frozen=True, kw_only=True)
class ContainerRequest(Handover):
    given: Json
    """The job with its user's own paths."""
    call: str | None = None
    """Modal's id of it."""


class ContainerScheduler(Scheduler):
    @property
    def shared(self) -> list[str]:
        """The folders that the containers see as this machine does."""
        return []

    @cached_property
    def luggage(self) -> Luggage:
        with self.job.locating():
            self._require_in_sight(
                self.store.url, "The run folder", "Give --dir a bucket's URL, such as s3://bucket/run."
            )
            return Luggage.of(self.job, self.store.url, self.shared)

    @property
    def variables(self) -> dict[str, str]:
        """The containers' environment, but for its secrets."""
        names = set(_WHERE_THE_BUCKET_IS.split()) - set(self.job.secrets)
        return {name: os.environ[name] for name in sorted(names) if name in os.environ} | self.job.compute.env

    @property
    def secrets(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.job.secrets if name in os.environ}

    def files_text(self) -> str:
        files = self.luggage.files
        size = size_text(sum(file.stat().st_size for file in set(files.values())))
        return f"{counted(len(files), 'file')} ({size}) would go to {self.store.location(layout.INPUTS)}."

    @contextmanager
    def checked(self) -> Iterator[Job]:
        self.luggage.link()
        try:
            yield self.luggage.job
        except OutlastError as error:
            error.args = (self.luggage.in_own_words(str(error)),)
            raise

    def hand_over(self, request: Request) -> ContainerRequest:
        """Store the job's files."""
        if request.parent:
            self._require_in_sight(request.parent.rpartition("@")[0], "The parent run", "Copy it to a bucket first.")
        self.luggage.send(self.store)
        return ContainerRequest.of(request, given=self.job.model_dump(mode="json"))

    def _require_in_sight(self, url: str, what: str, fix: str) -> None:
        if "://" not in url and not any(Path(url).is_relative_to(folder) for folder in self.shared):
            raise InputError(f"{what}, {url}, is on this machine, and a {self.noun} cannot see it. {fix}")


class ContainerLauncher(ScheduledLauncher):
    """Nothing may start a job's containers together, and those that have started are billed while they wait."""

    _waiting_since: float | None = None

    def reserve_ranks(self) -> int:
        ranks, limit = super().reserve_ranks(), self._site.job.compute.setup_timeout
        self._waiting_since = None if ranks else self._waiting_since or time.monotonic()
        if self._waiting_since and time.monotonic() - self._waiting_since > limit.amount:
            missing = ", ".join(str(index) for index in range(self._count) if index not in self._leader.nodes())
            raise InputError(f"Pod {missing} of {self._count} has not joined in {limit} (compute.setup_timeout).")
        return ranks


MakeLauncher = Callable[[Leader, int, Callable[[], Json | None], Site], Launcher]


def take_part(
    kind: type[Scheduler], url: str, job_id: str, index: int, supervision: Supervision, launcher: MakeLauncher
) -> int:
    """Be one container of the job. Returns 0 once it is no longer wanted, and otherwise asks to be started again.

    When another container goes, this one stays for the next supervisor: a restart would wait in a queue.
    """
    handed, handle = read_handed(url, kind.request_path(job_id), ContainerRequest), kind.handle(job_id)
    with handed.taken() as request:
        mask_output(request.job.secrets)
        journal, signals, compute = Journal.open(request.store), request.signals, request.job.compute
        state, alone_since = journal.state, time.monotonic()
        fetch_inputs(request.store, handed.job)
        while _is_wanted(journal, handle, compute.launcher):
            if signals.has_come:
                return messages.STOPPED
            signals.first, claim = None, state.claim
            if index:
                outcome = Outcome.of(lambda: follow(request, index, compute.nodes).status)
            else:
                outcome = _lead(request, journal, handle, supervision, launcher)
            journal.refresh()
            alone_since = (
                time.monotonic() if state.claim > claim or lease.is_supervised(request.store, state) else alone_since
            )
            if not index and outcome.status != messages.STOPPED and not state.ended:
                if state.queued != handle:  # The supervisor has failed, and the next container takes the run up.
                    return outcome.result() if _is_wanted(journal, handle, compute.launcher) else 0
                end_queued(journal, outcome.ending())
            elif index and state.queued and time.monotonic() - alone_since > compute.setup_timeout.amount:
                problem = f"Pod 0 has not started in {compute.setup_timeout} (compute.setup_timeout)."
                end_queued(journal, RunEnded("failed", problem, InputError.exit_status))
    return 0


def _is_wanted(journal: Journal, handle: Json, launcher: str) -> bool:
    journal.refresh()
    state = journal.state
    return not state.ended and (
        state.queued == handle if state.queued else state.job["compute"]["launcher"] == launcher
    )


def _lead(
    request: Request, journal: Journal, handle: Json, supervision: Supervision, launcher: MakeLauncher
) -> Outcome:
    store, state, nodes = request.store, journal.state, request.job.compute.nodes

    def successor() -> Json | None:
        journal.refresh()
        return handle if request.signals.first and not store.read_json(layout.stop_request(state.claim)) else None

    def supervise() -> int:
        wait_for_last_supervisor(request, journal)
        if state.queued and store.read_json(layout.stop_request(state.claim + 1)):
            end_queued(journal, stopped("Stopped on request"))
        elif not state.queued and store.read_json(layout.stop_request(state.claim)):
            # It died before it could heed that.
            store.write_json(layout.stop_request(state.claim + 1), {"time": time.time()})
        if not _is_wanted(journal, handle, request.job.compute.launcher):
            return messages.STOPPED
        return supervision.supervise(request, partial(launcher, leader, nodes, successor))

    leader = Leader(request, nodes)
    leader.close(outcome := Outcome.of(supervise))
    return outcome
