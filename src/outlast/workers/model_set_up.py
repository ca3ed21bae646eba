"""Set-up for a job that has a model: its plan, its evals and exports, and what it takes from an earlier run."""

import json
from base64 import b64encode
from dataclasses import asdict, replace

from outlast.context import Checkpoint
from outlast.data.inspect.overlap import evals_with_overlap, find_overlap, overlap_warnings
from outlast.data.sampling.ancestry import Ancestors, origin_of_run, run_holding, scores_trained_rows, trained_prompts
from outlast.data.sampling.held_out_files import require_no_held_out_split
from outlast.errors import DamagedError
from outlast.exports.decoding import decoding_of
from outlast.exports.exporter import check_exports
from outlast.exports.quantize.calibration import calibration_file_digest
from outlast.job.directions import with_direction
from outlast.job.identity import work_keys
from outlast.job.resolved import TrainingJob
from outlast.job.settings.evals import DriftEval
from outlast.job.settings.job import Job
from outlast.migration.checkpoints import upgrade_progress
from outlast.migration.models import with_recorded_model
from outlast.migration.recorded_values import ancestors_from, migrated, parent_order, with_recorded_values
from outlast.models.hub.files import require_access
from outlast.runs import layout
from outlast.runs.journal.messages import Resolved
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.views.reader import RunReader, open_reader
from outlast.storage import cache
from outlast.storage.hashed_files import digest, read_checked
from outlast.storage.records import Json
from outlast.training.data_position import branched_start
from outlast.training.objectives import data_spec
from outlast.training.optim.schedule import is_timed
from outlast.training.planning.plan import Plan, plan_training
from outlast.training.stages import build_schedule
from outlast.training.validation import evaluator_of
from outlast.workers.run_inputs import export_source_of, keep_template


def prepare_model(job: Job, run: str | None, parent: str | None) -> tuple[Resolved, Plan]:
    """Resolve and check a job that has a model. It is new, continues the run `run`, or branches from `parent`."""
    _require_access_for_containers(job)
    if run:
        return _prepare_continued_run(job, open_reader(run))
    return _prepare_new_run(job, open_reader(parent) if parent else None)


def plan_job(job: Job, scored_model: str | None = None) -> Plan:
    """Plan a job outside any run, which holds out no row that the run of `model.pretrained` trained on.

    If another model is to be scored, and that `scored_model` belongs to a run, that run's rows are avoided instead.
    """
    return plan_training(job, ancestors_from(run_holding(scored_model) or _run_of_pretrained_model(job)))


def plan_branch(plan: Plan, parent: Checkpoint, facts: Json) -> tuple[int | None, list[str]]:
    """Return the last step of a branch from the checkpoint `parent`, and warnings about the branch.

    `facts` are those that `prepare_model` found. The step is None if it depends on the measured time of a step.
    """
    assert plan.data
    job = TrainingJob.of(plan.job)
    start = branched_start(parent, job, plan.data, facts, upgrade_progress)
    if is_timed(job.train):
        return None, start.warnings
    scheduled = build_schedule(job, plan.data, start.progress, start.position, parent_lr=parent.metrics.get("lr"))
    return scheduled.schedule.steps, start.warnings + scheduled.warnings


def _require_access_for_containers(job: Job) -> None:
    """Refuse a gated or private model that only this machine's cache has, before a container is rented for it."""
    has_own_cache = job.compute.env.keys() & {"HF_HOME", "HF_HUB_CACHE"}
    if job.compute.launcher not in ("kubernetes", "modal") or has_own_cache:
        return
    if job.model and job.model.pretrained:
        require_access(job.model.pretrained, job.model.revision, "model.pretrained")
    if job.train.teacher:
        require_access(job.train.teacher, None, "train.teacher")


def _prepare_new_run(job: Job, parent: RunReader | None) -> tuple[Resolved, Plan]:
    """Resolve the job of a run that has not begun, which is a branch if it has a `parent`."""
    job = _with_default_drift_eval(job)
    if parent:
        job = with_recorded_model(job, parent.read_state())
        job = _with_parents_lr(job, parent)
    origin = parent or _run_of_pretrained_model(job)
    ancestors = ancestors_from(origin)
    plan = plan_training(job, ancestors)
    if origin and job.data.split and plan.data and scores_trained_rows(plan.data, ancestors):
        plan = plan_training(job.changed(data={"split": None}), ancestors)
    _require_unseen_validation_rows(plan, ancestors)
    return _resolve(plan, parent, ancestors), plan


