"""What a process does first inside any scheduler's job: read what it was handed, and keep secrets out of the log."""

import os
import socket
import sys
import threading
import time
from contextlib import closing
from typing import TypeVar

from outlast.errors import OutlastError
from outlast.job.settings.job import Job
from outlast.launchers.multinode.nodes import no_run_folder_message
from outlast.launchers.process.children import Children
from outlast.launchers.process.spawner import Spawner
from outlast.launchers.ranks import worker_variables
from outlast.runs import layout
from outlast.runs.bundle.transfer import fetch_inputs
from outlast.runs.journal import messages
from outlast.storage.records import Message
from outlast.storage.store import open_store, open_to_read
from outlast.system.secrets import masker
from outlast.system.threads import in_background

_MAX_LOOKS_FOR_FILE = 20
_MessageT = TypeVar("_MessageT", bound=Message)


def read_or_exit(run_url: str, path: str, message_class: type[_MessageT]) -> _MessageT:
    """Return a message that another machine has written for this job in the run folder.

    If the message does not appear, this machine cannot see the run folder. The process then says so in the scheduler's
    log, and exits with the status `NO_RUN_FOLDER`.
    """
    try:
        store = open_to_read(run_url)
        for _ in range(_MAX_LOOKS_FOR_FILE):
            message = store.read_message(path, message_class) if store.appears(path) else None
            if message:
                return message
            time.sleep(0.5)
    except OutlastError as error:
        print(error)
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    print(no_run_folder_message(host, run_url), flush=True)
    sys.exit(messages.NO_RUN_FOLDER)


def mask_stderr(secret_names: list[str]) -> None:
    """From now on, copy this process's standard error to its standard output with secrets masked.

    A scheduler keeps what a job prints, and set-up imports the user's code, which may print anything.
    """
    read_end, write_end = os.pipe()
    os.dup2(write_end, 2)
    mask_secrets = masker(os.environ, secret_names)

    def copy_lines() -> None:
        for line in os.fdopen(read_end, errors="replace"):
            os.write(1, mask_secrets(line).encode())

    in_background(copy_lines)


def run_worker(run_url: str, path: str, role: str) -> int:
    """Run the worker of the task at `path`, and return its exit status. An eval's own scheduled job starts here.

    The status is negative if a signal ended the worker.
    """
    task = read_or_exit(run_url, f"{path}/{layout.TASK}", messages.Task)
    job = Job.model_validate(task.job)
    store = open_store(run_url)
    fetch_inputs(store, task.job)
    has_exited = threading.Event()
    with closing(Spawner(job)) as spawner:
        worker = Children(spawner, store, job, task.run_id, path, role, worker_variables(), has_exited.set)
        has_exited.wait()
        worker.wait_for_logs(seconds=5)
    return worker.poll()[0]
