"""Holding a run's evals and exports to the model, tokenizer and chat template that it began with.

Set-up keeps a copy of the template in this machine's cache. Without an intact copy, a changed template is refused.
Throughout, `content` is what the run recorded: a hash of each of its inputs, by that input's key or label.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from outlast.context import Checkpoint
from outlast.context.checkpoint import lazy_tensors
from outlast.data.tokenize.token_cache import tokenizer_digests
from outlast.errors import InputError
from outlast.exports.decoding import scored_decoding
from outlast.exports.source import ExportSource
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.hub.files import model_digest
from outlast.models.loading.loader import Weights
from outlast.runs.journal.metadata import RunMetadata
from outlast.storage.cache import cache_folder, hash_values, replace_file
from outlast.training.objectives import data_spec, frozen_models

_TEMPLATES = "chat_templates"


@contextmanager
def unchanged_inputs(job: ModelJob, content: Mapping[str, str], evals: Iterable[str]) -> Iterator[ModelJob]:
    """Yield the job as its run began, and check afterwards that its models' files did not change during the block."""
    yield job_as_run_began(job, content)
    require_unchanged_models(job, content, evals)


@contextmanager
def model_of(
    job: Job,
    content: Mapping[str, str],
    checkpoint: Checkpoint | None,
    any_checkpoint: Checkpoint | None,
    evals: Iterable[str] = (),
) -> Iterator[tuple[ModelJob, Weights]]:
    """Yield a run's model at `checkpoint`, or with None at its start: a job, and any trained weights to lay over it.

    Only a checkpoint says what model a `Trainer` has, so for a Trainer's start `any_checkpoint` of the run is read.
    `evals` names the evals that will be scored.
    """
    if job.model:
        with unchanged_inputs(ModelJob.of(job), content, evals) as model_job:
            yield model_job, lazy_tensors(checkpoint, "model") if checkpoint else None
        return
    from outlast.integrations.trainer_models import trainer_model

    describing_checkpoint = checkpoint or any_checkpoint
    if not describing_checkpoint:
        raise InputError("This run has no checkpoint yet, and only a checkpoint says what a Trainer's model is.")
    with trainer_model(job, describing_checkpoint, at_start=not checkpoint) as job_and_weights:
        yield job_and_weights


def export_source_of(
    job: ModelJob,
    tokenizer: PreTrainedTokenizerBase | None = None,
    weights: Weights = None,
    facts: RunMetadata | None = None,
) -> ExportSource:
    """Return what the job's exports are written from: its model with the trained `weights`, and how it is prompted."""
    facts = facts or RunMetadata()
    tokenizer = tokenizer or load_tokenizer(job.model_spec)
    decoding = scored_decoding(job)
    return ExportSource(job.model_spec, tokenizer, weights, facts.precision, data_spec(job), facts.converses, decoding)


def keep_template(file: str | None, text: str) -> None:
    """Keep a copy of the chat template `text` in this machine's cache, if `data.chat_template` names a `file`."""
    if copy := _template_copy(file, hash_values(text)):
        replace_file(copy, text.encode())


def _template_copy(file: str | None, template_hash: str | None) -> Path | None:
    """Return where the cache keeps a template's copy. The copy has the file's name, which an export's card shows."""
    if not template_hash or not file or file == "none":
        return None
    return cache_folder(f"{_TEMPLATES}/{template_hash}") / Path(file).name


def job_as_run_began(job: ModelJob, content: Mapping[str, str]) -> ModelJob:
    """Return a run's job, pointed at the kept copy of its chat template if there is one.

    Raises InputError if the model, the tokenizer or the template is no longer what the run began with.
    """
    require_unchanged_models(job, content)
    copy = _template_copy(job.data.chat_template, content.get("chat template"))
    if copy and copy.exists() and hash_values(copy.read_bytes().decode(errors="replace")) == content["chat template"]:
        job = job.changed(data={"chat_template": str(copy)})
    # If the job names neither a tokenizer nor a template, both come from the model's files, which were just checked.
    if "tokenizer" in content and (job.model.tokenizer or job.data.chat_template):
        tokenizer = load_tokenizer(job.model_spec)
        if tokenizer_digests(tokenizer)[1] != content["tokenizer"]:
            raise _changed_error(job.model.tokenizer_name, "model.tokenizer")
        if hash_values(tokenizer.chat_template) != content["chat template"]:
            raise _changed_error(job.data.chat_template or job.model.tokenizer_name, "data.chat_template")
    return job


def require_unchanged_models(job: ModelJob, content: Mapping[str, str], evals: Iterable[str] = ()) -> None:
    """Raise InputError if the starting model's files have changed, or those of a teacher that one of `evals` reads.

    Unlike a template, a model is too large to keep a copy of.
    """
    specs = {"model.pretrained": job.model_spec}
    if any(job.evals[name].type == "loss" for name in evals):
        specs |= frozen_models(job)
    for key, spec in specs.items():
        if spec.pretrained and key in content and model_digest(spec.pretrained, spec.revision) != content[key]:
            raise _changed_error(spec.pretrained, key)


def _changed_error(name: str | None, key: str) -> InputError:
    return InputError(f"{name or 'The tokenizer'} has changed since the run began with it. Put it back as it was.", key)
