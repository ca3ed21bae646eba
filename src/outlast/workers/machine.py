"""The device, threads and versions that a rank or worker has."""

import os
import platform
import sys
from pathlib import Path

import torch

from outlast.errors import InputError
from outlast.runs import Json

_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "numpy", "jax", "bitsandbytes")


def take_device(index: int) -> torch.device:
    """That GPU, where -1 is the last; the CPU if there are none, or the launcher has reserved none of them."""
    if os.environ.get("OUTLAST_RESERVED_GPUS") == "0" or not torch.cuda.is_available():
        return torch.device("cpu")
    if index >= (count := torch.cuda.device_count()):
        raise InputError(f"compute.ranks puts {index + 1} ranks on {platform.node()}, which has {count} GPUs.")
    torch.cuda.set_device(index % count)
    return torch.device("cuda", index % count)


def default_threads(processes: int) -> int:
    """torch's own choice heeds OMP_NUM_THREADS, the physical cores and the affinity."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdigit() and int(given) else max(1, torch.get_num_threads() // processes)


def describe(device: torch.device) -> Json:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    cpu = f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules}
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {
        "processor": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "packages": {"outlast": sys.modules["outlast"].__version__, "python": platform.python_version(), **versions},
        "hardware": {"cores": os.cpu_count(), "memory": memory, "gpus": torch.cuda.device_count()},
    }
