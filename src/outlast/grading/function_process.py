"""Running functions that score an answer, such as a user's rewards, in the main thread of a child process.

Only a process can be stopped whatever its code does, and whichever thread has called it. A function there may also
set signal alarms of its own, as math-verify does. The parent and the child exchange JSON messages over a pipe.
"""

import faulthandler
import json
import math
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

import numpy as np

from outlast.errors import InputError
from outlast.job.user_code import load_function, with_reasoning
from outlast.storage.records import Json
from outlast.system.processes import kill_with_descendants

# These are often sent to a whole process group. The child survives them, so that its parent can finish a step.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5
_STDERR = 2


class FunctionError(Exception):
    """The function raised an exception, whose type and text are this error's message."""


class NotANumberError(Exception):
    """The function returned something other than a number. The message shows the value."""


class FunctionProcess:
    """A child process that holds functions of the form `function(prediction, row)`, which may also take `reasoning`."""

    def __init__(self, function_keys: dict[str, str]) -> None:
        """Start the process and import the functions. Raises InputError if one cannot be imported.

        `function_keys` maps each function's `file.py:name` or `module:name` to the job setting that names it.
        """
        self._function_keys = function_keys
        self._lock = threading.Lock()
        self._start()

    def call(self, function: str, prediction: str, row: Json, reasoning: str, timeout_seconds: float) -> float:
        """Return the number that one of the functions gives for an answer. Any thread may call this.

        Raises TimeoutError if the function takes too long, and ChildProcessError if the process dies. After either,
        the next call starts a new process.
        """
        request = {"function": function, "arguments": [prediction, row, reasoning], "seconds": timeout_seconds}
        with self._lock:
            if self._process.poll() is not None:
                self._start()
            reply = self._exchange(request, timeout_seconds)
        if "error" in reply:
            raise FunctionError(reply["error"])
        if "not_a_number" in reply:
            raise NotANumberError(reply["not_a_number"])
        return float(reply["number"])

    def _start(self) -> None:
        """Start a new child process, and wait until it has imported the functions."""
        self._connection, child_end = Pipe()
        descriptor = child_end.fileno()
        command = [sys.executable, "-P", "-m", __name__, str(descriptor)]
        # The child inherits the blocked signals, and unblocks them once it has installed its handlers.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            # What a function prints goes to standard error, so that it cannot get into a command's JSON output.
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=_STDERR, pass_fds=[descriptor])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            child_end.close()
        weakref.finalize(self, _shut_down, self._connection, self._process)
        # Importing has no time limit, because a module may download a model.
        reply = self._exchange({"path": sys.path, "keys": self._function_keys}, math.inf)
        if "refusal" in reply:
            raise InputError(reply["refusal"], reply["key"])

    def _exchange(self, request: Json, timeout_seconds: float) -> Json:
        """Send a request to the child and return its reply. If no reply comes, for any reason, the child is ended."""
        try:
            _send(self._connection, request)
            # Counting polls, not reading the clock, keeps a job that was suspended as a whole from timing out.
            waited_seconds = 0.0
            while not self._connection.poll(_POLL_SECONDS):
                waited_seconds += _POLL_SECONDS
                if waited_seconds >= timeout_seconds:
                    raise TimeoutError
            return _receive(self._connection)
        except (EOFError, ConnectionError):
            _shut_down(self._connection, self._process)
            raise ChildProcessError(f"its process ended with status {self._process.returncode}") from None
        except BaseException:
            _kill(self._process)
            raise


def _send(connection: Connection, message: Json) -> None:
    connection.send_bytes(json.dumps(message, default=str).encode())


def _receive(connection: Connection) -> Json:
    return dict(json.loads(connection.recv_bytes()))


def _shut_down(connection: Connection, process: subprocess.Popen[bytes]) -> None:
    """Close the pipe, on which the child exits by itself and flushes its open files. Kill the child if it lingers."""
    connection.close()
    try:
        process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill the child, along with any programs that a function has started."""
    if process.poll() is None:
        kill_with_descendants(process.pid)
    process.wait()


def _serve(connection: Connection) -> None:
    """Run the child's side: import the functions that the first message names, then answer calls for ever."""
    setup = _receive(connection)
    sys.path[:] = setup["path"]
    try:
        functions = {name: with_reasoning(load_function(name, key)) for name, key in setup["keys"].items()}
    except InputError as error:
        _send(connection, {"refusal": str(error), "key": error.key})
        return
    _send(connection, {})
    while True:
        request = _receive(connection)
        # If the parent is killed, nothing else would end a function that hangs.
        faulthandler.dump_traceback_later(2 * request["seconds"] + 60, exit=True, file=_STDERR)
        reply = _call_for_reply(functions[request["function"]], request["arguments"])
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        _send(connection, reply)


def _call_for_reply(function: Callable[..., object], arguments: list[object]) -> Json:
    """Call a function, and return the message that tells the parent its number, its wrong value or its exception."""
    try:
        value = function(*arguments)
        if isinstance(value, Real | np.bool_):
            return {"number": float(value)}
        return {"not_a_number": f"{value!r:.80}"}
    except BaseException as error:  # the user's code can raise anything
        return {"error": f"{type(error).__name__}: {error}"}


def _set_stop_handler(handler: Callable[..., None] | signal.Handlers) -> None:
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, handler)


def _main() -> None:
    """Start the child process, whose one argument is the file descriptor of its end of the pipe."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    # A handler that does nothing is used because programs that a function starts would inherit SIG_IGN.
    _set_stop_handler(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: _set_stop_handler(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))


if __name__ == "__main__":
    _main()
