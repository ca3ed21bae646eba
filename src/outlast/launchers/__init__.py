"""The ways to start a run's ranks and workers: on this machine, under torchrun, or on a cluster. This is private.

Begin with `interface.py`, and then `local.py`, which is the smallest launcher. There are two kinds:

- If `outlast run` is itself the supervisor, as under `local` and `ray`, the launcher's module has a function
  `launch(request, supervision)`. It passes a `Launcher` to `supervision.supervise`, and returns the exit status.
- If the supervisor runs inside a scheduler's job, as under `slurm`, `kubernetes` and `modal`, the launcher has a
  `Scheduler`: see `scheduler/`. The job runs `handover.command(...)`, which calls `main(arguments, supervision)` in
  the launcher's module.

Three packages are shared. `process/` starts processes on one machine, `multinode/` controls them on other machines, and
`scheduler/` submits a job and follows it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from outlast.launchers.torchrun.places import is_first_process


class LauncherSpec(NamedTuple):
    """What is known of a launcher without importing it."""

    module: str
    """The module that has the launcher's `launch` or `main` function."""
    extra: str | None = None
    """The pip extra that installs the launcher's library, which is also the name of that library's module."""
    is_lead_process: Callable[[Mapping[str, str]], bool] = lambda environment: True
    """Where a platform starts several commands at once, tells from the environment whether this one shows the run."""
    scheduler: str | None = None
    """The launcher's `Scheduler` class, as `module:class`, if the run is submitted as a job."""


LAUNCHERS = {
    "local": LauncherSpec("outlast.launchers.local"),
    "platform": LauncherSpec("outlast.launchers.torchrun.launcher", is_lead_process=is_first_process),
    "ray": LauncherSpec("outlast.launchers.ray.launcher", extra="ray"),
    "slurm": LauncherSpec(
        "outlast.launchers.slurm.batch_job",
        scheduler="outlast.launchers.slurm.scheduler:SlurmScheduler",
    ),
    "kubernetes": LauncherSpec(
        "outlast.launchers.kubernetes.pods",
        scheduler="outlast.launchers.kubernetes.scheduler:KubernetesScheduler",
    ),
    "modal": LauncherSpec(
        "outlast.launchers.modal.function",
        extra="modal",
        scheduler="outlast.launchers.modal.scheduler:ModalScheduler",
    ),
}
