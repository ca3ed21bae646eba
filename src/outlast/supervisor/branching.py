"""`--from RUN@STEP`: finding the checkpoint that a new run branches from, and what the branch may not change."""

from dataclasses import asdict

from outlast.errors import InputError
from outlast.job.identity import differences, identity
from outlast.job.settings.job import Job
from outlast.launchers.interface import RunRequest
from outlast.runs.journal.state import RunState
from outlast.runs.maintenance.salvage import salvage_checkpoint
from outlast.runs.views.reader import open_reader
from outlast.storage.records import Json


def parent_of(request: RunRequest, state: RunState) -> Json | None:
    """Return the branch point that a new run is asked to start from, or None.

    Repeating the command that began a branch also gives None. Any other `--from` for a run that has begun is refused.
    """
    if not request.parent:
        return None
    if not state.claim:
        return branch_point(request.parent)
    _, step = _name_and_step(request.parent)
    if state.parent and step in (None, state.parent["step"]):
        return None
    raise InputError(f"{request.store.url} already holds a run. --from starts a new one, so give the job another name.")


def branch_point(text: str) -> Json:
    """Return the `run`, `run_id`, `step` and `checkpoint` that `RUN[@STEP]` names. The default is the last step."""
    name, step = _name_and_step(text)
    parent = open_reader(name)
    state = parent.read_state()
    commit = None
    if step is None:
        step = state.step or None
    elif not state.checkpoint(step):
        # A whole checkpoint may be there though the journal does not list it.
        commit = salvage_checkpoint(parent.store, state, step)
    commit = commit or parent.commit_at(step)
    return {"run": parent.path, "run_id": state.run_id, "step": commit.step, "checkpoint": asdict(commit)}


def check_branch(given: Job, resolved: Job, parent: Json) -> None:
    """Refuse a branch that changes the model or the optimizer of the run whose settings are `parent`.

    `given` is the job as it was written, and `resolved` the same job after set-up.
    """
    changes = differences(identity(Job.model_validate(parent), {}), identity(resolved, {}))
    forbidden = {}
    for key, sentence in changes.items():
        if key.startswith(("model", "train.optimizer")) and "dropout" not in key:
            forbidden[key] = sentence
    refuse_changes(given, forbidden, "A branch keeps its parent's model and optimizer", "Put those back.")


def refuse_changes(job: Job, changes: dict[str, str], problem: str, fix: str) -> None:
    """If there are any `changes`, raise an `InputError` that lists each with the place of its key in `job`."""
    # A default that follows from changed data has no line of its own, so it gets that of its section.
    lines = [f"  {job.place(key.removeprefix('the content of '))}: {sentence}" for key, sentence in changes.items()]
    if lines:
        raise InputError("\n".join([f"{problem}:", *lines, fix]))


def _name_and_step(text: str) -> tuple[str, int | None]:
    name, at, step = text.rpartition("@")
    return (name, int(step)) if at and step.isdigit() else (text, None)
