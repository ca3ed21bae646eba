"""Whether a run's supervisor is alive. This decides when taking over is polite; safety never depends on it."""

import os
import socket
import time
from pathlib import Path

import psutil

from outlast.runs import layout
from outlast.runs.journal.entries import Holder
from outlast.runs.journal.state import RunState
from outlast.storage.store import Store

RENEW_SECONDS = 3.0
LEASE_SECONDS = 30.0


def this_process() -> Holder:
    return {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid(), "born": _born(os.getpid())}


def is_here(holder: Holder) -> bool:
    """Whether the holder's process id means something to us."""
    return (holder["host"], holder["machine"]) == (socket.gethostname(), _machine())


def renew(store: Store, claim: int) -> None:
    store.write_json(layout.lease(claim), {"time": time.time()}, durable=False)


def renewed(store: Store, state: RunState) -> float:
    return float((store.read_json(layout.lease(state.claim)) or {"time": state.claimed})["time"])


def is_supervised(store: Store, state: RunState) -> bool:
    if not state.claim or state.ended or state.queued:
        return False
    if is_here(state.holder):
        return _born(state.holder["pid"]) == state.holder["born"] and renewed(store, state) != 0
    return time.time() - renewed(store, state) < LEASE_SECONDS


def leave(store: Store, claim: int) -> None:
    """Give the run up without ending it: the process may live on, as a notebook's does."""
    store.write_json(layout.lease(claim), {"time": 0}, durable=False)


def ask_to_stop(store: Store, state: RunState) -> None:
    """A queued run's supervisor will make the next claim, and find the request then."""
    store.write_json(layout.stop_request(state.claim + bool(state.queued)), {"time": time.time()})


def _machine() -> str:
    """Cloned machines and containers can share a host name, and not their process ids."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    return f"{boot.read_text().strip()} {namespace.readlink()}" if boot.exists() and namespace.exists() else ""


def _born(pid: int) -> int | None:
    """Tells a process from a later one with its id. Counted from boot, so that setting the clock changes nothing."""
    try:
        process = psutil.Process(pid)
        is_dead = process.status() == psutil.STATUS_ZOMBIE
        return None if is_dead else round((process.create_time() - psutil.boot_time()) * 100)
    except psutil.Error:
        return None
