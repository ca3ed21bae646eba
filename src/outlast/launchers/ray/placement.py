"""How a job's ranks are laid over the machines of a Ray cluster. Pure."""

from dataclasses import dataclass, replace

from outlast.errors import InputError
from outlast.job.settings.compute import Ray
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.multinode.nodes import spread
from outlast.text import counted


@dataclass(frozen=True, order=True)
class Machine:
    """What a node has, or what is asked of one."""

    cpus: int
    gpus: int

    def holds(self, need: "Machine") -> bool:
        return self.cpus >= need.cpus and self.gpus >= need.gpus

    def fits_beside(self, bundles: list["Machine"], machines: list["Machine"]) -> bool:
        """Whether there is room for this, whichever machines Ray picks for the bundles."""
        largest = max(bundles)
        if any(m.holds(self) and not any(map(m.holds, bundles)) for m in machines):
            return True
        roomy = [m for m in machines if m.holds(self)]
        both = Machine(self.cpus + largest.cpus, self.gpus + largest.gpus)
        return len(roomy) > len(bundles) or any(machine.holds(both) for machine in roomy)


@dataclass(frozen=True)
class Demand:
    ranks: int
    fewest: int
    full_counts: list[int]
    """The ranks on each node, when all are there."""
    threads: int
    uses_gpus: bool
    gpus_per_node: int | None

    @classmethod
    def of(cls, compute: Ray, eval_compute: dict[str, EvalCompute], machines: list[Machine]) -> "Demand":
        """Raises InputError if the cluster is too small."""
        threads, evals = compute.threads or 1, {name: Machine(own.cpus, own.gpus) for name, own in eval_compute.items()}
        gpus = sum(machine.gpus for machine in machines)
        uses_gpus = bool(gpus if compute.gpus_per_node is None else compute.gpus_per_node)
        ranks = compute.nodes * (compute.gpus_per_node or 1) if compute.ranks == "auto" else compute.ranks
        if compute.ranks == "auto" and uses_gpus and not compute.gpus_per_node:
            sizes = sorted((machine.gpus for machine in machines), reverse=True)
            taken = sum(sizes[: compute.nodes]) if compute.nodes > 1 else gpus
            ranks = max(compute.nodes, min(taken, gpus - max((need.gpus for need in evals.values()), default=0)))
        fewest = min(compute.min_ranks or ranks, ranks)
        demand = cls(ranks, fewest, spread(ranks, compute.nodes), threads, uses_gpus, compute.gpus_per_node)
        has = ", ".join(f"{m.cpus} CPUs and {m.gpus} GPUs" for m in sorted(machines, reverse=True)[:8])
        cluster = f"the Ray cluster's {len(machines)} node{'s have' if len(machines) != 1 else ' has'} {has}"
        if sum(counts := demand.counts(machines)) < fewest:
            each = f"{counted(threads, 'CPU')}{' and a GPU' * uses_gpus}"
            on = f" on {compute.nodes} nodes" * (compute.nodes > 1)
            on += f", with {compute.gpus_per_node} GPUs a node" * bool(compute.gpus_per_node)
            problem = f"compute asks for {ranks} ranks of {each}{on}, and there is room for {sum(counts)}: {cluster}."
            raise InputError(f"{problem} Ask for less, or set compute.min_ranks.", "compute")
        for name, need in evals.items():
            if sum(counts) == ranks and not need.fits_beside([demand.bundle(count) for count in counts], machines):
                problem = f"evals.{name}.compute asks for {need.cpus} CPUs and {need.gpus} GPUs beside the ranks"
                raise InputError(f"{problem}, and {cluster}. Ask for less.", f"evals.{name}.compute")
        return replace(demand, full_counts=counts) if sum(counts) == ranks else demand

    def bundle(self, ranks: int) -> Machine:
        return Machine(ranks * self.threads, (self.gpus_per_node or ranks) * self.uses_gpus)

    def counts(self, machines: list[Machine]) -> list[int]:
        """As many of the ranks as fit, on as few nodes as will do, and on none more than its share."""
        share = min(self.full_counts[0], self.gpus_per_node or self.ranks)
        room = [max((n for n in range(1, share + 1) if m.holds(self.bundle(n))), default=0) for m in machines]
        room = sorted(filter(None, room), reverse=True)
        if len(room) >= len(self.full_counts) and all(map(int.__ge__, room, self.full_counts)):
            return self.full_counts
        counts: list[int] = []
        for size in room:
            if left := self.ranks - sum(counts):
                counts.append(min(size, left))
        return counts


def actor_variables(compute: Ray, threads: int, gpus: int, machines: list[Machine]) -> dict[str, str]:
    """For an actor that has reserved `gpus`, and `threads` CPUs for each of its processes."""
    # Ray's own value is the actor's CPUs, all of which every rank would take.
    variables = {"OMP_NUM_THREADS": str(threads)}
    # The GPUs that Ray hands out are others' unless we reserve them, or the job names some itself.
    are_others = compute.gpus_per_node == 0 or any(machine.gpus for machine in machines)
    if not gpus and are_others and "CUDA_VISIBLE_DEVICES" not in compute.env:
        variables["OUTLAST_RESERVED_GPUS"] = "0"
    return variables
