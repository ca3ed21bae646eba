"""The supervisor's side of the trackers. Each has a process of its own, so one that hangs holds up nothing."""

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
    """Refuse what no later try could mend."""
    for name in trackers.names:
        if (extra := TRACKERS[name].extra) and not importlib.util.find_spec(extra):
            raise InputError(f"trackers.{name} {needs_extra(extra)}", f"trackers.{name}")
    for settings in trackers.sections:
        settings.check_environment()


@contextmanager
def feeding_trackers(trackers: Trackers, run: str) -> Iterator[None]:
    """Feed the trackers while the body runs. If it returns, they go on to the run's end; if it raises, they stop."""
    processes = [_Process(run, name) for name in trackers.names]
    try:
        yield
        _finish(processes, None)
    finally:
        for process in processes:
            process.let_go()


def catch_up_trackers(trackers: Trackers, store: Store, entries: int) -> None:
    """Send whatever the trackers lack of a finished run, whose journal has `entries` entries."""
    behind = [name for name in trackers.names if store.read_json(files.caught_up(name)) != entries]
    processes = [_Process(store.url, name) for name in behind]
    _finish(processes, _CATCH_UP_SECONDS)
    for process in processes:
        process.let_go()


def _finish(processes: list["_Process"], seconds: float | None) -> None:
    for process in processes:
        process.ask_to_finish()
    began = time.monotonic()
    for process in processes:
        if not process.wait_until(began + (seconds or TRACKERS[process.name].end_seconds)):
            fix = "Repeating the command also catches up."
            log.warning("trackers.%s is behind, and goes on trying in the background. %s", process.name, fix)


class _Process:
    """Its input is a lifeline: a line asks it to finish, and an end without one to exit. It prints each failure."""

    def __init__(self, run: str, name: str) -> None:
        self.name, self._run = name, run
        self._process: subprocess.Popen[bytes] | None = None
        self._failed = threading.Event()
        self._start()

    def ask_to_finish(self) -> None:
        if not self._process or self._process.poll() is not None:
            self.let_go()
            self._start()
        self._failed.clear()
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(b"\n")

    def wait_until(self, deadline: float) -> bool:
        """Whether it has sent everything."""
        while self._process and self._process.poll() is None:
            if self._failed.wait(0.02) or time.monotonic() > deadline:
                return False
        return bool(self._process and self._process.returncode == 0)

    def let_go(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def _start(self) -> None:
        argv = [sys.executable, "-P", "-m", "outlast.trackers", self._run, self.name]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        try:
            self._process = subprocess.Popen(argv, 0, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True)
        except OSError as error:
            log.warning("trackers.%s could not be started: %s", self.name, error)
            return
        threading.Thread(target=self._listen, args=(self._process,), daemon=True).start()

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        said = set()
        with process.stdout:
            for line in process.stdout:
                if line not in said:
                    log.warning("trackers.%s: %s. The run is not affected.", self.name, line.decode().rstrip(".\n"))
                    said.add(line)
                self._failed.set()
        process.wait()
