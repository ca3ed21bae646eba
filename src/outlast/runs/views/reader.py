"""Reading a run, live or ended, from any machine that can read its folder."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.errors import InputError
from outlast.runs import layout, lease, ranking
from outlast.runs.journal.entries import AttemptEnded, CheckpointCommitted
from outlast.runs.journal.journal import Journal, read_entry
from outlast.runs.journal.state import Result, RunState
from outlast.runs.views.events import describe, loss_text
from outlast.runs.views.status import last_seen, lost_steps, open_progress, published_exports, status_of
from outlast.storage.hashed_files import get_folder, read_checked
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read, to_json
from outlast.storage.streams import by_step, merge_streams, read_stream

if TYPE_CHECKING:
    from outlast.context import Checkpoint


class Run:
    """A run's folder. Every call reads what is there now."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._journal = Journal.open(store)
        self.path = store.url
        if not self._journal.state.entries:
            raise InputError(f"{self.path}: no run here. Give a run's folder or URL, or its name under ./runs.")

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def state(self) -> str:
        """`queued`, `running`, `completed`, `stopped`, `out_of_budget`, `failed` or `interrupted`."""
        return str(self.status()["state"])

    @property
    def exit_status(self) -> int | None:
        """What `outlast run` exited with; None while the run has not ended."""
        ended = journal_of(self).state.ended
        return ended.exit_status if ended else None

    @property
    def settings(self) -> Json:
        """The job, with every default filled in."""
        return journal_of(self).state.job

    def status(self) -> Json:
        """What `outlast status --json` prints."""
        state = journal_of(self).state
        supervised = lease.is_supervised(self._store, state)
        if not supervised:
            # It may have ended the run and exited between our two looks.
            state = journal_of(self).state
        return status_of(self._store, state, open_progress(self._store, state), supervised)

    def metrics(self) -> Iterator[Json]:
        """One row a step, in order. Steps that were lost and taken again appear once."""
        return by_step(_standing(self, layout.metrics))

    def rollouts(self) -> Iterator[Json]:
        """For each step that kept some of its sampled answers, its `step` and those `rows`."""
        return _standing(self, layout.rollouts)

    def checkpoints(self) -> list["Checkpoint"]:
        """Those that are kept, by rising step."""
        return [self.checkpoint(commit.step) for commit in journal_of(self).state.stored]

    def checkpoint(self, step: int | None = None) -> "Checkpoint":
        """The one at `step`; by default the best, or the last where no best is named."""
        from outlast.context import Checkpoint

        return Checkpoint(self._store, commit_at(self, step), self._journal.state)

    def predictions(self, eval: str, step: int | None = None, export: str | None = None) -> list[Json]:
        """An eval's rows for the checkpoint at `step` (0 is the starting model), or for an export."""
        state = journal_of(self).state
        published = export_named(self, export) if export else None
        if published or step is None:
            step = published.work.step if published else (_usual(state) or commit_at(self, None)).step
        result = state.results.get(state.work("eval", eval, step, published and published.number).id)  # type: ignore[arg-type]
        if not result or "rows" not in result.score:
            steps = [e["step"] for e in self.status()["evals"] if e["name"] == eval and e["state"] == "completed"]
            model = export or f"step {step}"
            raise InputError(f"{self.path}: eval {eval} has no rows for {model}. Its steps: {steps}.")
        data = read_checked(self._store, layout.rows(result.path, eval), result.score["rows"]["hash"])
        return [json.loads(line) for line in data.splitlines()]

    def download(self, export: str, folder: str | os.PathLike[str]) -> None:
        """Copy an export's files into `folder`, checking their hashes."""
        result = export_named(self, export)
        get_folder(self._store, layout.exported(result.path), result.files, Path(folder))

    def events(self) -> Iterator[Json]:
        """Every decision in order: `number`, `time`, `kind`, a sentence as `text`, and its `fields`.

        `happened` is its `time`, but for a lost attempt, which is dated at its last sign of life.
        """
        return events_after(self, RunState())

    def logs(self) -> list[Json]:
        """What ranks and workers printed, in order of time: `time`, `source` and `text`."""
        return list(logs_after(self, {}))


