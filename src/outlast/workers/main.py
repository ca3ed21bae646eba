"""`python -m outlast.workers RUN PATH ROLE`: does the task that a supervisor left in `RUN/PATH`, and says how it ended.

Standard input is a lifeline: it closes when whoever started this process has gone.
"""

import atexit
import faulthandler
import gc
import io
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name
from typing import NoReturn

from outlast.errors import StorageError
from outlast.job.settings.job import Job
from outlast.runs import layout
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import Progress
from outlast.storage.store import Store, open_store
from outlast.system.secrets import masker
from outlast.workers.exit_reports import ending_of

_ROLES = {"prepare": "prepare", "rank": "rank", "eval": "eval", "export": "export", "score": "export"}
"""The module of each `run_<role>`."""


class Assignment:
    """A task, and what must happen however it ends."""

    def __init__(self, store: Store, path: str, task: messages.Task) -> None:
        self.store, self.path, self.task = store, path, task
        self.job = Job.model_validate(task.job)
        self.wind_down: Callable[[float], Progress | None] = lambda seconds: None
        """Finishes writes within about that time, and returns a rank's last progress."""


def main(arguments: list[str] | None = None) -> None:
    run, path, role = arguments or sys.argv[1:]
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.getLogger("outlast").addHandler(logging.StreamHandler())
    store = open_store(run)
    assignment = Assignment(store, path, _read_task(store, path))
    threading.Thread(target=_follow, args=(lifeline, assignment), name="outlast-lifeline", daemon=True).start()
    try:
        ending = resolve_name(f"outlast.workers.{_ROLES[role]}:run_{role}")(assignment)
    except BaseException as error:
        ending = ending_of(error, store.url, masker(os.environ, assignment.job.secrets), quiet=role == "prepare")
    ending, cause = replace(ending, time=time.time()), ending.cause
    with suppress(StorageError):
        ending = replace(ending, progress=assignment.wind_down(60 if cause.is_orderly else 5))
    process = f"rank-{os.environ['RANK']}" if role == "rank" else role
    store.write_json(layout.ending(path, process), ending, durable=False)
    _exit(0 if cause is Cause.COMPLETED else messages.STOPPED if cause.is_orderly else 1)


def _exit(status: int) -> NoReturn:
    """What the user's code is owed of Python's own way out, which with torch loaded takes a second."""
    atexit._run_exitfuncs()
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()
    os._exit(status)


def _read_task(store: Store, path: str) -> messages.Task:
    """Finding the task, with the run's id, proves that this node sees the supervisor's run folder."""
    store.appears(f"{path}/{layout.TASK}")
    for _ in range(100):
        found = store.read_message(f"{path}/{layout.TASK}", messages.Task)
        if found and found.run_id == os.environ["OUTLAST_RUN_ID"]:
            return found
        time.sleep(0.1)
    print(f"{socket.gethostname()} does not see {store.location(path)}.", file=sys.stderr)
    sys.exit(messages.NO_RUN_FOLDER)


def _follow(lifeline: int, assignment: Assignment) -> None:
    os.read(lifeline, 1)
    with suppress(Exception):
        assignment.wind_down(120)
    os.killpg(0, signal.SIGKILL)
