"""`python -m outlast.workers.template MODULE...`: imports once, then forks ranks and workers on request.

A fresh process spends many seconds on imports, and a fork none. The template must never do tensor work or use
obstore: a fork after either hangs.

Requests come on standard input, which is a socket. Each is JSON with the child's arguments and environment, and has
three descriptors with it: the child's lifeline, its output, and a pipe on which the requester is told two numbers, the
child's process id and later its exit status.
"""

import atexit
import gc
import json
import os
import select
import signal
import socket
import sys
import weakref
from contextlib import suppress
from importlib import import_module

from outlast.system.scratch import reread_tmpdir
from outlast.workers.main import main

# The signals that stop a run. The template blocks them, and its children do not.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_MAX_REQUEST_BYTES = 1 << 20


def serve(requests: socket.socket) -> list[str]:
    """Fork a child for each request, until the socket closes. This returns only in a child, with its arguments."""
    # A child's exit raises SIGCHLD, which wakes `select` through this pipe.
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    status_pipes: dict[int, int] = {}  # by the child's process id
    while True:
        ready, _, _ = select.select([requests.fileno(), wakeup_reader], [], [])
        if wakeup_reader in ready:
            os.read(wakeup_reader, 4096)
            _report_ended_children(status_pipes)
        if requests.fileno() not in ready:
            continue
        message, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 3)
        if not message:
            os._exit(0)
        lifeline, output, status_pipe = descriptors
        pid = os.fork()
        if pid == 0:
            requests.detach()
            inherited = [wakeup_reader, wakeup_writer, *descriptors, *status_pipes.values()]
            return _become_worker(message, lifeline, output, inherited)
        status_pipes[pid] = status_pipe
        _send_number(status_pipe, pid)
        os.close(lifeline)
        os.close(output)


def _become_worker(message: bytes, lifeline: int, output: int, inherited: list[int]) -> list[str]:
    """Make a forked child like a fresh process, close its `inherited` descriptors, and return its arguments."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (*_STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.dup2(lifeline, 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    for descriptor in inherited:
        os.close(descriptor)
    request = json.loads(message)
    os.environ.clear()
    os.environ.update(request["environment"])
    reread_tmpdir()
    return list(request["arguments"])


def _report_ended_children(status_pipes: dict[int, int]) -> None:
    """Send the exit status of each child that has ended to its requester, and forget the child."""
    for pid in list(status_pipes):
        ended_pid, wait_status = os.waitpid(pid, os.WNOHANG)
        if ended_pid:
            _send_number(status_pipes[pid], os.waitstatus_to_exitcode(wait_status))
            os.close(status_pipes.pop(pid))


def _drop_exit_handlers_of_imports() -> None:
    """Keep each child from tearing down what torch's imports set up, which costs as much as a small eval.

    Handlers that a child registers later, such as those of the user's code, still run.
    """
    for item in gc.get_objects():
        if type(item) is weakref.finalize:
            item.atexit = False
    # This handler only logs compile times, but imports a library to format them even if the log is off.
    dump_compile_times = getattr(sys.modules.get("torch._dynamo.utils"), "dump_compile_times", None)
    if dump_compile_times:
        atexit.unregister(dump_compile_times)


def _send_number(pipe: int, number: int) -> None:
    with suppress(OSError):  # The requester may have gone.
        os.write(pipe, b"%d\n" % number)


if __name__ == "__main__":
    # Blocked, not ignored: a signal that is sent to a child in its first instant must still arrive.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    # The collector would take a fifth of the imports' time, and later dirty the pages that children share.
    gc.disable()
    for module in sys.argv[1:]:
        import_module(module)
    _drop_exit_handlers_of_imports()
    gc.freeze()
    gc.enable()
    main(serve(socket.socket(fileno=0)))
