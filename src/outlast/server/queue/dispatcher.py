"""The loop that starts queued runs, and charges for the runs that have ended.

It acts only on the database, the runs' journals and their lock files, so a new server takes up exactly where a killed
one left off.
"""

import logging
import subprocess
import threading
from collections import Counter

import sqlalchemy as sa

from outlast.errors import DamagedError, InputError, StorageError
from outlast.launchers import LAUNCHERS
from outlast.runs import layout, lease
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.runs.views.status import open_progress
from outlast.server.config import ServerConfig
from outlast.server.queue import fair_share, ledger, processes
from outlast.server.queue.database import RunRow
from outlast.storage.store import Store

log = logging.getLogger("outlast")
MAX_STARTS_WITHOUT_PROGRESS = 5
_FAILED_EXIT_STATUSES = (1, 2)


class Dispatcher:
    """Keeps one `outlast run` process alive for each run that holds slots, and gives free slots to waiting runs."""

    def __init__(self, config: ServerConfig, engine: sa.Engine) -> None:
        self._config = config
        self._engine = engine
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        """The processes that this server has started, by run. An earlier server may have started others."""
        self._start_counts: Counter[tuple[str, int]] = Counter()
        """How often each run has been started, by the run's id and the number of checkpoints that it had by then."""
        self._wake = threading.Event()
        self._should_stop = threading.Event()

    def run(self) -> None:
        """Call `tick` a few times a second, through any error, until `stop` is called."""
        while not self._should_stop.is_set():
            self._wake.clear()
            try:
                self.tick()
            except sa.exc.DBAPIError as error:
                log.warning("The database does not answer (%s). Runs go on.", str(error.orig).partition("\n")[0])
                self._should_stop.wait(2)
            except Exception:
                log.exception("The queue could not be served. Trying again.")
                self._should_stop.wait(2)
            self._should_stop.wait(0.05)  # A burst of submissions is then met by a few ticks, and not by one each.
            self._wake.wait(0.25)

    def wake(self) -> None:
        """Make the next tick come soon, because the queue has changed."""
        self._wake.set()

    def stop(self) -> None:
        """Make `run` return after its current tick. The runs' processes go on."""
        self._should_stop.set()
        self._wake.set()

    def tick(self) -> None:
        """Look after every run that holds slots, and then give the free slots to the runs whose turn it is."""
        for run in ledger.unfinished(self._engine):
            if run.state != "running":
                continue
            try:
                self._look_after(run)
            except (OSError, StorageError) as error:
                log.warning("%s of %s: %s Trying again.", run.id, run.user, error)
        for run, slots in fair_share.runs_to_start(ledger.unfinished(self._engine), self._config.slots):
            # This only marks the run as running. The next tick finds it without a process, and starts one.
            if ledger.start(self._engine, run, slots):
                self.wake()

    def _look_after(self, run: RunRow) -> None:
        """Stop a run that has been cancelled. If the run has no process, either end its turn or start a process."""
        child = self._children.get(run.id)
        is_child_running = child is not None and child.poll() is None
        has_process = is_child_running or processes.is_alive(self._config, run.id)
        if has_process and not run.cancelled:
            return
        try:
            store = self._config.store(run.id)
            state = Journal.open(store).state
        except (DamagedError, InputError) as error:
            if not has_process:
                self._end_turn(run, "failed", str(error), used_seconds=0)
            return
        if run.cancelled:
            self._ask_to_stop(run, store, state, has_process)
        if not has_process and not lease.is_supervised(store, state):
            self._end_turn_or_start(run, store, state, child.returncode if child else None)

    def _ask_to_stop(self, run: RunRow, store: Store, state: RunState, has_process: bool) -> None:
        """Leave a stop request for the run's supervisor. A process that is still in set-up reads none, so signal it."""
        if state.queued or lease.is_supervised(store, state):
            lease.ask_to_stop(store, state)
        elif has_process:
            processes.terminate(self._config, run.id)

    def _end_turn_or_start(self, run: RunRow, store: Store, state: RunState, exit_status: int | None) -> None:
        """Charge for a run that has no process, if it is over. Otherwise start a process for it.

        `exit_status` is that of the run's last process, if this server started that process.
        """
        has_written_this_turn = state.entries > run.old_entries
        ended = state.ended if has_written_this_turn else None
        used_seconds = state.used_seconds + open_progress(store, state).seconds
        keeps_dying = self._start_counts[run.id, state.commits] >= MAX_STARTS_WITHOUT_PROGRESS
        if ended and ended.state != "stopped":
            self._end_turn(run, ended.state, ended.message, used_seconds)
        elif run.cancelled and not state.queued:  # A job that waits in a scheduler needs a process to take it out.
            self._end_turn(run, "stopped", "Cancelled", used_seconds)
        elif ended and _was_stopped_on_purpose(store, state):
            self._end_turn(run, "stopped", ended.message.partition(". Repeat")[0], used_seconds)
        elif exit_status in _FAILED_EXIT_STATUSES or keeps_dying:
            self._ask_to_stop(run, store, state, has_process=False)
            message = processes.last_output(self._config, run.id) or "Its process kept dying."
            self._end_turn(run, "failed", message, used_seconds)
        else:
            # The run was never started, was killed, or was stopped by a signal that its user did not mean, as at a
            # reboot.
            self._start_counts[run.id, state.commits] += 1
            self._start_process(run)

    def _start_process(self, run: RunRow) -> None:
        stored_job = ledger.job_of(self._engine, run.id)
        self._children[run.id] = processes.launch(self._config, run.id, stored_job, run.slots)
        log.info("%s of %s: started.", run.id, run.user)

    def _end_turn(self, run: RunRow, final_state: str, message: str, used_seconds: float) -> None:
        """Charge for a run and free its slots, and forget what this dispatcher knew of its processes."""
        self._children.pop(run.id, None)
        for key in [key for key in self._start_counts if key[0] == run.id]:
            del self._start_counts[key]
        ledger.settle(self._engine, run, final_state, message, used_seconds)
        log.info("%s of %s: %s.", run.id, run.user, final_state)


def _was_stopped_on_purpose(store: Store, state: RunState) -> bool:
    """Return whether a stopped run should stay stopped.

    It should after `outlast stop`. It should also under a scheduler, which itself restarts a job that was preempted.
    """
    if LAUNCHERS[state.job["compute"]["launcher"]].scheduler:
        return True
    return bool(store.read_json(layout.stop_request(state.claim)))
