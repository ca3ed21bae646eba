"""What the workers of evals and exports share."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch

from outlast.checkpoint import rng_state
from outlast.context import Checkpoint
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
from outlast.workers.main import Assignment


def take_machine(assignment: Assignment, own: EvalCompute | None = None) -> torch.device:
    device = machine.take_device(-1)  # Ranks take GPUs from the first.
    if warning := machine.check_gpu(device, assignment.job.compute, is_asked_for=False):
        print(warning, file=sys.stderr)
    if device.type == "cuda":
        device = machine.share_gpu(device, assignment.task.ranks_memory)
    torch.set_num_threads(own.cpus if own else 1 if assignment.task.beside_ranks else machine.default_threads(1))
    rng_state.seed(assignment.job.seed)
    enter_workdir(assignment.job)
    return device


class Try:
    """What an eval or export works on."""

    def __init__(self, assignment: Assignment) -> None:
        self.store, self.job = assignment.store, assignment.job
        self.state: RunState = Journal.open(self.store).state
        self.work: Work = next(started.work for started in self.state.running if started.path == assignment.path)
        self.commit = self.state.checkpoint(self.work.step)
        self.checkpoint = Checkpoint(self.store, self.commit, self.state) if self.commit else None
        self.params: Json = self.commit.due.get(self.work.name, {}) if self.commit else {}
        own = self.job.eval_compute.get(self.work.name) if self.work.kind == "eval" else None
        self.device = take_machine(assignment, own)

    def model(self, evals: Iterable[str] = ()) -> AbstractContextManager[tuple[ModelJob, Mapping[str, Any] | None]]:
        """The job and the step's weights; None is the job's own model."""
        from outlast.workers.run_inputs import model_of

        if self.work.step and not self.checkpoint:
            raise OutlastError(f"Checkpoint {self.work.step} is no longer kept.")
        last = Checkpoint(self.store, self.state.checkpoints[-1], self.state) if self.state.checkpoints else None
        return model_of(self.job, self.state.content, self.checkpoint, last, evals)


def store_score(assignment: Assignment, name: str, scored: Any) -> Score:
    rows = "".join(f"{to_json(row)}\n" for row in scored.rows).encode()
    stored = put_bytes(assignment.store, layout.rows(assignment.path, name), rows)
    return Score(metrics=scored.metrics, spread=scored.spread, notes=scored.notes, rows=stored)


def local_copy(store: Store, path: str, files: Files, stack: ExitStack) -> Path:
    if store.is_local:
        return Path(store.location(path))
    folder = stack.enter_context(temporary_folder())
    get_folder(store, path, files, folder)
    return folder
