"""`outlast export`: any kept checkpoint, in any format, into a folder outside the run."""

import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from outlast.api.run_models import RunModel
from outlast.devices.hardware import default_device
from outlast.errors import OutlastError
from outlast.evals.evaluator import Evaluator, RowsChangedError
from outlast.exports.exporter import check_exports, write_export
from outlast.job.identity import is_scored_as_now
from outlast.job.settings.evals import Export
from outlast.launchers.process.spawner import Spawner
from outlast.runs import layout
from outlast.runs.journal.entries import Cause, Score
from outlast.runs.journal.messages import Scoring, Task
from outlast.supervisor import single_tasks
from outlast.system.scratch import folder_beside
from outlast.training.validation import evaluator_of
from outlast.workers.run_inputs import check_models, source_of

Scores = dict[str, Score]


def export_model(model: RunModel, export: Export, target: Path, known: Scores, score: bool) -> tuple[Scores, Scores]:
    """The export's scores and the checkpoint's. `known` holds those of the checkpoint's that the run has."""
    name, evaluator = export.format, evaluator_of(model.job, model.keys if model.facts.content else None)
    job = model.job.model_copy(update={"exports": {name: export}})
    source = source_of(job, evaluator.inputs.tokenizer, model.weights, model.facts)
    for warning in check_exports(source, job.exports):
        print(warning, file=sys.stderr)
    evals = list(evaluator.evals) if score else []
    keys = {f"eval/{each}": _key(evaluator, each) or model.keys[f"eval/{each}"] for each in evals}
    known = {it: known[it] for it in evals if it in known and keys[f"eval/{it}"] == model.keys[f"eval/{it}"]}
    known = {it: known[it] for it in known if is_scored_as_now(model.recorded, it, keys[f"eval/{it}"])}
    try:
        unknown = [each for each in evals if each not in known]
        found = replace(evaluator, keys=keys if evaluator.keys else None).score_weights(
            unknown, model.weights, default_device()
        )
        reference = known | {each: Score(metrics=it.metrics, spread=it.spread) for each, it in found.items()}
        scoring = Scoring(name, model.step, keys, reference)
        task = Task("export", job.model_dump(mode="json"), asdict(model.facts), scoring=scoring)
        with folder_beside(target) as scratch:
            folder = scratch / layout.exported(single_tasks.PATH)
            folder.mkdir(parents=True)
            write_export(source, export, name, folder, default_device())
            check_models(job, model.facts.content, evals)
            with closing(Spawner(job)) as spawner:
                ending = single_tasks.run_task(spawner, str(scratch), "score", task)
            # A rename fails rather than replace a folder that has gained files meanwhile.
            folder.rename(target)
    except OSError as error:
        raise OutlastError(f"{target} was not written: {error}. Check the folder and the free space.") from None
    if ending.cause is not Cause.COMPLETED:
        raise OutlastError(f"{target} was written whole and is kept, but it could not be scored, so it has no card.")
    return ending.scores, reference


def _key(evaluator: Evaluator, name: str) -> str | None:
    """None while the run's rows can be had, and else the key of those that the files hold now."""
    try:
        evaluator.prepare_as_keyed(name)
    except RowsChangedError:
        now = evaluator.prepare(name)
        changed = " or ".join(now.files)
        print(f"Eval {name}: {changed} has changed, so the checkpoint is scored again too.", file=sys.stderr)
        return evaluator.key_of(name, now)
    return None
