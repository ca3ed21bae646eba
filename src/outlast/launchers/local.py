"""Ranks and workers on this machine."""

from outlast.errors import InputError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.interface import Launcher, Request, Site, Supervision
from outlast.launchers.process.children import Children, rank_variables
from outlast.system.gpus import gpu_count, listing

_MOST_CPU_RANKS = 256


def launch(request: Request, supervision: Supervision) -> int:
    return supervision.supervise(request, LocalLauncher)


class LocalLauncher(Launcher):
    def __init__(self, site: Site) -> None:
        self._site = site
        self._started: list[Children] = []
        compute, gpus = site.job.compute, gpu_count(site.job.compute)
        self._ranks = max(gpus, 1) if compute.ranks == "auto" else compute.ranks
        self.has_spare_device = gpus > self._ranks
        if compute.nodes > 1:
            raise InputError(
                "compute.nodes is more than this one machine. Set compute.launcher to slurm, kubernetes or ray."
            )
        if (compute.gpus_per_node or 0) > gpus or self._ranks > (gpus or _MOST_CPU_RANKS):
            asked = f"{compute.gpus_per_node} GPUs" if compute.gpus_per_node else f"{self._ranks} ranks"
            said = " ".join(listing().split())[:200]
            cause = "" if "GPU 0" in said else f" ({said})"
            raise InputError(f"compute asks for {asked}, and this machine has {gpus} GPUs{cause}. Ask for fewer.")

    def reserve_ranks(self) -> int:
        return self._ranks

    def start_ranks(self, path: str, count: int) -> Children:
        return self._start(path, "rank", rank_variables(0, count, count, node_rank=0))

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> Children:
        return self._start(path, role, {0: {}})

    def close(self) -> None:
        for children in self._started:
            children.kill()
            children.is_logged(wait_seconds=1)

    def _start(self, path: str, role: str, variables: dict[int, dict[str, str]]) -> Children:
        children = Children(self._site, path, role, variables)
        self._started = [*(earlier for earlier in self._started if not earlier.is_logged()), children]
        return children
