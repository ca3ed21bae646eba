"""What Modal calls. The work is done by a process of its own, since Modal's signals arrive here as exceptions."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import outlast
from outlast.launchers.interface import Supervision
from outlast.launchers.scheduler import handover
from outlast.launchers.scheduler.containers import ContainerLauncher, ContainerScheduler, take_part
from outlast.launchers.scheduler.handover import Outcome
from outlast.runs.journal import messages

CALL_SECONDS = 24 * 3600
_SAVE_SECONDS = 600


class ModalApp(ContainerScheduler):
    """As much of the scheduler as the container needs."""

    noun = "Modal app"


def run(url: str, app_id: str) -> int:
    """An exception has Modal call it again, in a new container."""
    # An image that we built has outlast only as a folder.
    paths = [os.environ.get("PYTHONPATH"), str(Path(outlast.__file__).parents[1])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with subprocess.Popen(handover.command("modal", url, app_id), env=environment, start_new_session=True) as process:
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(CALL_SECONDS - _SAVE_SECONDS)
        finally:
            # Preemption is a KeyboardInterrupt with 30 s of grace. It goes on its way once the run has saved.
            process.send_signal(signal.SIGTERM)
            process.wait()
    if process.returncode not in (0, messages.NO_RUN_FOLDER):
        raise RuntimeError(f"The run is not over: its process exited with status {process.returncode}.")
    return process.returncode


def main(arguments: Sequence[str], supervision: Supervision) -> int:
    url, app_id = arguments
    return Outcome.of(partial(take_part, ModalApp, url, app_id, 0, supervision, ContainerLauncher)).printed()
