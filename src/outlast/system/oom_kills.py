"""Whether the kernel killed a process of ours for lack of memory. A SIGKILL alone does not say who sent it."""

import re
import signal
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")


def count() -> int:
    """The kills so far in our own cgroup, not in those below or beside it. 0 where that is not counted."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):  # cgroup v1, where a container sees its own group as the root
                counters = [f"memory{group}/memory.oom_control", "memory/memory.oom_control"]
            else:
                counters = [] if controllers else [f".{group}/memory.events.local", f".{group}/memory.events"]
            for counter in (ROOT / "sys/fs/cgroup" / name for name in counters):
                if counter.exists() and (kills := re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE)):
                    return int(kills[1])
    return 0


def is_being_killed(pid: int) -> bool:
    """A large process takes seconds to die, and its SIGKILL is pending meanwhile. One that has gone counts too."""
    try:
        pending = re.findall(r"^S(?:ig|hd)Pnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    except OSError:
        return True
    return any(int(signals, 16) >> (signal.SIGKILL - 1) & 1 for signals in pending)
