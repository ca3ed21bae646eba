"""The device, threads and versions that a rank or worker has."""

import os
import platform
import sys

import torch

from outlast import __version__
from outlast.devices import gpus
from outlast.devices.driver import why_driver_is_too_old
from outlast.devices.hardware import CPU, hardware_of, init_vector_math, is_gpu, processor_name
from outlast.errors import InputError
from outlast.job.settings.compute import Resources
from outlast.storage.records import Json
from outlast.system.gpus import machine_has_gpus
from outlast.system.memory import total_bytes

_RECORDED_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "numpy", "jax", "bitsandbytes")


def take_device(index: int) -> torch.device:
    """Select and return the GPU with that index, where -1 is the last.

    The CPU is returned if the machine has no GPU, or if the launcher has reserved none for this process.
    """
    init_vector_math()
    if _is_denied_gpus() or not gpus.is_gpu_available():
        return CPU
    count = gpus.visible_gpu_count()
    if index >= count:
        raise InputError(f"compute.ranks puts {index + 1} ranks on {platform.node()}, which has {count} GPUs.")
    return gpus.select_gpu(index % count)


def check_gpu(device: torch.device, compute: Resources, is_asked_for: bool) -> str | None:
    """Raise InputError if the job asked for a GPU, or `device` is one, and no GPU can be used.

    If the machine merely has GPUs that cannot be used, return a warning that they stay idle. A driver that is too old
    for torch is always an error, because nobody means that, and an ordinary install can bring it about.
    """
    needs_gpu = is_asked_for or is_gpu(device)
    if not needs_gpu and (_is_denied_gpus() or not machine_has_gpus(compute.env)):
        return None
    cause = gpus.why_gpu_is_unusable(device if is_gpu(device) else gpus.ANY_GPU)
    if not cause:
        return None
    old_driver = why_driver_is_too_old()
    if not needs_gpu and not old_driver:
        return f"{platform.node()} has GPUs, but its CPU is used: {cause}."
    way_out = "ask for no GPUs" if is_asked_for else "set CUDA_VISIBLE_DEVICES to nothing"
    problem = f"{old_driver}. To use the CPU, {way_out}" if old_driver else f"{cause}. Mend that, or {way_out}"
    raise InputError(f"No GPU can be used on {platform.node()}: {problem}.", "compute.gpus_per_node")


def _is_denied_gpus() -> bool:
    """Return whether the launcher says that it has reserved none of the machine's GPUs for this process."""
    return os.environ.get("OUTLAST_RESERVED_GPUS") == "0"


def share_gpu(gpu: torch.device, rank_bytes: int | None) -> torch.device:
    """Return the device for an eval or export that has taken `gpu`, of which a rank is using `rank_bytes`.

    With None no ranks are running, and the worker may use every GPU. Beside ranks it keeps to its own GPU, with a limit
    under which it runs out of memory before the rank would.
    """
    if rank_bytes is None:
        return gpus.ANY_GPU
    if rank_bytes:
        gpus.limit_gpu_memory(gpu, max(0.0, 0.95 - 1.1 * rank_bytes / hardware_of(gpu).total_memory()))
    return gpu


def default_threads(processes: int) -> int:
    """Return the threads for each of so many processes: OMP_NUM_THREADS if it is set, or else an equal share.

    What is shared is torch's own choice, which heeds the physical cores and the affinity.
    """
    given = os.environ.get("OMP_NUM_THREADS", "")
    if given.isdigit() and int(given) > 0:
        return int(given)
    return max(1, torch.get_num_threads() // processes)


def describe_machine(device: torch.device) -> Json:
    """Return what a run records about a rank's machine: its processor, the loaded packages' versions, and its size."""
    versions = {name: str(sys.modules[name].__version__) for name in _RECORDED_PACKAGES if name in sys.modules}
    return {
        "processor": processor_name(device),
        "packages": {"outlast": __version__, "python": platform.python_version(), **versions},
        "hardware": {"cores": os.cpu_count(), "memory": total_bytes(), "gpus": gpus.visible_gpu_count()},
    }
