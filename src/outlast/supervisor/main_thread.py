"""The supervisor's main thread, which acts on signals and the budget's kill timer, and never waits for storage."""

import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress

from outlast.errors import InputError, OutlastError
from outlast.runs import lease
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.supervisor.loop import Supervisor
from outlast.system.signals import Signals, StoppedError
from outlast.system.threads import in_background

# How long the loop gets to record the end, after the ranks have been killed for the budget.
_RECORDING_SECONDS = 3


def run_supervisor(supervisor: Supervisor, journal: Journal, signals: Signals) -> RunEnded:
    """Run the supervisor's loop and the renewal of its lease in other threads, and return the run's last entry.

    All ranks and workers are killed on the way out, however the loop ends.
    """

    def run_loop() -> RunEnded:
        try:
            return supervisor.run()
        except InputError as error:
            return supervisor.fail(error)

    loop = in_background(run_loop)
    done = threading.Event()
    in_background(lambda: _keep_lease(journal, done))
    try:
        while not wait([loop], timeout=0.1).done:
            _act_on_signals(supervisor, signals, loop)
            _enforce_budget(supervisor)
        return loop.result()
    finally:
        done.set()
        supervisor.kill_all()


def _act_on_signals(supervisor: Supervisor, signals: Signals, loop: Future[RunEnded]) -> None:
    """Ask for a save and a stop at the first signal, and kill everything at a second Ctrl-C."""
    if signals.first:
        supervisor.stop(f"Stopped by {signals.first.name}")
    if signals.at_once:
        supervisor.kill_all()
        if not wait([loop], timeout=1).done:
            raise StoppedError("Stopped at once. Repeat the command to continue from the last commit.")


def _enforce_budget(supervisor: Supervisor) -> None:
    """Kill ranks that have outstayed the budget, and give up on a loop that cannot record that."""
    kill_time = supervisor.kill_time
    if not kill_time or time.monotonic() <= kill_time:
        return
    supervisor.kill_ranks_for_budget()
    if time.monotonic() > kill_time + _RECORDING_SECONDS:
        supervisor.stop("Out of budget")
        raise StoppedError("The budget is used up and the ranks are killed, but storage does not answer.")


def _keep_lease(journal: Journal, done: threading.Event) -> None:
    """Renew this supervisor's lease until `done` is set, unless a rival has claimed the run."""
    claim = journal.state.claim
    while not done.wait(lease.RENEW_SECONDS):
        with suppress(OutlastError):
            journal.check_not_claimed()
            lease.renew(journal.store, claim)
