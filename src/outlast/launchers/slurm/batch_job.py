"""What runs inside Slurm's jobs, as `python -m outlast.supervisor slurm ROLE ...`.

`run RUN` is the batch script: the supervisor, and the first node's agent. `node RUN` is the agent of each
further node, under srun. `worker RUN ...` is the job of an eval with its own `compute`.
"""

import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from outlast.errors import InputError
from outlast.launchers.interface import Request, Supervision
from outlast.launchers.multinode.mailbox import Leader, follow
from outlast.launchers.scheduler.allocation import mask_output, read_handed, run_worker
from outlast.launchers.scheduler.handover import Outcome
from outlast.launchers.scheduler.submit import SchedulerError, end_queued, stopped
from outlast.launchers.slurm import commands as slurm
from outlast.launchers.slurm.launcher import Agents, SlurmLauncher
from outlast.launchers.slurm.scheduler import Slurm, SlurmRequest, enqueue
from outlast.runs import layout
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Queued, RunEnded
from outlast.runs.journal.journal import FencedError, Journal
from outlast.storage.records import Json
from outlast.system.signals import Signals
from outlast.system.threads import in_background

_MOST_IDLE_ALLOCATIONS = 3


def main(arguments: Sequence[str], supervision: Supervision) -> int:
    roles: dict[str, Callable[..., int]] = {"run": partial(run, supervision), "node": node, "worker": worker}
    return Outcome.of(partial(roles[arguments[0]], *arguments[1:])).printed()


def run(supervision: Supervision, url: str) -> int:
    job_id = os.environ["SLURM_JOB_ID"]
    handed = read_handed(url, Slurm.request_path(job_id), SlurmRequest)
    with handed.taken() as request:
        mask_output(request.job.secrets)
        journal = Journal.open(request.store)
        state = journal.state
        if state.queued and request.store.read_json(layout.stop_request(state.claim + 1)):
            end_queued(journal, stopped("Stopped on request"))
        if state.ended or state.queued not in (None, Slurm.handle(job_id)):
            return 0
        before = (state.commits, len(state.results))
        outcome = _supervise(request, supervision, handed, job_id)
        journal.refresh()
        if not state.ended and (state.queued == Slurm.handle(job_id) or outcome.status == messages.STOPPED):
            is_idle = before == (state.commits, len(state.results)) and request.signals.first == signal.SIGUSR1
            handed = replace(handed, idle=(handed.idle + 1) * is_idle)
            with suppress(FencedError):
                _move_on(request, journal, handed, job_id, outcome)
        if state.ended and _fate(job_id, request.signals) == "requeued":
            slurm.call("scancel", job_id)
        return outcome.result()


def _supervise(request: Request, supervision: Supervision, handed: SlurmRequest, job_id: str) -> Outcome:
    count = int(os.environ["SLURM_JOB_NUM_NODES"])
    leader = Leader(request, count)
    # A preemption with a grace time signals a job's steps and not its script, so one step only waits for that.
    sentinel = slurm.start_step(1, f"--nodelist={os.environ['SLURMD_NODENAME']}", "--overlap", "cat")
    in_background(partial(_pass_on_preemption, sentinel, request.signals))
    agents = Agents(request.store.url, count) if count > 1 else None

    @cache
    def successor() -> Json | None:
        return Slurm.handle(job_id) if _fate(job_id, request.signals) else None

    launcher = partial(SlurmLauncher, leader, count, agents, handed.eval_options, successor)
    outcome = Outcome.of(partial(supervision.supervise, request, launcher))
    leader.close(outcome)
    return outcome


def _pass_on_preemption(sentinel: subprocess.Popen[bytes], signals: Signals) -> None:
    if (number := sentinel.wait() - 128) in (signal.SIGTERM, signal.SIGUSR1):
        signals.first = signals.first or signal.Signals(number)


def _fate(job_id: str, signals: Signals) -> str | None:
    """After a signal, how the run gets its next allocation. None if somebody meant to stop it."""
    if not signals.first:
        return None
    job = None
    with suppress(SchedulerError):
        job = slurm.describe(job_id)
    if not job:
        return "requeue" if signals.first == signal.SIGUSR1 else None
    if job.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return "requeued"
    if job.is_running:
        return "requeue" if signals.first == signal.SIGUSR1 or job.is_preempted else None
    return "resubmit" if job.is_preempted or job.reason == "TimeLimit" else None


def _move_on(request: Request, journal: Journal, handed: SlurmRequest, job_id: str, outcome: Outcome) -> None:
    """The supervisor has left the run without ending it, or has never claimed it."""
    state, store = journal.state, request.store
    fate = _fate(job_id, request.signals) if outcome.status == messages.STOPPED else None
    claims = [state.claim + 1] if outcome.error else [state.claim, state.claim + 1]
    if any(store.read_json(layout.stop_request(claim)) for claim in claims):
        end_queued(journal, stopped("Stopped on request"))
    elif handed.idle >= _MOST_IDLE_ALLOCATIONS:
        problem = f"{handed.idle} allocations in a row ended before anything was saved. Raise compute.time_limit."
        end_queued(journal, RunEnded("failed", problem, InputError.exit_status))
    elif fate:
        if state.queued != Slurm.handle(job_id):
            journal.append(Queued(state.run_id, state.job, Slurm.handle(job_id)))
        store.write_json(Slurm.request_path(job_id), handed)
        if fate == "resubmit" or not _requeue(job_id, fate, request.signals):
            enqueue(journal, handed)
    elif state.queued and outcome.status == messages.STOPPED:
        end_queued(journal, stopped(f"Slurm job {job_id} was cancelled"))
    elif state.queued:
        end_queued(journal, outcome.ending())


def _requeue(job_id: str, fate: str, signals: Signals) -> bool:
    # The job may be ending already, so only the queue can say whether it worked.
    if fate == "requeue":
        with suppress(SchedulerError):
            slurm.call("scontrol", "requeue", job_id)
    # Slurm holds a requeued job back for two minutes, unless its start time is still to come when this script exits.
    if is_requeued := _fate(job_id, signals) == "requeued":
        with suppress(SchedulerError):
            slurm.call("scontrol", "update", f"JobId={job_id}", "StartTime=now+10")
    return is_requeued


def node(url: str) -> int:
    index, count = int(os.environ["SLURM_PROCID"]) + 1, int(os.environ["SLURM_NTASKS"]) + 1
    with read_handed(url, Slurm.request_path(os.environ["SLURM_JOB_ID"]), SlurmRequest).taken() as request:
        Outcome.of(lambda: follow(request, index, count).status)
    return 0


def worker(url: str, path: str, role: str) -> int:
    if (status := run_worker(url, path, role)) < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status
