"""A one-line progress report for work that takes long, such as tokenizing or downloading."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from outlast.text import duration_text

ShowProgress = Callable[[str, bool], None]
"""Takes a line of progress, and whether the work is now done. Each line replaces the one before."""

_REDRAW_SECONDS = 0.5
_LOG_SECONDS = 5
_CLEAR_LINE = "\r\x1b[K"
_show: ContextVar[ShowProgress | None] = ContextVar("show_progress", default=None)


@contextmanager
def reported_to(show: ShowProgress) -> Iterator[None]:
    """Send the lines of every `Progress` that is created within the block to `show`, in place of stderr."""
    token = _show.set(show)
    try:
        yield
    finally:
        _show.reset(token)


class Progress:
    """Reports how much of some work is done, and how long the rest will take. Work that ends quickly shows nothing.

    The line goes to stderr, unless `reported_to` says otherwise. It is redrawn on a terminal, and repeated every few
    seconds in a log.
    """

    def __init__(self, what: str, total_bytes: int) -> None:
        self._what = what
        self._total_bytes = max(total_bytes, 1)
        show = _show.get()
        if show is None and sys.stderr.isatty():
            show = _redraw_on_terminal
        self._show = show or _print_to_log
        self._interval = _REDRAW_SECONDS if show else _LOG_SECONDS
        self._started_at = time.monotonic()
        self._shown_at = self._started_at

    def update(self, done_bytes: int, counts: str) -> None:
        """Show the share that is done and the text `counts`, unless a line was shown a moment ago."""
        now = time.monotonic()
        if now - self._shown_at < self._interval:
            return
        self._shown_at = now
        share = min(max(done_bytes, 1) / self._total_bytes, 1)
        seconds_left = (now - self._started_at) * (1 - share) / share
        self._show(f"{self._what}: {share:.0%}, {counts}, {duration_text(seconds_left)} left", False)

    def finish(self, counts: str) -> None:
        """Show the final `counts` and the time taken, if the work lasted long enough for any line to be shown."""
        if self._shown_at != self._started_at:
            self._show(f"{self._what}: {counts} in {duration_text(time.monotonic() - self._started_at)}", True)


def _redraw_on_terminal(line: str, done: bool) -> None:
    print(_CLEAR_LINE + line, end="\n" if done else "", file=sys.stderr, flush=True)


def _print_to_log(line: str, done: bool) -> None:
    print(line, file=sys.stderr, flush=True)
