"""`outlast run` under a scheduler: it submits the run's job unless there is one, and follows it to the end.

The job needs nothing more from this process, which may die and be repeated.
"""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pkgutil import resolve_name

from outlast.errors import InputError, OutlastError
from outlast.job.recorded import as_recorded
from outlast.job.settings.job import Job
from outlast.launchers import LAUNCHERS
from outlast.launchers.interface import Request, Supervision
from outlast.runs import layout, lease
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Queued, RunEnded
from outlast.runs.journal.journal import FencedError, Journal
from outlast.runs.journal.migrate import upgraded
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.system.signals import Signals, StoppedError

log = logging.getLogger("outlast")
_LONGEST_PAUSE_SECONDS = 15
_RECORDING_SECONDS = 20
"""How long a command that has submitted a job is given to record that job, before it is taken for dead."""


class SchedulerError(OutlastError):
    """A request failed. The scheduler may only be busy."""


@dataclass(frozen=True)
class Submitted:
    id: str
    is_waiting: bool = False
    is_held: bool = False
    """It may never start unless it is released."""
    problem: str = ""
    """Why some of it has not started, in the scheduler's words."""
    failure: RunEnded | None = None
    """How the run is to end, if waiting will not help."""


class Scheduler:
    """One run's dealings with one scheduler. Making it contacts nothing."""

    noun: str
    """What it calls a job, as in `Slurm job`."""
    folder = layout.REQUESTS

    def __init__(self, job: Job, store: Store) -> None:
        self.job, self.store = job, store

    @classmethod
    def handle(cls, job_id: str) -> Json:
        return {cls.noun.lower(): job_id}

    @classmethod
    def request_path(cls, job_id: str) -> str:
        return f"{cls.folder}/{job_id}.json"

    def preview(self) -> str:
        """What would be submitted, with no secret in it. It contacts nothing."""
        raise NotImplementedError

    def files_text(self) -> str:
        return "No file would be copied."

    @contextmanager
    def checked(self) -> Iterator[Job]:
        """Refuses what could never run, and gives the job that set-up is to check."""
        yield self.job

    def enqueue(self, journal: Journal, request: Request) -> str:
        """Submit a job, which must not start before `record` has been called for it. Returns its id."""
        raise NotImplementedError

    def live(self, run_id: str) -> list[Submitted]:
        raise NotImplementedError

    def look(self, job_id: str) -> Submitted | None:
        """None once it has ended."""
        raise NotImplementedError

    def ending(self, journal: Journal, job_id: str) -> RunEnded:
        """For a job that has gone without ending the run."""
        raise NotImplementedError

    def cancel(self, job_id: str) -> None:
        raise NotImplementedError

    def release(self, job_id: str) -> None:
        """For a job that `is_held`."""

    def clear(self, run_id: str, job_id: str) -> None:
        """Remove what an ended job has left."""


def scheduler_for(job: Job, store: Store) -> Scheduler | None:
    name = LAUNCHERS[job.compute.launcher].scheduler
    return resolve_name(name)(job, store) if name else None


def submit_and_follow(scheduler: Scheduler, request: Request, supervision: Supervision) -> int:
    journal = supervision.open_journal(request.store)
    while True:
        try:
            job_id = _attach(scheduler, request, journal) or _check_and_submit(scheduler, request, supervision, journal)
            return _follow(scheduler, request, journal, job_id) if job_id else 0
        except FencedError:  # The same command, somewhere else: its job is the one to follow.
            journal.refresh()


def record(journal: Journal, job: Json, handle: Json) -> None:
    journal.store.delete(layout.stop_request(journal.state.claim + 1))
    journal.append(Queued(journal.state.run_id, job, handle))


def end_queued(journal: Journal, ending: RunEnded) -> None:
    """End a run that waits for a supervisor which will not come."""
    with suppress(FencedError):
        journal.append(ending)
        journal.store.delete(layout.stop_request(journal.state.claim + 1))
    journal.refresh()


