"""The supervisor's side of the trackers. Each tracker has a process of its own, so one that hangs delays nothing."""

import importlib.util
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outlast.errors import InputError
from outlast.job.settings.trackers import Trackers
from outlast.storage.store import Store
from outlast.text import needs_extra
from outlast.trackers import TRACKERS, files

log = logging.getLogger("outlast")
_CATCH_UP_SECONDS = 60


def check_trackers(trackers: Trackers) -> None:
    """Raise InputError if a tracker lacks its library or an environment variable, since no retry could mend that."""
    for name in trackers.names:
        extra = TRACKERS[name].extra
        if extra and not importlib.util.find_spec(extra):
            raise InputError(f"trackers.{name} {needs_extra(extra)}", f"trackers.{name}")
    for settings in trackers.sections:
        settings.check_environment()


@contextmanager
def feeding_trackers(trackers: Trackers, run_url: str) -> Iterator[None]:
    """Run a process for each tracker during the `with` block.

    If the block ends normally, the processes go on until they have sent the whole run. If it raises, they exit at once.
    """
    processes = [_TrackerProcess(run_url, name) for name in trackers.names]
    try:
        yield
        _finish_all(processes)
    finally:
        for process in processes:
            process.detach()


def catch_up_trackers(trackers: Trackers, store: Store, entries: int) -> None:
    """Send whatever the trackers lack of a finished run, whose journal has `entries` entries."""
    behind = [name for name in trackers.names if store.read_json(files.caught_up_path(name)) != entries]
    processes = [_TrackerProcess(store.url, name) for name in behind]
    _finish_all(processes, _CATCH_UP_SECONDS)
    for process in processes:
        process.detach()


def _finish_all(processes: list["_TrackerProcess"], timeout_seconds: float | None = None) -> None:
    """Ask the trackers to catch up, wait for them, and warn of any that is still behind.

    Without `timeout_seconds`, each tracker is given its own `finish_seconds`.
    """
    for process in processes:
        process.ask_to_finish()
    began = time.monotonic()
    for process in processes:
        deadline = began + (timeout_seconds or TRACKERS[process.name].finish_seconds)
        if not process.wait_until_finished(deadline):
            fix = "Repeating the command also catches up."
            log.warning("trackers.%s is behind, and goes on trying in the background. %s", process.name, fix)


class _TrackerProcess:
    """A running `python -m outlast.trackers`, whose errors are logged here as warnings."""

    def __init__(self, run_url: str, name: str) -> None:
        self.name = name
        self._run_url = run_url
        self._process: subprocess.Popen[bytes] | None = None
        self._reported_error = threading.Event()
        self._start()

    def ask_to_finish(self) -> None:
        """Tell the process to send the rest of the run and exit. A process that has died is started again first."""
        if not self._process or self._process.poll() is not None:
            self.detach()
            self._start()
        self._reported_error.clear()
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(b"\n")

    def wait_until_finished(self, deadline: float) -> bool:
        """Return whether the process sent everything. The wait ends early, with False, if it reports an error."""
        if not self._process:
            return False
        while self._process.poll() is None:
            if self._reported_error.wait(0.02) or time.monotonic() > deadline:
                return False
        return self._process.returncode == 0

    def detach(self) -> None:
        """Close the process's input. The process then exits, unless it has been asked to finish."""
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def _start(self) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "outlast.trackers", self._run_url, self.name],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            log.warning("trackers.%s could not be started: %s", self.name, error)
            return
        threading.Thread(target=self._log_errors, args=(self._process,), daemon=True).start()

    def _log_errors(self, process: subprocess.Popen[bytes]) -> None:
        """Log each distinct error that the process prints, until the process exits."""
        assert process.stdout
        logged = set()
        with process.stdout:
            for line in process.stdout:
                if line not in logged:
                    log.warning("trackers.%s: %s. The run is not affected.", self.name, line.decode().rstrip(".\n"))
                    logged.add(line)
                self._reported_error.set()
        process.wait()
