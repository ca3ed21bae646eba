"""Slurm, as `outlast run` deals with it on a login node. `batch_job.py` is what the submitted job runs."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.handover import Handover, command
from outlast.launchers.interface import RunRequest
from outlast.launchers.multinode.nodes import no_run_folder_message
from outlast.launchers.scheduler.interface import LiveJob, Scheduler
from outlast.launchers.scheduler.queued import record_queued, stopped_entry
from outlast.launchers.slurm import commands as slurm
from outlast.launchers.slurm.replies import SlurmJob
from outlast.runs import layout
from outlast.runs.journal import messages
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal


@dataclass(frozen=True, kw_only=True)
class SlurmHandover(Handover):
    """What a Slurm job is handed. It has all that the job needs to submit its evals and its own successor."""

    options: list[str]
    """sbatch's options for the run's job."""
    eval_options: dict[str, list[str]]
    """sbatch's options for each eval that has its own `compute`, by the eval's name."""
    idle: int = 0
    """How many allocations in a row have run out of time with nothing saved."""


class SlurmScheduler(Scheduler):
    """Submits a run with sbatch, and follows it with squeue."""

    noun = "Slurm job"
    requests_folder = layout.SLURM

    def preview(self) -> str:
        job = self.job
        run_name = slurm.job_name(job.name, "RUN_ID")
        lines = [self._sbatch_line(run_name, slurm.run_options(job.compute), "run")]
        for eval_name, eval_compute in job.eval_compute.items():
            name = slurm.job_name(f"{job.name}-{eval_name}", "RUN_ID", "TRY")
            lines.append(self._sbatch_line(name, slurm.eval_options(job.compute, eval_compute), "worker"))
        return "\n".join(lines)

    def _sbatch_line(self, name: str, options: list[str], role: str) -> str:
        """Return the command that would submit one job, quoted as for a shell."""
        return shlex.join(slurm.sbatch_command(self.store, name, options, command("slurm", role, self.store.url)))

    @contextmanager
    def preflight(self) -> Iterator[Job]:
        """Ask Slurm whether it would accept the run's job and each eval's, and keep the evals' options for `submit`."""
        job = self.job
        with job.locating_errors():
            slurm.check_run(job.compute)
            self._options_by_eval = {
                name: slurm.checked_eval_options(job.compute, name, eval_compute, job.evals[name].timeout.amount)
                for name, eval_compute in job.eval_compute.items()
            }
        yield job

    def submit(self, journal: Journal, request: RunRequest) -> str:
        options = slurm.run_options(self.job.compute)
        handover = SlurmHandover.from_request(request, options=options, eval_options=self._options_by_eval)
        return submit_held_and_release(journal, handover)

    def live_jobs(self, run_id: str) -> list[LiveJob]:
        return [_as_live_job(job) for job in slurm.live_run_jobs(run_id)]

    def describe(self, job_id: str) -> LiveJob | None:
        """Return the job's state, or None once it has ended. A job that is held back after a requeue is let start."""
        job = slurm.describe(job_id)
        if not job or job.has_ended:
            return None
        if job.is_held_after_requeue:
            slurm.start_early(job)
        return _as_live_job(job)

    def explain_end(self, journal: Journal, job_id: str) -> RunEnded:
        job = slurm.describe(job_id)
        log = slurm.log_file(journal.store, job_id)
        if not job:
            return stopped_entry(f"Slurm job {job_id} has gone")
        if job.state == "CANCELLED":
            return stopped_entry(f"Slurm job {job_id} was cancelled")
        if job.state == "OUT_OF_MEMORY":
            fix = "Ask for more, as in compute.sbatch=[--mem=200G]"
            return stopped_entry(f"Slurm job {job_id} ran out of memory. {fix}")
        failed_before_claiming = job.state == "FAILED" and journal.state.queued
        if not failed_before_claiming:
            return stopped_entry(f"Slurm job {job_id} ended as {job.state} before the run did; its output is in {log}")
        if job.status == messages.NO_RUN_FOLDER or (journal.store.is_local and job.could_not_open_its_output):
            return RunEnded("failed", no_run_folder_message(job.host, journal.store.url), InputError.exit_status)
        last_output = log.read_text(errors="replace")[-1000:].strip() if log.exists() else f"see {log}."
        message = f"Slurm job {job_id} failed on {job.host} before it took up the run: {last_output}"
        return RunEnded("failed", message, 1)

    def cancel(self, job_id: str) -> None:
        slurm.call("scancel", job_id)

    def release(self, job_id: str) -> None:
        slurm.call("scontrol", "release", job_id)

    def clean_up(self, run_id: str, job_id: str) -> None:
        for stray_job in slurm.live_eval_jobs(run_id):
            self.cancel(stray_job.id)


def _as_live_job(job: SlurmJob) -> LiveJob:
    """Translate a row of squeue. Reasons for waiting that are our own doing, or say nothing, are left out."""
    is_held = job.reason == "JobHeldUser"
    is_worth_telling = job.is_waiting and not is_held and job.reason not in ("", "None", "BeginTime")
    return LiveJob(job.id, job.is_waiting, is_held, waiting_reason=job.reason if is_worth_telling else "")


def submit_held_and_release(journal: Journal, handover: SlurmHandover) -> str:
    """Submit a job for the run, and return its id. The job is held until the run folder has all that it needs."""
    store = journal.store
    name = slurm.job_name(handover.job["name"], journal.state.run_id)
    job_id = slurm.submit(store, name, [*handover.options, "--hold"], command("slurm", "run", store.url))
    try:
        store.write_json(SlurmScheduler.request_path(job_id), handover)
        record_queued(journal, handover.job, SlurmScheduler.handle(job_id))
    except BaseException:
        slurm.call("scancel", job_id)
        raise
    slurm.call("scontrol", "release", job_id)
    return job_id
