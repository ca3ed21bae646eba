"""The CPU as a device to compute on."""

import platform
import resource
import sys
from pathlib import Path

import psutil
import torch

from outlast.devices.base import Hardware


class Cpu(Hardware):
    """All of the machine's cores, with its main memory."""

    is_gpu = False
    precision_without_bf16 = "fp32"
    is_always_deterministic = True
    process_group_backend = "gloo"
    saturating_matmul_size = 1024
    scoring_batch_tokens = 512  # A larger batch leaves the processor's cache, and gains nothing.
    generation_batch_rows = 32
    generation_batch_tokens = 16384

    def name(self) -> str:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
        name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
        return f"{name} ({torch.backends.cpu.get_cpu_capability()})"

    def has_bf16(self) -> bool:
        return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()

    def total_memory(self) -> int:
        return psutil.virtual_memory().total

    def available_memory(self) -> int:
        return min([psutil.virtual_memory().available, *room_in_control_groups(Path("/"))])

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)


def room_in_control_groups(root: Path) -> list[int]:
    """What is left under each memory limit above this process. Cached files do not count: they give way."""
    membership = root / "proc/self/cgroup"
    rooms = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_name, held = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            if (folder / limit_name).exists() and (limit := (folder / limit_name).read_text().strip()) != "max":
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                rooms.append(max(0, int(limit) - int(counts.get(held, 0))))
    return rooms
