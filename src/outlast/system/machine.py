"""This machine's processor and network interfaces."""

import ctypes
import os
import platform
import socket
from pathlib import Path

import psutil

_AT_HWCAP2 = 26
_HWCAP2_BF16 = 1 << 14


def usable_cores() -> int:
    """Return the number of cores that this process may run on, which Slurm or `taskset` can make fewer than all."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_model() -> str:
    """Return the processor's model name, or its architecture where the system does not give the model."""
    cpuinfo = Path("/proc/cpuinfo")
    first_core = cpuinfo.read_text().split("\n\n")[0] if cpuinfo.exists() else ""
    for line in first_core.splitlines():
        if line.startswith("model name"):
            return line.partition(": ")[2]
    return platform.machine()


def is_macos() -> bool:
    return platform.system() == "Darwin"


def is_arm64() -> bool:
    return platform.machine() in ("aarch64", "arm64")


def has_arm_bf16() -> bool:
    """Return whether the processor has ARM's bf16 instructions, as Graviton3, Apple's M2 and their successors do."""
    if not is_arm64():
        return False
    libc = ctypes.CDLL(None)
    if not is_macos():
        return bool(libc.getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_BF16)
    answer = ctypes.c_int(0)  # It stays 0 on a macOS that does not know the name.
    size = ctypes.c_size_t(ctypes.sizeof(answer))
    libc.sysctlbyname(b"hw.optional.arm.FEAT_BF16", ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(answer.value)


def loopback_interface() -> str:
    """Return the name of the loopback network interface: `lo` on Linux, and `lo0` on macOS."""
    _, name = socket.if_nameindex()[0]
    return name


def interfaces_by_address() -> dict[str, str]:
    """Return the name of the network interface that has each of this machine's addresses."""
    return {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
