"""The device, threads and versions that a rank or worker has."""

import os
import platform
import sys

import torch

from outlast.devices.hardware import init_vector_math, processor_name
from outlast.errors import InputError
from outlast.job.settings.compute import Resources
from outlast.storage.records import Json
from outlast.system.gpus import has_gpus

_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "numpy", "jax", "bitsandbytes")


def take_device(index: int) -> torch.device:
    """That GPU, where -1 is the last; the CPU if there are none, or the launcher has reserved none of them."""
    init_vector_math()
    if os.environ.get("OUTLAST_RESERVED_GPUS") == "0" or not torch.cuda.is_available():
        return torch.device("cpu")
    if index >= (count := torch.cuda.device_count()):
        raise InputError(f"compute.ranks puts {index + 1} ranks on {platform.node()}, which has {count} GPUs.")
    torch.cuda.set_device(index % count)
    return torch.device("cuda", index % count)


def check_gpu(device: torch.device, compute: Resources, is_asked_for: bool) -> str | None:
    """Raises InputError if a GPU that was asked for or taken cannot be used. Returns a warning of one left idle."""
    is_there = is_asked_for or (os.environ.get("OUTLAST_RESERVED_GPUS") != "0" and has_gpus(compute))
    if not (is_there or device.type == "cuda") or not (cause := _why_unusable(device)):
        return None
    if is_asked_for or device.type == "cuda":
        fix = "Mend that, or " + ("ask for no GPUs." if is_asked_for else "set CUDA_VISIBLE_DEVICES to nothing.")
        raise InputError(f"No GPU can be used on {platform.node()}: {cause}. {fix}", "compute.gpus_per_node")
    return f"{platform.node()} has GPUs, but its CPU is used: {cause}."


def _why_unusable(device: torch.device) -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a build without CUDA"
    try:
        # A GPU that this build has no kernels for is available until its first use.
        torch.ones(1, device=device if device.type == "cuda" else "cuda").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


def share_gpu(device: torch.device, ranks_memory: int | None) -> torch.device:
    """Beside ranks, a worker keeps to its GPU, and runs out of memory before they would. Alone, it may use all."""
    if ranks_memory:
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(max(0.0, 0.95 - 1.1 * ranks_memory / total), device)
    return torch.device("cuda") if ranks_memory is None else device


def default_threads(processes: int) -> int:
    """torch's own choice heeds OMP_NUM_THREADS, the physical cores and the affinity."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdigit() and int(given) else max(1, torch.get_num_threads() // processes)


def describe(device: torch.device) -> Json:
    versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules}
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {
        "processor": processor_name(device),
        "packages": {"outlast": sys.modules["outlast"].__version__, "python": platform.python_version(), **versions},
        "hardware": {"cores": os.cpu_count(), "memory": memory, "gpus": torch.cuda.device_count()},
    }