def _prepare_continued_run(job: Job, run: RunReader) -> tuple[Resolved, Plan]:
    """Resolve the job of a run that has begun, and that therefore keeps its split and its defaults."""
    state = run.read_state()
    origin = origin_of_run(state)
    job = with_recorded_values(job, state)
    if "drift" in state.job["evals"]:
        job = _with_default_drift_eval(job)
    ancestors = ancestors_from(origin)
    plan = plan_training(job, ancestors, state.metadata.first_examples or state.facts.get("examples"))
    is_still_at_branch = bool(state.parent) and not any(checkpoint.attempt for checkpoint in state.stored)
    resolved = _resolve(plan, origin if is_still_at_branch else None, None if _has_trained_prompts(run) else ancestors)
    return replace(resolved, migrated=migrated(state, plan)), plan


def _resolve(plan: Plan, parent: RunReader | None, ancestors: Ancestors | None) -> Resolved:
    """Check the plan's evals and exports, and return all that the run records about the job.

    `parent` is the run from whose checkpoint the next attempt starts, if that is another run. `ancestors` are given
    if the run has yet to store which prompts it and they train on.
    """
    content, modes, eval_warnings = evaluator_of(plan.job, tokenizer=plan.tokenizer).check(
        plan.job.best, plan.job.exports
    )
    job, warnings = with_direction(plan.job, modes)
    keep_template(job.data.chat_template, plan.tokenizer.chat_template)

    source = export_source_of(plan.job, plan.tokenizer, facts=RunMetadata.load(plan.facts))
    warnings += check_exports(source, job.exports)
    decoding = asdict(decoding_of(plan.job))
    # An export's card shows the evals' schemas. A job that has none keeps the keys that it had without them.
    schemas = [json.dumps(spec.schema) for spec in job.evals.values() if spec.type == "generate" and spec.schema]
    for name, export in job.exports.items():
        content[f"export/{name}"] = cache.hash_values(calibration_file_digest(source, export, name), decoding, *schemas)

    facts, branch_warnings = parent_order(parent, plan) if parent else ({}, [])
    if plan.data:
        has_own_rows = any(getattr(spec, "data", None) for spec in job.model_evals.values())
        overlap = find_overlap(data_spec(plan.job), plan.data, job.evals, {}) if has_own_rows else []
        warnings += overlap_warnings(overlap)
        facts["evals_of_trained_rows"] = evals_with_overlap(overlap, job.evals)

    prompts_file = b""
    if plan.data and ancestors:
        prompts_file = trained_prompts(plan.data, ancestors)
        facts["trained_prompts"] = digest(prompts_file)
    return Resolved(
        job.model_dump(mode="json"),
        plan.content,
        work_keys(job, content),
        plan.facts | facts,
        plan.warnings + branch_warnings + eval_warnings + warnings,
        b64encode(prompts_file).decode(),
    )


def _with_default_drift_eval(job: Job) -> Job:
    """Return the job with a `drift` eval, if it trains a pretrained model and has not said otherwise."""
    trains_pretrained_model = job.trains and job.model and job.model.pretrained
    has_one = "drift" in job.evals or any(spec.type == "drift" for spec in job.evals.values())
    if has_one or not (job.drift and trains_pretrained_model):
        return job
    return job.model_copy(update={"evals": job.evals | {"drift": DriftEval(type="drift")}})


def _with_parents_lr(job: Job, parent: RunReader) -> Job:
    """Return a branch's job with its parent's rate for `auto`, since trials begin at the starting weights."""
    if job.train.lr != "auto":
        return job
    search = parent.read_state().metadata.lr_search
    return job.changed(train={"lr": search["lr"] if search else parent.settings["train"]["lr"]})


def _run_of_pretrained_model(job: Job) -> RunReader | None:
    return run_holding(job.model.pretrained if job.model else None)


def _require_unseen_validation_rows(plan: Plan, ancestors: Ancestors) -> None:
    """Raise InputError if the job would train on a dataset's held-out split, or might score trained rows."""
    if not plan.data:
        return
    for source in plan.data.sources:
        require_no_held_out_split(source.prepared.source)
    has_validation_share = plan.data.validation and not plan.job.data.files_of("validation")
    if has_validation_share or plan.job.data.share_of("test"):
        ancestors.require_known()


def _has_trained_prompts(run: RunReader) -> bool:
    """Return whether the run has an intact file of the prompts that it trains on."""
    file_hash = run.read_state().metadata.trained_prompts
    if not file_hash:
        return False
    try:
        return bool(read_checked(run.store, layout.trained_prompts(file_hash), file_hash))
    except DamagedError:
        return False
