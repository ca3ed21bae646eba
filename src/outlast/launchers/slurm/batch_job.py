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
from enum import Enum, auto
from functools import cache, partial

from outlast.errors import InputError, OutlastError
from outlast.launchers.handover import Outcome
from outlast.launchers.interface import RunRequest, Supervision
from outlast.launchers.multinode.follower import follow_leader
from outlast.launchers.multinode.leader import Leader
from outlast.launchers.scheduler.in_job import mask_stderr, read_or_exit, run_worker
from outlast.launchers.scheduler.interface import SchedulerError
from outlast.launchers.scheduler.queued import (
    end_queued_run,
    is_stop_requested_while_queued,
    stop_queued_run,
    stopped_entry,
)
from outlast.launchers.slurm import commands as slurm
from outlast.launchers.slurm.launcher import AgentStep, SlurmLauncher
from outlast.launchers.slurm.scheduler import SlurmHandover, SlurmScheduler, submit_held_and_release
from outlast.runs import layout
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Queued, RunEnded
from outlast.runs.journal.journal import FencedError, Journal
from outlast.storage.records import Json
from outlast.system.signals import Signals
from outlast.system.threads import in_background

_MAX_IDLE_ALLOCATIONS = 3


class Continuation(Enum):
    """How a run gets its next allocation, after a signal has stopped it."""

    REQUEUE = auto()
    """The job is still running, so we ask Slurm to requeue it."""
    ALREADY_REQUEUED = auto()
    """Slurm has put the job back in its queue."""
    RESUBMIT = auto()
    """The job is ending for good, so we submit a new one."""


def main(arguments: Sequence[str], supervision: Supervision) -> int:
    """Play the role that the first argument names, and return the exit status."""
    role, *role_arguments = arguments
    roles: dict[str, Callable[..., int]] = {
        "run": partial(_run_batch_script, supervision),
        "node": _run_further_node,
        "worker": _run_eval,
    }
    return Outcome.capture(partial(roles[role], *role_arguments)).print_error()


def _run_batch_script(supervision: Supervision, run_url: str) -> int:
    """Supervise the run for the length of this allocation, and arrange for the next one if the run needs it."""
    job_id = os.environ["SLURM_JOB_ID"]
    handle = SlurmScheduler.handle(job_id)
    handover = read_or_exit(run_url, SlurmScheduler.request_path(job_id), SlurmHandover)
    with handover.open_request() as request:
        mask_stderr(request.job.secrets)
        journal = Journal.open(request.store)
        state = journal.state
        if is_stop_requested_while_queued(journal):
            stop_queued_run(journal)
        if state.ended or state.queued not in (None, handle):
            return 0
        saved_before = (state.commits, len(state.results))
        outcome = _supervise(request, supervision, handover, job_id)
        journal.refresh()
        if not state.ended and (state.queued == handle or outcome.status == messages.STOPPED):
            saved_nothing = (state.commits, len(state.results)) == saved_before
            ran_out_of_time = request.signals.first == signal.SIGUSR1
            idle_allocations = handover.idle + 1 if saved_nothing and ran_out_of_time else 0
            with suppress(FencedError):
                _continue_or_end_run(request, journal, replace(handover, idle=idle_allocations), job_id, outcome)
        if state.ended and continuation_after_signal(job_id, request.signals) is Continuation.ALREADY_REQUEUED:
            slurm.call("scancel", job_id)
        return outcome.result()


def _supervise(request: RunRequest, supervision: Supervision, handover: SlurmHandover, job_id: str) -> Outcome:
    """Start an agent on each of the job's other nodes, supervise the run, and tell those agents how it ended."""
    node_count = int(os.environ["SLURM_JOB_NUM_NODES"])
    leader = Leader(request, node_count)
    # A preemption with a grace time signals a job's steps and not its script, so one step does nothing but wait for it.
    sentinel_step = slurm.start_step(1, f"--nodelist={os.environ['SLURMD_NODENAME']}", "--overlap", "cat")
    in_background(partial(_pass_on_preemption, sentinel_step, request.signals))
    agents = AgentStep(request.store.url, node_count) if node_count > 1 else None

    @cache
    def find_successor() -> Json | None:
        return SlurmScheduler.handle(job_id) if continuation_after_signal(job_id, request.signals) else None

    make_launcher = partial(SlurmLauncher, leader, node_count, agents, handover.eval_options, find_successor)
    outcome = Outcome.capture(partial(supervision.supervise, request, make_launcher))
    leader.close(outcome)
    return outcome


