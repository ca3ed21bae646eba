"""One template for all the tests of a process, and lending it to the commands that they start."""

import os
import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from outlast.job.loader import read_job
from outlast.launchers.process.spawner import Spawner


def python_path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def shared_spawner(first=None):
    spawner = Spawner(read_job({"model": {"pretrained": "any"}}))
    spawner._modules = [*filter(None, [first]), *spawner._modules, "support.preloading"]
    spawner._environment["PYTHONPATH"] = python_path_with(Path(__file__).parents[1])
    return spawner


@contextmanager
def lending(spawner):
    """Yields a folder for PYTHONPATH, which is one of the few variables that a server passes on to its runs."""

    def lend():
        with suppress(OSError):  # The listener is shut.
            while True:
                with listener.accept()[0] as borrower, spawner._lock, suppress(ConnectionError):
                    spawner.warm()
                    socket.send_fds(borrower, [b"."], [spawner._requests.fileno()])

    # pytest's own folders can be too deep for a socket's address.
    with tempfile.TemporaryDirectory(prefix="template-") as folder:
        Path(folder, "sitecustomize.py").symlink_to(Path(__file__).with_name("borrowing.py"))
        with socket.create_server(f"{folder}/lender", family=socket.AF_UNIX) as listener:
            threading.Thread(target=lend, daemon=True).start()
            yield folder
            listener.shutdown(socket.SHUT_RDWR)
