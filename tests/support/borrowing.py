"""As `sitecustomize`, this makes the real command fork from the tests' template, and opens it to faults."""

import socket
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace


def borrow(spawner):
    if not spawner._template:
        with socket.socket(socket.AF_UNIX) as lender:
            lender.connect(str(Path(__file__).with_name("lender")))
            spawner._requests = socket.socket(fileno=socket.recv_fds(lender, 1, 1)[1][0])
        spawner._template = SimpleNamespace(kill=lambda: None, wait=lambda: None)


if {("outlast", "run"), ("outlast", "sweep")} & set(pairwise(Path(word).name for word in sys.orig_argv)):
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from outlast.launchers.process.spawner import Spawner
    from support import faults

    Spawner.warm = borrow
    faults.install()
