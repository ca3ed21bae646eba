"""`outlast run` under a scheduler: it submits the run's job unless there is one, and follows that job to the end.

The job needs nothing more from this process, which may die and be repeated.
"""

import logging
import signal
import time
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name

from outlast.errors import InputError, OutlastError
from outlast.job.recorded import as_recorded
from outlast.job.settings.job import Job
from outlast.launchers import LAUNCHERS
from outlast.launchers.interface import RunRequest, Supervision
from outlast.launchers.scheduler.interface import LiveJob, Scheduler, SchedulerError
from outlast.launchers.scheduler.queued import end_queued_run, is_stop_requested_while_queued, stop_queued_run
from outlast.runs import layout, lease
from outlast.runs.journal.entries import Queued, RunEnded
from outlast.runs.journal.journal import FencedError, Journal
from outlast.runs.journal.migrate import upgrade_job
from outlast.runs.set_up import announcing_set_up
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.system.signals import Signals, StoppedError

log = logging.getLogger("outlast")
_LONGEST_PAUSE_SECONDS = 15
_RECORDING_SECONDS = 20
"""How long a command that has submitted a job is given to record that job, before it is taken for dead."""


def scheduler_for(job: Job, store: Store) -> Scheduler | None:
    """Return the scheduler of the job's launcher, or None if that launcher submits no job."""
    class_path = LAUNCHERS[job.compute.launcher].scheduler
    return resolve_name(class_path)(job, store) if class_path else None


def submit_and_follow(scheduler: Scheduler, request: RunRequest, supervision: Supervision) -> int:
    """Find the run's job or submit one, wait for the run to end, and return its exit status."""
    journal = supervision.open_journal(request.store)
    while True:
        try:
            job_id = _attach(scheduler, request, journal) or _check_and_submit(scheduler, request, supervision, journal)
            if not job_id:
                return 0
            return _JobFollower(scheduler, request, journal, job_id).follow()
        except FencedError:
            # The same command is running somewhere else, and its job is the one to follow.
            journal.refresh()


def cancel_unsupervised_job(journal: Journal) -> None:
    """For `outlast stop`: cancel the job of a run that has no supervisor, if its scheduler can be reached from here."""
    state = journal.state
    with suppress(OutlastError, ModuleNotFoundError):
        scheduler = scheduler_for(Job.model_validate(state.job), journal.store)
        if not scheduler:
            return
        jobs = scheduler.live_jobs(state.run_id)
        if not jobs:
            return
        has_new_entries = journal.refresh()
        if state.queued and not has_new_entries:
            stop_queued_run(journal)
        if not lease.is_supervised(journal.store, state):
            for job in jobs:
                scheduler.cancel(job.id)


def _attach(scheduler: Scheduler, request: RunRequest, journal: Journal) -> str | None:
    """Return the id of the run's job if it has one that is still wanted, and cancel any job that is not wanted.

    Raise InputError if the job is wanted, but was submitted with other settings than this command's.
    """
    state = journal.state
    store = request.store
    if not state.run_id:
        return None
    for job in scheduler.live_jobs(state.run_id):
        if state.ended:
            # Another machine may have just queued the run again, and a network file system can hide that entry.
            store.appears(layout.entry(state.entries + 1))
        journal.refresh()
        request_path = scheduler.request_path(job.id)
        handover = store.read_json(request_path) if store.appears(request_path) else None
        is_in_journal = state.queued == scheduler.handle(job.id) or (not job.is_waiting and not state.queued)
        is_half_submitted = job.is_held and not is_in_journal
        if is_half_submitted and not request.take_over:
            _wait_for_submitter(scheduler, request, journal, job.id)
        if state.ended or not handover or request.take_over or is_half_submitted:
            scheduler.cancel(job.id)
            _wait_until_gone(scheduler, request, job.id)
            journal.refresh()
            continue
        if not _has_same_settings(request.job, handover.get("given", handover["job"])):
            raise InputError(
                f"{store.url} is in {scheduler.noun} {job.id}, under other settings. "
                "End that with outlast stop first, or replace it with --take-over."
            )
        if job.is_held:
            scheduler.release(job.id)
        log.warning("Following %s %s, which is %s.", scheduler.noun, job.id, "pending" if job.is_waiting else "running")
        return job.id
    return None


