"""Set-up for a job that has a model: its plan, its evals and exports, and what it takes from an earlier run."""

from base64 import b64encode
from contextlib import suppress
from dataclasses import asdict

from outlast.context import Checkpoint
from outlast.data.sampling.overlap import overlap_warnings, shared_rows
from outlast.data.sampling.split_files import require_no_held_out_split
from outlast.errors import DamagedError
from outlast.exports.decoding import decoding_of
from outlast.exports.exporter import check_exports
from outlast.exports.quantize.calibration import content_of
from outlast.job.directions import with_direction
from outlast.job.identity import work_keys
from outlast.job.resolved import TrainingJob
from outlast.job.settings.job import Job
from outlast.migration.models import with_recorded_model
from outlast.migration.set_up import migrated, parent_order, with_recorded_values
from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.messages import Resolved
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.views.reader import Run, journal_of, open_run
from outlast.storage import cache
from outlast.storage.hashed_files import digest, read_checked
from outlast.storage.records import Json
from outlast.training.data_position import branched
from outlast.training.objectives import data_spec
from outlast.training.optim.schedule import is_timed
from outlast.training.planning.ancestry import Ancestors, origin_of_run, run_holding, trained_prompts
from outlast.training.planning.plan import Plan, plan_training
from outlast.training.stages import chart
from outlast.training.validation import evaluator_of
from outlast.workers.run_inputs import keep_template, source_of


def prepare_model(job: Job, run: str | None, parent: str | None) -> tuple[Resolved, Plan]:
    """For a job that continues `run`, or branches from `parent`."""
    own = journal_of(open_run(run)) if run else None
    origin: Run | None
    examples = None
    if own:
        origin = origin_of_run(own.state)
        job = with_recorded_values(job, own.state)
        examples = own.state.known.first_examples or own.state.facts.get("examples")
    else:
        origin = open_run(parent) if parent else run_holding(job.model.pretrained if job.model else None)
        job = with_recorded_model(job, journal_of(origin).state) if origin and parent else job
        job = job.changed(data={"split": None}) if origin else job
    ancestors = Ancestors(origin)
    plan = plan_training(job, ancestors, examples)
    if not own:  # A run that has begun can no longer change its data.
        _require_unseen_rows(plan, ancestors)

    content, modes, eval_warnings = evaluator_of(plan.job, tokenizer=plan.tokenizer).check(job.best, job.exports)
    job, warnings = with_direction(plan.job, modes)
    keep_template(job.data.chat_template, plan.tokenizer.chat_template)
    source = source_of(plan.job, plan.tokenizer, facts=RunMetadata.load(plan.facts))
    warnings += check_exports(source, job.exports)
    decoding = asdict(decoding_of(plan.job))
    for name, export in job.exports.items():
        content[f"export/{name}"] = cache.digest(content_of(source, export, name), decoding)

    if plan.data and any(getattr(spec, "data", None) for spec in job.model_evals.values()):
        warnings += overlap_warnings(shared_rows(data_spec(plan.job), plan.data, job.evals, {}))

    starts_a_branch = own.state.parent and not any(each.attempt for each in own.state.stored) if own else parent
    facts, branch_warnings = parent_order(origin if starts_a_branch else None, plan)
    prompts = b""
    if plan.data and not _has_its_prompts(own):
        prompts = trained_prompts(plan.data, ancestors)
        facts["trained_prompts"] = digest(prompts)
    resolved = Resolved(
        job.model_dump(mode="json"),
        plan.content,
        work_keys(job, content),
        plan.facts | facts,
        plan.warnings + branch_warnings + eval_warnings + warnings,
        b64encode(prompts).decode(),
        migrated(own.state, plan) if own else None,
    )
    return resolved, plan


def plan_job(job: Job) -> Plan:
    """Plan a job outside any run. Its held-out rows avoid those that the run of `model.pretrained` trained on."""
    return plan_training(job)


def plan_branch(plan: Plan, parent: Checkpoint, facts: Json) -> tuple[int | None, list[str]]:
    """Return the last step of a branch from the checkpoint `parent`, and warnings about the branch.

    `facts` are those that `prepare_model` found. The step is None if it depends on the measured time of a step.
    """
    assert plan.data
    job = TrainingJob.of(plan.job)
    progress, course, warnings = branched(parent, job, plan.data, facts)
    if is_timed(job.train):
        return None, warnings
    _, schedule, more = chart(job, plan.data, progress, course, None, parent.metrics.get("lr"))
    return schedule.steps, warnings + more


def _require_unseen_rows(plan: Plan, ancestors: Ancestors) -> None:
    if not plan.data:
        return
    for source in plan.data.sources:
        require_no_held_out_split(source.prepared.source)
    if plan.data.validation and not isinstance(plan.job.data.validation, list):
        ancestors.require_known()


def _has_its_prompts(journal: Journal | None) -> bool:
    name = journal and journal.state.known.trained_prompts
    with suppress(DamagedError):
        return bool(journal and name and read_checked(journal.store, layout.trained_prompts(name), name))
    return False
