"""What this machine can do: its precision, its free memory and its peak FLOP/s."""

import platform
import time
from pathlib import Path

import psutil
import torch

from outlast.storage.cache import cache_folder, digest, replace_file

Device = torch.device | str
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
USABLE_SHARE = 0.85
"""Of free memory. The rest is for fragmentation, and for what estimates miss."""


def choose_precision(setting: str, device: Device) -> str:
    """`auto` is bf16 only where the hardware multiplies in it: emulated, it is many times slower than fp32."""
    if setting != "auto":
        return setting
    return "bf16" if _has_bf16(device) else "fp16" if torch.device(device).type == "cuda" else "fp32"


def eval_precision(setting: str, trained: str, device: Device) -> str:
    """`trained` is `train.precision`."""
    return choose_precision("fp32" if setting == "auto" and trained == "fp32" else setting, device)


def init_vector_math() -> None:
    """MKL looks at the processor in a process's first `cos`, `sqrt` or the like. Up to version 2024.2, a second thread
    that comes meanwhile may take a kernel that is right to only four digits (pytorch/pytorch#188792)."""
    torch.zeros(1).cos()


def default_device() -> torch.device:
    init_vector_math()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _has_bf16(device: Device) -> bool:
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def available_memory(device: Device) -> int:
    """Bytes that this process could still take, within the limit of its container or Slurm job."""
    if torch.device(device).type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = torch.cuda.get_per_process_memory_fraction(torch.device(device).index) * total
        # What torch's allocator has cached is ours to use again.
        return int(min(free + torch.cuda.memory_reserved(device), allowed)) - torch.cuda.memory_allocated(device)
    return min([psutil.virtual_memory().available, *room_in_control_groups(Path("/"))])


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


def processor_name(device: Device = "cpu") -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def peak_flops(device: Device, precision: str) -> float:
    """FLOP/s of a large matmul in torch on this process's threads: the best of all short trials on this machine."""
    on_gpu = torch.device(device).type == "cuda"
    machine = (
        platform.node(),
        processor_name(device),
        _has_bf16(device),
        torch.get_num_threads(),
        torch.__version__,
        precision,
    )
    file = cache_folder("peak_flops") / digest(machine)
    best = float(file.read_text()) if file.exists() else 0
    # A trial on a busy machine reads low, so none is the last.
    if not best or time.time() - file.stat().st_mtime > 600:
        size = 8192 if on_gpu else 1024
        left, right = (torch.full((size, size), 0.37, dtype=DTYPES[precision], device=device) for _ in range(2))
        seconds: list[float] = []
        while len(seconds) < 2 or sum(seconds) < 0.2:
            start = time.perf_counter()
            (left @ right.T)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        best = max(best, 2 * size**3 / min(seconds))
        replace_file(file, str(best).encode())
    return best
