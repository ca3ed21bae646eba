"""Calls functions that give a number, in the main thread of another process.

Only a process can be stopped whatever its code does, and whichever thread has called it. A function there may also
set alarms of its own, as math-verify does. Requests and replies are JSON.
"""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from numbers import Real
from typing import Any

import numpy as np
import psutil

from outlast.errors import InputError
from outlast.job.user_code import load_function, with_reasoning

# A stop is often sent to a whole group of processes. The caller must still finish its step, and then ends this one.
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_TICK_SECONDS = 0.1
_EXIT_SECONDS = 5

Message = dict[str, Any]


class FunctionError(Exception):
    """The function raised an error, which the message names."""


class NoNumberError(Exception):
    """The function gave something else, which the message shows."""


class FunctionProcess:
    """Holds functions that are called as `function(prediction, row)`, and may take `reasoning` too."""

    def __init__(self, keys: dict[str, str]) -> None:
        """`keys` has each function's `file.py:name` or `module:name`, with the setting that names it."""
        self._keys = keys
        self._lock = threading.Lock()
        self._start()

    def call(self, reference: str, prediction: str, row: dict[str, Any], reasoning: str, seconds: float) -> float:
        """Raises TimeoutError after `seconds`, or ChildProcessError for a crash. The next call gets a new process."""
        request = {"function": reference, "arguments": [prediction, row, reasoning], "seconds": seconds}
        with self._lock:
            if self._process.poll() is not None:
                self._start()
            reply = self._ask(request, seconds)
        if "error" in reply:
            raise FunctionError(reply["error"])
        if "other" in reply:
            raise NoNumberError(reply["other"])
        return float(reply["number"])

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        # The process inherits the mask, and lifts it once it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            # What a function prints must not get into a command's JSON.
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        weakref.finalize(self, _close, self._connection, self._process)
        # Imports have no limit of their own: one may download a model.
        reply = self._ask({"path": sys.path, "keys": self._keys}, float("inf"))
        if "refusal" in reply:
            raise InputError(reply["refusal"], reply["key"])

    def _ask(self, request: Message, seconds: float) -> Message:
        try:
            _send(self._connection, request)
            # Ticks, not the clock: a job that was paused as a whole has not hung.
            waited = 0.0
            while not self._connection.poll(_TICK_SECONDS):
                waited += _TICK_SECONDS
                if waited >= seconds:
                    raise TimeoutError
            return _receive(self._connection)
        except (EOFError, ConnectionError):
            _close(self._connection, self._process)
            raise ChildProcessError(f"its process ended with status {self._process.returncode}") from None
        except BaseException:
            _kill(self._process)
            raise


def _send(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message, default=str).encode())


def _receive(connection: Connection) -> Message:
    return dict(json.loads(connection.recv_bytes()))


def _close(connection: Connection, process: subprocess.Popen[bytes]) -> None:
    """The process ends by itself when the connection closes, and so writes out the files that it has open."""
    connection.close()
    try:
        process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Ends the process, and the programs that a function has started."""
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


def _serve(connection: Connection) -> None:
    setup = _receive(connection)
    sys.path[:] = setup["path"]
    try:
        functions = {reference: load_function(reference, key) for reference, key in setup["keys"].items()}
    except InputError as error:
        _send(connection, {"refusal": str(error), "key": error.key})
        return
    functions = {reference: with_reasoning(function) for reference, function in functions.items()}
    _send(connection, {})
    while True:
        request = _receive(connection)
        # If the caller is killed, nobody else would end a function that hangs.
        faulthandler.dump_traceback_later(2 * request["seconds"] + 60, exit=True, file=2)
        reply = _reply_of(functions[request["function"]], request["arguments"])
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        _send(connection, reply)


def _reply_of(function: Callable[..., object], arguments: list[Any]) -> Message:
    try:
        value = function(*arguments)
        if isinstance(value, Real | np.bool_):
            return {"number": float(value)}
        return {"other": f"{value!r:.80}"}
    except BaseException as error:  # the user's code can raise anything
        return {"error": f"{type(error).__name__}: {error}"}


def _handle_stops(handler: Any) -> None:
    for number in _STOPS:
        signal.signal(number, handler)


def _main() -> None:
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    # Not SIG_IGN, which the programs that a function starts would inherit.
    _handle_stops(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: _handle_stops(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))


if __name__ == "__main__":
    _main()
