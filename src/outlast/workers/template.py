"""`python -m outlast.workers.template MODULE...`: imports once, then forks ranks and workers on request.

A fresh process spends many seconds on imports, and a fork none. The template must never do tensor work or use
obstore: a fork after either hangs. Requests come on standard input, which is a socket.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from importlib import import_module

from outlast.workers.main import main

_SHIELDED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def serve(requests: socket.socket) -> list[str]:
    """Returns only in a child, with its arguments."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    statuses: dict[int, int] = {}
    while True:
        ready = select.select([requests.fileno(), woken], [], [])[0]
        if woken in ready:
            os.read(woken, 4096)
            _reap(statuses)
        if requests.fileno() not in ready:
            continue
        message, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 3)
        if not message:
            os._exit(0)
        lifeline, output, status = descriptors
        if pid := os.fork():
            statuses[pid] = status
            _tell(status, pid)
            os.close(lifeline)
            os.close(output)
            continue
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (*_SHIELDED, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SHIELDED)
        requests.detach()
        for source, target in ((lifeline, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        for descriptor in (woken, wake, *descriptors, *statuses.values()):
            os.close(descriptor)
        request = json.loads(message)
        os.environ.clear()
        os.environ.update(request["environment"])
        tempfile.tempdir = None
        return list(request["arguments"])


def _reap(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, code = os.waitpid(pid, os.WNOHANG)
        if ended:
            _tell(statuses[pid], os.waitstatus_to_exitcode(code))
            os.close(statuses.pop(pid))


def _tell(descriptor: int, number: int) -> None:
    """The requester hears two numbers: the child's id, and later its exit status."""
    with suppress(OSError):
        os.write(descriptor, b"%d\n" % number)


if __name__ == "__main__":
    # Blocked, not ignored: one that is sent to a child in its first instant must still arrive.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SHIELDED)
    # The collector would take a fifth of the imports' time, and later dirty the pages that children share.
    gc.disable()
    for module in sys.argv[1:]:
        import_module(module)
    gc.freeze()
    gc.enable()
    main(serve(socket.socket(fileno=0)))
