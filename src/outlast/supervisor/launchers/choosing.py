"""From `compute.launcher` to the code for it."""

import os
from importlib.util import find_spec

from outlast.errors import InputError
from outlast.job.settings import Job
from outlast.supervisor.claiming import supervise
from outlast.supervisor.launchers.local import LocalLauncher
from outlast.supervisor.launchers.platform_places import is_first
from outlast.supervisor.request import Request
from outlast.text import needs_extra


def launch(request: Request) -> int:
    """Do this process's part in the run, which is to supervise it unless the launcher says otherwise."""
    match request.job.compute.launcher:
        case "slurm":
            from outlast.supervisor.launchers.slurm import run_on_slurm

            return run_on_slurm(request)
        case "platform":
            from outlast.supervisor.launchers.platform import run_on_platform

            return run_on_platform(request)
        case "ray":
            if not find_spec("ray"):
                problem = f"compute.launcher is ray, which {needs_extra('ray')}"
                raise request.job.located(InputError(problem, "compute.launcher"))
            from outlast.supervisor.launchers.ray_cluster import run_on_ray

            return run_on_ray(request)
    return supervise(request, LocalLauncher)


def is_follower(job: Job) -> bool:
    """Whether a platform has started this process beside another, which supervises the run and speaks for it."""
    return job.compute.launcher == "platform" and not is_first(os.environ)
