"""Scoring between two steps: rank 0 does the tries that the supervisor gives it, while the other ranks wait.

A try runs the code of a worker, on a model of its own that it loads from the committed checkpoint, and ends in the same
report. So the score is a worker's, training's weights are never touched, and a crash loses nothing but the try.
"""

import gc
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from outlast.checkpoint import rng_state
from outlast.context.stepper import Stepper
from outlast.devices.gpus import release_cached_gpu_memory, visible_gpu_count
from outlast.devices.hardware import CPU, USABLE_SHARE, available_memory, is_gpu
from outlast.devices.offload import offloaded, whole_storages
from outlast.runs import layout, turns
from outlast.runs.journal.entries import TryStarted
from outlast.runs.journal.messages import ExitReport
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.journal.state import RunState
from outlast.supervisor.policy import work_for_ranks
from outlast.system.secrets import masker
from outlast.text import size_text
from outlast.training.planning.memory import PROCESS_BYTES
from outlast.workers.assignment import Assignment
from outlast.workers.eval import run_eval
from outlast.workers.exit_reports import exit_report_for


class RankScorer:
    """One rank's part in scoring between steps. `threads` is how many a worker has when no rank is running."""

    def __init__(self, stepper: Stepper, threads: int) -> None:
        self._stepper = stepper
        self._threads = threads
        self._last_try = 0

    def score_what_is_due(self, resident: list[Tensor]) -> None:
        """Pause training until the evals that are left to the ranks have their results, if the run has such evals.

        Every rank calls this before its first step, and after each save but the last. `resident` are the tensors that
        training keeps on its device between steps.
        """
        stepper = self._stepper
        is_in_set_up = stepper.reporter.began is None
        eval_names = stepper.job.model_evals if is_in_set_up else stepper.last_evals_due
        if not any(turns.suits_ranks(stepper.job, name) for name in eval_names):
            return
        are_ranks_scoring = stepper.journal.query(self._are_ranks_scoring, refresh=False)
        if not stepper.agreement.broadcast(are_ranks_scoring, 0, stepper.watchdog.limit_seconds):
            return
        with stepper.paused_for_evals():
            while stepper.rank == 0 and (started := self._wait_for_try()):
                with stepper.watchdog.allowing(stepper.job.evals[started.work.name].timeout.amount):
                    report = self._run(started, resident)
                stepper.store.write_json(layout.exit_report(started.path, "eval"), report, durable=False)

    def _metadata(self, state: RunState) -> RunMetadata:
        """Return the run's facts, with those of this attempt that have yet to reach the journal."""
        return RunMetadata.load(state.facts_for_workers | self._stepper.reporter.facts)

    def _are_ranks_scoring(self, state: RunState) -> bool:
        return turns.ranks_score(self._metadata(state), self._stepper.job, self._stepper.task.has_spare_device)

    def _wait_for_try(self) -> TryStarted | None:
        """Return the next try that the supervisor starts on this rank, or None once there will be no more for now."""
        journal = self._stepper.journal
        journal.wait_until(lambda state: self._new_try(state) or self._is_all_scored(state))
        started = journal.query(self._new_try, refresh=False)
        if started:
            self._last_try = started.number
        return started

    def _new_try(self, state: RunState) -> TryStarted | None:
        own_tries = (started for started in state.running if started.attempt == self._stepper.task.attempt)
        return next((started for started in own_tries if started.number > self._last_try), None)

    def _is_all_scored(self, state: RunState) -> bool:
        if state.metadata != self._metadata(state):  # What is due follows from the facts.
            return False
        return not (self._are_ranks_scoring(state) and work_for_ranks(state, self._stepper.job))

    def _run(self, started: TryStarted, resident: list[Tensor]) -> ExitReport:
        """Do one try, and return its report, however it ended. Afterwards this process is as training left it."""
        stepper = self._stepper
        metadata = stepper.journal.query(self._metadata, refresh=False)
        task = replace(stepper.task, fallbacks=metadata.fallbacks_of(started.work.part))
        assignment = Assignment(stepper.store, started.path, task, stepper.device)
        with self._set_up_as_a_worker(), ExitStack() as room:
            try:
                room.enter_context(_room_for(metadata.scoring_memory - PROCESS_BYTES, stepper.device, resident))
                report = run_eval(assignment)
            except Exception as error:
                report = exit_report_for(error, stepper.store.url, masker(os.environ, stepper.job.secrets), quiet=False)
            # A model has cycles, and must be gone before training takes its memory back.
            gc.collect()
            release_cached_gpu_memory()
        return replace(report, time=time.time())

    @contextmanager
    def _set_up_as_a_worker(self) -> Iterator[None]:
        """Within the block, the process has a worker's threads and seed."""
        with ExitStack() as undoing:
            undoing.callback(torch.set_num_threads, torch.get_num_threads())
            undoing.callback(rng_state.restore, rng_state.capture(self._stepper.device))
            torch.set_num_threads(self._threads)
            rng_state.seed(self._stepper.job.seed)
            yield


def _room_for(needed_bytes: int, device: torch.device, resident: list[Tensor]) -> AbstractContextManager[None]:
    """Return a context in which an eval can place its model as a worker would, or raise MemoryError if there is none.

    If the eval does not fit beside training's `resident` tensors on a GPU, those wait in main memory.
    """
    free_bytes = available_memory(device)
    if needed_bytes <= free_bytes * USABLE_SHARE:
        return nullcontext()
    storages = whole_storages(tensor for tensor in resident if is_gpu(tensor.device))
    resident_bytes = sum(storage.nbytes for storage in storages)
    # What one GPU cannot hold, a worker spreads over all. With a single GPU it has no more room than this rank.
    has_room_of_a_worker = is_gpu(device) and visible_gpu_count() == 1
    is_enough = has_room_of_a_worker or needed_bytes <= (free_bytes + resident_bytes) * USABLE_SHARE
    if is_enough and resident_bytes <= available_memory(CPU) * USABLE_SHARE:
        return offloaded(storages)
    raise MemoryError(f"it needs {size_text(needed_bytes)}, and {size_text(free_bytes)} are free between steps")
