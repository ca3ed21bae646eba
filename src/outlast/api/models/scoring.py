"""Loading a model that belongs to no run, and scoring it with a job's evals."""

from collections.abc import Callable
from functools import partial

from outlast.api.models.eval_rows import reading_like_run, reading_warnings
from outlast.devices.hardware import default_device
from outlast.errors import InputError
from outlast.grading.results import EvalResult
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.job.settings.training import Model
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import load_config
from outlast.models.hub.files import model_folder
from outlast.models.loading.loader import load_folder, whole_model_of
from outlast.training.objectives import objective_of
from outlast.training.validation import evaluator_of
from outlast.workers.model_set_up import plan_job


def score_model(job: Job, model: str | None, warn: Callable[[str], None]) -> dict[str, EvalResult]:
    """Return each eval's result for `model`, a folder or hub name, or if that is None for the job's starting model.

    Before any model is loaded, `warn` is called with each warning about how the evals' rows are read.
    """
    if not job.model or not job.model_evals:
        raise InputError("this job has no eval that takes a model, such as loss or icl. Add one under evals.", "evals")
    if model:
        return _score_other_model(job, model, warn)
    if not job.model.pretrained:
        raise InputError("this job's model starts from scratch. Name a trained one with --model.", "model")
    planned = _planned(job)
    evaluator = evaluator_of(planned)
    for warning in reading_warnings(evaluator):
        warn(warning)
    return evaluator.score_weights(planned.model_evals, None, default_device())


def _score_other_model(job: Job, model: str, warn: Callable[[str], None]) -> dict[str, EvalResult]:
    """Score a model that is not the job's own on the rows that a run of the job would score."""
    folder, _ = model_folder(model, weights=True, key="--model")
    job = reading_like_run(job, model)
    job_spec = ModelJob.of(job).model_spec
    scored_spec = whole_model_of(job_spec, folder)
    has_own_tokenizer = (folder / "tokenizer_config.json").is_file()
    tokenizer = load_tokenizer(job_spec.for_other_model(str(folder)) if has_own_tokenizer else scored_spec)
    # A job that trains keeps its own model for planning, which fixes the held-out rows, their length and the objective.
    if not job.trains:
        _refuse_drift_evals(job)
        job = job.changed(model={key: getattr(scored_spec, key) for key in Model.model_fields})
    planned = _planned(job, model)
    compares_models = objective_of(planned).compares_models
    if compares_models and tokenizer.get_vocab() != load_tokenizer(planned.model_spec).get_vocab():
        cause = f"{model} has another tokenizer than the model that {planned.train.objective} compares it with"
        raise InputError(f"{cause}. Score it with a job that has only evals.")
    evaluator = evaluator_of(planned, None, tokenizer, load_config(scored_spec, tokenizer))
    for warning in reading_warnings(evaluator):
        warn(warning)
    load = partial(load_folder, planned.model_spec, folder, tokenizer)
    return evaluator.score(planned.model_evals, load, default_device())


def _refuse_drift_evals(job: Job) -> None:
    """Raise InputError for a `drift` eval, which would compare the scored model with itself."""
    for name, spec in job.evals.items():
        if spec.type == "drift":
            cause = f"evals.{name} compares a model with the one that its training started from"
            raise InputError(f"{cause}. Score it with the job that trained it.", f"evals.{name}")


def _planned(job: Job, model: str | None = None) -> ModelJob:
    """Return the job with the defaults that set-up would choose. Raises `InputError` if that leaves no eval to run."""
    planned = plan_job(job, model).job
    if not planned.model_evals:
        raise InputError("no row is held out, so there is nothing to score. Give data.validation its own file.", "data")
    return planned
