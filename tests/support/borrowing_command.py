"""The real command in a process of its own, but forking from the test session's template, and open to faults."""

import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1]))

from outlast.cli.main import main
from outlast.supervisor.launchers.spawning import Spawner
from support import faults

own_init = Spawner.__init__


def borrow(spawner, job):
    own_init(spawner, job)
    spawner._requests = socket.socket(fileno=int(os.environ["OUTLAST_TEST_TEMPLATE"]))
    spawner._template = SimpleNamespace(poll=lambda: None, kill=lambda: None, wait=lambda: None)


Spawner.__init__ = borrow
faults.install()
main()
