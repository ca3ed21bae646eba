"""Starting, continuing and stopping a run: `outlast.run`, `outlast.dry_run` and `outlast.stop`."""

import os
import signal
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from outlast.api.arguments import PathLike, location_of
from outlast.api.display import Display, default_display, is_in_notebook
from outlast.api.display.following import following
from outlast.api.display.run_text import headline
from outlast.api.edited_code import edited_code_warnings
from outlast.api.models.kept_model import unload_model
from outlast.api.process_state import CellInterrupted
from outlast.api.run import Run, RunLike, open_run
from outlast.errors import InputError, OutlastError
from outlast.job.code_files import functions_by_key
from outlast.job.identity import is_name_from_settings, stored_function_names
from outlast.job.loader import JobSource, Overrides, read_job
from outlast.job.settings.job import Job
from outlast.launchers import LAUNCHERS
from outlast.launchers.process.spawner import Spawner
from outlast.launchers.scheduler.submit import cancel_unsupervised_job
from outlast.runs import layout, lease
from outlast.runs.bundle.stored_files import fetch_stored_files
from outlast.runs.views.reader import locate
from outlast.storage.records import Json
from outlast.storage.store import Store, open_store
from outlast.supervisor.start import preview, start, store_for
from outlast.system.signals import Signals, StoppedError
from outlast.wording import worded_for_python

_STOP_POLL_SECONDS = 0.2
_RUN_AGAIN = "Run the cell again to continue."


class Submission(NamedTuple):
    """What a scheduler would be sent."""

    text: str
    """The batch script or the manifests. It is empty for a launcher that submits nothing."""
    note: str
    """A sentence about the files that would be copied, or about why nothing would be submitted."""


@worded_for_python
def run(
    job: JobSource | Run,
    overrides: Overrides = (),
    *,
    dir: PathLike | None = None,
    take_over: bool = False,
    parent: RunLike | None = None,
    display: Display | None = None,
) -> Run:
    """Start or continue a job, show its progress, and return its run once that has ended.

    `job` is a job file, a dict, or a run or its folder, which continues under its recorded settings. The other
    arguments are those of `outlast run`, with `parent` for `--from`. Wrong input raises `InputError`.

    An interrupt saves and stops. A script then gets the run back, as it does after a failure, and should check its
    `state`. In a notebook a run that stopped or failed raises an error, so that no later cell takes it for finished.
    """
    display = display or default_display()
    signals = Signals()
    branch_from = location_of(parent) if parent else None
    unload_model()  # A model that `chat` or `predict` has kept would hold memory that training needs.
    try:
        store, exit_status = run_to_end(job, overrides, dir, take_over, branch_from, display, signals)
    except StoppedError as error:
        if is_in_notebook() and signals.first is signal.SIGINT:
            raise CellInterrupted(str(error).replace("Repeat the command", "Run the cell again")) from None
        raise
    ended = Run(store)
    if exit_status == InputError.exit_status:
        raise InputError(ended.status()["message"])
    for warning in edited_code_warnings(ended):
        display.note(f"Warning: {warning}")
    if is_in_notebook():
        _end_cell_unless_finished(ended, was_interrupted=signals.first is signal.SIGINT)
    elif advice := _advice_on_failed_function(ended):
        display.note(advice)
    return ended


def run_to_end(
    source: JobSource | Run,
    overrides: Overrides = (),
    folder: PathLike | None = None,
    take_over: bool = False,
    parent: str | None = None,
    display: Display | None = None,
    signals: Signals | None = None,
) -> tuple[Store, int]:
    """Do this process's part in a run, and return the run's store and the exit status of `outlast run`."""
    job, store = _job_and_store(source, overrides, folder)
    # Signals are caught around the display too, so that an interrupt never lands in the middle of drawing.
    with closing(Spawner(job)) as spawner, (signals or Signals()).caught() as signals:
        # Where a platform starts the same command once for each rank, only the first shows the run.
        if not LAUNCHERS[job.compute.launcher].is_lead_process(os.environ):
            return store, start(job, store, spawner, take_over, parent, signals)
        display = display or default_display()
        with following(store.url, display):
            exit_status = start(job, store, spawner, take_over, parent, signals)
    display.run_ended(Run(store).status())
    return store, exit_status


@worded_for_python
def dry_run(job: JobSource | Run, overrides: Overrides = (), *, dir: PathLike | None = None) -> Submission:
    """Return what `run` would send to Slurm, Kubernetes or Modal, without contacting any of them."""
    return Submission(*preview(*_job_and_store(job, overrides, dir)))


