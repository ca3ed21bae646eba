"""The supervisor's main thread: signals, the lease and the budget's kill timer, none of which waits for storage."""

import threading
import time
from concurrent.futures import wait
from contextlib import suppress

from outlast.errors import InputError, OutlastError
from outlast.runs import lease
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.supervisor.loop import Supervisor
from outlast.system.signals import Signals, StoppedError
from outlast.system.threads import in_background

_LAST_WORDS_SECONDS = 3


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
        with suppress(OutlastError):
            journal.check_not_claimed()
            lease.renew(journal.store, claim)