def _wait_for_submitter(scheduler: Scheduler, request: RunRequest, journal: Journal, job_id: str) -> None:
    """Give the command that submitted a held job the time to record it, and raise `FencedError` if anyone writes.

    The same command may be running elsewhere at this moment. Cancelling its job would fail the run.
    """
    deadline = time.monotonic() + _RECORDING_SECONDS
    while time.monotonic() < deadline and scheduler.describe(job_id):
        if _should_detach(request.signals):
            raise StoppedError(f"Stopped while another command was submitting {scheduler.noun} {job_id}.")
        _sleep_until_signal(request.signals, 1)
        if journal.refresh():
            raise FencedError


def _has_same_settings(job: Job, submitted_settings: Json) -> bool:
    """Return whether `job` means the same as the settings with which a job was submitted, perhaps by an old release."""
    submitted = Job.model_validate(upgrade_job(submitted_settings))
    return as_recorded(job, submitted.model_dump(mode="json")).model_dump() == submitted.model_dump()


def _check_and_submit(
    scheduler: Scheduler, request: RunRequest, supervision: Supervision, journal: Journal
) -> str | None:
    """Check the job and submit it, and return the new job's id. Return None if the run has nothing left to do.

    Raise FencedError if another command has queued the run while the checks were running.
    """
    state = journal.state
    entries_before_checks = state.entries
    with scheduler.preflight() as job, announcing_set_up(request.store.url, job):
        checked = supervision.next_claim(replace(request, job=job), journal)
    if not checked:
        return None
    claim, _ = checked
    if state.queued:
        has_new_entries = state.entries > entries_before_checks
        if has_new_entries or (not request.take_over and scheduler.live_jobs(state.run_id)):
            raise FencedError
    if not state.run_id:
        # The run's id is recorded first. Whatever becomes of this process, its job can then be found by that id.
        journal.append(Queued(claim.run_id, claim.job, {"launcher": job.compute.launcher}))
    parent = f"{claim.parent['run']}@{claim.parent['step']}" if claim.parent else None
    try:
        return scheduler.submit(journal, replace(request, job=job, parent=parent, take_over=False))
    except (SchedulerError, InputError) as error:
        if state.queued:
            end_queued_run(journal, RunEnded("failed", f"The job could not be submitted: {error}", error.exit_status))
        raise


