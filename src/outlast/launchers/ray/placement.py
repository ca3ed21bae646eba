"""Dividing a job's ranks among the machines of a Ray cluster. These functions are pure."""

from dataclasses import dataclass, replace

from outlast.errors import InputError
from outlast.job.settings.compute import Ray
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.ranks import divide_ranks
from outlast.system.gpus import VISIBLE_GPUS_VARIABLE
from outlast.text import counted


@dataclass(frozen=True, order=True)
class Capacity:
    """A number of CPUs and GPUs: what a machine has, or what a bundle or an eval needs of one."""

    cpus: int
    gpus: int

    def holds(self, need: "Capacity") -> bool:
        return self.cpus >= need.cpus and self.gpus >= need.gpus

    def fits_beside(self, bundles: list["Capacity"], machines: list["Capacity"]) -> bool:
        """Return whether some machine is sure to have this much room, whichever machines Ray picks for the bundles.

        That is so if a large enough machine can take no bundle, if there are more such machines than bundles, or if one
        of them has room for the largest bundle as well.
        """
        large_enough = [machine for machine in machines if machine.holds(self)]
        if any(not any(machine.holds(bundle) for bundle in bundles) for machine in large_enough):
            return True
        if len(large_enough) > len(bundles):
            return True
        largest_bundle = max(bundles)
        both = Capacity(self.cpus + largest_bundle.cpus, self.gpus + largest_bundle.gpus)
        return any(machine.holds(both) for machine in large_enough)


@dataclass(frozen=True)
class Demand:
    """What a job's ranks need of a cluster."""

    ranks: int
    min_ranks: int
    """The fewest ranks with which the job goes on after the cluster has lost a node."""
    full_rank_counts: list[int]
    """The number of ranks on each node when all the ranks are running, largest first."""
    threads: int
    """The number of CPUs for each rank."""
    uses_gpus: bool
    gpus_per_node: int | None

    def bundle(self, ranks: int) -> Capacity:
        """Return what must be reserved on one machine for this many ranks."""
        gpus = (self.gpus_per_node or ranks) if self.uses_gpus else 0
        return Capacity(ranks * self.threads, gpus)

    def rank_counts(self, machines: list[Capacity]) -> list[int]:
        """Return the number of ranks for each node that is used, which together may be fewer than the job asks for.

        That is `full_rank_counts` if the machines can hold it. Otherwise the roomiest machines are filled first.
        """
        room = sorted((self._room_on(machine) for machine in machines), reverse=True)
        room = [ranks for ranks in room if ranks]
        wanted = self.full_rank_counts
        if len(room) >= len(wanted) and all(has >= needs for has, needs in zip(room, wanted, strict=False)):
            return wanted
        counts: list[int] = []
        for ranks_that_fit in room:
            if ranks_left := self.ranks - sum(counts):
                counts.append(min(ranks_that_fit, ranks_left))
        return counts

    def _room_on(self, machine: Capacity) -> int:
        """Return how many ranks a machine can take. No machine takes more than a node has at the job's full size."""
        most = min(self.full_rank_counts[0], self.gpus_per_node or self.ranks)
        return max((ranks for ranks in range(1, most + 1) if machine.holds(self.bundle(ranks))), default=0)


def demand_of(compute: Ray, eval_compute: dict[str, EvalCompute], machines: list[Capacity]) -> Demand:
    """Return what a job needs of a cluster, or raise InputError if the cluster is too small for its ranks or evals."""
    need_by_eval = {name: Capacity(settings.cpus, settings.gpus) for name, settings in eval_compute.items()}
    if compute.gpus_per_node is None:
        uses_gpus = any(machine.gpus for machine in machines)
    else:
        uses_gpus = compute.gpus_per_node > 0
    ranks = _count_ranks(compute, uses_gpus, list(need_by_eval.values()), machines)
    demand = Demand(
        ranks=ranks,
        min_ranks=min(compute.min_ranks or ranks, ranks),
        full_rank_counts=divide_ranks(ranks, compute.nodes),
        threads=compute.threads or 1,
        uses_gpus=uses_gpus,
        gpus_per_node=compute.gpus_per_node,
    )
    rank_counts = demand.rank_counts(machines)
    if sum(rank_counts) < demand.min_ranks:
        asked = _describe_demand(demand, compute.nodes)
        problem = f"compute asks for {asked}, and there is room for {sum(rank_counts)}: {_describe_cluster(machines)}."
        raise InputError(f"{problem} Ask for less, or set compute.min_ranks.", "compute")
    if sum(rank_counts) != ranks:
        return demand
    bundles = [demand.bundle(count) for count in rank_counts]
    for name, need in need_by_eval.items():
        if not need.fits_beside(bundles, machines):
            problem = f"evals.{name}.compute asks for {need.cpus} CPUs and {need.gpus} GPUs beside the ranks"
            raise InputError(f"{problem}, and {_describe_cluster(machines)}. Ask for less.", f"evals.{name}.compute")
    return replace(demand, full_rank_counts=rank_counts)


def _count_ranks(compute: Ray, uses_gpus: bool, eval_needs: list[Capacity], machines: list[Capacity]) -> int:
    """Return the job's number of ranks.

    If the job gives neither ranks nor GPUs, it takes every GPU of the cluster, or of its `compute.nodes` largest
    machines, except for as many as its largest eval needs.
    """
    if compute.ranks != "auto":
        return compute.ranks
    if compute.gpus_per_node or not uses_gpus:
        return compute.nodes * (compute.gpus_per_node or 1)
    gpus_by_machine = sorted((machine.gpus for machine in machines), reverse=True)
    all_gpus = sum(gpus_by_machine)
    gpus_in_reach = sum(gpus_by_machine[: compute.nodes]) if compute.nodes > 1 else all_gpus
    gpus_for_evals = max((need.gpus for need in eval_needs), default=0)
    return max(compute.nodes, min(gpus_in_reach, all_gpus - gpus_for_evals))


def _describe_demand(demand: Demand, nodes: int) -> str:
    text = f"{demand.ranks} ranks of {counted(demand.threads, 'CPU')}"
    if demand.uses_gpus:
        text += " and a GPU"
    if nodes > 1:
        text += f" on {nodes} nodes"
    if demand.gpus_per_node:
        text += f", with {demand.gpus_per_node} GPUs a node"
    return text


def _describe_cluster(machines: list[Capacity]) -> str:
    """Return a clause that gives the number of the cluster's nodes, and the sizes of the largest eight."""
    largest = sorted(machines, reverse=True)[:8]
    sizes = ", ".join(f"{machine.cpus} CPUs and {machine.gpus} GPUs" for machine in largest)
    nodes_have = "node has" if len(machines) == 1 else "nodes have"
    return f"the Ray cluster's {len(machines)} {nodes_have} {sizes}"


def actor_variables(compute: Ray, threads: int, gpus: int, machines: list[Capacity]) -> dict[str, str]:
    """Return the environment variables of an actor that has reserved `gpus`, and `threads` CPUs for each process."""
    # Ray's own value is all the actor's CPUs, which every one of its ranks would then take.
    variables = {"OMP_NUM_THREADS": str(threads)}
    # GPUs that Ray hands out belong to other jobs, unless we have reserved them or the job names some itself.
    must_reserve_gpus = compute.gpus_per_node == 0 or any(machine.gpus for machine in machines)
    if must_reserve_gpus and not gpus and VISIBLE_GPUS_VARIABLE not in compute.env:
        variables["OUTLAST_RESERVED_GPUS"] = "0"
    return variables
