"""Turning the signals that ask a command to stop into flags, which it checks when that is safe."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from outlast.errors import OutlastError

# Wrappers such as make and uv pass on a Ctrl-C that the terminal has already sent to the whole process group.
# Two interrupts this close together are therefore one press of the keys.
_ECHO_SECONDS = 0.1


class StoppedError(OutlastError):
    """The command ended early on request, and repeating the command continues its work."""

    exit_status = 75


class Signals:
    """A record of the stop signals that have arrived. The signal handler does nothing but update this record."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        """The first stop signal. A launcher also sets this when the signal went to another node."""
        self.at_once = False
        """Whether the user has pressed Ctrl-C a second time, to stop without waiting for a save."""
        self.received_here = False
        """Whether this very process has received a stop signal."""
        self._first_interrupt_time: float | None = None

    @contextmanager
    def caught(self) -> Iterator[Self]:
        """Record stop signals during the block. Python lets only the main thread do so; elsewhere none is caught."""
        previous_handlers = {number: signal.signal(number, self._record) for number in _signals_to_catch()}
        try:
            yield self
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _record(self, number: int, _frame: object) -> None:
        if self.first is None:
            self.first = signal.Signals(number)
        self.received_here = True
        if number == signal.SIGINT:
            if self._first_interrupt_time is None:
                self._first_interrupt_time = time.monotonic()
            self.at_once = time.monotonic() - self._first_interrupt_time > _ECHO_SECONDS


def _signals_to_catch() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    # Closing the terminal stops the command too, unless it runs under nohup.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers
