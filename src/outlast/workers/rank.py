"""A rank: builds the Context and calls the loop with it."""

import os
import signal
import threading
import time
from functools import partial

import torch

from outlast.context import Context, generators
from outlast.context.stepper import Stepper
from outlast.runs import tasks
from outlast.runs.entries import Json
from outlast.workers import machine
from outlast.workers.main import Assignment
from outlast.workers.user_code import enter_workdir, load_function


def run_rank(assignment: Assignment) -> Json:
    job, task, began = assignment.job, assignment.task, time.monotonic()
    enter_workdir(job)
    device = machine.take_device(int(os.environ["LOCAL_RANK"]))
    stepper = Stepper(assignment.store, task, job, device)
    assignment.wind_down = partial(_wind_down, stepper)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, partial(_on_signal, stepper, os.getpid()))
    stepper.join()
    ctx = Context(stepper)
    # The thread count decides the order of sums, so it is kept while the ranks are.
    kept = task.facts.get("threads") if task.facts.get("ranks") == ctx.world_size else None
    threads = job.compute.threads or kept or machine.default_threads(ctx.local_world_size)
    torch.set_num_threads(min(threads, os.cpu_count() or threads))
    generators.seed(job.seed)
    if job.entrypoint:
        loop = load_function(job.entrypoint, "entrypoint")
    else:
        from outlast.training.loop import train

        loop = partial(train, job=job)
    ctx._journal({"threads": torch.get_num_threads(), "ranks": ctx.world_size, **machine.describe(device)})
    stepper.reporter.phases["start ranks"] = time.monotonic() - began
    try:
        loop(ctx)
    except SystemExit as leaving:
        if leaving.code:
            raise
        stepper.leave()
    stepper.finish()
    return {}


def _on_signal(stepper: Stepper, pid: int, *_: object) -> None:
    # Before the first step there is nothing to save; and a data loader's workers inherit this handler.
    if stepper.reporter.began is None or os.getpid() != pid:
        os._exit(tasks.STOPPED if os.getpid() == pid else 0)
    stepper.signalled_at = stepper.signalled_at or time.monotonic()


def _wind_down(stepper: Stepper, seconds: float) -> Json:
    if threading.current_thread() is not threading.main_thread():
        stepper.orphaned = True
    with stepper.watchdog.waiting():
        stepper.saver.written.wait(seconds)
        flushing = threading.Thread(target=stepper.reporter.flush, daemon=True)
        flushing.start()
        flushing.join(seconds)
    return {"progress": stepper.reporter.progress()}