def stopped(reason: str) -> RunEnded:
    return RunEnded("stopped", f"{reason}. Repeat the command to continue", messages.STOPPED)


def withdraw(journal: Journal) -> None:
    """For `outlast stop`: cancel the job of a run that has no supervisor, if its scheduler is in reach."""
    state = journal.state
    with suppress(OutlastError, ModuleNotFoundError):
        scheduler = scheduler_for(Job.model_validate(state.job), journal.store)
        if scheduler and (jobs := scheduler.live(state.run_id)):
            if not journal.refresh() and state.queued:
                end_queued(journal, stopped("Stopped on request"))
            for job in () if lease.is_supervised(journal.store, state) else jobs:
                scheduler.cancel(job.id)


def _attach(scheduler: Scheduler, request: Request, journal: Journal) -> str | None:
    """The id of the run's job, if it has one that is still wanted."""
    state, store = journal.state, request.store
    for job in scheduler.live(state.run_id) if state.run_id else ():
        if state.ended:  # Unless another machine has just queued the run again.
            store.appears(layout.entry(state.entries + 1))
        journal.refresh()
        handed = store.read_json(path) if store.appears(path := scheduler.request_path(job.id)) else None
        is_recorded = state.queued == scheduler.handle(job.id) or (not job.is_waiting and not state.queued)
        is_unrecorded = job.is_held and not is_recorded
        if is_unrecorded and not request.take_over:
            _wait_for_submitter(scheduler, request, journal, job.id)
        if state.ended or not handed or request.take_over or is_unrecorded:
            scheduler.cancel(job.id)
            _wait_until_gone(scheduler, request, job.id)
            journal.refresh()
        elif not _is_same_job(request.job, handed.get("given", handed["job"])):
            raise InputError(
                f"{store.url} is in {scheduler.noun} {job.id}, under other settings. "
                "End that with outlast stop first, or replace it with --take-over."
            )
        else:
            if job.is_held:
                scheduler.release(job.id)
            log.warning(
                "Following %s %s, which is %s.", scheduler.noun, job.id, "pending" if job.is_waiting else "running"
            )
            return job.id
    return None


def _wait_for_submitter(scheduler: Scheduler, request: Request, journal: Journal, job_id: str) -> None:
    """Give the command that submitted a held job the time to record it, and raise `FencedError` if anyone writes.

    The same command may be running elsewhere at this moment. Cancelling its job would fail the run.
    """
    deadline = time.monotonic() + _RECORDING_SECONDS
    while time.monotonic() < deadline and scheduler.look(job_id):
        if _is_leaving(request.signals):
            raise StoppedError(f"Stopped while another command was submitting {scheduler.noun} {job_id}.")
        _pause(request.signals, 1)
        if journal.refresh():
            raise FencedError


def _is_same_job(job: Job, handed: Json) -> bool:
    earlier = Job.model_validate(upgraded(handed))
    return as_recorded(job, earlier.model_dump(mode="json")).model_dump() == earlier.model_dump()


def _check_and_submit(scheduler: Scheduler, request: Request, supervision: Supervision, journal: Journal) -> str | None:
    """None if there is nothing left to do."""
    state, seen = journal.state, journal.state.entries
    with scheduler.checked() as job:
        if not (checked := supervision.next_claim(replace(request, job=job), journal)):
            return None
    claim, _ = checked
    if state.queued and (state.entries > seen or (not request.take_over and scheduler.live(state.run_id))):
        raise FencedError
    # The id first: whatever becomes of this process, the job can then be found by it.
    if not state.run_id:
        journal.append(Queued(claim.run_id, claim.job, {"launcher": job.compute.launcher}))
    parent = f"{claim.parent['run']}@{claim.parent['step']}" if claim.parent else None
    try:
        return scheduler.enqueue(journal, replace(request, job=job, parent=parent, take_over=False))
    except (SchedulerError, InputError) as error:
        if state.queued:
            end_queued(journal, RunEnded("failed", f"The job could not be submitted: {error}", error.exit_status))
        raise


