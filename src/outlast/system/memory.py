"""How much main memory there is, and how this process takes it from the system."""

import ctypes
import mmap
import os
import platform
import resource
import sys
from pathlib import Path

import psutil

# The parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def total_bytes() -> int:
    """Return the size of this machine's physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def available_bytes() -> int:
    """Return the memory that this process could still take, within the limit of its container or Slurm job."""
    return min([psutil.virtual_memory().available, *room_in_control_groups(Path("/"))])


def room_in_control_groups(root: Path) -> list[int]:
    """Return the bytes left under the memory limit of each cgroup that contains this process.

    Cached files do not count as used, since the kernel drops them when memory is needed. `root` is the folder that
    holds `proc` and `sys`.
    """
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return []
    rooms = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "memory":  # cgroup v1
            limit_file, used_counter = "memory.limit_in_bytes", "total_rss"
        elif not controllers:  # cgroup v2
            limit_file, used_counter = "memory.max", "anon"
        else:
            continue
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            limit = (folder / limit_file).read_text().strip() if (folder / limit_file).exists() else "max"
            if limit != "max":
                counters = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                rooms.append(max(0, int(limit) - int(counters.get(used_counter, 0))))
    return rooms


def peak_resident_bytes() -> int:
    """Return the most physical memory that this process has held at one time."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS counts in bytes, and Linux in KiB.
    return peak if sys.platform == "darwin" else peak * 1024


def keep_freed_memory(of_any_size: bool) -> None:
    """Tell malloc to keep freed blocks of up to 32 MiB for reuse, or blocks `of_any_size`.

    By default glibc returns large freed blocks to the system, and every training step would then fault the same pages
    in again. With another C library this does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 2**25)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    if of_any_size:
        mallopt(_M_MMAP_MAX, 0)


def map_pages(size: int, hide_from_forks: bool = False) -> mmap.mmap:
    """Return `size` zeroed bytes on pages of their own, outside malloc's heap. A page costs nothing until touched."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hide_from_forks:
        pages.madvise(mmap.MADV_DONTFORK)
    return pages
