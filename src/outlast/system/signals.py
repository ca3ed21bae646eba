"""Stop signals, as flags."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from outlast.errors import OutlastError
from outlast.runs.journal.messages import STOPPED

# Wrappers such as make and uv pass on a Ctrl-C that the terminal has already sent to the whole group.
_ECHO_SECONDS = 0.1


class StoppedError(OutlastError):
    """The command ends early, and repeating it continues."""

    exit_status = STOPPED


class Signals:
    """The stop signals that have come. A handler only notes them."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self.at_once = False
        self.has_come = False
        """Whether this very process was sent one. `first` is also set for another node's."""
        self._interrupted: float | None = None

    def _note(self, number: int, _frame: object) -> None:
        self.first, self.has_come = self.first or signal.Signals(number), True
        if number == signal.SIGINT:
            self._interrupted = self._interrupted or time.monotonic()
            self.at_once = time.monotonic() - self._interrupted > _ECHO_SECONDS

    @contextmanager
    def caught(self) -> Iterator["Signals"]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) if in_main_thread else ()
        # A closed terminal is a stop too, unless nohup says otherwise.
        hangup = [signal.SIGHUP] if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
        before = {number: signal.signal(number, self._note) for number in (*numbers, *hangup)}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
