"""One try of an eval."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from outlast.context.reporter import as_numbers, held_metrics
from outlast.errors import OutlastError
from outlast.job.eval_settings import CommandEval
from outlast.runs import layout
from outlast.runs.entries import Json
from outlast.runs.manifest import files_of
from outlast.runs.store import to_json
from outlast.workers.main import Assignment
from outlast.workers.tries import Try, local_copy
from outlast.workers.user_code import load_function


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
            job = stack.enter_context(this.unchanged_inputs(name))
            score = this.store_score(name, score_folder(job, name, folder, this.device, this.state.keys))
        else:
            from outlast.evals.scoring import score_checkpoint

            job = stack.enter_context(this.unchanged_inputs(name))
            score = this.store_score(name, score_checkpoint(job, name, this.weights(), this.device, this.state.keys))
    return {"scores": {name: score}}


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
