"""What the workers of evals and exports share."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from outlast.context import Checkpoint, generators
from outlast.errors import OutlastError
from outlast.job.settings import Job
from outlast.runs import layout
from outlast.runs.entries import Json, Work
from outlast.runs.hashed_files import get_folder, put_bytes
from outlast.runs.journal import Journal
from outlast.runs.scratch import temporary_folder
from outlast.runs.state import RunState
from outlast.runs.store import Store, to_json
from outlast.workers import machine
from outlast.workers.main import Assignment
from outlast.workers.user_code import enter_workdir


class Try:
    """What an eval or export works on."""

    def __init__(self, assignment: Assignment) -> None:
        self.store, self.path, self.job = assignment.store, assignment.path, assignment.job
        self.state: RunState = Journal.open(self.store).state
        self.work: Work = next(started.work for started in self.state.running if started.path == self.path)
        commit = self.state.checkpoint(self.work.step)
        self.checkpoint = Checkpoint(self.store, commit, self.state) if commit else None
        self.params: Json = commit.due.get(self.work.name, {}) if commit else {}
        # Ranks take GPUs from the first.
        self.device = machine.take_device(-1)
        own = self.job.evals[self.work.name].compute if self.work.kind == "eval" else None
        torch.set_num_threads(own.cpus if own else 1 if assignment.task.beside_ranks else machine.default_threads(1))
        generators.seed(self.job.seed)
        enter_workdir(self.job)

    @contextmanager
    def unchanged_inputs(self, *evals: str) -> Iterator[Job]:
        """The job, for work that reads the starting model, the tokenizer and the chat template again."""
        from outlast.evals.kept_inputs import as_it_began, check_models

        yield as_it_began(self.job, self.state.content)
        check_models(self.job, self.state.content, evals)  # Their files were being read all the while.

    def weights(self) -> Mapping[str, torch.Tensor] | None:
        """None is the starting model."""
        if self.work.step and not self.checkpoint:
            raise OutlastError(f"Checkpoint {self.work.step} is no longer kept.")
        return self.checkpoint._tensors("model") if self.checkpoint else None

    def store_score(self, name: str, scored: Any) -> Json:
        rows = "".join(f"{to_json(row)}\n" for row in scored.rows).encode()
        stored = put_bytes(self.store, layout.rows(self.path, name), rows)
        return {"metrics": scored.metrics, "spread": scored.spread, "notes": scored.notes, "rows": stored}


def local_copy(store: Store, path: str, files: Json, stack: ExitStack) -> Path:
    if store.is_local:
        return Path(store.location(path))
    folder = stack.enter_context(temporary_folder())
    get_folder(store, path, files, folder)
    return folder
