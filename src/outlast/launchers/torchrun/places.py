"""From the variables that a platform sets to the ranks that each of its processes runs. These functions are pure.

torchrun and its like start a process for each rank, and say so with LOCAL_RANK. Kubeflow starts one for each pod.
Its PyTorchJob sets RANK to the pod's number, and WORLD_SIZE to the pods times `nprocPerNode` if that is a number.
PET_NODE_RANK and PET_NNODES always count pods, and are all that its TrainJob sets.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from outlast.errors import InputError
from outlast.launchers.ranks import RankVariables, divide_ranks

# Each begins with the variable for the process's index, and then the one for the number of processes.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")
_POD_VARIABLES = ("PET_NODE_RANK", "PET_NNODES")


@dataclass(frozen=True)
class Place:
    """What the platform has told one process: that it is number `index` of the `count` that were started."""

    index: int
    count: int
    is_pod: bool = False
    ranks: int | None = None
    """How many ranks the process is to run, if the platform says."""
    given: dict[str, int] = field(default_factory=dict)
    """The platform's own values of variables such as LOCAL_RANK, which the process's ranks keep."""


@dataclass(frozen=True)
class PlatformProcess:
    """One of the platform's processes, as it describes itself to the supervisor."""

    place: Place
    host: str
    gpus: int


def is_first_process(environment: Mapping[str, str]) -> bool:
    """Return whether the process with this environment is the platform's first, which supervises the run."""
    index_variable = "PET_NODE_RANK" if _is_whole_pod(environment) else "RANK"
    return environment.get(index_variable, "0") == "0"


def read_place(environment: Mapping[str, str]) -> Place:
    """Return a process's place among those that the platform started, or raise InputError if it has been given none."""
    is_pod = _is_whole_pod(environment)
    names = _POD_VARIABLES if is_pod else _RANK_VARIABLES
    index_variable, count_variable, *_ = names
    texts = {name: environment[name] for name in names if name in environment}
    numbers = {name: int(text) for name, text in texts.items() if text.isdecimal()}
    are_all_numbers = len(numbers) == len(texts)
    index = numbers.pop(index_variable, -1)
    count = numbers.pop(count_variable, 0)
    if not are_all_numbers or index not in range(count):
        found = ", ".join(f"{name}={text}" for name, text in texts.items()) or "neither"
        raise InputError(
            f"The platform launcher needs {index_variable} from 0 to {count_variable} - 1 in the environment, and "
            f"found {found}. Start it with, for example: torchrun --nproc-per-node 2 -m outlast run job.yaml"
        )
    if is_pod:
        per_pod = environment.get("PET_NPROC_PER_NODE", "auto")
        return Place(index, count, is_pod=True, ranks=int(per_pod) if per_pod.isdecimal() else None)
    if "GROUP_RANK" in numbers:
        numbers.setdefault("NODE_RANK", numbers["GROUP_RANK"])
    is_single_rank = "LOCAL_RANK" in numbers or "LOCAL_WORLD_SIZE" in numbers
    return Place(index, count, ranks=1 if is_single_rank else None, given=numbers)


def check_ranks(place: Place, ranks: int | Literal["auto"]) -> None:
    """Raise InputError if the job's `compute.ranks` cannot be met by the processes that the platform has started."""
    if ranks == "auto":
        return
    is_one_rank_each = place.ranks == 1 and not place.is_pod
    fits = ranks == place.count if is_one_rank_each else ranks >= place.count
    if not fits:
        count_variable = "PET_NNODES" if place.is_pod else "WORLD_SIZE"
        problem = f"compute.ranks is {ranks}, and the platform's {count_variable} is {place.count}."
        raise InputError(f"{problem} Leave compute.ranks out.", "compute.ranks")


def environment_for_children(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for our own processes: without the platform's ranks, and with the first node's address.

    A library in a worker would take variables such as RANK for an invitation to join a process group.
    """
    kept = {
        name: value
        for name, value in environment.items()
        if name not in _RANK_VARIABLES and not name.startswith(("TORCHELASTIC_", "PET_"))
    }
    first_host = environment.get("MASTER_ADDR") or environment.get("PET_MASTER_ADDR", "localhost")
    if first_host not in ("localhost", "127.0.0.1"):
        kept.setdefault("OUTLAST_HOST", first_host)
    return kept


def assign_ranks(processes: Sequence[PlatformProcess], ranks: int | Literal["auto"]) -> list[RankVariables]:
    """Return, for each of the platform's processes, the ranks that it runs and their environment variables.

    Whatever the platform has not said of a rank's place on its machine is worked out from the host names.
    """
    # Pods on the host's network share its name but not its GPUs, so each pod counts as a machine.
    machines = [process.place.index if process.place.is_pod else process.host for process in processes]
    rank_counts = _default_rank_counts(processes, machines) if ranks == "auto" else divide_ranks(ranks, len(processes))
    process_of_rank = [index for index, count in enumerate(rank_counts) for _ in range(count)]
    ranks_on_machine = Counter(machines[index] for index in process_of_rank)
    node_rank_of_machine = {machine: node_rank for node_rank, machine in enumerate(ranks_on_machine)}
    next_local_rank: Counter[int | str] = Counter()
    variables: list[RankVariables] = [{} for _ in processes]
    for rank, index in enumerate(process_of_rank):
        machine = machines[index]
        numbers = {
            "RANK": rank,
            "WORLD_SIZE": len(process_of_rank),
            "NODE_RANK": node_rank_of_machine[machine],
            "LOCAL_RANK": next_local_rank[machine],
            "LOCAL_WORLD_SIZE": ranks_on_machine[machine],
            **processes[index].place.given,
        }
        variables[index][rank] = {name: str(number) for name, number in numbers.items()}
        next_local_rank[machine] += 1
    return variables


def _default_rank_counts(processes: Sequence[PlatformProcess], machines: Sequence[int | str]) -> list[int]:
    """Return how many ranks each process runs when the job does not say.

    That is the platform's own number; or else one rank for each GPU, if the process has its machine alone; or else 1.
    """
    processes_on_machine = Counter(machines)
    counts = []
    for process, machine in zip(processes, machines, strict=True):
        own_gpus = process.gpus if processes_on_machine[machine] == 1 else 0
        counts.append(process.place.ranks or own_gpus or 1)
    return counts


def _is_whole_pod(environment: Mapping[str, str]) -> bool:
    """Return whether Kubeflow started this process for a whole pod, and not through torchrun for a single rank."""
    return "LOCAL_RANK" not in environment and "PET_NODE_RANK" in environment
