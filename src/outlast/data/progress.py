"""Showing how far the preparing of data has come."""

import sys
import time

from outlast.text import clock_text


class Progress:
    """One line on stderr for work that takes long: redrawn on a terminal, and repeated now and then in a log."""

    def __init__(self, what: str, total_bytes: int) -> None:
        self.what, self.total_bytes = what, max(total_bytes, 1)
        self.terminal = sys.stderr.isatty()
        self.start = self.shown = time.monotonic()

    def update(self, done_bytes: int, counts: str) -> None:
        now = time.monotonic()
        if now - self.shown >= (0.5 if self.terminal else 5):
            self.shown, share = now, min(max(done_bytes, 1) / self.total_bytes, 1)
            self._print(f"{share:.0%}, {counts}, {clock_text((now - self.start) * (1 - share) / share)} left", False)

    def finish(self, counts: str) -> None:
        if self.shown != self.start:
            self._print(f"{counts} in {clock_text(time.monotonic() - self.start)}", True)

    def _print(self, text: str, last: bool) -> None:
        start, end = ("\r\x1b[K", "\n" if last else "") if self.terminal else ("", "\n")
        print(f"{start}{self.what}: {text}", end=end, file=sys.stderr, flush=True)
