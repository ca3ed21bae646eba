"""What a container asks for unless the job says. One GPU's share fits the smallest machine that is rented with a T4."""

from outlast.job.settings.compute import Container

_CORES_FOR_A_GPU = 2
_MEMORY_FOR_A_GPU = 8 << 30
_MEMORY_WITHOUT_GPUS = 4 << 30


def cores(compute: Container, gpus: int) -> int:
    """Return the cores for all the ranks of one machine that has so many GPUs."""
    return compute.ranks_per_node * (compute.threads or (_CORES_FOR_A_GPU if gpus else 1))


def memory_bytes(compute: Container, gpus: int) -> int:
    """Return the main memory for a container that has so many GPUs."""
    return compute.memory_bytes or gpus * _MEMORY_FOR_A_GPU or _MEMORY_WITHOUT_GPUS
