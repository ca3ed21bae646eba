"""Telling whether the kernel killed a process for lack of memory. A SIGKILL alone does not say who sent it."""

import re
import signal
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
"""The folder that holds `proc` and `sys`."""


def count() -> int:
    """Return how many processes the kernel has killed for memory in this process's cgroup, or 0 if it does not say.

    Kills in the cgroups below or beside ours are not counted.
    """
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for name in _counter_files(controllers, group):
                file = ROOT / "sys/fs/cgroup" / name
                counters = file.read_text() if file.exists() else ""
                if kills := re.search(r"^oom_kill (\d+)", counters, re.MULTILINE):
                    return int(kills[1])
    return 0


def _counter_files(controllers: str, group: str) -> list[str]:
    """Return the files that may count a cgroup's kills, best first, for one line of /proc/self/cgroup."""
    if "memory" in controllers.split(","):
        # Under cgroup v1, a container sees its own group as the root.
        return [f"memory{group}/memory.oom_control", "memory/memory.oom_control"]
    if not controllers:  # cgroup v2
        return [f".{group}/memory.events.local", f".{group}/memory.events"]
    return []


def is_being_killed(pid: int) -> bool:
    """Return whether a process has a SIGKILL pending or is already gone. A large process takes seconds to die."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True
    pending_masks = re.findall(r"^S(?:ig|hd)Pnd:\s*(\w+)", status, re.MULTILINE)
    sigkill_bit = 1 << (signal.SIGKILL - 1)
    return any(int(mask, 16) & sigkill_bit for mask in pending_masks)
