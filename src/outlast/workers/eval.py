"""One try of an eval."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from outlast.context.checkpoint import rank_parts
from outlast.context.reporter import as_numbers, held_metrics
from outlast.errors import OutlastError
from outlast.job.settings.evals import CommandEval
from outlast.job.user_code import load_function
from outlast.runs import layout
from outlast.runs.journal.entries import Cause, Score
from outlast.runs.journal.messages import ExitReport
from outlast.storage.store import to_json
from outlast.workers.main import Assignment
from outlast.workers.tries import Try, local_copy, store_score


def run_eval(assignment: Assignment) -> ExitReport:
    this = Try(assignment)
    name, job = this.work.name, this.job
    spec = job.evals[name]
    with ExitStack() as stack:
        if spec.type == "python":
            function = load_function(spec.function, f"evals.{name}.function")
            score = _own_score(name, function(this.checkpoint, job.params | spec.params | this.params))
        elif spec.type == "command":
            score = _own_score(name, _run_command(this, spec, stack))
        else:
            score = store_score(assignment, name, _score_model(this, name, stack))
    return ExitReport(Cause.COMPLETED, scores={name: score})


def _score_model(this: Try, name: str, stack: ExitStack) -> Any:
    from outlast.exports.exporter import score_export
    from outlast.training.validation import evaluator_of

    job, weights = stack.enter_context(this.model([name]))
    # Set-up could not read the rows of a Trainer's evals, having no tokenizer.
    evaluator = evaluator_of(job, this.state.keys if this.job.model else None)
    if not this.work.of_export:
        return evaluator.score_weights([name], weights, this.device)[name]
    export = next(r for r in this.state.results.values() if r.number == this.work.of_export and r.files)
    folder = local_copy(this.store, layout.exported(export.path), export.files, stack)
    return score_export(evaluator, [name], job.exports[export.work.name], export.work.name, folder, this.device)[name]


def _own_score(name: str, returned: Any) -> Score:
    if not isinstance(returned, Mapping):
        raise OutlastError(f"The eval {name} must give a dict of numbers, not {returned!r:.80}.")
    return {"metrics": as_numbers(held_metrics(returned))}


def _run_command(this: Try, spec: CommandEval, stack: ExitStack) -> Any:
    checkpoint, commit = this.checkpoint, this.commit
    if not (checkpoint and commit):
        place = str(this.job.model and this.job.model.pretrained)
    elif commit.location:
        place = checkpoint.path
    elif rank_parts(checkpoint)[0]["tree"] is None:
        place = str(checkpoint.folder())
    else:
        place = str(local_copy(this.store, commit.path, rank_parts(checkpoint).files, stack))
    step = str(this.work.step)
    argv = [argument.replace("{step}", step).replace("{checkpoint}", place) for argument in spec.argv]
    params = to_json(this.job.params | this.params)
    given = {"OUTLAST_CHECKPOINT": place, "OUTLAST_STEP": step, "OUTLAST_PARAMS": params}
    done = subprocess.run(argv, env=os.environ | given, stdout=subprocess.PIPE, text=True, errors="replace")
    sys.stdout.write(done.stdout)
    if done.returncode:
        raise RuntimeError(f"{spec.argv[0]} exited with status {done.returncode}")
    # The object may be spread over several lines, after any other output.
    try:
        return json.loads(done.stdout[done.stdout.rfind("\n{") + 1 :])
    except ValueError:
        raise OutlastError(f"The output of {spec.argv[0]} must end with a JSON object of numbers.") from None
