"""Weights & Biases. Its history can only grow, so it gets a step once a checkpoint holds that step.

The history is then a pure function of the journal, and W&B's own step counts its rows. So the server's count is the
cursor: a new process makes the same rows and skips those that have arrived, however the last one died.
"""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import wandb

from outlast.job.recorded import as_shown
from outlast.job.settings.trackers import Wandb
from outlast.runs.journal.entries import AttemptEnded, CheckpointCommitted, TryEnded
from outlast.runs.journal.journal import read_entry
from outlast.runs.journal.state import RunState
from outlast.runs.views.status import exports, open_progress, scores
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.trackers import Tracker, files
from outlast.trackers.steps import Steps


class History:
    """The rows for W&B. Each has the `step` that it belongs to, however late it comes."""

    def __init__(self, store: Store) -> None:
        self._store, self._state, self._steps = store, RunState(), Steps(store)
        self._scored: set[tuple[str, int]] = set()

    def rows_until(self, entries: int) -> Iterator[Json]:
        state = self._state
        while state.entries < entries:
            entry, time = read_entry(self._store, state.entries + 1)
            works = {started.number: started.work for started in state.running}
            state.apply(entry, time)
            match entry:
                case CheckpointCommitted():
                    yield from self._steps.take(state, entry.step)
                case AttemptEnded() if state.trained:
                    yield from self._steps.take(state, math.inf)
                case TryEnded(outcome="completed"):
                    work = works[entry.number]
                    if work.kind == "eval" and not work.of_export and (work.name, work.step) not in self._scored:
                        self._scored.add((work.name, work.step))
                        metrics = entry.scores[work.name]["metrics"]
                        yield {"step": work.step} | {f"{work.name}/{name}": value for name, value in metrics.items()}


class WandbRun(Tracker):
    def __init__(self, store: Store, state: RunState, settings: Wandb) -> None:
        self._store, self._history, self._rows = store, History(store), 0
        self._live: Json = {}
        # The machine, code and console that W&B would record are this process's, not the training's.
        unrecorded = {f"x_disable_{name}": True for name in ("stats", "meta", "machine_info")}
        unrecorded |= {"disable_git": True, "save_code": False, "x_save_requirements": False}
        own = wandb.Settings(console="off", silent=True, **unrecorded)
        self._run = wandb.init(
            id=state.run_id,
            name=state.job["name"],
            project=settings.project,
            entity=settings.entity,
            dir=os.environ.get("WANDB_DIR") or (store.location(files.FOLDER) if store.is_local else None),
            resume="allow",
            reinit="finish_previous",
            settings=own,
        )
        self._arrived = self._run.step
        self._run.config.update(as_shown(state.job), allow_val_change=True)
        self._run.define_metric("step", summary="max")
        self._run.define_metric("*", step_metric="step")
        self._replaces_earlier = self._run.offline

    def send(self, state: RunState) -> None:
        for row in self._history.rows_until(state.entries):
            if self._rows >= self._arrived:
                self._run.log({name: math.nan if value is None else value for name, value in row.items()}, commit=True)
            self._rows += 1
        progress = open_progress(self._store, state) or (state.attempts[-1].progress if state.attempts else None)
        if (latest := progress.metrics if progress else {}) != self._live:
            self._run.summary.update({f"live/{name}": value for name, value in latest.items()})
            self._live = latest
        if self._replaces_earlier:
            self._delete_earlier_folders(state)

    def close(self, state: RunState) -> None:
        summary: Json = {"state": state.ended.state if state.ended else "queued" if state.queued else "interrupted"}
        for export in exports(state):
            found = scores(state, export.work.step, export.number)
            summary |= {f"exports/{export.work.name}/{name}": value for name, value in found.items()}
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(summary["state"] == "failed"))

    def _delete_earlier_folders(self, state: RunState) -> None:
        """Offline, W&B cannot continue a folder. Ours starts from the first row, so it is the only one to sync."""
        ours = Path(self._run.dir).parent
        for folder in ours.parent.glob(f"offline-run-*-{state.run_id}*"):
            if folder != ours:
                shutil.rmtree(folder, ignore_errors=True)
        self._replaces_earlier = False
