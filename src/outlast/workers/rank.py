"""A rank: builds the Context and calls the loop with it."""

import os
import signal
import threading
import time
from functools import partial

import torch

from outlast.checkpoint import rng_state
from outlast.context import Context
from outlast.context.stepper import Stepper
from outlast.job.resolved import TrainingJob
from outlast.job.user_code import enter_workdir, load_function
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport, Progress
from outlast.runs.journal.metadata import RunMetadata
from outlast.workers import machine
from outlast.workers.main import Assignment


def run_rank(assignment: Assignment) -> ExitReport:
    job, task, began = assignment.job, assignment.task, time.monotonic()
    enter_workdir(job)
    device = machine.take_device(int(os.environ["LOCAL_RANK"]))
    warning = machine.check_gpu(device, job.compute, job.compute.asks_for_gpus)
    stepper = Stepper(assignment.store, task, job, device)
    assignment.wind_down = partial(_wind_down, stepper)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, partial(_on_signal, stepper, os.getpid()))
    stepper.join()
    facts, ranks = RunMetadata.load(task.facts), stepper.peers.size
    # The thread count decides the order of sums, so it is kept while the ranks are.
    kept = facts.threads if facts.ranks == ranks else None
    threads = job.compute.threads or kept or machine.default_threads(int(os.environ["LOCAL_WORLD_SIZE"]))
    torch.set_num_threads(min(threads, os.cpu_count() or threads))
    rng_state.seed(job.seed)
    if job.entrypoint:
        loop = load_function(job.entrypoint, "entrypoint")
    else:
        from outlast.training.loop import train

        loop = partial(train, job=TrainingJob.of(job))
    stepper.reporter.facts = {"threads": torch.get_num_threads(), "ranks": ranks, **machine.describe(device)}
    if warning:
        stepper.warn(warning)
    stepper.reporter.phases["start ranks"] = time.monotonic() - began
    try:
        loop(Context(stepper))
    except SystemExit as leaving:
        if leaving.code:
            raise
        stepper.leave()
    stepper.finish()
    return ExitReport(Cause.COMPLETED)


def _on_signal(stepper: Stepper, pid: int, *_: object) -> None:
    # Before the first step there is nothing to save; and a data loader's workers inherit this handler.
    if stepper.reporter.began is None or os.getpid() != pid:
        os._exit(messages.STOPPED if os.getpid() == pid else 0)
    stepper.signalled_at = stepper.signalled_at or time.monotonic()


def _wind_down(stepper: Stepper, seconds: float) -> Progress:
    if threading.current_thread() is not threading.main_thread():
        stepper.orphaned = True
    with stepper.watchdog.waiting():
        stepper.saver.written.wait(seconds)
        flushing = threading.Thread(target=stepper.reporter.flush, daemon=True)
        flushing.start()
        flushing.join(seconds)
    return stepper.reporter.progress()
