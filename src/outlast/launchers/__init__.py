"""The ways to start ranks and workers. Private: see `outlast` for the public names.

A launcher's module has `launch(request, supervision)`, which does this process's part in a run and returns the exit
status; or it has a `scheduler`, and `submitting.py` does that part. One that starts
`python -m outlast.supervisor LAUNCHER ...` elsewhere has `main(arguments, supervision)`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from outlast.launchers import torchrun_places


class Kind(NamedTuple):
    module: str
    extra: str | None = None
    leads: Callable[[Mapping[str, str]], bool] = lambda environment: True
    """Whether this is the command that speaks for the run, where several are started at once."""
    scheduler: str | None = None
    """For one that submits the run and follows it, its `Scheduler`, as `module:class`."""


LAUNCHERS = {
    "local": Kind("outlast.launchers.local"),
    "platform": Kind("outlast.launchers.torchrun", leads=torchrun_places.is_first),
    "ray": Kind("outlast.launchers.ray.launcher", extra="ray"),
    "slurm": Kind("outlast.launchers.slurm.batch_job", scheduler="outlast.launchers.slurm.scheduler:Slurm"),
    "kubernetes": Kind(
        "outlast.launchers.kubernetes.pods", scheduler="outlast.launchers.kubernetes.scheduler:Kubernetes"
    ),
    "modal": Kind("outlast.launchers.modal.function", "modal", scheduler="outlast.launchers.modal.scheduler:Modal"),
}
