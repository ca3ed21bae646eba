"""Slurm, as `outlast run` deals with it on a login node. batch_job.py is what the job runs."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Request
from outlast.launchers.multinode.nodes import unseen
from outlast.launchers.scheduler import handover
from outlast.launchers.scheduler.handover import Handover
from outlast.launchers.scheduler.submit import Scheduler, Submitted, record, stopped
from outlast.launchers.slurm import commands as slurm
from outlast.launchers.slurm.replies import SlurmJob
from outlast.runs.journal import messages
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal


@dataclass(frozen=True, kw_only=True)
class SlurmRequest(Handover):
    options: list[str]
    eval_options: dict[str, list[str]]
    idle: int = 0
    """Allocations in a row that saved nothing."""


class Slurm(Scheduler):
    noun, folder = "Slurm job", slurm.FOLDER

    def preview(self) -> str:
        job, url = self.job, self.store.url
        jobs = [(slurm.job_name(job.name, "RUN_ID"), slurm.run_options(job.compute), ["run", url])]
        for eval, own in job.eval_compute.items():
            name = slurm.job_name(f"{job.name}-{eval}", "RUN_ID", "TRY")
            jobs.append((name, slurm.eval_options(job.compute, own), ["worker", url]))
        commands = (
            slurm.sbatch(self.store, name, options, handover.command("slurm", *role)) for name, options, role in jobs
        )
        return "\n".join(map(shlex.join, commands))

    @contextmanager
    def checked(self) -> Iterator[Job]:
        job = self.job
        with job.locating():
            slurm.check_run(job.compute)
            self._evals = {
                name: slurm.timed_eval_options(job.compute, name, own, job.evals[name].timeout.amount)
                for name, own in job.eval_compute.items()
            }
        yield job

    def enqueue(self, journal: Journal, request: Request) -> str:
        options = slurm.run_options(self.job.compute)
        return enqueue(journal, SlurmRequest.of(request, options=options, eval_options=self._evals))

    def live(self, run_id: str) -> list[Submitted]:
        return list(map(_submitted, slurm.live_jobs(run_id)))

    def look(self, job_id: str) -> Submitted | None:
        if not (job := slurm.describe(job_id)) or job.has_ended:
            return None
        if job.is_held_after_requeue:
            slurm.start_early(job)
        return _submitted(job)

    def ending(self, journal: Journal, job_id: str) -> RunEnded:
        job = slurm.describe(job_id)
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

    def cancel(self, job_id: str) -> None:
        slurm.call("scancel", job_id)

    def release(self, job_id: str) -> None:
        slurm.call("scontrol", "release", job_id)

    def clear(self, run_id: str, job_id: str) -> None:
        for stray in slurm.live_jobs(run_id, of_evals=True):
            self.cancel(stray.id)


def _submitted(job: SlurmJob) -> Submitted:
    is_held = job.reason == "JobHeldUser"
    has_reason = job.is_waiting and not is_held and job.reason not in ("", "None", "BeginTime")
    return Submitted(job.id, job.is_waiting, is_held, job.reason * has_reason)


def enqueue(journal: Journal, handed: SlurmRequest) -> str:
    """Submit a job for the request. It is held until the run folder has all that it needs."""
    store, state = journal.store, journal.state
    name = slurm.job_name(handed.job["name"], state.run_id)
    job_id = slurm.submit(store, name, [*handed.options, "--hold"], handover.command("slurm", "run", store.url))
    try:
        store.write_json(Slurm.request_path(job_id), handed)
        record(journal, handed.job, Slurm.handle(job_id))
    except BaseException:
        slurm.call("scancel", job_id)
        raise
    slurm.call("scontrol", "release", job_id)
    return job_id
