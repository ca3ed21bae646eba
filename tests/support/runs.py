"""Running jobs in tests."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from outlast.errors import OutlastError
from outlast.runs.views.reader import open_reader

OUTLAST = [str(Path(sys.executable).with_name("outlast"))]


def wait_for(condition, seconds=120):
    """The condition's first true value. A run that is not there yet, or a process that has just gone, is false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except (OutlastError, psutil.NoSuchProcess):
            pass
        time.sleep(0.03)
    raise AssertionError(f"still waiting after {seconds} s")


def status_when(run, condition):
    """The run's first status that meets the condition."""
    return wait_for(lambda: condition(status := open_reader(run).status()) and status)


def write_job(folder, job, name="job.yaml"):
    path = Path(folder) / name
    path.write_text(json.dumps(job, default=os.fspath, indent=1))
    return path


def outlast(*arguments, **options):
    """The real command, to its end. A `run` costs seconds of imports: prefer the `run_job` fixture."""
    return subprocess.run([*OUTLAST, *map(str, arguments)], capture_output=True, text=True, **options)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_together(processes):
    """As when their machine dies: none lives to report another's death."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def untimed_metrics(run):
    return [{name: value for name, value in row.items() if name != "time"} for row in run.metrics()]
