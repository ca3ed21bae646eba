"""Starting one rank or worker on this machine.

On CPU, the process is forked from a template: a process that has done its imports and nothing else. That makes a start
take a fraction of a second. With GPUs it is started fresh, because those imports would already touch the GPU.
"""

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
from outlast.launchers.credentials import hub_variables
from outlast.system.gpus import count_gpus
from outlast.system.processes import CAN_FORK, kill_group

# torch's optimizers import its compiler on first use, which would cost every restart seconds.
_PRELOADED_FOR_ANY_JOB = ["torch._dynamo", "outlast.workers.prepare", "outlast.workers.rank", "outlast.workers.eval"]
_PRELOADED_FOR_MODELS = ["outlast.training.loop", "outlast.workers.export", "outlast.workers.rank_scoring"]
_DEFAULT_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # OpenMP's threads spin for milliseconds by default. Beside an eval or another job, steps get five times slower.
    "GOMP_SPINCOUNT": "3000",
}


class Child:
    """A rank or worker process, in a session of its own.

    Its standard input is a pipe, the lifeline, whose other end we hold. The process exits by itself when that closes,
    so it cannot outlive us for long.
    """

    def __init__(self, pid: int, lifeline: int, wait: Callable[[], int], on_exit: Callable[[], None]) -> None:
        """Watch a process that has been started. `wait` blocks until the process exits, and returns its status."""
        self.pid = pid
        self.status: int | None = None
        """The exit status, negative for a signal, once the process has exited."""
        self.exited = threading.Event()
        threading.Thread(target=self._reap, args=(lifeline, wait, on_exit), daemon=True).start()

    def signal(self, number: int) -> None:
        """Send a signal to the process, unless it has exited."""
        if not self.exited.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Kill the process and all that it has started, and wait up to five seconds for it to be gone."""
        if not self.exited.is_set():
            self.signal(signal.SIGKILL)  # A process that has only just been forked may not lead its group yet.
            kill_group(self.pid)
            self.exited.wait(5)

    def _reap(self, lifeline: int, wait: Callable[[], int], on_exit: Callable[[], None]) -> None:
        """Wait for the process to exit, record its status, and kill any children that it has left behind."""
        self.status = wait()
        kill_group(self.pid)
        os.close(lifeline)
        self.exited.set()
        on_exit()


class Spawner:
    """Starts a job's ranks and workers, and owns the template from which they are forked."""

    def __init__(self, job: Job) -> None:
        self._forks = CAN_FORK and not count_gpus(job.compute.env)
        self._modules = _PRELOADED_FOR_ANY_JOB + (_PRELOADED_FOR_MODELS if job.model else [])
        self._environment = self.environment_for(job.compute, run_id="")
        self._template: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    @staticmethod
    def environment_for(compute: Resources, run_id: str) -> dict[str, str]:
        """Return the environment of a run's processes: our defaults, then this process's, then `compute.env`."""
        # Only a Colab notebook's own process can read a token from the notebook's secrets.
        of_notebook = hub_variables() if "google.colab" in sys.modules else {}
        return {**_DEFAULT_ENVIRONMENT, **of_notebook, **os.environ, **compute.env, "OUTLAST_RUN_ID": run_id}

    def spawn(
        self, arguments: list[str], environment: dict[str, str], output: int, on_exit: Callable[[], None] = lambda: None
    ) -> Child:
        """Start `python -m outlast.workers ARGUMENTS`, or a fork that does the same. It prints to `output`."""
        childs_end, lifeline = os.pipe()
        try:
            forked = self._fork(arguments, environment, childs_end, output) if self._forks else None
            if forked:
                pid, wait = forked
                return Child(pid, lifeline, wait, on_exit)
            process = _start_python(["outlast.workers", *arguments], environment, childs_end, output)
            return Child(process.pid, lifeline, process.wait, on_exit)
        finally:
            os.close(childs_end)

    def warm(self) -> None:
        """Start the template, unless it is running or will not be used, so that its imports are done in good time."""
        is_running = self._template is not None and self._template.poll() is None
        if is_running or not self._forks:
            return
        self._requests, templates_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with templates_end:
            command = ["outlast.workers.template", *self._modules]
            self._template = _start_python(command, self._environment, stdin=templates_end.fileno(), output=2)

    def close(self) -> None:
        """End the template. Any later process is started fresh."""
        self._forks = False
        if template := self._template:
            template.kill()
            template.wait()
            self._requests.close()

    def _fork(
        self, arguments: list[str], environment: dict[str, str], stdin: int, output: int
    ) -> tuple[int, Callable[[], int]] | None:
        """Ask the template for a fork, and return its id with a function that waits for its exit status.

        Return None if the template has died. The next call then starts another template.
        """
        # The template writes two lines to this pipe: the new process's id, and later its exit status.
        read_end, write_end = os.pipe()
        request = json.dumps({"arguments": arguments, "environment": environment}).encode()
        with self._lock, suppress(ConnectionError):
            self.warm()
            socket.send_fds(self._requests, [request], [stdin, output, write_end])
        os.close(write_end)
        replies = os.fdopen(read_end)
        pid = replies.readline()
        if not pid:
            replies.close()
            return None

        def wait() -> int:
            with replies:
                return int(replies.readline() or -signal.SIGKILL)

        return int(pid), wait


def _start_python(command: list[str], environment: dict[str, str], stdin: int, output: int) -> subprocess.Popen[bytes]:
    """Start `python -m COMMAND` in a session of its own."""
    # With -P, a file in the working directory cannot stand in for a library.
    argv = [sys.executable, "-P", "-m", *command]
    return subprocess.Popen(argv, env=environment, stdin=stdin, stdout=output, stderr=output, start_new_session=True)