def _pass_on_preemption(sentinel_step: subprocess.Popen[bytes], signals: Signals) -> None:
    """Wait for the sentinel step to end. If Slurm ended it with a stop signal, record that signal as our own."""
    signal_number = sentinel_step.wait() - 128
    if signal_number in (signal.SIGTERM, signal.SIGUSR1) and not signals.first:
        signals.first = signal.Signals(signal_number)


def continuation_after_signal(job_id: str, signals: Signals) -> Continuation | None:
    """Ask Slurm why the job was signalled, and return how the run is to get its next allocation.

    Return None if there was no signal, or if somebody meant to stop the run, as with `scancel`.
    """
    if not signals.first:
        return None
    is_time_warning = signals.first == signal.SIGUSR1
    job = None
    with suppress(SchedulerError):
        job = slurm.describe(job_id)
    if not job:
        return Continuation.REQUEUE if is_time_warning else None
    if job.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return Continuation.ALREADY_REQUEUED
    if job.is_running:
        return Continuation.REQUEUE if is_time_warning or job.is_preempted else None
    return Continuation.RESUBMIT if job.is_preempted or job.reason == "TimeLimit" else None


def _continue_or_end_run(
    request: RunRequest, journal: Journal, handover: SlurmHandover, job_id: str, outcome: Outcome
) -> None:
    """Queue the run for another allocation, or end it, after its supervisor has left it or has never claimed it."""
    state = journal.state
    store = request.store
    handle = SlurmScheduler.handle(job_id)
    was_stopped = outcome.status == messages.STOPPED
    continuation = continuation_after_signal(job_id, request.signals) if was_stopped else None
    # After an error this job made no claim, so a request to the current claim was for an earlier supervisor.
    our_claims = [state.claim + 1] if outcome.error else [state.claim, state.claim + 1]
    if any(store.read_json(layout.stop_request(claim)) for claim in our_claims):
        stop_queued_run(journal)
    elif handover.idle >= _MAX_IDLE_ALLOCATIONS:
        problem = f"{handover.idle} allocations in a row ended before anything was saved. Raise compute.time_limit."
        end_queued_run(journal, RunEnded("failed", problem, InputError.exit_status))
    elif continuation:
        if state.queued != handle:
            journal.append(Queued(state.run_id, state.job, handle))
        store.write_json(SlurmScheduler.request_path(job_id), handover)
        if continuation is Continuation.RESUBMIT or not _requeue(job_id, continuation, request.signals):
            submit_held_and_release(journal, handover)
    elif state.queued and was_stopped:
        end_queued_run(journal, stopped_entry(f"Slurm job {job_id} was cancelled"))
    elif state.queued:
        end_queued_run(journal, outcome.as_run_ended())


def _requeue(job_id: str, continuation: Continuation, signals: Signals) -> bool:
    """Have Slurm requeue this job, unless it has already, and return whether the job is now back in the queue."""
    if continuation is Continuation.REQUEUE:
        with suppress(SchedulerError):
            slurm.call("scontrol", "requeue", job_id)
    # The job may be ending already, so only the queue can say whether that worked.
    if continuation_after_signal(job_id, signals) is not Continuation.ALREADY_REQUEUED:
        return False
    # Slurm holds a requeued job back for two minutes, unless its start time is still to come when this script exits.
    with suppress(SchedulerError):
        slurm.call("scontrol", "update", f"JobId={job_id}", "StartTime=now+10")
    return True


def _run_further_node(run_url: str) -> int:
    """Run ranks for the supervisor on one of the job's other nodes. How the run ends is the supervisor's to report."""
    # This step has a task on every node but the supervisor's, which is node 0.
    index = int(os.environ["SLURM_PROCID"]) + 1
    node_count = int(os.environ["SLURM_NTASKS"]) + 1
    handover = read_or_exit(run_url, SlurmScheduler.request_path(os.environ["SLURM_JOB_ID"]), SlurmHandover)
    with handover.open_request() as request, suppress(OutlastError):
        follow_leader(request, index, node_count)
    return 0


def _run_eval(run_url: str, path: str, role: str) -> int:
    """Run an eval's worker, and end as it did. If a signal killed it, we die of that signal so that Slurm shows it."""
    status = run_worker(run_url, path, role)
    if status < 0:
        with suppress(OSError):  # The handler of SIGKILL cannot be set.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status
