"""Starting one of our processes on this machine: forked from a template on CPU, and fresh where there are GPUs."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from outlast.job.settings.compute import Resources
from outlast.job.settings.job import Job
from outlast.system.gpus import gpu_count

# torch's optimizers import its compiler on first use, which would cost every restart seconds.
_FOR_ANY_JOB = ["torch._dynamo", *(f"outlast.workers.{name}" for name in ("prepare", "rank", "eval"))]
_FOR_MODELS = ["outlast.training.loop", "outlast.workers.export"]
# OpenMP's threads spin for milliseconds by default. Beside an eval or another job that made steps five times slower.
_DEFAULTS = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GOMP_SPINCOUNT": "3000"}


class Child:
    """A process in a session of its own. It exits by itself when we do, since its lifeline then closes."""

    def __init__(self, pid: int, lifeline: int, wait: Callable[[], int], on_exit: Callable[[], None]) -> None:
        self.pid = pid
        self.status: int | None = None
        self.exited = threading.Event()
        threading.Thread(target=self._reap, args=(lifeline, wait, on_exit), daemon=True).start()

    def signal(self, number: int) -> None:
        if not self.exited.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if not self.exited.is_set():
            self.signal(signal.SIGKILL)  # It may not lead its session yet.
            self._kill_session()
            self.exited.wait(5)

    def _kill_session(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _reap(self, lifeline: int, wait: Callable[[], int], on_exit: Callable[[], None]) -> None:
        self.status = wait()
        self._kill_session()
        os.close(lifeline)
        self.exited.set()
        on_exit()


class Spawner:
    def __init__(self, job: Job) -> None:
        self._forks = sys.platform == "linux" and not gpu_count(job.compute)
        self._modules = _FOR_ANY_JOB + (_FOR_MODELS if job.model else [])
        self._environment = self.environment_for(job.compute, run_id="")
        self._template: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    @staticmethod
    def environment_for(compute: Resources, run_id: str) -> dict[str, str]:
        return {**_DEFAULTS, **os.environ, **compute.env, "OUTLAST_RUN_ID": run_id}

    def spawn(
        self, arguments: list[str], environment: dict[str, str], output: int, on_exit: Callable[[], None] = lambda: None
    ) -> Child:
        """Start `python -m outlast.workers ARGUMENTS`, writing to the descriptor `output`."""
        theirs, lifeline = os.pipe()
        try:
            if self._forks and (forked := self._fork(arguments, environment, theirs, output)):
                return Child(forked[0], lifeline, forked[1], on_exit)
            process = self._python(["outlast.workers", *arguments], environment, theirs, output)
            return Child(process.pid, lifeline, process.wait, on_exit)
        finally:
            os.close(theirs)

    def warm(self) -> None:
        """Start the template's imports, if they are still to do."""
        if self._forks and (not self._template or self._template.poll() is not None):
            self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                command = ["outlast.workers.template", *self._modules]
                self._template = self._python(command, self._environment, theirs.fileno(), 2)

    def close(self) -> None:
        self._forks = False
        if template := self._template:
            template.kill()
            template.wait()
            self._requests.close()

    def _fork(
        self, arguments: list[str], environment: dict[str, str], lifeline: int, output: int
    ) -> tuple[int, Callable[[], int]] | None:
        """The child's id and a wait for its status. None if the template died; the next call starts another."""
        reading, writing = os.pipe()
        message = json.dumps({"arguments": arguments, "environment": environment}).encode()
        with self._lock, suppress(ConnectionError):
            self.warm()
            socket.send_fds(self._requests, [message], [lifeline, output, writing])
        os.close(writing)
        news = os.fdopen(reading)
        if not (pid := news.readline()):
            news.close()
            return None

        def wait() -> int:
            with news:
                return int(news.readline() or -signal.SIGKILL)

        return int(pid), wait

    @staticmethod
    def _python(command: list[str], environment: dict[str, str], stdin: int, output: int) -> subprocess.Popen[bytes]:
        # -P: a file in the working directory must not stand in for a library.
        argv = [sys.executable, "-P", "-m", *command]
        return subprocess.Popen(
            argv, env=environment, stdin=stdin, stdout=output, stderr=output, start_new_session=True
        )
