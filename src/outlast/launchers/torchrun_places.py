"""From the variables that a platform sets to the ranks that each of its processes runs. Pure.

torchrun and its like start a process for each rank, and say so with LOCAL_RANK. Kubeflow starts one for each pod.
Its PyTorchJob sets RANK to the pod's number, and WORLD_SIZE to the pods times `nprocPerNode` if that is a number.
PET_NODE_RANK and PET_NNODES always count pods, and are all that its TrainJob sets.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from outlast.errors import InputError
from outlast.launchers.multinode.nodes import Variables, spread

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")
_POD_NUMBERS = ("PET_NODE_RANK", "PET_NNODES")


@dataclass(frozen=True)
class Place:
    """Process `index` of the `count` that the platform has started."""

    index: int
    count: int
    is_pod: bool = False
    ranks: int | None = None
    """How many it is to run, if the platform says."""
    given: dict[str, int] = field(default_factory=dict)
    """What the platform says of its ranks' place on their machine, by variable."""


@dataclass(frozen=True)
class Process:
    place: Place
    host: str
    gpus: int


def _is_pod(environment: Mapping[str, str]) -> bool:
    return "LOCAL_RANK" not in environment and "PET_NODE_RANK" in environment


def is_first(environment: Mapping[str, str]) -> bool:
    return environment.get("PET_NODE_RANK" if _is_pod(environment) else "RANK", "0") == "0"


def own_place(environment: Mapping[str, str]) -> Place:
    names = _POD_NUMBERS if _is_pod(environment) else _NUMBERS
    found = {name: environment[name] for name in names if name in environment}
    numbers = {name: int(value) for name, value in found.items() if value.isdecimal()}
    is_numeric = len(numbers) == len(found)
    index, count = numbers.pop(names[0], -1), numbers.pop(names[1], 0)
    if not is_numeric or index not in range(count):
        said = ", ".join(f"{name}={value}" for name, value in found.items()) or "neither"
        raise InputError(
            f"The platform launcher needs {names[0]} from 0 to {names[1]} - 1 in the environment, and found {said}. "
            "Start it with, for example: torchrun --nproc-per-node 2 -m outlast run job.yaml"
        )
    if _is_pod(environment):
        asked = environment.get("PET_NPROC_PER_NODE", "auto")
        return Place(index, count, is_pod=True, ranks=int(asked) if asked.isdecimal() else None)
    if "GROUP_RANK" in numbers:
        numbers.setdefault("NODE_RANK", numbers["GROUP_RANK"])
    return Place(index, count, ranks=1 if numbers.keys() & {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} else None, given=numbers)


def check_ranks(place: Place, ranks: int | Literal["auto"]) -> None:
    is_one_rank = place.ranks == 1 and not place.is_pod
    if ranks != "auto" and (ranks != place.count if is_one_rank else ranks < place.count):
        name = "PET_NNODES" if place.is_pod else "WORLD_SIZE"
        problem = f"compute.ranks is {ranks}, and the platform's {name} is {place.count}."
        raise InputError(f"{problem} Leave compute.ranks out.", "compute.ranks")


def passed_on(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for our own processes. Libraries in a worker would take the numbers for an invitation to join."""
    kept = {k: v for k, v in environment.items() if k not in _NUMBERS and not k.startswith(("TORCHELASTIC_", "PET_"))}
    host = environment.get("MASTER_ADDR") or environment.get("PET_MASTER_ADDR", "localhost")
    return kept if host in ("localhost", "127.0.0.1") else {"OUTLAST_HOST": host} | kept


def ranks_of(processes: Sequence[Process], ranks: int | Literal["auto"]) -> list[Variables]:
    """For each process, its ranks. What the platform has not said of their places follows from the host names."""
    # Pods on the host's network share its name, and not its GPUs.
    machines = [process.place.index if process.place.is_pod else process.host for process in processes]
    sharing = Counter(machines)
    if ranks == "auto":
        own_gpus = [each.gpus * (sharing[machine] == 1) for each, machine in zip(processes, machines, strict=True)]
        counts = [each.place.ranks or gpus or 1 for each, gpus in zip(processes, own_gpus, strict=True)]
    else:
        counts = spread(ranks, len(processes))
    owners = [index for index, count in enumerate(counts) for _ in range(count)]
    sizes = Counter(machines[index] for index in owners)
    node_ranks = {machine: number for number, machine in enumerate(sizes)}
    placed: Counter[int | str] = Counter()
    variables: list[Variables] = [{} for _ in processes]
    for rank, index in enumerate(owners):
        machine = machines[index]
        numbers = {"RANK": rank, "WORLD_SIZE": len(owners), "NODE_RANK": node_ranks[machine]}
        numbers |= {"LOCAL_RANK": placed[machine], "LOCAL_WORLD_SIZE": sizes[machine]} | processes[index].place.given
        variables[index][rank] = {name: str(value) for name, value in numbers.items()}
        placed[machine] += 1
    return variables
