"""The process that feeds one tracker from a run folder: `python -m outlast.trackers RUN NAME`.

Its standard input comes from the supervisor. A line there asks the process to catch up and exit, and an end of input
without a line makes it exit at once. It prints one line to its standard output for each failure.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from pkgutil import resolve_name

from tenacity import RetryCallState, Retrying, wait_exponential

from outlast.errors import OutlastError
from outlast.job.settings.trackers import Trackers
from outlast.runs import lease
from outlast.runs.journal.entries import Holder
from outlast.runs.journal.journal import Journal
from outlast.storage.polling import intervals
from outlast.storage.store import Store, open_to_read
from outlast.system.processes import wait_for_exit
from outlast.system.secrets import masker
from outlast.trackers import TRACKERS, Tracker, files

MAX_RETRY_PAUSE_SECONDS = 10.0
LINGER_SECONDS = 600.0
"""How long the process goes on trying after the supervisor has asked it to finish."""
_MAX_ERROR_CHARACTERS = 500


class Feeder:
    """Passes each new state of a run to one tracker, and tries again after any error."""

    def __init__(self, store: Store, name: str, error_descriptor: int) -> None:
        self._store = store
        self._name = name
        self._error_descriptor = error_descriptor
        self._journal: Journal | None = None
        self._tracker: Tracker | None = None
        self._has_taken_over = False
        self._mask_secrets = masker(os.environ)
        self._should_finish = threading.Event()
        self._wake = threading.Event()

    def run(self) -> None:
        """Poll the run until `ask_to_finish` has been called and the tracker has everything."""
        poll_seconds = intervals(self._store).followers
        with_retries = Retrying(
            wait=wait_exponential(multiplier=2 * poll_seconds, max=MAX_RETRY_PAUSE_SECONDS),
            before_sleep=self._report_failure,
            sleep=self._pause,
        )
        while not with_retries(self._send_news):
            self._pause(poll_seconds)

    def ask_to_finish(self) -> None:
        self._should_finish.set()
        self._wake.set()

    def _pause(self, seconds: float) -> None:
        """Sleep, but wake early if the feeder is asked to finish."""
        self._wake.wait(seconds)

    def _send_news(self) -> bool:
        """Give the tracker the run's latest state. Return whether that was the last time, and the tracker is closed."""
        self._wake.clear()
        # Read before the journal is, so that the last round sees every entry that was written before the request.
        is_last_round = self._should_finish.is_set()
        if self._journal is None:
            self._journal = Journal.open(self._store)
        self._journal.refresh()
        state = self._journal.state
        settings = Trackers.model_validate(state.job["trackers"])
        self._mask_secrets = masker(os.environ, settings.secrets)
        if not self._has_taken_over:
            _take_over(self._store, self._name)
            self._has_taken_over = True
        if self._tracker is None:
            tracker_class = resolve_name(TRACKERS[self._name].class_path)
            self._tracker = tracker_class(self._store, state, getattr(settings, self._name))
        self._tracker.send(state)
        if is_last_round:
            self._tracker.close(state)
            self._store.write_json(files.caught_up_path(self._name), state.entries, durable=False)
        return is_last_round

    def _report_failure(self, call: RetryCallState) -> None:
        """Drop the tracker that has just failed, and tell the supervisor why, in one line with no secret in it."""
        self._tracker = None
        assert call.outcome
        error = call.outcome.exception()
        message = self._mask_secrets(str(error) or type(error).__name__)
        line = " ".join(message.split())[:_MAX_ERROR_CHARACTERS]
        with suppress(BrokenPipeError):
            os.write(self._error_descriptor, line.encode(errors="replace") + b"\n")


def main(run_url: str, name: str) -> None:
    # A tracker's library and its child processes print too, and only our own lines are meant for the supervisor.
    to_supervisor = os.dup(1)
    from_supervisor = os.dup(0)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    feeder = Feeder(open_to_read(run_url), name, to_supervisor)
    threading.Thread(target=_obey_supervisor, args=(from_supervisor, feeder), daemon=True).start()
    feeder.run()


def _obey_supervisor(descriptor: int, feeder: Feeder) -> None:
    """End this process as soon as the supervisor goes away, or `LINGER_SECONDS` after it has asked us to finish."""
    if os.read(descriptor, 1):
        feeder.ask_to_finish()
        time.sleep(LINGER_SECONDS)
    os._exit(1)


def _take_over(store: Store, name: str) -> None:
    """Record this process as the one that feeds the tracker, and give the previous one time to notice and exit.

    The process of an earlier supervisor may still be trying to deliver, and two senders would deliver events twice.
    """
    previous_owner = store.read_json(files.owner_path(name))
    this_process = lease.this_process()
    store.write_json(files.owner_path(name), this_process, durable=False)
    threading.Thread(target=_exit_when_replaced, args=(store, name, this_process), daemon=True).start()
    if previous_owner and previous_owner != this_process and lease.is_here(previous_owner):
        wait_for_exit(previous_owner["pid"], 2 * intervals(store).followers)


def _exit_when_replaced(store: Store, name: str, this_process: Holder) -> None:
    """End this process when another one takes the tracker over, or when the run is deleted."""
    while True:
        time.sleep(intervals(store).followers)
        with suppress(OutlastError):
            if store.read_json(files.owner_path(name)) != this_process:
                os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
