"""Recognising, waiting for and killing processes by their ids."""

import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

CAN_FORK = sys.platform == "linux"
"""Whether a process that has imported torch may be forked. On macOS, the system's libraries do not survive a fork."""


def pid_namespace() -> str:
    """Return a name for this boot's set of process ids, or an empty string where the system does not give one.

    Cloned machines and containers can share a host name, so the host name does not say whose process an id is.
    """
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    namespace = Path("/proc/self/ns/pid")
    if not boot_id.exists() or not namespace.exists():
        return ""
    return f"{boot_id.read_text().strip()} {namespace.readlink()}"


def start_ticks(pid: int) -> int | None:
    """Return when a process started, in hundredths of a second since boot, or None if the process is dead.

    This tells a process from a later one with the same id. It is counted from boot so that setting the clock does not
    change it.
    """
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round((process.create_time() - psutil.boot_time()) * 100)
    except psutil.Error:
        return None


def find_process(pid: int, module: str, started_after: float, started_before: float) -> psutil.Process | None:
    """Return the process with this id, if its command line names `module` and it started between two Unix times."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        runs_module = any(word.startswith(module) for word in process.cmdline())
        if runs_module and started_after < process.create_time() < started_before:
            return process
    return None


def kill_after_grace(processes: Iterable[psutil.Process], grace_seconds: float) -> None:
    """Give the processes `grace_seconds` in all to exit by themselves, and kill those that have not."""
    deadline = time.monotonic() + grace_seconds
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)
            process.kill()


def wait_for_exit(pid: int, timeout_seconds: float) -> None:
    """Return when the process has exited or the time is up. The process need not be our child."""
    with suppress(psutil.Error):
        psutil.Process(pid).wait(timeout_seconds)


def kill_group(leader: int) -> None:
    """Kill whatever is left of the process group that `leader` leads. 0 means this process's own group."""
    # macOS refuses to signal a group that has only zombies left.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_with_descendants(pid: int) -> None:
    """Kill a process, its children, their children and so on. The caller must not have reaped the process yet."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