# For outlast's own commands. As methods, these would be a promise to users.


def journal_of(run: Run) -> Journal:
    run._journal.refresh()
    return run._journal


def _standing(run: Run, stream: Callable[[int], str]) -> Iterator[Json]:
    return (
        row
        for attempt in list(journal_of(run).state.attempts)
        if attempt.void_after is None or attempt.void_after >= attempt.resumes
        for row in read_stream(run._store, stream(attempt.number))
        if attempt.void_after is None or row["step"] <= attempt.void_after
    )


def events_after(run: Run, state: RunState) -> Iterator[Json]:
    """The events after those in `state`, which is brought up to date as they are taken."""
    for number in range(state.entries + 1, journal_of(run).state.entries + 1):
        entry, time = read_entry(run._store, number)
        text = describe(entry, state)
        state.apply(entry, time)
        fields = json.loads(to_json(entry))
        happened = time
        if isinstance(entry, AttemptEnded):
            happened = last_seen(attempt := state.attempts[-1], attempt.progress)
            text += loss_text(lost_steps(state, attempt, attempt.progress), attempt.progress.step)
        event = {"number": number, "time": time, "happened": happened, "kind": type(entry).__name__}
        yield event | {"text": text, "fields": fields}


def logs_after(run: Run, cursor: dict[str, int]) -> Iterator[Json]:
    store = run._store
    tasks = {layout.attempt(attempt.number): f"attempt {attempt.number}" for attempt in journal_of(run).state.attempts}
    for name in store.names("evals"):
        tasks |= {f"evals/{name}/{number}": f"eval {name}" for number in store.names(f"evals/{name}")}
    tasks |= {f"{layout.EXPORT_TRIES}/{number}": "export" for number in store.names(layout.EXPORT_TRIES)}
    sources = {
        layout.log(path, process): f"{label} {process.replace('-', ' ')}" if process.startswith("rank") else label
        for path, label in tasks.items()
        for process in store.names(f"{path}/logs")
    }
    return (line | {"source": sources[folder]} for folder, line in merge_streams(store, sources, cursor))


def _usual(state: RunState) -> CheckpointCommitted | None:
    return ranking.chosen(state) or state.checkpoint(state.step)


def commit_at(run: Run, step: int | None) -> CheckpointCommitted:
    state = journal_of(run).state
    commit = _usual(state) if step is None else state.checkpoint(step)
    if commit and commit.step not in state.freed:
        return commit
    kept = ", ".join(str(checkpoint.step) for checkpoint in state.stored) or "none"
    if commit:
        fix = f"Use one of its exports, as with --export. Checkpoints kept: {kept}."
        raise InputError(f"outlast gc has freed the checkpoint of {run.path} at step {commit.step}. {fix}")
    raise InputError(f"{run.path} keeps no checkpoint{f' at step {step}' * (step is not None)}. Kept: {kept}.")


def export_named(run: Run, name: str) -> Result:
    published = published_exports(journal_of(run).state)
    if name not in published:
        raise InputError(f"{run.path} has no export named {name}. It has: {', '.join(published) or 'none'}.")
    return published[name]


def locate(run: str | os.PathLike[str]) -> str:
    """A path or URL as it is, or else the name's folder under ./runs."""
    run = os.fspath(run)
    named = Path("runs") / run
    is_name = "://" not in run and not (Path(run) / layout.JOURNAL).is_dir() and (named.is_dir() or "/" not in run)
    return str(named) if is_name else run


def open_run(run: str | os.PathLike[str]) -> Run:
    """Open a run by its folder, its URL, or its name under ./runs."""
    return Run(open_to_read(locate(run)))
