"""Set-up: everything that can be checked or resolved before a run is claimed."""

import shutil

from outlast.errors import InputError
from outlast.job.directions import with_direction
from outlast.job.identity import work_keys
from outlast.job.settings import Job
from outlast.runs.entries import Json
from outlast.workers.main import Assignment
from outlast.workers.user_code import enter_workdir, load_function


def run_prepare(assignment: Assignment) -> Json:
    return prepare(assignment.job)


def prepare(job: Job) -> Json:
    """The resolved job, the hashes that identify it and its work, facts about it, and warnings."""
    enter_workdir(job)
    for name, spec in job.evals.items():
        if spec.type == "python":
            load_function(spec.function, f"evals.{name}.function")
        if spec.type == "command" and not shutil.which(spec.argv[0]):
            raise InputError(f"evals.{name}.argv: no program {spec.argv[0]} can be run here.", f"evals.{name}.argv")
    if job.entrypoint:
        load_function(job.entrypoint, "entrypoint")
        job, warnings = with_direction(job, {})
        return {
            "job": job.model_dump(mode="json"),
            "content": {},
            "keys": work_keys(job, {}),
            "facts": {},
            "warnings": warnings,
        }

    from outlast.evals.checking import check_evals
    from outlast.evals.kept_inputs import keep_template
    from outlast.exports.checking import check_exports
    from outlast.training.planning import plan_training

    plan = plan_training(job)
    eval_content, modes, eval_warnings = check_evals(plan)
    job, warnings = with_direction(plan.job, modes)
    keep_template(plan.job, plan.tokenizer.chat_template)
    return {
        "job": job.model_dump(mode="json"),
        "content": plan.content,
        "keys": work_keys(plan.job, eval_content),
        "facts": plan.facts,
        "warnings": [*plan.warnings, *eval_warnings, *warnings, *check_exports(plan.job, plan.tokenizer)],
    }
