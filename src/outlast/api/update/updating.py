"""`outlast.update`, which trains a run's job again after new rows have arrived, and compares the two models."""

import re
from dataclasses import dataclass

from outlast.api.arguments import PathLike, location_of
from outlast.api.diff.compare import diff
from outlast.api.diff.result import Diff
from outlast.api.display import Display, default_display
from outlast.api.launch import recorded_settings
from outlast.api.launch import run as run_job
from outlast.api.process_state import in_callers_process
from outlast.api.run import Run, RunLike, open_run
from outlast.errors import InputError
from outlast.job.loader import Overrides, read_job
from outlast.job.settings.job import Job
from outlast.job.stored.frames import Rows
from outlast.job.stored.objects import stored_setting
from outlast.runs import ranking
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import open_reader
from outlast.storage.records import Json
from outlast.wording import worded_for_python


@dataclass(frozen=True)
class Update:
    """The run that `update` made, and how its model compares with the old one."""

    run: Run
    diff: Diff | None
    """The old model as A and the new one as B. None if the new run has not finished, or no row is held out."""

    def _repr_html_(self) -> str:
        return self.diff._repr_html_() if self.diff is not None else self.run._repr_html_()


@worded_for_python
def update(
    run: RunLike,
    rows: Rows | PathLike | list[PathLike] | None = None,
    overrides: Overrides = (),
    *,
    dir: PathLike | None = None,
    display: Display | None = None,
) -> Update:
    """Train a run's job again, on its own rows and on new `rows`, as a new run. Then compare the two models.

    `rows` is a file, several files or a frame. Leave it out if the run's own files have grown or been corrected. The
    old run's validation and test rows stay held out, and that run is not changed. The new run is `NAME-v2`, beside it,
    unless `overrides` give a `name` or `dir` gives a folder. Repeat the call to continue.
    """
    display = display or default_display()
    old = open_run(run)
    state = old.read_state()
    _require_trained_model(old, state)
    settings = recorded_settings(old)
    job = read_job(settings | {"name": _next_version(settings["name"])}, overrides)
    paths = _paths_of(rows, settings)
    with in_callers_process(display), job.locating_errors():
        from outlast.api.update.new_rows import job_with_new_rows

        job = job_with_new_rows(old, job, paths, display.note)
    folder = dir or _folder_beside(old, job)
    new = run_job(job.model_dump(mode="json"), dir=folder, parent=_branch_point(old, state), display=display)
    if new.state not in ("completed", "out_of_budget"):
        return Update(new, None)
    try:
        return Update(new, diff(old, new, display=display))
    except InputError as error:
        display.note(f"The two models could not be compared: {error}")
        return Update(new, None)


def _require_trained_model(old: Run, state: RunState) -> None:
    if not state.job["model"] or not state.job["data"]["train"]:
        raise InputError(
            f"{old.path} has no data.train to add rows to. Only a run of the built-in loop can be updated."
        )
    has_finished = state.ended and state.ended.state in ("completed", "out_of_budget")
    if not has_finished or not ranking.checkpoint_to_ship(state):
        raise InputError(
            f"{old.path} has not finished, so there is no model to update. Finish it with outlast run, or run its job "
            "under a new name."
        )


def _paths_of(rows: Rows | PathLike | list[PathLike] | None, settings: Json) -> list[str]:
    """Return the absolute path of each file of new rows. A frame is stored in the cache, and gets a path there."""
    if rows is None or (isinstance(rows, list) and not rows):
        return []
    given = {"model": settings["model"], "data": {"train": stored_setting(settings, "data.train", rows)}}
    return [source.path for source in read_job(given).data.train]


def _next_version(name: str) -> str:
    """Return `tickets-v2` for `tickets`, and `tickets-v3` for `tickets-v2`."""
    if versioned := re.fullmatch(r"(.+)-v(\d+)", name):
        return f"{versioned[1]}-v{int(versioned[2]) + 1}"
    return f"{name}-v2"


def _folder_beside(old: Run, job: Job) -> str:
    """Return the new run's folder or URL, which is named as its job if the user has named that."""
    parent_folder, _, old_folder = location_of(old).rstrip("/").rpartition("/")
    is_named_by_user = job.name != _next_version(old.settings["name"])
    return f"{parent_folder}/{job.name if is_named_by_user else _next_version(old_folder)}"


def _branch_point(old: Run, state: RunState) -> str | None:
    """Return the checkpoint from which the old run branched, as `RUN@STEP`. The new run starts there too."""
    if not state.parent:
        return None
    point = f"{state.parent['run']}@{state.parent['step']}"
    try:
        parent = open_reader(state.parent["run"])
        if parent.read_state().run_id == state.parent["run_id"] and parent.commit_at(state.parent["step"]):
            return point
    except InputError:
        pass
    raise InputError(
        f"{old.path} is a branch of {point}, which is no longer kept, so it cannot be trained again. To train its "
        f"model further, run a job that has all the rows, with model.pretrained={old.path}."
    )
