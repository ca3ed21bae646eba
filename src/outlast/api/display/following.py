"""Feeding a display from a run's folder, so that the view is the same under every launcher."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outlast.api.display.interface import Display, RunProgress
from outlast.errors import OutlastError
from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import RunReader
from outlast.runs.views.status import open_progress, speed_of
from outlast.storage.polling import intervals
from outlast.storage.store import open_to_read
from outlast.storage.streams import read_stream

log = logging.getLogger("outlast")
LOOP_OUTPUT = "  | "
"""Begins each event that is a line which the user's own loop printed."""
_SHOWN_EVENTS = {"Queued", "AttemptStarted", "AttemptEnded", "CheckpointDamaged", "TryEnded", "Warned"}
_LAST_UPDATE_SECONDS = 3


@contextmanager
def following(url: str, display: Display) -> Iterator[None]:
    """Show on `display` what happens in the run at `url` during the block. The run need not exist yet."""
    follower = _Follower(url, display)
    display.run_followed(url)
    done = threading.Event()
    thread = threading.Thread(target=follower.follow, args=(done,), name="outlast-display", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_LAST_UPDATE_SECONDS)
        display.run_left()


class _Follower:
    """Reads what is new in a run's folder, and tells a display."""

    def __init__(self, url: str, display: Display) -> None:
        self._store = open_to_read(url)
        self._display = display
        self._reader: RunReader | None = None
        self._state: RunState | None = None
        """The run's state as far as the display has been told. What happened before the first look is not shown."""
        self._log_cursor: dict[str, int] = {}
        self._last_result = ""
        self._followed_since = time.time()

    def follow(self, done: threading.Event) -> None:
        """Update the display until `done` is set, and once more after that."""
        pause = intervals(self._store).followers
        if self._store.is_local:
            pause /= 2
        while True:
            is_last = done.is_set()
            try:
                # Trouble with the folder is the supervisor's to report, and a closed pipe must not end the run.
                with suppress(OutlastError, OSError):
                    self._update()
            except Exception:  # The caller's own display can raise anything.
                log.exception("The display failed, and shows nothing more. The run goes on.")
                return
            if is_last:
                return
            done.wait(pause)

    def _update(self) -> None:
        if self._state is None:
            self._state = Journal.open(self._store).state
        if self._reader is None:
            self._reader = RunReader(self._store)
        self._show_events(self._reader, self._state)
        self._show_loop_output(self._state)
        self._display.run_progress(self._progress(self._state))

    def _show_events(self, reader: RunReader, state: RunState) -> None:
        changes_seen = len(state.changes)
        for event in reader.events_after(state):
            if event["kind"] == "AttemptEnded":
                self._show_loop_output(state)
            if event["kind"] == "TryEnded" and event["fields"]["outcome"] == "completed":
                self._last_result = event["text"]
            affects_exactness = len(state.changes) != changes_seen
            changes_seen = len(state.changes)
            chose_lr = event["kind"] == "FactsRecorded" and "lr_search" in event["fields"]["facts"]
            if affects_exactness or chose_lr or event["kind"] in _SHOWN_EVENTS:
                self._display.run_event(event["text"])

    def _show_loop_output(self, state: RunState) -> None:
        """Show what rank 0 has printed, which people who write their own loop expect to see."""
        if not state.job.get("entrypoint") or not state.attempts:
            return
        if state.attempts[-1].started >= self._followed_since:
            path = layout.log(layout.attempt(len(state.attempts)), "rank-0")
            for line in read_stream(self._store, path, self._log_cursor):
                self._display.run_event(LOOP_OUTPUT + line["text"])

    def _progress(self, state: RunState) -> RunProgress:
        progress = open_progress(self._store, state)
        return RunProgress(
            path=self._store.url,
            attempt=state.attempt.number if state.attempt else None,
            step=progress.step if progress else state.step,
            steps=state.metadata.steps,
            metrics={name: value for name, value in progress.metrics.items() if name not in ("step", "time")},
            speed=speed_of(state, progress),
            saved_step=state.step if state.checkpoints else None,
            saved_at=state.last_commit,
            last_result=self._last_result,
            running=[f"{started.work.kind} {started.work.name}" for started in state.running],
        )
