"""The supervisor's main thread: signals, the lease and the budget's kill timer, none of which waits for storage."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress

from outlast.errors import DamagedError, InputError, OutlastError
from outlast.runs import lease
from outlast.runs.entries import Claimed, RunEnded
from outlast.runs.journal import Journal, read_entry
from outlast.runs.tasks import STOPPED
from outlast.supervisor.loop import Supervisor

# Wrappers such as make and uv pass on a Ctrl-C that the terminal has already sent to the whole group.
_ECHO_SECONDS = 0.1
_LAST_WORDS_SECONDS = 3


class StoppedError(OutlastError):
    """The command ends early, and repeating it continues."""

    exit_status = STOPPED


class Signals:
    """The stop signals that have come. A handler only notes them."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self.at_once = False
        self._interrupted: float | None = None

    def _note(self, number: int, _frame: object) -> None:
        self.first = self.first or signal.Signals(number)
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


def in_background(function: Callable[[], object]) -> Future:
    """Unlike an executor's, this thread cannot keep the process from exiting."""
    future: Future = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def guard(supervisor: Supervisor, journal: Journal, signals: Signals) -> RunEnded:
    def supervise() -> RunEnded:
        try:
            return supervisor.run()
        except InputError as error:
            return supervisor.fail(error)

    result, done = in_background(supervise), threading.Event()
    in_background(lambda: _keep_lease(journal, done))
    try:
        while not wait([result], timeout=0.1).done:
            if signals.first:
                supervisor.stop(f"Stopped by {signals.first.name}")
            if signals.at_once:
                supervisor.kill_all()
                if not wait([result], timeout=1).done:
                    raise StoppedError("Stopped at once. Repeat the command to continue from the last commit.")
            if (kill_time := supervisor.kill_time) and time.monotonic() > kill_time:
                supervisor.kill_ranks_for_budget()
                if time.monotonic() > kill_time + _LAST_WORDS_SECONDS:
                    supervisor.stop("Out of budget")
                    raise StoppedError("The budget is used up and the ranks are killed, but storage does not answer.")
        return result.result()
    finally:
        done.set()
        supervisor.kill_all()


def _keep_lease(journal: Journal, done: threading.Event) -> None:
    claim = journal.state.claim
    while not done.wait(lease.RENEW_SECONDS):
        with suppress(DamagedError):  # no further entry, as it should be
            if isinstance(read_entry(journal.store, journal.state.entries + 1)[0], Claimed):
                return
        with suppress(OutlastError):
            lease.renew(journal.store, claim)
