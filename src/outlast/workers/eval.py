"""One try of an eval: the user's function, the user's command, or a built-in eval of the model."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from outlast.context.checkpoint import rank_parts
from outlast.context.reporter import as_numbers, snapshot_metrics
from outlast.errors import OutlastError
from outlast.job.settings.evals import CommandEval
from outlast.job.user_code import load_function
from outlast.runs import layout
from outlast.runs.journal.entries import Cause, Score
from outlast.runs.journal.messages import ExitReport
from outlast.storage.store import to_json
from outlast.workers.assignment import Assignment
from outlast.workers.tries import Try, kernels_for, local_copy, store_score

# What works on a model is imported only where it is needed: the user's own evals need not load transformers.
if TYPE_CHECKING:
    from outlast.grading.results import EvalResult


def run_eval(assignment: Assignment) -> ExitReport:
    """Run the eval that the journal gives this process, and return its score in the report."""
    this_try = Try(assignment)
    job = assignment.job
    name = this_try.work.name
    spec = job.evals[name]
    with ExitStack() as stack:
        if spec.type == "python":
            function = load_function(spec.function, f"evals.{name}.function")
            score = _as_score(name, function(this_try.checkpoint, job.params | spec.params | this_try.params))
        elif spec.type == "command":
            score = _as_score(name, _run_command(this_try, spec, stack))
        else:
            stack.enter_context(kernels_for(assignment, this_try.device))
            score = store_score(assignment, name, _score_model(this_try, name, stack))
    return ExitReport(Cause.COMPLETED, scores={name: score})


def _score_model(this_try: Try, name: str, stack: ExitStack) -> "EvalResult":
    """Run the built-in eval `name` on the try's checkpoint, or on the export that the work names."""
    from outlast.exports.exporter import score_export
    from outlast.training.validation import evaluator_of

    job, weights = stack.enter_context(this_try.model([name]))
    # For a Trainer, set-up had no tokenizer and could not read the evals' rows, so its keys say nothing of them.
    evaluator = evaluator_of(job, this_try.state.keys if this_try.job.model else None)
    export_number = this_try.work.of_export
    if not export_number:
        return evaluator.score_weights([name], weights, this_try.device)[name]
    results = this_try.state.results.values()
    export = next(result for result in results if result.number == export_number and result.files)
    folder = local_copy(this_try.store, layout.exported(export.path), export.files, stack)
    export_name = export.work.name
    return score_export(evaluator, [name], job.exports[export_name], export_name, folder, this_try.device)[name]


def _as_score(eval_name: str, returned: object) -> Score:
    """Return the score for what the user's function or command gave, which must be a dict of numbers."""
    if not isinstance(returned, Mapping):
        raise OutlastError(f"The eval {eval_name} must give a dict of numbers, not {returned!r:.80}.")
    return {"metrics": as_numbers(snapshot_metrics(returned))}


def _run_command(this_try: Try, spec: CommandEval, stack: ExitStack) -> object:
    """Run the user's command on the try's checkpoint, and return the JSON value that its output ends with."""
    location = _checkpoint_location(this_try, stack)
    step = str(this_try.work.step)
    argv = [argument.replace("{step}", step).replace("{checkpoint}", location) for argument in spec.argv]
    params = to_json(this_try.job.params | this_try.params)
    environment = os.environ | {"OUTLAST_CHECKPOINT": location, "OUTLAST_STEP": step, "OUTLAST_PARAMS": params}
    finished = subprocess.run(argv, env=environment, stdout=subprocess.PIPE, text=True, errors="replace")
    sys.stdout.write(finished.stdout)
    if finished.returncode:
        raise RuntimeError(f"{spec.argv[0]} exited with status {finished.returncode}")
    # The object may take several lines, after any other output. It begins with the last line that starts with a brace.
    try:
        return json.loads(finished.stdout[finished.stdout.rfind("\n{") + 1 :])
    except ValueError:
        raise OutlastError(f"The output of {spec.argv[0]} must end with a JSON object of numbers.") from None


def _checkpoint_location(this_try: Try, stack: ExitStack) -> str:
    """Return what a command gets as `{checkpoint}`: mostly a local folder, and at step 0 the starting model's name."""
    checkpoint = this_try.checkpoint
    commit = this_try.commit
    if not (checkpoint and commit):
        return str(this_try.job.model.pretrained if this_try.job.model else None)
    if commit.location:  # The loop stored the checkpoint itself, and only reported where.
        return checkpoint.path
    parts = rank_parts(checkpoint)
    if parts[0]["tree"] is None:  # The loop reported a folder, and no tree of state.
        return str(checkpoint.folder())
    return str(local_copy(this_try.store, commit.path, parts.files, stack))
