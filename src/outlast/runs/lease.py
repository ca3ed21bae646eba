"""Telling whether a run's supervisor is alive.

The lease says when another supervisor may take over. Correctness does not depend on it: the journal fences a
supervisor that has been replaced.
"""

import os
import socket
import time

from outlast.runs import layout
from outlast.runs.journal.entries import Holder
from outlast.runs.journal.state import RunState
from outlast.storage.store import Store
from outlast.system.processes import pid_namespace, start_ticks

RENEW_SECONDS = 3.0
LEASE_SECONDS = 30.0
_GIVEN_UP = 0
"""The time in the lease of a supervisor that has left the run."""
abandoned: set[str] = set()
"""The URLs of the runs that this process has left, where storage failed and so the lease does not say it."""


def this_process() -> Holder:
    """Return the description by which other processes can recognise this one."""
    pid = os.getpid()
    return {"host": socket.gethostname(), "machine": pid_namespace(), "pid": pid, "born": start_ticks(pid)}


def is_here(holder: Holder) -> bool:
    """Return whether the holder ran on this machine and in this container, so that its process id can be looked up."""
    return holder["host"] == socket.gethostname() and holder["machine"] == pid_namespace()


def renew(store: Store, claim: int) -> None:
    """Write the current time to a claim's lease, to show that its supervisor is alive."""
    store.write_json(layout.lease(claim), {"time": time.time()}, durable=False)


def last_renewal(store: Store, state: RunState) -> float:
    """Return when the current claim's lease was last renewed, or when the claim was made if it has no lease yet."""
    lease = store.read_json(layout.lease(state.claim))
    return float(lease["time"] if lease else state.claimed)


def is_supervised(store: Store, state: RunState) -> bool:
    """Return whether a live supervisor holds the run.

    A supervisor on this machine is alive if its process is, and it has not left the run. One elsewhere is alive if it
    has renewed its lease lately.
    """
    if not state.claim or state.ended or state.queued:
        return False
    if store.url in abandoned and state.holder == this_process():
        return False
    if is_here(state.holder):
        is_alive = start_ticks(state.holder["pid"]) == state.holder["born"]
        return is_alive and last_renewal(store, state) != _GIVEN_UP
    return time.time() - last_renewal(store, state) < LEASE_SECONDS


def leave(store: Store, claim: int) -> None:
    """Give the run up without ending it. This is needed because the process may live on, as a notebook's does."""
    store.write_json(layout.lease(claim), {"time": _GIVEN_UP}, durable=False)


def ask_to_stop(store: Store, state: RunState) -> None:
    """Leave a stop request for the run's supervisor. For a queued run, that is whoever makes the next claim."""
    claim = state.claim + 1 if state.queued else state.claim
    store.write_json(layout.stop_request(claim), {"time": time.time()})
