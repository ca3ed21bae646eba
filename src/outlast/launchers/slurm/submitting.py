"""`outlast run` on a login node: it submits the run's Slurm job unless there is one, and follows it to the end.

The job needs nothing more from this process, which may die and be repeated. batch_job.py is what the job runs.
"""

import logging
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from outlast.errors import InputError
from outlast.job.recorded import as_recorded, upgraded
from outlast.job.settings import Job
from outlast.launchers import handover
from outlast.launchers.handover import Handover
from outlast.launchers.interface import Request, Supervision
from outlast.launchers.nodes import unseen
from outlast.launchers.signals import Signals, StoppedError
from outlast.launchers.slurm import commands as slurm
from outlast.launchers.slurm.commands import SlurmError
from outlast.launchers.slurm.replies import SlurmJob
from outlast.runs import Journal, Json, layout, lease, messages
from outlast.runs.entries import Queued, RunEnded
from outlast.runs.journal import FencedError

log = logging.getLogger("outlast")
_LONGEST_PAUSE_SECONDS = 15


@dataclass(frozen=True, kw_only=True)
class SlurmRequest(Handover):
    options: list[str]
    eval_options: dict[str, list[str]]
    idle: int = 0
    """Allocations in a row that saved nothing."""


def submit_and_follow(request: Request, supervision: Supervision) -> int:
    journal = supervision.open_journal(request.store)
    while True:
        try:
            job_id = _attach(request, journal) or _check_and_submit(request, supervision, journal)
            return _follow(request, journal, job_id) if job_id else 0
        except FencedError:  # The same command, somewhere else: its job is the one to follow.
            journal.refresh()


def request_path(job_id: str) -> str:
    return f"{slurm.FOLDER}/{job_id}.json"


def handle(job_id: str) -> Json:
    return {"slurm job": job_id}


def enqueue(journal: Journal, handed: SlurmRequest) -> str:
    """Submit a job for the request. It is held until the run folder has all that it needs."""
    store, state = journal.store, journal.state
    name = slurm.job_name(handed.job["name"], state.run_id)
    job_id = slurm.submit(store, name, [*handed.options, "--hold"], handover.command("slurm", "run", store.url))
    try:
        store.write_json(request_path(job_id), handed)
        store.delete(layout.stop_request(state.claim + 1))
        journal.append(Queued(state.run_id, handed.job, handle(job_id)))
    except BaseException:
        slurm.call("scancel", job_id)
        raise
    slurm.call("scontrol", "release", job_id)
    return job_id


def end_queued(journal: Journal, ending: RunEnded) -> None:
    """End a run that waits for a supervisor which will not come."""
    with suppress(FencedError):
        journal.append(ending)
        journal.store.delete(layout.stop_request(journal.state.claim + 1))
    journal.refresh()


def stopped(reason: str) -> RunEnded:
    return RunEnded("stopped", f"{reason}. Repeat the command to continue", messages.STOPPED)


def _attach(request: Request, journal: Journal) -> str | None:
    """The id of the run's job, if it has one that is still wanted."""
    state, store = journal.state, request.store
    for job in slurm.live_jobs(state.run_id) if state.run_id else ():
        if state.ended:  # Unless another machine has just queued the run again.
            store.appears(layout.entry(state.entries + 1))
        journal.refresh()
        handed = store.read_message(request_path(job.id), SlurmRequest) if store.appears(request_path(job.id)) else None
        is_recorded = state.queued == handle(job.id) or (not job.is_waiting and not state.queued)
        if state.ended or not handed or request.take_over or (job.reason == "JobHeldUser" and not is_recorded):
            slurm.call("scancel", job.id)
            _wait_until_gone(request, job.id)
            journal.refresh()
        elif not _is_same_job(request.job, handed.job):
            raise InputError(
                f"{store.url} is in Slurm job {job.id}, under other settings. "
                "End that with outlast stop first, or replace it with --take-over."
            )
        else:
            if job.reason == "JobHeldUser":
                slurm.call("scontrol", "release", job.id)
            log.warning("Following Slurm job %s, which is %s.", job.id, job.state.lower())
            return job.id
    return None


def _is_same_job(job: Job, handed: Json) -> bool:
    """Whichever release handed it over, with that release's defaults."""
    earlier = Job.model_validate(upgraded(handed))
    return as_recorded(job, earlier.model_dump(mode="json")).model_dump() == earlier.model_dump()


def _check_and_submit(request: Request, supervision: Supervision, journal: Journal) -> str | None:
    """None if there is nothing left to do."""
    job, state = request.job, journal.state
    with job.locating():
        options = slurm.run_options(job.compute)
        evals = {
            name: slurm.eval_options(job.compute, name, own, job.evals[name].timeout.amount)
            for name, own in job.eval_compute.items()
        }
    seen = state.entries
    if not (checked := supervision.next_claim(request, journal)):
        return None
    claim, _ = checked
    if state.entries > seen and state.queued:
        raise FencedError
    # The id first: whatever becomes of this process, the job can then be found by it.
    if not state.run_id:
        journal.append(Queued(claim.run_id, claim.job, {"launcher": "slurm"}))
    parent = f"{claim.parent['run']}@{claim.parent['step']}" if claim.parent else None
    request = replace(request, parent=parent, take_over=False)
    try:
        return enqueue(journal, SlurmRequest.of(request, options=options, eval_options=evals))
    except SlurmError as error:
        if state.queued:
            end_queued(journal, RunEnded("failed", f"The job could not be submitted: {error}", 1))
        raise


