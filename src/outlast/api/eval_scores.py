"""`outlast eval`: a job's evals on any model, outside any run."""

from functools import partial

from outlast.devices.hardware import default_device
from outlast.errors import InputError
from outlast.evals.results import Scored
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.job.settings.training import Model
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import load_config
from outlast.models.hub.files import model_folder
from outlast.models.loading.loader import load_folder, whole_model_of
from outlast.training.objectives import objective_of
from outlast.training.planning.plan import plan_training
from outlast.training.validation import evaluator_of


def evaluate(job: Job, name: str | None) -> dict[str, Scored]:
    """On the model `name`, or else on the job's own starting model."""
    if not job.model or not job.model_evals:
        raise InputError("this job has no eval that takes a model, such as loss or icl. Add one under evals.", "evals")
    if not name and not job.model.pretrained:
        raise InputError("this job's model starts from scratch. Name a trained one with --model.", "model")
    if not name:
        job = _planned(job)
        return evaluator_of(job).score_weights(job.model_evals, None, default_device())
    folder, _ = model_folder(name, weights=True, key="--model")
    subject = whole_model_of(own := ModelJob.of(job).model_spec, folder)
    tokenizer = load_tokenizer(own.about(str(folder)) if (folder / "tokenizer_config.json").is_file() else subject)
    # The job's own plan fixes the held-out rows, their length and the objective, as they are in a run of it.
    as_subject = {key: getattr(subject, key) for key in Model.model_fields}
    job = _planned(job if job.trains else job.changed(model=as_subject))
    if objective_of(job).compares_models and tokenizer.get_vocab() != load_tokenizer(job.model_spec).get_vocab():
        cause = f"{name} has another tokenizer than the model that {job.train.objective} compares it with"
        raise InputError(f"{cause}. Score it with a job that has only evals.")
    evaluator = evaluator_of(job, None, tokenizer, load_config(subject, tokenizer))
    load = partial(load_folder, job.model_spec, folder, tokenizer)
    return evaluator.score(job.model_evals, load, default_device())


def _planned(job: Job) -> ModelJob:
    if not (planned := plan_training(job).job).model_evals:
        raise InputError("no row is held out, so there is nothing to score. Give data.validation its own file.", "data")
    return planned
