"""Taking the network away from one thread, and so from the programs that it starts."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support.namespaces import why_not
from support.needs import lacking

_NETWORK = 0x40000000


@contextmanager
def only_loopback():
    if reason := why_not():
        lacking(reason)
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(_NETWORK) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            assert not subprocess.run(["ip", "route"], check=True, capture_output=True).stdout
            yield
        finally:
            assert libc.setns(before.fileno(), _NETWORK) == 0, os.strerror(ctypes.get_errno())
