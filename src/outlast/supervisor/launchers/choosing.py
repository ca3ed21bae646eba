"""From `compute.launcher` to the code for it."""

from outlast.supervisor.claiming import supervise
from outlast.supervisor.launchers.local import LocalLauncher
from outlast.supervisor.request import Request


def launch(request: Request) -> int:
    """Do this process's part in the run, which is to supervise it unless the launcher says otherwise."""
    return supervise(request, LocalLauncher)
