"""The supervisor's side of the trackers. Each has a process of its own, so one that hangs holds up nothing."""

import importlib.util
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outlast.errors import InputError
from outlast.job.settings import Job
from outlast.job.tracker_settings import is_web_address
from outlast.runs.store import Store
from outlast.text import needs_extra
from outlast.trackers import files

log = logging.getLogger("outlast")
# How long a run's end waits for a tracker that reports no trouble. W&B takes seconds just to start and to finish.
_END_SECONDS = {"webhook": 5, "tensorboard": 5, "wandb": 15}
_CATCH_UP_SECONDS = 60


def check_trackers(job: Job) -> None:
    """Refuse what no later try could mend."""
    for name in job.trackers.names:
        if name != "webhook" and not importlib.util.find_spec(name):
            problem = f"trackers.{name} {needs_extra(name)}"
            raise job.located(InputError(problem, f"trackers.{name}"))
    if not (webhook := job.trackers.webhook):
        return
    for key, variable in (("secret_env", webhook.secret_env), ("url_env", webhook.url_env)):
        if variable and not os.environ.get(variable):
            # A secret pasted in place of its variable's name must not be repeated.
            shown = variable if variable.isupper() else "a variable"
            problem = f"trackers.webhook.{key} names {shown}, which is not set. Export it."
            raise job.located(InputError(problem, f"trackers.webhook.{key}"))
    if webhook.url_env and not is_web_address(os.environ[webhook.url_env]):
        problem = f"{webhook.url_env} must hold an http:// or https:// URL, in ASCII, with no space and no user name."
        raise job.located(InputError(problem, "trackers.webhook.url_env"))


@contextmanager
def trackers_following(job: Job, run: str) -> Iterator[None]:
    """Feed the trackers while the body runs. If it returns, they go on to the run's end; if it raises, they stop."""
    followers = [_Follower(run, name) for name in job.trackers.names]
    try:
        yield
        _finish(followers, None)
    finally:
        for follower in followers:
            follower.let_go()


def catch_up_trackers(job: Job, store: Store, entries: int) -> None:
    """Send whatever the trackers lack of a finished run, whose journal has `entries` entries."""
    behind = [name for name in job.trackers.names if store.read_json(files.caught_up(name)) != entries]
    followers = [_Follower(store.url, name) for name in behind]
    _finish(followers, _CATCH_UP_SECONDS)
    for follower in followers:
        follower.let_go()


def _finish(followers: list["_Follower"], seconds: float | None) -> None:
    for follower in followers:
        follower.ask_to_finish()
    began = time.monotonic()
    for follower in followers:
        if not follower.wait_until(began + (seconds or _END_SECONDS[follower.name])):
            log.warning(
                "trackers.%s is behind, and goes on trying in the background. Repeating the command also catches up.",
                follower.name,
            )


class _Follower:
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
