"""Ending a rank whose training thread has stalled, or that has outstayed its budget. This needs no storage."""

import faulthandler
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from outlast.runs.journal import messages


class Watchdog:
    """A thread that exits the process if `beat` stops rising for `limit_seconds`, or the `deadline` passes."""

    def __init__(self, limit_seconds: float, tick_seconds: float) -> None:
        self.limit_seconds = limit_seconds
        self.deadline = math.inf
        """A time on the monotonic clock."""
        self.beat = 0
        """The sign of life. The training thread raises it at every step, and it rises by itself in a declared wait."""
        self._tick_seconds = tick_seconds
        self._open_waits = 0
        self._ticked_seconds = 0.0
        self._allowed_until = math.inf
        """When the block of `allowing` must have ended, in ticked seconds."""
        threading.Thread(target=self._watch, name="outlast-watchdog", daemon=True).start()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Declare that the block may take any time, so that it is not taken for a hang. The deadline still applies."""
        self._open_waits += 1
        try:
            yield
        finally:
            self._open_waits -= 1
            self.beat += 1

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """Declare that the block may take up to `seconds`, and count it as a hang if it takes longer."""
        self._allowed_until = self._ticked_seconds + seconds
        try:
            with self.waiting():
                yield
        finally:
            self._allowed_until = math.inf

    def _watch(self) -> None:
        """Check the beat and the deadline at every tick, for as long as the process lives."""
        last_beat = self.beat
        silent_seconds = 0.0
        while True:
            time.sleep(self._tick_seconds)
            if self._open_waits:
                self.beat += 1
            beat = self.beat
            # Count ticks and not the clock, because a process that was paused as a whole has not hung.
            silent_seconds = silent_seconds + self._tick_seconds if beat == last_beat else 0
            last_beat = beat
            if silent_seconds > self.limit_seconds:
                _exit_with_stacks(messages.HUNG, f"No step has ended for {self.limit_seconds:g} s.")
            self._ticked_seconds += self._tick_seconds
            if self._ticked_seconds > self._allowed_until:
                _exit_with_stacks(messages.HUNG, "An eval has run for longer than its timeout.")
            if time.monotonic() > self.deadline:
                _exit_with_stacks(messages.OVER_BUDGET, "Training did not end inside its budget.")


def _exit_with_stacks(status: int, reason: str) -> NoReturn:
    """Print the reason and every thread's stack, and exit at once. It takes no lock that a stuck thread might hold."""
    with suppress(OSError):
        os.write(2, f"{reason} Every thread's stack follows.\n".encode())
        faulthandler.dump_traceback(2)
    os._exit(status)
