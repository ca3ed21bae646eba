"""The table of kinds of device, and what follows from it: a device's precision, free memory and peak FLOP/s."""

import platform
import time

import torch

from outlast.devices.base import Device, Hardware
from outlast.devices.cpu import Cpu
from outlast.devices.cuda import CudaGpu
from outlast.devices.gpus import ANY_GPU, is_gpu_available
from outlast.storage.cache import cache_folder, hash_values, replace_file

HARDWARE: dict[str, type[Hardware]] = {"cpu": Cpu, "cuda": CudaGpu}
"""The kinds of device, by torch's name for each."""
CPU = torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
USABLE_SHARE = 0.85
"""The share of free memory that a plan may count on. The rest is for fragmentation, and for what estimates miss."""
_REMEASURE_SECONDS = 600
_MEASURE_SECONDS = 0.2


def hardware_of(device: Device) -> Hardware:
    """Return the facts and operations of `device`. A kind with no row, such as `meta`, is treated as the CPU."""
    device = torch.device(device)
    return HARDWARE.get(device.type, Cpu)(device)


def is_gpu(device: Device) -> bool:
    return hardware_of(device).is_gpu


def available_memory(device: Device) -> int:
    """Return the bytes that this process could still allocate, within the limit of its container or Slurm job."""
    return hardware_of(device).available_memory()


def processor_name(device: Device = CPU) -> str:
    return hardware_of(device).name()


def default_device() -> torch.device:
    """Return the GPU if torch can use one, and otherwise the CPU. It also prepares the CPU's math library."""
    init_vector_math()
    return ANY_GPU if is_gpu_available() else CPU


def init_vector_math() -> None:
    """Make MKL choose its vector kernels now, while only one thread is computing.

    MKL inspects the processor during a process's first `cos`, `sqrt` or the like. Up to version 2024.2, a second thread
    that arrives meanwhile may take a kernel that is right to only four digits (pytorch/pytorch#188792).
    """
    torch.zeros(1).cos()


def choose_precision(setting: str, device: Device) -> str:
    """Resolve a precision setting to `bf16`, `fp16` or `fp32`.

    `auto` is bf16 only where the hardware multiplies in bf16, because emulated bf16 is many times slower than fp32.
    """
    if setting != "auto":
        return setting
    hardware = hardware_of(device)
    return "bf16" if hardware.has_bf16() else hardware.precision_without_bf16


def peak_flops(device: Device, precision: str) -> float:
    """Return the FLOP/s of a large matmul on the device, with this process's number of threads.

    A measurement on a busy machine reads low. So the cache keeps the best so far, and a new measurement is made when
    the last is ten minutes old.
    """
    hardware = hardware_of(device)
    conditions = (
        platform.node(),
        hardware.name(),
        hardware.has_bf16(),
        torch.get_num_threads(),
        torch.__version__,
        precision,
    )
    file = cache_folder("peak_flops") / hash_values(conditions)
    best = float(file.read_text()) if file.exists() else 0
    if not best or time.time() - file.stat().st_mtime > _REMEASURE_SECONDS:
        best = max(best, _measure_flops(hardware, DTYPES[precision]))
        replace_file(file, str(best).encode())
    return best


def _measure_flops(hardware: Hardware, dtype: torch.dtype) -> float:
    """Time a large matmul at least twice, and return the FLOP/s of the fastest repeat."""
    size = hardware.saturating_matmul_size
    left = torch.full((size, size), 0.37, dtype=dtype, device=hardware.device)
    right = left.clone()
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < _MEASURE_SECONDS:
        start = time.perf_counter()
        (left @ right.T)[0, 0].item()  # Reading a value waits for a GPU to finish.
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
