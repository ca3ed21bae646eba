"""Holding a run's evals and exports to the model, tokenizer and chat template that it began with.

Set-up keeps a copy of the template in this machine's cache. Without an intact one, a changed file is refused.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outlast.context import Checkpoint
from outlast.context.checkpoint import lazy_tensors
from outlast.data.tokenize.token_cache import tokenizer_digests
from outlast.errors import InputError
from outlast.exports.decoding import scored_decoding
from outlast.exports.tensors import Source
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.hub.files import model_digest
from outlast.models.loading.loader import Weights
from outlast.runs.journal.metadata import RunMetadata
from outlast.storage.cache import cache_folder, digest, replace_file
from outlast.training.objectives import data_spec, objective_of

_TEMPLATES = "chat_templates"


@contextmanager
def unchanged_inputs(job: ModelJob, content: Mapping[str, str], evals: Iterable[str]) -> Iterator[ModelJob]:
    yield as_it_began(job, content)
    check_models(job, content, evals)  # Their files were being read all the while.


@contextmanager
def model_of(
    job: Job,
    content: Mapping[str, str],
    checkpoint: Checkpoint | None,
    other: Checkpoint | None,
    evals: Iterable[str] = (),
) -> Iterator[tuple[ModelJob, Weights]]:
    """At a checkpoint, or at the start. A `Trainer`'s start is known from any `other` checkpoint."""
    if job.model:
        with unchanged_inputs(ModelJob.of(job), content, evals) as own:
            yield own, lazy_tensors(checkpoint, "model") if checkpoint else None
        return
    from outlast.integrations.trainer_models import trainers_model

    if not (described := checkpoint or other):
        raise InputError("This run has no checkpoint yet, and only a checkpoint says what a Trainer's model is.")
    with trainers_model(job, described, at_start=not checkpoint) as found:
        yield found


def source_of(
    job: ModelJob, tokenizer: Any = None, weights: Weights = None, facts: RunMetadata | None = None
) -> Source:
    """What the job's exports are written from."""
    facts, tokenizer = facts or RunMetadata(), tokenizer or load_tokenizer(job.model_spec)
    decoding = scored_decoding(job)
    return Source(job.model_spec, tokenizer, weights, facts.precision, data_spec(job), facts.converses, decoding)


def keep_template(file: str | None, text: str) -> None:
    if copy := _template_copy(file, digest(text)):
        replace_file(copy, text.encode())


def _template_copy(file: str | None, content: str | None) -> Path | None:
    """It has the file's own name, which an export's card shows."""
    return cache_folder(f"{_TEMPLATES}/{content}") / Path(file).name if content and file and file != "none" else None


def as_it_began(job: ModelJob, content: Mapping[str, str]) -> ModelJob:
    """A run's job, once its model, tokenizer and chat template are known to have the `content` that it recorded."""
    check_models(job, content)
    copy = _template_copy(job.data.chat_template, content.get("chat template"))
    if copy and copy.exists() and digest(copy.read_bytes().decode(errors="replace")) == content["chat template"]:
        job = job.changed(data={"chat_template": str(copy)})
    # Where neither is named, both come from the model's files.
    if "tokenizer" in content and (job.model.tokenizer or job.data.chat_template):
        tokenizer = load_tokenizer(job.model_spec)
        if tokenizer_digests(tokenizer)[1] != content["tokenizer"]:
            raise _changed(job.model.tokenizer_name, "model.tokenizer")
        if digest(tokenizer.chat_template) != content["chat template"]:
            raise _changed(job.data.chat_template or job.model.tokenizer_name, "data.chat_template")
    return job


def check_models(job: ModelJob, content: Mapping[str, str], evals: Iterable[str] = ()) -> None:
    """The starting model, and the objective's if any of `evals` reads them. Models are too large to keep a copy of."""
    others = objective_of(job).other_models if any(job.evals[name].type == "loss" for name in evals) else {}
    for key, spec in ({"model.pretrained": job.model_spec} | others).items():
        if spec.pretrained and key in content and model_digest(spec.pretrained, spec.revision) != content[key]:
            raise _changed(spec.pretrained, key)


def _changed(name: str | None, key: str) -> InputError:
    return InputError(f"{name or 'The tokenizer'} has changed since the run began with it. Put it back as it was.", key)