def _follow(request: Request, journal: Journal, job_id: str) -> int:
    state, store, signals = journal.state, request.store, request.signals
    asked_at, changed_at, has_asked_to_stop = 0.0, time.monotonic(), False
    while not state.ended:
        if signals.at_once or signals.first not in (None, signal.SIGINT):
            raise StoppedError(f"Slurm job {job_id} goes on. Repeat the command to follow it, or use outlast stop.")
        if signals.first and not has_asked_to_stop:
            lease.ask_to_stop(store, state)
            has_asked_to_stop = True
        if state.queued and (has_asked_to_stop or store.read_json(layout.stop_request(state.claim + 1))):
            end_queued(journal, stopped("Stopped on request"))
            has_asked_to_stop = False
            if state.ended:
                slurm.call("scancel", job_id)
        # The controller is shared, so it is asked less often the longer nothing happens.
        if time.monotonic() - asked_at > min(1 + (time.monotonic() - changed_at) / 10, _LONGEST_PAUSE_SECONDS):
            asked_at = time.monotonic()
            with suppress(SlurmError):
                job_id = _look_after(journal, job_id)
        _pause(signals, 0.2 if store.is_local else 3)
        holder = (state.claim, state.queued)
        if journal.refresh() and holder != (state.claim, state.queued):
            changed_at = time.monotonic()
    ended = state.ended
    with suppress(SlurmError, StoppedError):
        _wait_until_gone(request, job_id, seconds=20)
    return ended.exit_status


def _pause(signals: Signals, seconds: float) -> None:
    """A further signal ends it."""
    deadline, before = time.monotonic() + seconds, (signals.first, signals.at_once)
    while time.monotonic() < deadline and (signals.first, signals.at_once) == before:
        time.sleep(0.1)


def _look_after(journal: Journal, job_id: str) -> str:
    """The id of the job to go on following."""
    job, state = slurm.describe(job_id), journal.state
    if job and not job.has_ended:
        if job.is_held_after_requeue:
            slurm.start_early(job)
        return job_id
    if successors := slurm.live_jobs(state.run_id):
        return successors[0].id
    journal.refresh()
    # The job's last entries were written on another machine, and we have been asking for them while they were absent.
    while not state.ended and journal.store.appears(layout.entry(state.entries + 1)):
        journal.refresh()
    if state.ended or (state.queued and state.queued != handle(job_id)):
        return (state.queued or {}).get("slurm job", job_id)
    for stray in slurm.live_jobs(state.run_id, of_evals=True):
        slurm.call("scancel", stray.id)
    ending = _ending(journal, job_id, job)
    if not state.queued:
        if lease.is_supervised(journal.store, state) and lease.is_here(state.holder):
            raise StoppedError(f"Slurm job {job_id} has ended, and process {state.holder['pid']} has the run now.")
        raise StoppedError(f"{ending.message.removesuffix('.')}.")
    end_queued(journal, ending)
    return job_id


def _ending(journal: Journal, job_id: str, job: SlurmJob | None) -> RunEnded:
    """For a job that has gone without ending the run."""
    output = slurm.log_file(journal.store, job_id)
    if not job or job.state == "CANCELLED":
        return stopped(f"Slurm job {job_id} {'was cancelled' if job else 'has gone'}")
    if job.state == "OUT_OF_MEMORY":
        return stopped(f"Slurm job {job_id} ran out of memory. Ask for more, as in compute.sbatch=[--mem=200G]")
    if job.state != "FAILED" or not journal.state.queued:
        return stopped(f"Slurm job {job_id} ended as {job.state} before the run did; its output is in {output}")
    if job.status == messages.NO_RUN_FOLDER or (journal.store.is_local and job.could_not_open_its_output):
        return RunEnded("failed", unseen(job.host, journal.store.url), InputError.exit_status)
    said = output.read_text(errors="replace")[-1000:].strip() if output.exists() else f"see {output}."
    return RunEnded("failed", f"Slurm job {job_id} failed on {job.host} before it took up the run: {said}", 1)


def _wait_until_gone(request: Request, job_id: str, seconds: float = 600) -> None:
    deadline, pause = time.monotonic() + seconds, 0.2
    while (job := slurm.describe(job_id)) and not job.has_ended and time.monotonic() < deadline:
        if request.signals.at_once or request.signals.first not in (None, signal.SIGINT):
            raise StoppedError(f"Stopped while Slurm job {job_id} was ending.")
        time.sleep(pause := min(1.5 * pause, 3))
