"""Writing a run's model into a folder outside the run, and scoring the written files in a new process."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from outlast.api.models.run_models import RunModel
from outlast.data.sampling.training_data import load_data
from outlast.devices.hardware import default_device
from outlast.errors import InputError, OutlastError
from outlast.evals.evaluator import Evaluator, RowsChangedError
from outlast.exports.exporter import check_exports, write_export
from outlast.job.identity import is_scored_as_now
from outlast.job.settings.evals import Export, HeldOutEval
from outlast.launchers.process.spawner import Spawner
from outlast.runs import layout
from outlast.runs.journal.entries import Cause, Score
from outlast.runs.journal.fallbacks import Fallback
from outlast.runs.journal.messages import Scoring, Task
from outlast.supervisor import single_tasks
from outlast.system.scratch import folder_beside
from outlast.training.validation import evaluator_of
from outlast.workers.run_inputs import export_source_of, require_unchanged_models

Results = dict[str, Score]
"""Each eval's result, by the eval's name."""
Note = Callable[[str], None]


def export_model(
    model: RunModel, run: str, export: Export, target: Path, stored: Results, score: bool, note: Note
) -> tuple[Results, Results]:
    """Write the model into the new folder `target`, and return the export's results and the checkpoint's.

    `stored` holds the results that the `run` already has for the checkpoint. The folder appears whole or not at all.
    Without `score`, the files are still loaded again, but no eval is run. Warnings are passed to `note`.
    """
    name = export.format
    evaluator = evaluator_of(model.job, model.work_keys if model.metadata.content else None)
    job = model.job.model_copy(update={"exports": {name: export}})
    source = export_source_of(job, evaluator.inputs.tokenizer, model.weights, model.metadata)
    for warning in check_exports(source, job.exports):
        note(warning)
    eval_names = list(evaluator.evals) if score else []
    keys = {f"eval/{eval_name}": _current_key(model, evaluator, eval_name, note) for eval_name in eval_names}
    try:
        reference = _checkpoint_results(model, evaluator, eval_names, keys, stored)
        scoring = Scoring(name, model.step, keys, reference)
        settings = job.model_dump(mode="json")
        # No supervisor would start the task again if torch refused one of its operations.
        task = Task(
            "export", settings, asdict(model.metadata), fallbacks=[Fallback.DETERMINISM], scoring=scoring, run=run
        )
        with folder_beside(target) as scratch:
            folder = scratch / layout.exported(single_tasks.TASK_FOLDER)
            folder.mkdir(parents=True)
            write_export(source, export, name, folder, default_device())
            require_unchanged_models(job, model.metadata.content, eval_names)
            with closing(Spawner(job)) as spawner:
                exit_report = single_tasks.run_task(spawner, str(scratch), "score", task)
            # A rename fails rather than replace a folder that has gained files meanwhile.
            folder.rename(target)
    except OSError as error:
        raise OutlastError(f"{target} was not written: {error}. Check the folder and the free space.") from None
    if exit_report.cause is not Cause.COMPLETED:
        raise OutlastError(f"{target} was written whole and is kept, but it could not be scored, so it has no card.")
    return exit_report.scores, reference


def _current_key(model: RunModel, evaluator: Evaluator, eval_name: str, note: Note) -> str:
    """Return the eval's work key: the run's if its rows can still be had, or else that of the files as they are now."""
    try:
        evaluator.prepare_on_run_rows(eval_name)
    except RowsChangedError:
        spec = evaluator.evals[eval_name]
        takes_share = isinstance(spec, HeldOutEval) and not (spec.has_own_rows or model.job.data.files_of(spec.split))
        if takes_share and not _has_runs_split(evaluator):
            # A share of the files as they are now would have rows that the model was trained on.
            raise InputError(
                f"Eval {eval_name} scores rows that the run held out of its training files, which have changed since. "
                "Put the files back, or export with --no-score."
            ) from None
        prepared = evaluator.prepare(eval_name)
        note(f"Eval {eval_name}: {' or '.join(prepared.files)} has changed, so the checkpoint is scored again too.")
        return evaluator.key_of(eval_name, prepared)
    return model.work_keys[f"eval/{eval_name}"]


def _has_runs_split(evaluator: Evaluator) -> bool:
    """Return whether the training files still hold out the run's own rows. An eval's key can change without them."""
    data = evaluator.inputs.data
    return load_data(data, evaluator.inputs.tokenizer).splits == data.split


def _checkpoint_results(
    model: RunModel, evaluator: Evaluator, eval_names: list[str], keys: dict[str, str], stored: Results
) -> Results:
    """Return the checkpoint's result of each eval, for the export's to be compared with.

    A stored result is used only if it is of the same rows, and was scored by today's rules. The others are made now.
    """
    results = {}
    for name in eval_names:
        key = keys[f"eval/{name}"]
        if (
            name in stored
            and key == model.work_keys[f"eval/{name}"]
            and is_scored_as_now(model.recorded_job, name, key)
        ):
            results[name] = stored[name]
    missing = [name for name in eval_names if name not in results]
    evaluator = replace(evaluator, keys=keys if evaluator.keys else None)
    for name, scored in evaluator.score_weights(missing, model.weights, default_device()).items():
        results[name] = Score(metrics=scored.metrics, spread=scored.spread)
    return results
