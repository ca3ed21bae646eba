"""Starting queued runs, and charging ended ones. It acts on the database, the journals and the locks alone, so a
new server takes up exactly where a killed one left off."""

import logging
import subprocess
import threading
import time
from collections import Counter

import sqlalchemy as sa

from outlast.errors import DamagedError, InputError, StorageError
from outlast.launchers import LAUNCHERS
from outlast.runs import layout, lease
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.runs.views.status import open_progress
from outlast.server.queue import fair_share, ledger, processes
from outlast.server.rules import Rules
from outlast.storage.store import Store

log = logging.getLogger("outlast")
MOST_FRUITLESS_STARTS = 5


class Dispatcher:
    def __init__(self, rules: Rules, engine: sa.Engine) -> None:
        self._rules, self._engine = rules, engine
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._starts: Counter[tuple[str, int]] = Counter()
        """By run and number of commits. A process that keeps dying with nothing new committed is given up."""
        self.wake = threading.Event()

    def run(self) -> None:
        while True:
            self.wake.clear()
            try:
                self.tick()
            except sa.exc.DBAPIError as error:
                log.warning("The database does not answer (%s). Runs go on.", str(error.orig).partition("\n")[0])
                time.sleep(2)
            except Exception:
                log.exception("The queue could not be served. Trying again.")
                time.sleep(2)
            time.sleep(0.05)  # so that a burst of submissions is met by a few ticks
            self.wake.wait(0.25)

    def tick(self) -> None:
        for run in ledger.unfinished(self._engine):
            try:
                if run.state == "running":
                    self._tend(run)
            except (OSError, StorageError) as error:
                log.warning("%s of %s: %s Trying again.", run.id, run.user, error)
        for run, slots in fair_share.to_start(ledger.unfinished(self._engine), self._rules.slots):
            # Record first: a run that is marked running and has no process is started by the next tick.
            if ledger.start(self._engine, run, slots):
                self.wake.set()

    def _tend(self, run: sa.Row) -> None:
        child = self._children.get(run.id)
        alive = (child is not None and child.poll() is None) or processes.is_alive(self._rules, run.id)
        if alive and not run.cancelled:
            return
        try:
            store = self._rules.store(run.id)
            state = Journal.open(store).state
        except (DamagedError, InputError) as error:
            if not alive:
                self._settle(run, "failed", str(error), 0)
            return
        if run.cancelled:
            self._stop(run, store, state, alive)
        if not alive and not lease.is_supervised(store, state):
            self._end_or_start(run, store, state, child.returncode if child else None)

    def _stop(self, run: sa.Row, store: Store, state: RunState, alive: bool) -> None:
        if state.queued or lease.is_supervised(store, state):
            lease.ask_to_stop(store, state)
        elif alive:  # in set-up, which reads no request
            processes.terminate(self._rules, run.id)

    def _end_or_start(self, run: sa.Row, store: Store, state: RunState, exit_status: int | None) -> None:
        ended = state.ended if state.entries > run.old_entries else None
        used = state.used_seconds + open_progress(store, state).seconds
        if ended and ended.state != "stopped":
            self._settle(run, ended.state, ended.message, used)
        elif run.cancelled and not state.queued:  # A job that waits in a scheduler needs a process to take it out.
            self._settle(run, "stopped", "Cancelled", used)
        elif ended and _was_meant(store, state):
            self._settle(run, "stopped", ended.message.partition(". Repeat")[0], used)
        elif exit_status in (1, 2) or self._starts[run.id, state.commits] >= MOST_FRUITLESS_STARTS:
            self._stop(run, store, state, alive=False)
            self._settle(run, "failed", processes.last_output(self._rules, run.id) or "Its process kept dying.", used)
        else:
            # Never started, killed, or stopped by a signal that was not its user's wish, as at a reboot.
            self._starts[run.id, state.commits] += 1
            self._launch(run)

    def _launch(self, run: sa.Row) -> None:
        self._children[run.id] = processes.launch(self._rules, run.id, ledger.job_of(self._engine, run.id), run.slots)
        log.info("%s of %s: started.", run.id, run.user)

    def _settle(self, run: sa.Row, state: str, message: str, used_seconds: float) -> None:
        self._children.pop(run.id, None)
        self._starts = Counter({key: count for key, count in self._starts.items() if key[0] != run.id})
        ledger.settle(self._engine, run, state, message, used_seconds)
        log.info("%s of %s: %s.", run.id, run.user, state)


def _was_meant(store: Store, state: RunState) -> bool:
    """Whether a stop came from `outlast stop`, or from a scheduler, which starts a job again when it should."""
    return bool(
        LAUNCHERS[state.job["compute"]["launcher"]].scheduler or store.read_json(layout.stop_request(state.claim))
    )
