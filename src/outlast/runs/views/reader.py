"""Reading a run, live or ended, from any machine that can read its folder."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from outlast.errors import InputError
from outlast.runs import layout, lease, ranking
from outlast.runs.journal.entries import AttemptEnded, CheckpointCommitted
from outlast.runs.journal.journal import Journal, read_entry
from outlast.runs.journal.state import Result, RunState
from outlast.runs.set_up import SETTING_UP, live_set_up
from outlast.runs.views.events import describe, lost_steps_text
from outlast.runs.views.status import last_seen, lost_steps, open_progress, published_exports, status_of
from outlast.runs.views.stored_results import read_details, read_rows
from outlast.storage.hashed_files import get_folder
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read, to_json
from outlast.storage.streams import merge_by_step, merge_streams, read_stream


class RunReader:
    """Reads a run's folder without writing to it or importing torch. Every call reads what is there now."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.path = store.url
        self._journal = Journal.open(store)
        if not self._journal.state.entries:
            if live_set_up(store):
                raise InputError(f"{self.path}: no run here yet. {SETTING_UP} Try again in a moment.")
            if store.uploads_late and store.names(layout.JOURNAL):
                raise InputError(f"{self.path}: the run's first files did not reach the drive. Repeat outlast run.")
            raise InputError(f"{self.path}: no run here. Give a run's folder or URL, or its name under ./runs.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.path!r})"

    def read_journal(self) -> Journal:
        """Return the run's journal, after reading the entries that are new since the last call."""
        self._journal.refresh()
        return self._journal

    def read_state(self) -> RunState:
        """Return the run's state as of its latest journal entry. Later calls update the same object in place."""
        return self.read_journal().state

    @property
    def state(self) -> str:
        """One of `queued`, `running`, `completed`, `stopped`, `out_of_budget`, `failed` and `interrupted`."""
        return str(self.status()["state"])

    @property
    def exit_status(self) -> int | None:
        """The exit status of `outlast run`, or None while the run has not ended."""
        ended = self.read_state().ended
        return ended.exit_status if ended else None

    @property
    def settings(self) -> Json:
        """The run's job, with every default filled in."""
        return self.read_state().job

    def status(self) -> Json:
        """Return what `outlast status --json` prints, but for `verdicts`."""
        state = self.read_state()
        is_supervised = lease.is_supervised(self.store, state)
        if not is_supervised:
            # The supervisor may have ended the run and exited since the journal was read.
            state = self.read_state()
        status = status_of(self.store, state, open_progress(self.store, state), is_supervised)
        if not is_supervised and not state.queued and live_set_up(self.store):
            status["waiting"] = SETTING_UP
        return status

    def metrics(self) -> Iterator[Json]:
        """Yield one row of metrics for each step, in order. A step that was lost and taken again appears once."""
        return merge_by_step(self._surviving_rows(layout.metrics))

    def rollouts(self) -> Iterator[Json]:
        """Yield the `step` and the `rows` of each step that kept some of its sampled answers."""
        return self._surviving_rows(layout.rollouts)

    def _surviving_rows(self, stream_path: Callable[[int], str]) -> Iterator[Json]:
        """Yield the rows of every attempt's stream, leaving out the steps that a later attempt took again."""
        for attempt in list(self.read_state().attempts):
            if attempt.void_after is not None and attempt.void_after < attempt.resumes:
                continue
            for row in read_stream(self.store, stream_path(attempt.number)):
                if attempt.void_after is None or row["step"] <= attempt.void_after:
                    yield row

    def commit_at(self, step: int | None = None) -> CheckpointCommitted:
        """Return the journal entry of the checkpoint at `step`, or raise InputError if its files are not kept.

        The default is the best checkpoint, or the last if the job does not say what is best.
        """
        state = self.read_state()
        commit = _default_checkpoint(state) if step is None else state.checkpoint(step)
        if commit and commit.step not in state.freed:
            return commit
        kept = ", ".join(str(checkpoint.step) for checkpoint in state.stored) or "none"
        if commit:
            fix = f"Use one of its exports, as with --export. Checkpoints kept: {kept}."
            raise InputError(f"outlast gc has freed the checkpoint of {self.path} at step {commit.step}. {fix}")
        at_step = "" if step is None else f" at step {step}"
        raise InputError(f"{self.path} keeps no checkpoint{at_step}. Kept: {kept}.")

    def export_named(self, name: str) -> Result:
        """Return the published export called `name`, or raise an InputError that lists the run's exports."""
        published = published_exports(self.read_state())
        if name not in published:
            raise InputError(f"{self.path} has no export named {name}. It has: {', '.join(published) or 'none'}.")
        return published[name]

    def predictions(self, eval: str, step: int | None = None, export: str | None = None) -> list[Json]:
        """Return an eval's rows for an export, or for the checkpoint at `step`. Step 0 is the starting model."""
        return read_rows(self.store, self.result_of(eval, step, export))

    def details(self, eval: str, step: int | None = None, export: str | None = None) -> Json:
        """Return an eval's findings that are no metric, for the same models as `predictions`. They may be empty."""
        return read_details(self.store, self.result_of(eval, step, export))

    def result_of(self, eval: str, step: int | None = None, export: str | None = None) -> Result:
        """Return the journal's result of a built-in eval, or raise an InputError that lists the scored steps."""
        state = self.read_state()
        export_number = None
        if export:
            published = self.export_named(export)
            step = published.work.step
            export_number = published.number
        elif step is None:
            # The rows outlive a freed checkpoint. If there is no checkpoint at all, `commit_at` raises the error.
            step = (_default_checkpoint(state) or self.commit_at()).step
        result = state.results.get(state.work("eval", eval, step, export_number).id)
        if not result or "rows" not in result.score:
            scorings = [scoring for scoring in self.status()["evals"] if scoring["name"] == eval]
            steps = [scoring["step"] for scoring in scorings if scoring["state"] == "completed"]
            model = export or f"step {step}"
            raise InputError(f"{self.path}: eval {eval} has no rows for {model}. Its steps: {steps}.")
        return result

    def download(self, export: str, folder: str | os.PathLike[str]) -> None:
        """Copy an export's files into `folder`, checking their hashes."""
        result = self.export_named(export)
        get_folder(self.store, layout.exported(result.path), result.files, Path(folder))

    def events(self) -> Iterator[Json]:
        """Yield every journal entry in order, with its `number`, `time`, `kind`, `fields` and a sentence as `text`.

        `happened` is the same as `time`, except that a lost attempt is dated at its last sign of life.
        """
        return self.events_after(RunState())

    def events_after(self, state: RunState) -> Iterator[Json]:
        """Yield the events that `state` does not include yet, applying each to `state` as it is yielded."""
        for number in range(state.entries + 1, self.read_state().entries + 1):
            entry, time = read_entry(self.store, number)
            text = describe(entry, state)
            state.apply(entry, time)
            happened = time
            if isinstance(entry, AttemptEnded):
                attempt = state.attempts[-1]
                happened = last_seen(attempt, attempt.progress)
                text += lost_steps_text(lost_steps(state, attempt, attempt.progress), attempt.progress.step)
            yield {
                "number": number,
                "time": time,
                "happened": happened,
                "kind": type(entry).__name__,
                "text": text,
                "fields": json.loads(to_json(entry)),
            }

    def logs(self) -> list[Json]:
        """Return the lines that ranks and workers printed, in order of time, each with `time`, `source` and `text`."""
        return list(self.logs_after({}))

    def logs_after(self, cursor: dict[str, int]) -> Iterator[Json]:
        """Yield the log lines that are new since `cursor`, and advance it. An empty cursor starts at the beginning."""
        sources = {}
        for task_path, label in self._task_labels().items():
            for process in self.store.names(f"{task_path}/logs"):
                source = f"{label} {process.replace('-', ' ')}" if process.startswith("rank") else label
                sources[layout.log(task_path, process)] = source
        lines = merge_streams(self.store, sources, cursor)
        return (line | {"source": sources[folder]} for folder, line in lines)

    def _task_labels(self) -> dict[str, str]:
        """Return a label for people, by path, for the folder of every attempt and every try of an eval or export."""
        labels = {}
        for attempt in self.read_state().attempts:
            labels[layout.attempt(attempt.number)] = f"attempt {attempt.number}"
        for name in self.store.names("evals"):
            for number in self.store.names(f"evals/{name}"):
                labels[f"evals/{name}/{number}"] = f"eval {name}"
        for number in self.store.names(layout.EXPORT_TRIES):
            labels[f"{layout.EXPORT_TRIES}/{number}"] = "export"
        return labels


def _default_checkpoint(state: RunState) -> CheckpointCommitted | None:
    """Return the checkpoint that commands use when they are given no step: the best, or else the last."""
    return ranking.checkpoint_to_ship(state) or state.checkpoint(state.step)


def locate(run: str | os.PathLike[str]) -> str:
    """Return the folder or URL of a run, given that folder or URL, or the run's name under ./runs."""
    run = os.fspath(run)
    under_runs = Path("runs") / run
    with suppress(OSError):  # The store says what is wrong with a folder that cannot be read.
        if "://" in run or (Path(run) / layout.JOURNAL).is_dir():
            return run
        if "/" not in run or under_runs.is_dir():
            return str(under_runs)
    return run


def open_reader(run: str | os.PathLike[str]) -> RunReader:
    """Open a run by its folder, its URL, or its name under ./runs."""
    return RunReader(open_to_read(locate(run)))
