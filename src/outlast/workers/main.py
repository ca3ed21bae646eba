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
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name
from typing import NoReturn

from outlast.errors import StorageError
from outlast.runs import layout
from outlast.runs.bundle.stored_files import fetch_stored_files
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport
from outlast.storage.store import Store, open_store
from outlast.system.processes import kill_group
from outlast.system.secrets import masker
from outlast.workers.assignment import Assignment
from outlast.workers.exit_reports import exit_report_for

# A role's module is imported only when it runs, so that an error in its imports is reported like any other.
_ROLES = {
    "prepare": "outlast.workers.prepare:run_prepare",
    "rank": "outlast.workers.rank:run_rank",
    "eval": "outlast.workers.eval:run_eval",
    "export": "outlast.workers.export:run_export",
    "score": "outlast.workers.export:run_score",
}
# How long unfinished writes may take: after a stop or a normal end, after a failure, and when the parent has gone.
_ORDERLY_WIND_DOWN_SECONDS = 60
_FAILED_WIND_DOWN_SECONDS = 5
_ORPHANED_WIND_DOWN_SECONDS = 120


def main(arguments: list[str] | None = None) -> NoReturn:
    """Do the task named by `arguments` or by the command line, store an `ExitReport` of it, and exit."""
    run, path, role = arguments or sys.argv[1:]
    lifeline = _take_lifeline()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.getLogger("outlast").addHandler(logging.StreamHandler())
    store = open_store(run)
    assignment = Assignment(store, path, _read_task(store, path))
    threading.Thread(target=_die_with_parent, args=(lifeline, assignment), name="outlast-lifeline", daemon=True).start()

    report = replace(_run_role(role, assignment), time=time.time())
    with suppress(StorageError):
        seconds = _ORDERLY_WIND_DOWN_SECONDS if report.cause.is_orderly else _FAILED_WIND_DOWN_SECONDS
        report = replace(report, progress=assignment.wind_down(seconds))
    process_name = f"rank-{os.environ['RANK']}" if role == "rank" else role
    store.write_json(layout.exit_report(path, process_name), report, durable=False)
    _exit_quickly(_exit_status(report.cause))


def _take_lifeline() -> int:
    """Return a descriptor of the lifeline, and leave the user's code an empty standard input in its place."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return lifeline


def _read_task(store: Store, path: str) -> messages.Task:
    """Return the task under `path`, or exit if it does not appear within some seconds.

    Finding the task, with this run's id in it, proves that this node sees the supervisor's run folder.
    """
    store.appears(f"{path}/{layout.TASK}")
    for _ in range(100):
        task = store.read_message(f"{path}/{layout.TASK}", messages.Task)
        if task and task.run_id == os.environ["OUTLAST_RUN_ID"]:
            return task
        time.sleep(0.1)
    print(f"{socket.gethostname()} does not see {store.location(path)}.", file=sys.stderr)
    sys.exit(messages.NO_RUN_FOLDER)


def _die_with_parent(lifeline: int, assignment: Assignment) -> None:
    """Wait until the lifeline closes. Then finish any writes, and kill this process with all that it has started."""
    os.read(lifeline, 1)
    with suppress(Exception):
        assignment.wind_down(_ORPHANED_WIND_DOWN_SECONDS)
    kill_group(0)


def _run_role(role: str, assignment: Assignment) -> ExitReport:
    """Run the role's function, and return its report, or a report of the exception that ended it."""
    store = assignment.store
    try:
        fetch_stored_files(store, assignment.task.job)
        report: ExitReport = resolve_name(_ROLES[role])(assignment)
        return report
    except BaseException as error:
        return exit_report_for(error, store.url, masker(os.environ, assignment.job.secrets), quiet=role == "prepare")


def _exit_status(cause: Cause) -> int:
    if cause is Cause.COMPLETED:
        return 0
    return messages.STOPPED if cause.is_orderly else 1


def _exit_quickly(status: int) -> NoReturn:
    """Exit without Python's own teardown, which takes a second once torch is loaded.

    The user's code still gets what it may rely on: its exit handlers run, and its open files are flushed.
    """
    atexit._run_exitfuncs()
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()
    os._exit(status)
