"""The launcher that runs ranks and workers on this machine."""

from outlast.errors import InputError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.interface import LaunchContext, Launcher, RunRequest, Supervision
from outlast.launchers.process.children import Children
from outlast.launchers.ranks import RankVariables, rank_variables, worker_variables
from outlast.system import gpus

_MAX_CPU_RANKS = 256


def launch(request: RunRequest, supervision: Supervision) -> int:
    """Supervise the run in this process, with its ranks on this machine, and return the exit status."""
    return supervision.supervise(request, LocalLauncher)


class LocalLauncher(Launcher):
    """Runs one rank for each GPU, or as many as `compute.ranks` says, as child processes."""

    def __init__(self, site: LaunchContext) -> None:
        self._site = site
        self._started: list[Children] = []
        compute = site.job.compute
        gpu_count = gpus.count_gpus(compute.env)
        self._ranks = max(gpu_count, 1) if compute.ranks == "auto" else compute.ranks
        self.has_spare_device = gpu_count > self._ranks
        if compute.nodes > 1:
            raise InputError(
                "compute.nodes is more than this one machine. Set compute.launcher to slurm, kubernetes or ray."
            )
        if (compute.gpus_per_node or 0) > gpu_count or self._ranks > (gpu_count or _MAX_CPU_RANKS):
            asked = f"{compute.gpus_per_node} GPUs" if compute.gpus_per_node else f"{self._ranks} ranks"
            listing = " ".join(gpus.listing().split())[:200]
            why_none = "" if "GPU 0" in listing else f" ({listing})"
            raise InputError(
                f"compute asks for {asked}, and this machine has {gpu_count} GPUs{why_none}. Ask for fewer."
            )

    def reserve_ranks(self) -> int:
        return self._ranks

    def start_ranks(self, path: str, count: int) -> Children:
        return self._start(path, "rank", rank_variables(first_rank=0, local_ranks=count, world_size=count, node_rank=0))

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> Children:
        return self._start(path, role, worker_variables())

    def close(self) -> None:
        for children in self._started:
            children.kill()
            children.wait_for_logs(seconds=1)

    def _start(self, path: str, role: str, variables: RankVariables) -> Children:
        """Start a task's processes, and forget earlier tasks that have ended and whose output has been stored."""
        site = self._site
        children = Children(site.spawner, site.store, site.job, site.run_id, path, role, variables, site.wake.set)
        self._started = [earlier for earlier in self._started if not earlier.are_logs_stored()]
        self._started.append(children)
        return children
