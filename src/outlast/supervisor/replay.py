"""`outlast verify --replay`: training again between a run's last two checkpoints, and comparing the bits."""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from outlast.errors import InputError
from outlast.job.settings.job import Budget, Job
from outlast.job.settings.trackers import Trackers
from outlast.launchers.process.spawner import Spawner
from outlast.runs import lease
from outlast.runs.bundle.stored_files import fetch_stored_files
from outlast.runs.journal.entries import AttemptEnded, AttemptStarted, Cause, CheckpointCommitted, Claimed, RunEnded
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.metadata import SPIKE_REPLAY
from outlast.runs.journal.state import RunState
from outlast.runs.manifest import Parts
from outlast.runs.views.events import change_text
from outlast.storage.store import Store, open_store
from outlast.supervisor.housekeeping import copy_parent
from outlast.supervisor.start import start
from outlast.system.scratch import temporary_folder

_RNG_STATE_KEY = "_generators"


def replay(store: Store, state: RunState) -> tuple[bool, str]:
    """Repeat the steps between the run's last two checkpoints in a scratch run.

    Return whether they gave the same bits, and a message that says so or names what differs.
    """
    kept = [commit for commit in state.stored if not commit.location]
    if len(kept) < 2:
        raise InputError(f"--replay needs two kept checkpoints, and {store.url} has {len(kept)}.")
    first, last = kept[-2:]
    ranks = state.attempts[last.attempt - 1].ranks
    job = _with_only_training(Job.model_validate(state.job), ranks)
    fetch_stored_files(store, state.job)
    with _scratch_store(store, job) as scratch, closing(Spawner(job)) as spawner:
        _begin_scratch_run(scratch, job, ranks, store, state, first, last.step)
        start(job, scratch, spawner)
        replayed = Journal.open(scratch).state
        commit = replayed.checkpoint(last.step)
        if not commit:
            reason = replayed.ended.message if replayed.ended else None
            return False, f"The replay did not reach step {last.step}: {reason}"
        original_hashes = _hashes(store, last)
        replayed_hashes = _hashes(scratch, commit)
    steps = f"Steps {first.step + 1} to {last.step}, trained again,"
    if original_hashes and original_hashes == replayed_hashes:
        return True, f"{steps} gave the same bits."
    differing = sorted({name for name, _ in original_hashes.items() ^ replayed_hashes.items()})
    differing = differing or ["no array or file is there to compare"]
    counts = f"{len(differing)} of {len(original_hashes)}"
    lines = [f"{steps} gave other bits in {counts} arrays and files, such as {differing[0]}."]
    changes = [change for change in state.changes if change["attempt"] > first.attempt] + replayed.changes
    lines += [change_text(change["name"], change["old"], change["new"]) for change in changes]
    return False, "\n".join(lines)


@contextmanager
def _scratch_store(store: Store, job: Job) -> Iterator[Store]:
    """Yield an empty store, and delete it afterwards. It lies beside the run if other machines must see it."""
    with temporary_folder() as folder:
        is_local = job.compute.launcher == "local"
        scratch = open_store(folder / "run" if is_local else f"{store.url}-replay-{uuid.uuid4().hex[:8]}")
        try:
            yield scratch
        finally:
            scratch.map_in_parallel(scratch.delete, scratch.names())
            with suppress(OSError):  # A bucket has no folders.
                Path(scratch.url).rmdir()


def _begin_scratch_run(
    scratch: Store, job: Job, ranks: int, store: Store, state: RunState, first: CheckpointCommitted, last_step: int
) -> None:
    """Write a run in `scratch` that has stopped at the checkpoint `first` of `store`, and will end at `last_step`."""
    journal = Journal.open(scratch)
    facts = state.facts | {"replay_until": last_step, SPIKE_REPLAY: None}
    run_id = uuid.uuid4().hex[:16]
    journal.append(Claimed(run_id, lease.this_process(), job.model_dump(mode="json"), state.content, {}, facts, None))
    # The checkpoint is attempt 1's, unless it really is a branch's first: one of attempt 0 makes a run a branch.
    journal.append(AttemptStarted(1, ranks, 0))
    journal.append(copy_parent(scratch, {"run": store.url, "checkpoint": asdict(first)}, min(first.attempt, 1)))
    journal.append(AttemptEnded("stopped", Cause.SIGNAL))
    journal.append(RunEnded("stopped"))


def _with_only_training(job: Job, ranks: int) -> Job:
    """Return the job on `ranks` ranks, without exports, a budget, trackers or any eval that it can do without.

    A user's own loop may ask for its evals. `val` is only cut to one row, because leaving it out would change which
    rows are trained on.
    """
    evals = job.evals
    if job.model:
        cheapest = {"limit": 1, "every": None, "baseline": False, "compute": None}
        evals = {name: spec.model_copy(update=cheapest) for name, spec in job.model_evals.items() if name == "val"}
    sections: dict[str, Any] = {"evals": evals, "exports": {}, "best": None, "budget": Budget(), "trackers": Trackers()}
    return job.changed(compute={"ranks": ranks}).model_copy(update=sections)


def _hashes(store: Store, commit: CheckpointCommitted) -> dict[str, str]:
    """Return the hashes of a checkpoint's array pieces, except the RNG state, and of the files of its folders."""
    parts = Parts(store, commit)
    hashes = {}
    for part in parts:
        for tensor_file in part["tensors"].values():
            for piece in tensor_file["pieces"]:
                if not piece["key"].startswith(_RNG_STATE_KEY):
                    hashes[f"{piece['key']} at {piece['offsets']}"] = piece["hash"]
    return hashes | {name: file["hash"] for name, file in parts.files.items() if "/" in name}
