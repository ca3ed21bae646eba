"""One try of an eval."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from outlast.context import Checkpoint, generators
from outlast.context.reporter import as_numbers, held_metrics
from outlast.errors import OutlastError
from outlast.job.eval_settings import CommandEval
from outlast.runs import layout
from outlast.runs.entries import Json, Work
from outlast.runs.hashed_files import get_folder, put_bytes
from outlast.runs.journal import Journal
from outlast.runs.manifest import files_of
from outlast.runs.state import RunState
from outlast.runs.store import Store, to_json
from outlast.workers import machine
from outlast.workers.main import Assignment
from outlast.workers.user_code import enter_workdir, load_function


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

    def weights(self) -> Mapping[str, torch.Tensor] | None:
        """None is the starting model."""
        if self.work.step and not self.checkpoint:
            raise OutlastError(f"Checkpoint {self.work.step} is no longer kept.")
        return self.checkpoint._tensors("model") if self.checkpoint else None

    def store_score(self, name: str, scored: Any) -> Json:
        rows = "".join(f"{to_json(row)}\n" for row in scored.rows).encode()
        stored = put_bytes(self.store, layout.rows(self.path, name), rows)
        return {"metrics": scored.metrics, "spread": scored.spread, "notes": scored.notes, "rows": stored}


def run_eval(assignment: Assignment) -> Json:
    this = Try(assignment)
    name, job = this.work.name, this.job
    spec = job.evals[name]
    with ExitStack() as stack:
        if spec.type == "python":
            function = load_function(spec.function, f"evals.{name}.function")
            score = _own_score(name, function(this.checkpoint, job.params | spec.params | this.params))
        elif spec.type == "command":
            score = _own_score(name, _run_command(this, spec, stack))
        elif this.work.of_export:
            from outlast.exports.scoring import score_folder

            export = next(r for r in this.state.results.values() if r.number == this.work.of_export and r.files)
            folder = local_copy(this.store, layout.exported(export.path), export.files, stack)
            score = this.store_score(name, score_folder(job, name, folder, this.device))
        else:
            from outlast.evals.scoring import score_checkpoint

            score = this.store_score(name, score_checkpoint(job, name, this.weights(), this.device))
    return {"scores": {name: score}}


def local_copy(store: Store, path: str, files: Json, stack: ExitStack) -> Path:
    if store.is_local:
        return Path(store.location(path))
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="outlast-")))
    get_folder(store, path, files, folder)
    return folder


def _own_score(name: str, returned: Any) -> Json:
    if not isinstance(returned, Mapping):
        raise OutlastError(f"The eval {name} must give a dict of numbers, not {returned!r:.80}.")
    return {"metrics": as_numbers(held_metrics(returned))}


def _run_command(this: Try, spec: CommandEval, stack: ExitStack) -> Any:
    checkpoint = this.checkpoint
    if not checkpoint:
        place = str(this.job.model and this.job.model.pretrained)
    elif checkpoint._commit.location:
        place = checkpoint.path
    elif checkpoint._ranks[0]["tree"] is None:
        place = str(checkpoint.folder())
    else:
        place = str(local_copy(this.store, checkpoint._commit.path, files_of(checkpoint._ranks), stack))
    step = str(this.work.step)
    argv = [argument.replace("{step}", step).replace("{checkpoint}", place) for argument in spec.argv]
    given = {
        "OUTLAST_CHECKPOINT": place,
        "OUTLAST_STEP": step,
        "OUTLAST_PARAMS": to_json(this.job.params | this.params),
    }
    done = subprocess.run(argv, env=os.environ | given, stdout=subprocess.PIPE, text=True, errors="replace")
    sys.stdout.write(done.stdout)
    if done.returncode:
        raise RuntimeError(f"{spec.argv[0]} exited with status {done.returncode}")
    # The object may be spread over several lines, after any other output.
    try:
        return json.loads(done.stdout[done.stdout.rfind("\n{") + 1 :])
    except ValueError:
        raise OutlastError(f"The output of {spec.argv[0]} must end with a JSON object of numbers.") from None
