"""The view of a run while `outlast run` is at work. It reads the run folder, so it is the same under every launcher."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from outlast.cli.summary import speed_text
from outlast.errors import OutlastError
from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import Run, events_after
from outlast.runs.views.status import open_progress, speed_of
from outlast.storage.polling import intervals
from outlast.storage.store import open_to_read
from outlast.storage.streams import read_stream
from outlast.text import clock_text, metrics_text, plain

_LINE_EVERY_SECONDS = 10
_SHOWN = {"Queued", "AttemptStarted", "AttemptEnded", "CheckpointDamaged", "TryEnded", "Warned"}


@contextmanager
def watching(url: str) -> Iterator[None]:
    view, done = _View(url), threading.Event()
    thread = threading.Thread(target=view.follow, args=(done,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(3)
        view.closing.close()


class _View:
    """A panel that is redrawn on a terminal, and plain lines elsewhere."""

    def __init__(self, url: str) -> None:
        self._store, self._interactive = open_to_read(url), sys.stdout.isatty()
        self._run: Run | None = None
        self._state: RunState | None = None
        self._cursor: dict[str, int] = {}
        self._last_eval, self._opened = "", time.time()
        self._printed = (0.0, 0)
        self._live: Any = None
        self.closing = ExitStack()

    def follow(self, done: threading.Event) -> None:
        while True:
            last = done.is_set()
            # Trouble with the folder is the supervisor's to report, and a closed pipe must not end the run.
            with suppress(OutlastError, OSError):
                self._update()
            if last:
                return
            done.wait(intervals(self._store).followers / (2 if self._interactive and self._store.is_local else 1))

    def _update(self) -> None:
        state = self._state = self._state or Journal.open(self._store).state
        self._run = self._run or Run(self._store)
        changes = len(state.changes)
        for event in events_after(self._run, state):
            if event["kind"] == "AttemptEnded":
                self._print_output(state)
            if event["kind"] == "TryEnded" and event["fields"]["outcome"] == "completed":
                self._last_eval = event["text"]
            if changes != (changes := len(state.changes)) or event["kind"] in _SHOWN:
                self._print(event["text"])
        self._print_output(state)
        if not state.attempt:
            if self._live:
                self._draw([f"{started.work.kind} {started.work.name} is running" for started in state.running])
            return
        progress = open_progress(self._store, state)
        step, steps = progress.step if progress else state.step, state.known.steps
        latest = {name: value for name, value in progress.metrics.items() if name not in ("step", "time")}
        latest = {name: latest[name] for name in ("reward", "loss", "lr") if name in latest} or latest
        speed = speed_text(speed_of(state, progress) | {"matrix_share": None})
        where = f"step {step}" + f"/{steps}" * bool(steps)
        line = "  ".join(filter(None, (where, metrics_text(latest, 4), speed))) if latest else "setting up"
        if self._interactive:
            filled = round(30 * min(1, step / steps)) if steps else 0
            ago = f", {clock_text(max(0, time.time() - state.last_commit))} ago" if state.last_commit else ""
            commit = f"last commit: step {state.step}{ago}" if state.checkpoints else "no commit yet"
            self._draw([f"{'█' * filled}{'░' * (30 - filled)}  " * bool(steps) + line, commit, self._last_eval])
        elif latest and step != self._printed[1] and time.monotonic() - self._printed[0] > _LINE_EVERY_SECONDS:
            self._printed = (time.monotonic(), step)
            self._print(line + f"; last commit: step {state.step}" * bool(state.checkpoints))

    def _print_output(self, state: RunState) -> None:
        """People who write their own loop expect to see what it prints."""
        if state.job.get("entrypoint") and state.attempts and state.attempts[-1].started >= self._opened:
            for line in read_stream(
                self._store, layout.log(layout.attempt(len(state.attempts)), "rank-0"), self._cursor
            ):
                self._print(f"  | {line['text']}")

    def _print(self, text: str) -> None:
        if self._live:
            self._live.console.print(plain(text), markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            print(plain(text), flush=True)

    def _draw(self, lines: list[str]) -> None:
        from rich.live import Live
        from rich.text import Text

        self._live = self._live or self.closing.enter_context(Live(auto_refresh=False, transient=True))
        self._live.update(Text(plain("\n".join(filter(None, lines))), no_wrap=True, overflow="ellipsis"), refresh=True)
