"""What Modal calls. The work is done by a process of its own, since Modal's signals arrive here as exceptions."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import outlast
from outlast.launchers import handover
from outlast.launchers.handover import Outcome
from outlast.launchers.interface import Supervision
from outlast.launchers.scheduler.containers import ContainerLauncher, ContainerScheduler, run_container
from outlast.runs.journal import messages

CALL_SECONDS = 24 * 3600
"""The longest that Modal lets one call of a function run."""
_SAVE_SECONDS = 600


class ModalSchedulerBase(ContainerScheduler):
    """The part of the scheduler that the container needs to find its request. It does not import Modal's client."""

    noun = "Modal app"


def run(url: str, app_id: str) -> int:
    """Run the supervisor in a child process, and make it save and stop before Modal ends the container.

    If the run is not over, this raises, so that Modal calls it again in a new container.
    """
    # An image that we have built has outlast only as a folder, and not as an installed package.
    python_paths = [os.environ.get("PYTHONPATH"), str(Path(outlast.__file__).parents[1])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path for path in python_paths if path)}
    with subprocess.Popen(handover.command("modal", url, app_id), env=environment, start_new_session=True) as child:
        try:
            with suppress(subprocess.TimeoutExpired):
                child.wait(CALL_SECONDS - _SAVE_SECONDS)
        finally:
            # A preemption is a KeyboardInterrupt with 30 s of grace. That exception goes on once the run has saved.
            child.send_signal(signal.SIGTERM)
            child.wait()
    if child.returncode not in (0, messages.NO_RUN_FOLDER):
        raise RuntimeError(f"The run is not over: its process exited with status {child.returncode}.")
    return child.returncode


def main(arguments: Sequence[str], supervision: Supervision) -> int:
    """Be the child process that `run` starts: supervise the run as the job's only container."""
    run_url, app_id = arguments
    request_path = ModalSchedulerBase.request_path(app_id)
    handle = ModalSchedulerBase.handle(app_id)
    run_only_container = partial(run_container, run_url, request_path, handle, 0, supervision, ContainerLauncher)
    return Outcome.capture(run_only_container).print_error()
