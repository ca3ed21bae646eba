"""`outlast verify --replay`: training again between a run's last two checkpoints, in a scratch run."""

import uuid
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from outlast.errors import InputError
from outlast.job.settings.job import Budget, Job
from outlast.job.settings.trackers import Trackers
from outlast.launchers.process.spawner import Spawner
from outlast.runs import lease
from outlast.runs.journal.entries import AttemptEnded, AttemptStarted, Cause, CheckpointCommitted, Claimed, RunEnded
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.runs.manifest import Parts
from outlast.runs.views.events import change_text
from outlast.storage.store import Store, open_store
from outlast.supervisor.housekeeping import copy_parent
from outlast.supervisor.start import start
from outlast.system.scratch import temporary_folder


def replay(store: Store, state: RunState) -> tuple[bool, str]:
    """Whether the bits agree, and that in words."""
    kept = [commit for commit in state.stored if not commit.location]
    if len(kept) < 2:
        raise InputError(f"--replay needs two kept checkpoints, and {store.url} has {len(kept)}.")
    first, last = kept[-2:]
    ranks = state.attempts[last.attempt - 1].ranks
    job = _only_training(Job.model_validate(state.job), ranks)
    with temporary_folder() as here, closing(Spawner(job)) as spawner:
        # Other machines must see it too.
        is_here = job.compute.launcher == "local"
        scratch = open_store(here / "run" if is_here else f"{store.url}-replay-{uuid.uuid4().hex[:8]}")
        try:
            journal, facts = Journal.open(scratch), state.facts | {"replay_until": last.step, "replay": None}
            run_id, recorded = uuid.uuid4().hex[:16], job.model_dump(mode="json")
            journal.append(Claimed(run_id, lease.this_process(), recorded, state.content, {}, facts, None))
            # As if an attempt had stopped there: a checkpoint of attempt 0 would make this a branch.
            journal.append(AttemptStarted(1, ranks, 0))
            journal.append(copy_parent(scratch, {"run": store.url, "checkpoint": asdict(first)}, min(first.attempt, 1)))
            journal.append(AttemptEnded("stopped", Cause.SIGNAL))
            journal.append(RunEnded("stopped"))
            start(job, scratch, spawner, False, None)
            again = Journal.open(scratch).state
            if not (commit := again.checkpoint(last.step)):
                return False, f"The replay did not reach step {last.step}: {again.ended and again.ended.message}"
            theirs, ours = _hashes(store, last), _hashes(scratch, commit)
        finally:
            scratch.each(scratch.delete, scratch.names())
            with suppress(OSError):  # a bucket has no folders
                Path(scratch.url).rmdir()
    steps = f"Steps {first.step + 1} to {last.step}, trained again,"
    if theirs == ours and theirs:
        return True, f"{steps} gave the same bits."
    other = sorted({name for name, _ in theirs.items() ^ ours.items()}) or ["no array or file is there to compare"]
    changes = [each for each in state.changes if each["attempt"] > first.attempt] + again.changes
    lines = [f"{steps} gave other bits in {len(other)} of {len(theirs)} arrays and files, such as {other[0]}."]
    return False, "\n".join(lines + [change_text(each["name"], each["old"], each["new"]) for each in changes])


def _only_training(job: Job, ranks: int) -> Job:
    """A loop may ask for its evals, and `val` cannot be left out without changing which rows are trained on."""
    least = {"limit": 1, "every": None, "baseline": False, "compute": None}
    val = {name: spec.model_copy(update=least) for name, spec in job.model_evals.items() if name == "val"}
    rest: dict[str, Any] = {"exports": {}, "best": None, "budget": Budget(), "trackers": Trackers()}
    return job.changed(compute={"ranks": ranks}).model_copy(update=rest | {"evals": val if job.model else job.evals})


def _hashes(store: Store, commit: CheckpointCommitted) -> dict[str, str]:
    parts = Parts(store, commit)
    pieces = (piece for part in parts for file in part["tensors"].values() for piece in file["pieces"])
    found = {f"{it['key']} at {it['offsets']}": it["hash"] for it in pieces if not it["key"].startswith("_generators")}
    return found | {name: file["hash"] for name, file in parts.files.items() if "/" in name}
