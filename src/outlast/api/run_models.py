"""The models that a run holds, for the commands that use one."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outlast.devices.hardware import default_device, eval_precision
from outlast.errors import InputError
from outlast.exports.formats import FORMATS
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.migration.models import with_recorded_model
from outlast.migration.set_up import with_recorded_values
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.hub.files import model_digest, model_folder
from outlast.models.loading.loader import Weights, load_folder, load_model
from outlast.runs.bundle.transfer import fetch_inputs
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.views.reader import Run, journal_of
from outlast.system.scratch import temporary_folder
from outlast.workers.run_inputs import model_of


@dataclass(frozen=True)
class RunModel:
    job: ModelJob
    facts: RunMetadata
    step: int
    weights: Weights
    """None for the job's own model."""
    keys: Mapping[str, str]
    """The run's work keys."""
    recorded: Job
    """The run's own settings, which for a Trainer name no model."""


def job_and_facts(run: Run) -> tuple[Job, RunMetadata]:
    state = journal_of(run).state
    job = Job.model_validate(state.job)
    if not job.model and state.known.trainers_start is None:
        cause = f"{run.path} ran a loop of your own, so only your code knows its model."
        raise InputError(f"{cause} Use its checkpoints, or TrainerCallback and a Trainer with a processing_class.")
    if not state.claim:
        raise InputError(f"{run.path} has not started yet. Wait for it to leave the queue.")
    fetch_inputs(journal_of(run).store, state.job)
    return with_recorded_model(job, state), state.known


@contextmanager
def model_at(run: Run, step: int | None, with_rows: bool = True) -> Iterator[RunModel]:
    """At `step`, where 0 is the starting model; by default the best checkpoint, or else the last.

    `with_rows` says that the job's data will be read too.
    """
    job, facts = job_and_facts(run)
    job = with_recorded_values(job, journal_of(run).state) if with_rows else job
    checkpoint = None if step == 0 or (step is None and not job.trains) else run.checkpoint(step)
    with model_of(job, facts.content, checkpoint, None if job.model else run.checkpoint(None)) as (own, weights):
        yield RunModel(own, facts, checkpoint.step if checkpoint else 0, weights, journal_of(run).state.keys, job)


def export_folder(run: Run, name: str, stack: ExitStack) -> Path:
    stored = next((each["path"] for each in run.status()["exports"] if each["name"] == name), "")
    if Path(stored).is_absolute():
        return Path(stored)
    run.download(name, folder := stack.enter_context(temporary_folder()))
    return folder


class LoadedModel:
    """A model to generate with: a checkpoint's, an export's, or any other under the run's settings for rows."""

    def __init__(self, run: Run, stack: ExitStack, step: int | None, export: str | None, other: str | None = None):
        job, facts = job_and_facts(run)
        self.converses, self._device = facts.converses, default_device()
        self._kind = FORMATS[job.exports[export].format] if export in job.exports else None
        self._folder = export_folder(run, export, stack) if export else None
        self._folder = model_folder(other, weights=True, key="--model")[0] if other else self._folder
        # A GGUF is read with the job's tokenizer, and an adapter may have none.
        stands_alone = self._folder and (self._folder / "tokenizer_config.json").exists()
        if stands_alone and job.model:
            self.job, self._weights = ModelJob.of(job), None
        else:
            chosen = stack.enter_context(model_at(run, 0 if self._folder and job.model else step, with_rows=False))
            self.job, self._weights, step = chosen.job, chosen.weights, chosen.step
        spec = self.job.model_spec
        if export and stands_alone:  # it has its own template, so the file that it came from may be gone
            spec = spec.changed(chat_template=None, system=None, template_kwargs={})
        self.tokenizer = load_tokenizer(spec.about(str(self._folder)) if stands_alone or other else spec)
        self.label = f"export {export}" if export else other or f"step {step}"
        results = [each["path"] for each in run.status()["exports"] if each["name"] == export]
        self.identity = [run.path, self.label, model_digest(other) if other else results]

    def load(self) -> Any:
        spec, rest = self.job.model_spec, (eval_precision("auto", self.job.train.precision, self._device), self._device)
        if self._folder:
            return (self._kind.load if self._kind else load_folder)(spec, self._folder, self.tokenizer, *rest)
        return load_model(spec, self.tokenizer, self._weights, *rest)
