"""What the workers of evals and exports share. A try is one such process's go at one eval or export."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from outlast.checkpoint import rng_state
from outlast.context import Checkpoint
from outlast.devices.hardware import is_gpu
from outlast.devices.reproducibility import dependable_kernels
from outlast.errors import OutlastError
from outlast.job.resolved import ModelJob
from outlast.job.settings.evals import EvalCompute
from outlast.job.user_code import enter_workdir
from outlast.runs import layout
from outlast.runs.journal.entries import Files, Score, Work
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.storage.hashed_files import get_folder, put_bytes
from outlast.storage.records import Json
from outlast.storage.store import Store, to_json
from outlast.system.scratch import temporary_folder
from outlast.workers import machine
from outlast.workers.assignment import Assignment

# What works on a model is imported only where it is needed: the user's own evals need not load transformers.
if TYPE_CHECKING:
    from outlast.grading.results import EvalResult
    from outlast.models.loading.loader import Weights


def set_up_process(assignment: Assignment, eval_compute: EvalCompute | None = None) -> torch.device:
    """Give this worker its device, threads, seed and working directory, and return the device.

    `eval_compute` is what an eval has asked for itself, if anything. A rank has set itself up already.
    """
    if assignment.rank_device:
        return assignment.rank_device
    device = machine.take_device(-1)  # Ranks take GPUs from the first, so the last is the likeliest to be free.
    if warning := machine.check_gpu(device, assignment.job.compute, is_asked_for=False):
        print(warning, file=sys.stderr)
    if is_gpu(device):
        device = machine.share_gpu(device, assignment.task.ranks_memory)
    if eval_compute:
        torch.set_num_threads(eval_compute.cpus)
    elif assignment.task.beside_ranks:
        torch.set_num_threads(1)
    else:
        torch.set_num_threads(machine.default_threads(1))
    rng_state.seed(assignment.job.seed)
    enter_workdir(assignment.job)
    return device


def kernels_for(assignment: Assignment, device: torch.device) -> AbstractContextManager[None]:
    """Return the context in which a try runs its model. The user's own evals run outside it."""
    return dependable_kernels(device, assignment.job.train.deterministic, assignment.task.fallbacks)


class Try:
    """The eval or export that the journal gives this process, with its checkpoint. Making one sets the process up."""

    def __init__(self, assignment: Assignment) -> None:
        self.store = assignment.store
        self.job = assignment.job
        self.state: RunState = Journal.open(self.store).state
        self.work: Work = next(started.work for started in self.state.running if started.path == assignment.path)
        self.commit = self.state.checkpoint(self.work.step)
        self.checkpoint = Checkpoint(self.store, self.commit, self.state) if self.commit else None
        """None for work on the starting model."""
        self.params: Json = self.commit.due.get(self.work.name, {}) if self.commit else {}
        """The parameters that the training loop gave this eval when it reported the checkpoint."""
        eval_compute = self.job.eval_compute.get(self.work.name) if self.work.kind == "eval" else None
        self.device = set_up_process(assignment, eval_compute)

    def model(self, evals: Iterable[str] = ()) -> AbstractContextManager[tuple[ModelJob, "Weights"]]:
        """Return a context that yields the job and the trained weights of the work's step. See `model_of`."""
        from outlast.workers.run_inputs import model_of

        if self.work.step and not self.checkpoint:
            raise OutlastError(f"Checkpoint {self.work.step} is no longer kept.")
        last = Checkpoint(self.store, self.state.checkpoints[-1], self.state) if self.state.checkpoints else None
        return model_of(self.job, self.state.content, self.checkpoint, last, evals)


def store_score(assignment: Assignment, eval_name: str, scored: "EvalResult") -> Score:
    """Write an eval's rows and details into the run folder, and return its score as the journal stores it."""
    lines = "".join(f"{to_json(row)}\n" for row in scored.rows)
    rows_file = put_bytes(assignment.store, layout.rows(assignment.path, eval_name), lines.encode())
    score = Score(metrics=scored.metrics, spread=scored.spread, notes=scored.notes, rows=rows_file)
    if scored.details:
        details = to_json(scored.details).encode()
        score["details"] = put_bytes(assignment.store, layout.details(assignment.path, eval_name), details)
    return score


def local_copy(store: Store, path: str, files: Files, stack: ExitStack) -> Path:
    """Return a local folder with the `files` under `path`: that folder, or a download that `stack` cleans up."""
    if store.is_local:
        return Path(store.location(path))
    folder = stack.enter_context(temporary_folder())
    get_folder(store, path, files, folder)
    return folder
