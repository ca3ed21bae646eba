"""Sending a run to Weights & Biases. W&B's history can only grow, so a step is sent once a checkpoint contains it.

The history is then a pure function of the journal, and W&B's own step counts its rows. So the server's count is the
cursor: a new process makes the same rows and skips those that have arrived, however the last process died.
"""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import wandb

from outlast.job.recorded import without_bulky_settings
from outlast.job.settings.trackers import Wandb
from outlast.runs.journal.entries import AttemptEnded, CheckpointCommitted, TryEnded, Work
from outlast.runs.journal.journal import read_entry
from outlast.runs.journal.state import RunState
from outlast.runs.views.status import exports, open_progress, scores
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.trackers import Tracker, files
from outlast.trackers.steps import StepReader


class History:
    """Replays a run's journal to make the rows for W&B. Each row has the `step` it belongs to, however late it is."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._replayed = RunState()
        self._steps = StepReader(store)
        self._logged_evals: set[tuple[str, int]] = set()

    def rows_until(self, entry_count: int) -> Iterator[Json]:
        """Yield the rows that follow from the journal's first `entry_count` entries, and were not yielded before."""
        state = self._replayed
        while state.entries < entry_count:
            entry, entry_time = read_entry(self._store, state.entries + 1)
            work_of_try = {started.number: started.work for started in state.running}
            state.apply(entry, entry_time)
            match entry:
                case CheckpointCommitted():
                    yield from self._steps.read_through(state, entry.step)
                case AttemptEnded() if state.trained:
                    yield from self._steps.read_through(state, math.inf)
                case TryEnded(outcome="completed"):
                    yield from self._eval_rows(entry, work_of_try[entry.number])

    def _eval_rows(self, entry: TryEnded, work: Work) -> Iterator[Json]:
        """Yield a row of scores if the finished work is an eval of a checkpoint, and the first at that step."""
        if work.kind != "eval" or work.of_export or (work.name, work.step) in self._logged_evals:
            return
        self._logged_evals.add((work.name, work.step))
        metrics = entry.scores[work.name]["metrics"]
        yield {"step": work.step} | {f"{work.name}/{name}": value for name, value in metrics.items()}


class WandbRun(Tracker):
    """The tracker that keeps one W&B run, with the same id, for the whole life of a run."""

    def __init__(self, store: Store, state: RunState, settings: Wandb) -> None:
        self._store = store
        self._history = History(store)
        self._rows_made = 0
        self._live_metrics: Json = {}
        default_folder = store.location(files.FOLDER) if store.is_local else None
        self._run = wandb.init(
            id=state.run_id,
            name=state.job["name"],
            project=settings.project,
            entity=settings.entity,
            dir=os.environ.get("WANDB_DIR") or default_folder,
            resume="allow",
            reinit="finish_previous",
            # The machine, code and console that W&B would record are this process's, and not the training's.
            settings=wandb.Settings(
                console="off",
                silent=True,
                x_disable_stats=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
                disable_git=True,
                save_code=False,
                x_save_requirements=False,
            ),
        )
        self._rows_on_server = self._run.step
        self._run.config.update(without_bulky_settings(state.job), allow_val_change=True)
        self._run.define_metric("step", summary="max")
        self._run.define_metric("*", step_metric="step")
        self._may_have_earlier_folders = self._run.offline

    def send(self, state: RunState) -> None:
        for row in self._history.rows_until(state.entries):
            if self._rows_made >= self._rows_on_server:
                self._run.log({name: math.nan if value is None else value for name, value in row.items()}, commit=True)
            self._rows_made += 1
        self._send_live_metrics(state)
        if self._may_have_earlier_folders:
            self._delete_earlier_folders(state)

    def close(self, state: RunState) -> None:
        final_state = _final_state(state)
        summary: Json = {"state": final_state}
        for export in exports(state):
            for name, value in scores(state, export.work.step, export.number).items():
                summary[f"exports/{export.work.name}/{name}"] = value
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(final_state == "failed"))

    def _send_live_metrics(self, state: RunState) -> None:
        """Put the newest step's metrics in W&B's summary, which can be overwritten if a restart discards that step."""
        progress = open_progress(self._store, state)
        if not progress and state.attempts:
            progress = state.attempts[-1].progress
        latest = progress.metrics if progress else {}
        if latest != self._live_metrics:
            self._run.summary.update({f"live/{name}": value for name, value in latest.items()})
            self._live_metrics = latest

    def _delete_earlier_folders(self, state: RunState) -> None:
        """Delete the folders that earlier processes wrote for this run in offline mode.

        Offline, W&B cannot continue a folder. This process's folder starts from the first row, so it replaces them.
        """
        current_folder = Path(self._run.dir).parent
        for folder in current_folder.parent.glob(f"offline-run-*-{state.run_id}*"):
            if folder != current_folder:
                shutil.rmtree(folder, ignore_errors=True)
        self._may_have_earlier_folders = False


def _final_state(state: RunState) -> str:
    """Return the word for the state in which the supervisor has left the run."""
    if state.ended:
        return state.ended.state
    return "queued" if state.queued else "interrupted"
