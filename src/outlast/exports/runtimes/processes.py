"""Starting a runtime's process on loopback with its usage reports off, calling it over HTTP, and ending it."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx2

from outlast.exports.runtimes.base import RuntimeFailedError
from outlast.storage.records import Json
from outlast.system.ports import LOOPBACK
from outlast.system.processes import kill_group
from outlast.system.scratch import temporary_folder
from outlast.system.secrets import masker

_TIMEOUT_SECONDS = 1800
"""How long a server may take to start, and to give one answer."""
_POLL_SECONDS = 0.05
_LOG_LINES_SHOWN = 12
_QUIET_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "GGML_NO_BACKTRACE": "1",
    "NO_PROXY": LOOPBACK,
    "no_proxy": LOOPBACK,
}
# Variables that begin like this would give a server options that the card does not show.
_OPTION_PREFIXES = ("LLAMA_ARG_", "LLAMA_API_KEY", "OLLAMA_", "VLLM_API_KEY")
# However this process dies, the watchdog's input then closes, and the watchdog kills the runtime's process group.
_WATCHDOG_CODE = "import os, signal, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), signal.SIGKILL)"


@dataclass(frozen=True)
class RuntimeProcess:
    """A running program, and the file that receives its output."""

    child: subprocess.Popen[str]
    log: Path

    def failure(self, summary: str) -> RuntimeFailedError:
        """Return an error that gives `summary` and then the end of the program's output, with secrets masked."""
        last_lines = self.log.read_text(errors="replace").strip().splitlines()[-_LOG_LINES_SHOWN:]
        mask_secrets = masker(os.environ, ())
        return RuntimeFailedError(mask_secrets("\n".join([f"{summary}. Its last output:", *last_lines])))


def command_of(line: str, placeholders: Mapping[str, str]) -> list[str]:
    """Split a card's shell line into arguments, and then fill in its placeholders, so a path may hold anything."""
    pattern = re.compile("|".join(placeholders))
    return [pattern.sub(lambda found: placeholders[found[0]], word) for word in shlex.split(line)]


def runtime_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment for a runtime: offline, without the user's server options, plus `variables`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OPTION_PREFIXES)}
    return inherited | _QUIET_ENVIRONMENT | dict(variables)


@contextmanager
def run_process(
    argv: Sequence[str], environment: Mapping[str, str], pipe_stdout: bool = False
) -> Iterator[RuntimeProcess]:
    """Run a program in a temporary folder. The program and all that it starts are killed when the block ends.

    Its output goes to a log file, unless `pipe_stdout` keeps standard output for the caller to read.
    """
    with temporary_folder() as folder, (folder / "log").open("w") as log:
        stdout: int | IO[str] = subprocess.PIPE if pipe_stdout else log
        try:
            child = subprocess.Popen(
                argv,
                env=environment,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=log,
                encoding="utf-8",
                start_new_session=True,
            )
        except OSError as error:
            raise RuntimeFailedError(f"It could not be started: {error}.") from None
        watchdog_argv = [sys.executable, "-I", "-S", "-c", _WATCHDOG_CODE, str(child.pid)]
        with child, subprocess.Popen(watchdog_argv, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
            try:
                yield RuntimeProcess(child, folder / "log")
            finally:
                kill_group(child.pid)
                watchdog.kill()


class Server:
    """A runtime's process that answers HTTP requests with JSON."""

    def __init__(self, process: RuntimeProcess, client: httpx2.Client) -> None:
        self._process = process
        self._client = client

    def call(self, route: str, body: Json | None = None) -> Json:
        """POST `body` to a route, or GET the route if there is none. Raises RuntimeFailedError unless that succeeds."""
        try:
            response = self._client.get(route) if body is None else self._client.post(route, json=body)
        except httpx2.TransportError as error:
            raise self._process.failure(f"It did not answer ({type(error).__name__})") from None
        if not response.is_success:
            raise RuntimeFailedError(f"It answered with status {response.status_code}: {response.text[:400]}")
        return response.json()

    def wait_until_ready(self, health_route: str) -> None:
        """Poll a route until it succeeds. Raises RuntimeFailedError if the process exits or the time runs out first."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._process.child.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if self._client.get(health_route).is_success:
                    return
            time.sleep(_POLL_SECONDS)
        raise self._process.failure("It did not start")


@contextmanager
def run_server(argv: Sequence[str], environment: Mapping[str, str], port: int, health_route: str) -> Iterator[Server]:
    """Start a server that listens on a loopback port, yield it once `health_route` succeeds, and kill it afterwards."""
    client = httpx2.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=_TIMEOUT_SECONDS, trust_env=False)
    with client, run_process(argv, environment) as process:
        server = Server(process, client)
        server.wait_until_ready(health_route)
        yield server
