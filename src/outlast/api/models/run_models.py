"""Finding the models that a run holds: its starting model, its checkpoints and its exports."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from outlast.context import open_checkpoint
from outlast.errors import InputError
from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.migration.models import with_recorded_model
from outlast.migration.recorded_values import ancestors_from, with_recorded_values
from outlast.models.loading.loader import Weights
from outlast.runs.bundle.transfer import fetch_inputs
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.views.reader import RunReader
from outlast.system.scratch import temporary_folder
from outlast.workers.run_inputs import model_of


@dataclass(frozen=True)
class RunModel:
    """A run's model at one step, with all that is needed to load, score or export it."""

    job: ModelJob
    metadata: RunMetadata
    step: int
    weights: Weights
    """The checkpoint's tensors, or None for the job's starting model."""
    work_keys: Mapping[str, str]
    """The hash of the settings and rows of each of the run's evals and exports, under keys such as `eval/val`."""
    recorded_job: Job
    """The run's own settings. They differ from `job` for a `Trainer`'s run, whose settings name no model."""


def job_and_metadata(run: RunReader) -> tuple[Job, RunMetadata]:
    """Return a run's job and what its set-up recorded, after fetching any input files that are stored with the run.

    Raises `InputError` if the run has not started, or if it ran a loop of the user's whose model is unknown.
    """
    state = run.read_state()
    job = Job.model_validate(state.job)
    if not job.model and state.metadata.trainers_start is None:
        cause = f"{run.path} ran a loop of your own, so only your code knows its model."
        raise InputError(f"{cause} Use its checkpoints, or TrainerCallback and a Trainer with a processing_class.")
    if not state.claim:
        raise InputError(f"{run.path} has not started yet. Wait for it to leave the queue.")
    fetch_inputs(run.store, state.job)
    return with_recorded_model(job, state), state.metadata


def is_starting_model(job: Job, step: int | None) -> bool:
    """Return whether `step` means the starting model: it is 0, or it is left open and the job trains nothing."""
    return step == 0 or (step is None and not job.trains)


@contextmanager
def model_at(run: RunReader, step: int | None, with_rows: bool = True) -> Iterator[RunModel]:
    """Yield the run's model at `step`. Step 0 is the starting model, and None the best checkpoint, or else the last.

    Pass `with_rows=False` if the job's data will not be read. At the end of the block, `InputError` is raised if the
    starting model's files have changed since the run began.
    """
    job, metadata = job_and_metadata(run)
    if with_rows:
        job = with_recorded_values(job, run.read_state())
    checkpoint = None if is_starting_model(job, step) else open_checkpoint(run, step)
    # Only a checkpoint says what a Trainer's model is, even for step 0.
    any_checkpoint = None if job.model else open_checkpoint(run)
    with model_of(job, metadata.content, checkpoint, any_checkpoint) as (model_job, weights):
        model_step = checkpoint.step if checkpoint else 0
        yield RunModel(model_job, metadata, model_step, weights, run.read_state().keys, job)


def trained_keys_of(run: RunReader) -> np.ndarray | None:
    """Return the hashes of the prompts that a run and its ancestors train on, or None if they cannot be known.

    That is so for a loop of the user's, and for a run of an earlier release whose files are gone.
    """
    state = run.read_state()
    if state.job["entrypoint"]:
        return None
    ancestors = ancestors_from(run)
    try:
        keys = ancestors([]).keys
        ancestors.require_known()
    except InputError:
        return None
    return keys


def export_locations(run: RunReader) -> dict[str, str]:
    """Return the folder or URL of each of the run's published exports, by the export's name."""
    return {export["name"]: export["path"] for export in run.status()["exports"]}


def local_export_folder(run: RunReader, name: str, stack: ExitStack) -> Path:
    """Return a local folder with the files of the run's export `name`.

    An export in a bucket is downloaded into a temporary folder, which lasts until `stack` is closed.
    """
    location = Path(export_locations(run).get(name, ""))
    if location.is_absolute():
        return location
    folder = stack.enter_context(temporary_folder())
    run.download(name, folder)
    return folder
