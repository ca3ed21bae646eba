"""`outlast eval`: a job's evals on any model, outside any run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from outlast.errors import InputError
from outlast.evals.results import Scored
from outlast.evals.scoring import ADAPTER_CONFIG, load_folder, load_model, score_model, whole_model_of
from outlast.job.settings import Job
from outlast.training.configs import load_config
from outlast.training.hub import model_folder
from outlast.training.planning import plan_training
from outlast.training.tokenizer import load_tokenizer


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def evaluate(job: Job, name: str | None) -> Iterator[tuple[str, Scored]]:
    """On the model `name`, or else on the job's own starting model."""
    if not job.model or not job.model_evals:
        raise InputError("this job has no eval that takes a model, such as loss or icl. Add one under evals.", "evals")
    if not name and not job.model.pretrained:
        raise InputError("this job's model starts from scratch. Name a trained one with --model.", "model")
    device = default_device()
    if not name:
        plan = plan_training(job)
        job, subject, tokenizer, folder = plan.job, plan.job, plan.tokenizer, None
    else:
        folder, _ = model_folder(name, weights=not (Path(name) / ADAPTER_CONFIG).is_file(), key="--model")
        subject = whole_model_of(job, folder)
        has_tokenizer = (folder / "tokenizer_config.json").is_file()
        tokenizer = load_tokenizer(job.about(str(folder)) if has_tokenizer else subject)
        # The job's own plan fixes the held-out rows, their length and DPO's reference, as they are in a run of it.
        plan = plan_training(job if job.trains else subject)
        job = plan.job
        compares = job.train.teacher or job.train.objective == "dpo"
        if compares and tokenizer.get_vocab() != plan.tokenizer.get_vocab():
            cause = f"{name} has another tokenizer than the model that {job.train.objective} compares it with"
            raise InputError(f"{cause}. Score it with a job that has only evals.")
    if not job.model_evals:
        raise InputError("no row is held out, so there is nothing to score. Give data.validation its own file.", "data")

    def load(precision: str) -> Any:
        if folder:
            return load_folder(job, folder, tokenizer, precision, device)
        return load_model(job, tokenizer, None, precision, device)

    return score_model(job, job.model_evals, tokenizer, load_config(subject, tokenizer), load, device)