def stop(run: RunLike, wait: bool = True) -> Run:
    """Ask a run to save at its next step and stop, and return it. With `wait`, return only when it has stopped.

    This works from any machine that can write to the run's folder. `outlast.run` continues the run.
    """
    opened = open_run(run)
    if opened.state in ("running", "queued"):
        state = opened.read_state()
        lease.ask_to_stop(opened.store, state)
        asked_claim = state.claim
        while wait and opened.state == "running" and opened.read_state().claim == asked_claim:
            time.sleep(_STOP_POLL_SECONDS)
    if opened.state in ("queued", "interrupted"):
        cancel_unsupervised_job(opened.read_journal())
    return opened


def _end_cell_unless_finished(ended: Run, was_interrupted: bool) -> None:
    """Raise an error if a notebook should not go on. A run that has used up its budget has done what was asked."""
    status = ended.status()
    if status["state"] == "failed":
        more = f"For more: outlast.open({ended.path!r}).logs()"
        lines = [status["message"], _advice_on_failed_function(ended), more]
        raise OutlastError("\n".join(filter(None, lines)))
    is_finished = status["state"] in ("completed", "out_of_budget")
    if is_finished and was_interrupted:
        raise CellInterrupted(f"{headline(status)}, just as the interrupt came. Run the cell again to get the run.")
    if was_interrupted:
        raise CellInterrupted(f"{headline(status)}. {_RUN_AGAIN}")
    if not is_finished:
        raise StoppedError(f"{headline(status)}. {_RUN_AGAIN}")


def _advice_on_failed_function(ended: Run) -> str | None:
    """Return how to go on if a function has failed the run, and its mended code would make another run."""
    state = ended.read_state()
    if not state.ended or state.ended.state != "failed":
        return None
    job = Job.model_validate(state.job)
    names = stored_function_names(job)
    if is_name_from_settings(job.name):  # Such a name changes with the functions in files too.
        functions = functions_by_key(job.model_dump(mode="json", include={"train", "entrypoint"}))
        names = [function.rpartition(":")[2] for function in functions.values()]
    has_reward_failed = any(f"The reward {reward.label} " in state.ended.message for reward in job.train.rewards)
    if not names or not (job.entrypoint or has_reward_failed):
        return None
    cause = f"If you change the code of {' or '.join(names)}, the job is another run, and cannot have this run's name."
    if not state.stored:
        return f"{cause} This run has no checkpoint to go on from."
    last_checkpoint = f"{ended.path}@{state.stored[-1].step}"
    return f"{cause} To go on from this run's last checkpoint, pass parent={last_checkpoint!r}."


def _job_and_store(source: JobSource | Run, overrides: Overrides, folder: PathLike | None) -> tuple[Job, Store]:
    if isinstance(source, Run):
        return _recorded_job_and_store(source, overrides, folder)
    if isinstance(source, str | os.PathLike) and _names_a_run(os.fspath(source)):
        return _recorded_job_and_store(open_run(source), overrides, folder)
    job = read_job(source, overrides)
    return job, store_for(job, folder)


def _names_a_run(source: str) -> bool:
    """Return whether `source` is a URL, a run's folder or a name under ./runs, and not a job file."""
    if "://" in source:
        return True
    return not os.path.isfile(source) and os.path.isdir(Path(locate(source), layout.JOURNAL))  # noqa: PTH112, PTH113


def _recorded_job_and_store(earlier: Run, overrides: Overrides, folder: PathLike | None) -> tuple[Job, Store]:
    """Return the job that a run recorded, and that run's store unless another name or folder asks for a new run."""
    settings = recorded_settings(earlier)
    job = read_job(settings, overrides)
    if folder is None and job.name == settings["name"]:
        return job, open_store(earlier.path)
    return job, store_for(job, folder)


def recorded_settings(earlier: Run) -> Json:
    """Return the job that a run recorded, with its frames and functions in this machine's cache, ready to run."""
    state = earlier.read_state()
    listing = earlier.store.read_json(layout.INPUT_LISTING) or {}
    # A run that is still queued has not recorded its parent, and files sent to a container have other paths there.
    if not state.claim or listing.get("files"):
        raise InputError(f"{earlier.path} was sent to a scheduler. To continue it, repeat the command that sent it.")
    fetch_stored_files(earlier.store, state.job)
    return state.job
