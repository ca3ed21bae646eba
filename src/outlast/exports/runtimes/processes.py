"""A runtime's process: started on loopback with its usage reports off, asked over HTTP, and ended."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx2

from outlast.exports.runtimes.base import Json, RuntimeFailedError
from outlast.system.scratch import temporary_folder
from outlast.system.secrets import masker

LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 1800
"""For a start, and for one answer."""
_QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "GGML_NO_BACKTRACE": "1"}
# These would give a server options that the card does not.
_OPTIONS = ("LLAMA_ARG_", "LLAMA_API_KEY", "OLLAMA_", "VLLM_API_KEY")
# However this process dies, the watcher's input then closes, and it ends the runtime's process group.
_WATCHER = "import os, signal, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), signal.SIGKILL)"


@dataclass(frozen=True)
class Process:
    child: subprocess.Popen[str]
    log: Path

    def failure(self, what: str) -> RuntimeFailedError:
        last_lines = self.log.read_text(errors="replace").strip().splitlines()[-12:]
        return RuntimeFailedError(masker(os.environ, ())("\n".join([f"{what}. Its last output:", *last_lines])))


def command_of(line: str, names: Mapping[str, str]) -> list[str]:
    """A card's line as arguments. No shell sees it, so a path may hold anything."""
    placeholder = re.compile("|".join(names))
    return [placeholder.sub(lambda found: names[found[0]], word) for word in shlex.split(line)]


def environment_with(added: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_OPTIONS)}
    return kept | _QUIET | {"NO_PROXY": LOOPBACK, "no_proxy": LOOPBACK} | dict(added)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listening:
        return int(listening.getsockname()[1])


@contextmanager
def process(argv: Sequence[str], environment: Mapping[str, str], has_pipes: bool = False) -> Iterator[Process]:
    """It and all that it starts end with the block."""
    with temporary_folder() as folder, (folder / "log").open("w") as log:
        output: int | IO[str] = subprocess.PIPE if has_pipes else log
        try:
            child = subprocess.Popen(
                argv,
                env=environment,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                encoding="utf-8",
                start_new_session=True,
            )
        except OSError as error:
            raise RuntimeFailedError(f"It could not be started: {error}.") from None
        watching = [sys.executable, "-I", "-S", "-c", _WATCHER, str(child.pid)]
        with child, subprocess.Popen(watching, stdin=subprocess.PIPE, start_new_session=True) as watcher:
            try:
                yield Process(child, folder / "log")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                watcher.kill()


class Server:
    def __init__(self, own: Process, client: httpx2.Client) -> None:
        self._process = own
        self._client = client

    def call(self, route: str, body: Json | None = None) -> Any:
        try:
            response = self._client.get(route) if body is None else self._client.post(route, json=body)
        except httpx2.TransportError as error:
            raise self._process.failure(f"It did not answer ({type(error).__name__})") from None
        if not response.is_success:
            raise RuntimeFailedError(f"It answered with status {response.status_code}: {response.text[:400]}")
        return response.json()

    def wait_until_ready(self, route: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.child.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if self._client.get(route).is_success:
                    return
            time.sleep(0.05)
        raise self._process.failure("It did not start")


@contextmanager
def server(argv: Sequence[str], environment: Mapping[str, str], port: int, health: str) -> Iterator[Server]:
    """`health` is a route that succeeds once it is ready."""
    client = httpx2.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=PATIENCE_SECONDS, trust_env=False)
    with client, process(argv, environment) as own:
        started = Server(own, client)
        started.wait_until_ready(health)
        yield started
