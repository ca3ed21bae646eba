"""One rank of an attempt: it builds the `Context`, and calls the training loop with it."""

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

import torch

from outlast.checkpoint import rng_state
from outlast.context import Context
from outlast.context.stepper import Stepper
from outlast.job.resolved import TrainingJob
from outlast.job.settings.job import Job
from outlast.job.user_code import enter_workdir, load_function
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport, Progress
from outlast.runs.journal.metadata import RunMetadata
from outlast.workers import machine
from outlast.workers.assignment import Assignment


def run_rank(assignment: Assignment) -> ExitReport:
    """Take a device, join the other ranks, and run the job's training loop until it ends or is stopped."""
    began = time.monotonic()
    job = assignment.job
    enter_workdir(job)
    device = machine.take_device(int(os.environ["LOCAL_RANK"]))
    gpu_warning = machine.check_gpu(device, job.compute, job.compute.asks_for_gpus)

    stepper = Stepper(assignment.store, assignment.task, job, device)
    assignment.wind_down = partial(_wind_down, stepper)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, partial(_on_stop_signal, stepper, os.getpid()))
    stepper.join()

    ranks = stepper.peers.size
    worker_threads = machine.default_threads(1)
    torch.set_num_threads(_thread_count(job, RunMetadata.load(assignment.task.facts), ranks))
    rng_state.seed(job.seed)
    loop = _load_loop(job, stepper, worker_threads)
    stepper.reporter.facts = {"threads": torch.get_num_threads(), "ranks": ranks, **machine.describe_machine(device)}
    if gpu_warning:
        stepper.warn(gpu_warning)
    stepper.reporter.phases["start ranks"] = time.monotonic() - began

    try:
        loop(Context(stepper))
    except SystemExit as exit_request:
        if exit_request.code:
            raise
        stepper.check_early_exit()
    stepper.finish()
    return ExitReport(Cause.COMPLETED)


def _thread_count(job: Job, facts: RunMetadata, ranks: int) -> int:
    """Return how many threads this rank computes with.

    The count decides the order of sums, so a run keeps its recorded count for as long as its number of ranks stays.
    """
    recorded = facts.threads if facts.ranks == ranks else None
    threads = job.compute.threads or recorded or machine.default_threads(int(os.environ["LOCAL_WORLD_SIZE"]))
    return min(threads, os.cpu_count() or threads)


def _load_loop(job: Job, stepper: Stepper, worker_threads: int) -> Callable[[Context], object]:
    """Return the user's own training loop, or else the built-in one, which is slow to import."""
    if job.entrypoint:
        return load_function(job.entrypoint, "entrypoint")
    from outlast.migration.checkpoints import upgrade_progress
    from outlast.training.loop import train
    from outlast.workers.rank_scoring import RankScorer

    score = RankScorer(stepper, worker_threads).score_what_is_due
    return partial(train, job=TrainingJob.of(job), upgrade_progress=upgrade_progress, score=score)


def _on_stop_signal(stepper: Stepper, rank_pid: int, *_: object) -> None:
    """Note the time of a signal to stop, so that the ranks save and end after a step, or exit if all is saved."""
    if os.getpid() != rank_pid:  # A data loader's worker has inherited this handler.
        os._exit(0)
    if stepper.reporter.began is None or stepper.is_paused_after_commit:
        os._exit(messages.STOPPED)
    stepper.signalled_at = stepper.signalled_at or time.monotonic()


def _wind_down(stepper: Stepper, seconds: float) -> Progress:
    """Wait up to `seconds` for a checkpoint being written, and as long again for metrics. Return the progress."""
    # Only the thread that watches the lifeline calls this beside the main thread.
    if threading.current_thread() is not threading.main_thread():
        stepper.orphaned = True
    with stepper.watchdog.waiting():
        stepper.saver.written.wait(seconds)
        flushing = threading.Thread(target=stepper.reporter.flush, daemon=True)
        flushing.start()
        flushing.join(seconds)
    return stepper.reporter.progress()