class _JobFollower:
    """Watches a run's journal and its job until the run ends. It passes on a Ctrl-C, and notices a dead job."""

    def __init__(self, scheduler: Scheduler, request: RunRequest, journal: Journal, job_id: str) -> None:
        self._scheduler = scheduler
        self._request = request
        self._journal = journal
        self._job_id = job_id
        self._has_asked_to_stop = False
        self._waiting_reason = ""

    def follow(self) -> int:
        """Wait for the run to end, clean up after its job, and return the run's exit status."""
        state = self._journal.state
        last_asked = 0.0
        last_changed = time.monotonic()
        while not state.ended:
            self._heed_stop_requests()
            # The scheduler is shared with other users, so it is asked less often the longer nothing happens.
            pause = min(1 + (time.monotonic() - last_changed) / 10, _LONGEST_PAUSE_SECONDS)
            if time.monotonic() - last_asked > pause:
                last_asked = time.monotonic()
                with suppress(SchedulerError):
                    job = self._check_job()
                    self._job_id = job.id
                    self._report_waiting_reason(job.waiting_reason)
            _sleep_until_signal(self._request.signals, 0.2 if self._request.store.is_local else 3)
            holder_before = (state.claim, state.queued)
            if self._journal.refresh() and (state.claim, state.queued) != holder_before:
                last_changed = time.monotonic()
        exit_status = state.ended.exit_status
        with suppress(SchedulerError, StoppedError):
            _wait_until_gone(self._scheduler, self._request, self._job_id, seconds=20)
            self._scheduler.clean_up(state.run_id, self._job_id)
        return exit_status

    def _heed_stop_requests(self) -> None:
        """Stop the run after a Ctrl-C or `outlast stop`. After any other signal, raise StoppedError and leave it."""
        signals = self._request.signals
        state = self._journal.state
        if _should_detach(signals):
            fix = "Repeat the command to follow it, or use outlast stop."
            raise StoppedError(f"{self._scheduler.noun} {self._job_id} goes on. {fix}")
        if signals.first and not self._has_asked_to_stop:
            lease.ask_to_stop(self._request.store, state)
            self._has_asked_to_stop = True
        # A run that is still queued has no supervisor to read the request, so it is ended from here.
        if state.queued and (self._has_asked_to_stop or is_stop_requested_while_queued(self._journal)):
            stop_queued_run(self._journal)
            # If a supervisor has claimed the run first, the next round asks that supervisor.
            self._has_asked_to_stop = False
            if state.ended:
                self._scheduler.cancel(self._job_id)

    def _report_waiting_reason(self, reason: str) -> None:
        """If the scheduler's reason for waiting has changed, log it, and store it for `outlast status`."""
        if reason == self._waiting_reason:
            return
        self._waiting_reason = reason
        sentence = ""
        if reason:
            sentence = f"{self._scheduler.noun} {self._job_id} waits: {reason}"
            log.warning("%s", sentence)
        state = self._journal.state
        if state.queued:
            note = {"handle": state.queued, "reason": sentence}
            self._journal.store.write_json(layout.waiting(state.claim + 1), note, durable=False)

    def _check_job(self) -> LiveJob:
        """Ask the scheduler about the job, and return the job to follow from now on: the same one, or its successor.

        A job that cannot work is cancelled. If the job has gone and nothing will continue the run, the run is ended.
        """
        scheduler = self._scheduler
        state = self._journal.state
        job = scheduler.describe(self._job_id)
        if job and not job.failure:
            return job
        if job:
            scheduler.cancel(self._job_id)
            _wait_until_gone(scheduler, self._request, self._job_id)
        if successors := scheduler.live_jobs(state.run_id):
            return successors[0]
        self._read_last_entries()
        is_queued_elsewhere = state.queued and state.queued != scheduler.handle(self._job_id)
        if state.ended or is_queued_elsewhere:
            handle = state.queued or {}
            return LiveJob(handle.get(scheduler.noun.lower(), self._job_id))
        self._end_abandoned_run(job.failure if job else None)
        return LiveJob(self._job_id)

    def _read_last_entries(self) -> None:
        """Read the journal to its true end, after the job has gone.

        The job wrote its last entries on another machine. We asked for them while they were absent, and a network file
        system remembers such a miss.
        """
        journal = self._journal
        journal.refresh()
        while not journal.state.ended and journal.store.appears(layout.entry(journal.state.entries + 1)):
            journal.refresh()

    def _end_abandoned_run(self, failure: RunEnded | None) -> None:
        """Deal with a run whose job has gone without ending it.

        A queued run is ended in its journal. A run that a supervisor has claimed is left as it is, and StoppedError
        says what happened.
        """
        scheduler = self._scheduler
        journal = self._journal
        state = journal.state
        entry = failure or scheduler.explain_end(journal, self._job_id)
        scheduler.clean_up(state.run_id, self._job_id)
        if state.queued:
            end_queued_run(journal, entry)
        elif lease.is_supervised(journal.store, state) and lease.is_here(state.holder):
            pid = state.holder["pid"]
            raise StoppedError(f"{scheduler.noun} {self._job_id} has ended, and process {pid} has the run now.")
        else:
            raise StoppedError(f"{entry.message.removesuffix('.')}.")


def _should_detach(signals: Signals) -> bool:
    """Return whether this command should exit and leave its job running: after any signal but a single Ctrl-C."""
    return signals.at_once or signals.first not in (None, signal.SIGINT)


def _sleep_until_signal(signals: Signals, seconds: float) -> None:
    """Sleep for `seconds`, or until a new stop signal arrives."""
    deadline = time.monotonic() + seconds
    before = (signals.first, signals.at_once)
    while time.monotonic() < deadline and (signals.first, signals.at_once) == before:
        time.sleep(0.1)


def _wait_until_gone(scheduler: Scheduler, request: RunRequest, job_id: str, seconds: float = 600) -> None:
    """Wait until the scheduler says that a job has ended, or `seconds` have passed."""
    deadline = time.monotonic() + seconds
    pause = 0.2
    while scheduler.describe(job_id) and time.monotonic() < deadline:
        if _should_detach(request.signals):
            raise StoppedError(f"Stopped while {scheduler.noun} {job_id} was ending.")
        pause = min(1.5 * pause, 3)
        time.sleep(pause)
