"""This machine's processor and network interfaces."""

import os
import platform
import socket
from pathlib import Path

import psutil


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


def loopback_interface() -> str:
    """Return the name of the loopback network interface: `lo` on Linux, and `lo0` on macOS."""
    _, name = socket.if_nameindex()[0]
    return name


def interfaces_by_address() -> dict[str, str]:
    """Return the name of the network interface that has each of this machine's addresses."""
    return {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
