"""Ends a rank whose training thread has stalled, or that has outstayed its budget. It needs no storage."""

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
    def __init__(self, limit_seconds: float, tick_seconds: float) -> None:
        self.limit_seconds = limit_seconds
        self.deadline = math.inf
        self.beat = 0
        """Rises with every step, and during a declared wait."""
        self._waits, self._tick_seconds = 0, tick_seconds
        threading.Thread(target=self._run, name="outlast-watchdog", daemon=True).start()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self.beat += 1

    def _run(self) -> None:
        seen, silent = self.beat, 0.0
        while True:
            time.sleep(self._tick_seconds)
            self.beat += bool(self._waits)
            # Ticks, not the clock: a process that was paused as a whole has not hung.
            seen, silent = self.beat, silent + self._tick_seconds if self.beat == seen else 0
            if silent > self.limit_seconds:
                _exit(messages.HUNG, f"No step has ended for {self.limit_seconds:g} s. Every thread's stack follows.")
            if time.monotonic() > self.deadline:
                _exit(messages.OVER_BUDGET, "Training did not end inside its budget. Every thread's stack follows.")


def _exit(status: int, reason: str) -> NoReturn:
    with suppress(OSError):
        os.write(2, f"{reason}\n".encode())
        faulthandler.dump_traceback(2)
    os._exit(status)