def _follow(scheduler: Scheduler, request: Request, journal: Journal, job_id: str) -> int:
    state, store, signals = journal.state, request.store, request.signals
    asked_at, changed_at, has_asked_to_stop, said = 0.0, time.monotonic(), False, ""
    while not state.ended:
        if _is_leaving(signals):
            raise StoppedError(
                f"{scheduler.noun} {job_id} goes on. Repeat the command to follow it, or use outlast stop."
            )
        if signals.first and not has_asked_to_stop:
            lease.ask_to_stop(store, state)
            has_asked_to_stop = True
        if state.queued and (has_asked_to_stop or store.read_json(layout.stop_request(state.claim + 1))):
            end_queued(journal, stopped("Stopped on request"))
            has_asked_to_stop = False
            if state.ended:
                scheduler.cancel(job_id)
        # The scheduler is shared, so it is asked less often the longer nothing happens.
        if time.monotonic() - asked_at > min(1 + (time.monotonic() - changed_at) / 10, _LONGEST_PAUSE_SECONDS):
            asked_at = time.monotonic()
            with suppress(SchedulerError):
                job = _look_after(scheduler, request, journal, job_id)
                if (job_id := job.id) and said != (said := job.problem):
                    _tell(journal, said and f"{scheduler.noun} {job_id} waits: {said}")
        _pause(signals, 0.2 if store.is_local else 3)
        holder = (state.claim, state.queued)
        if journal.refresh() and holder != (state.claim, state.queued):
            changed_at = time.monotonic()
    ended = state.ended
    with suppress(SchedulerError, StoppedError):
        _wait_until_gone(scheduler, request, job_id, seconds=20)
        scheduler.clear(state.run_id, job_id)
    return ended.exit_status


def _tell(journal: Journal, problem: str) -> None:
    if problem:
        log.warning("%s", problem)
    if (state := journal.state).queued:
        journal.store.write_json(layout.waiting(state.claim + 1), {"handle": state.queued, "reason": problem}, False)


def _is_leaving(signals: Signals) -> bool:
    return signals.at_once or signals.first not in (None, signal.SIGINT)


def _pause(signals: Signals, seconds: float) -> None:
    """A further signal ends it."""
    deadline, before = time.monotonic() + seconds, (signals.first, signals.at_once)
    while time.monotonic() < deadline and (signals.first, signals.at_once) == before:
        time.sleep(0.1)


def _look_after(scheduler: Scheduler, request: Request, journal: Journal, job_id: str) -> Submitted:
    """The job to go on following."""
    job, state = scheduler.look(job_id), journal.state
    if job and not job.failure:
        return job
    if job:
        scheduler.cancel(job_id)
        _wait_until_gone(scheduler, request, job_id)
    if successors := scheduler.live(state.run_id):
        return successors[0]
    journal.refresh()
    # The job's last entries were written on another machine, and we have been asking for them while they were absent.
    while not state.ended and journal.store.appears(layout.entry(state.entries + 1)):
        journal.refresh()
    if state.ended or (state.queued and state.queued != scheduler.handle(job_id)):
        return Submitted((state.queued or {}).get(scheduler.noun.lower(), job_id))
    ending = (job and job.failure) or scheduler.ending(journal, job_id)
    scheduler.clear(state.run_id, job_id)
    if not state.queued:
        if lease.is_supervised(journal.store, state) and lease.is_here(state.holder):
            raise StoppedError(
                f"{scheduler.noun} {job_id} has ended, and process {state.holder['pid']} has the run now."
            )
        raise StoppedError(f"{ending.message.removesuffix('.')}.")
    end_queued(journal, ending)
    return Submitted(job_id)


def _wait_until_gone(scheduler: Scheduler, request: Request, job_id: str, seconds: float = 600) -> None:
    deadline, pause = time.monotonic() + seconds, 0.2
    while scheduler.look(job_id) and time.monotonic() < deadline:
        if _is_leaving(request.signals):
            raise StoppedError(f"Stopped while {scheduler.noun} {job_id} was ending.")
        time.sleep(pause := min(1.5 * pause, 3))
