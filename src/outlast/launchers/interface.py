"""What the supervisor and a launcher need of each other."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from outlast.job.settings.evals import EvalCompute
from outlast.job.settings.job import Job
from outlast.launchers.process.spawner import Spawner
from outlast.runs.journal.entries import Claimed
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.messages import Resolved
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.system.signals import Signals


@dataclass(frozen=True)
class Request:
    """What `outlast run` was asked to do."""

    job: Job
    store: Store
    spawner: Spawner
    signals: Signals
    take_over: bool = False
    parent: str | None = None
    """`RUN[@STEP]`, to branch from."""


@dataclass(frozen=True)
class Site:
    """What a launcher is made from."""

    store: Store
    run_id: str
    job: Job
    spawner: Spawner
    wake: threading.Event
    """Set it when a process has exited, and the supervisor looks at once."""


class Group(Protocol):
    """The ranks of an attempt, or one worker. `signal` and `kill` come from any thread, and never wait for storage."""

    @property
    def pids(self) -> list[int]:
        """Empty until all have started; no timeout runs until then."""

    def poll(self) -> dict[int, int]:
        """The exit statuses so far, by rank: negative for a signal, or `messages.LOST`."""

    def silent_seconds(self) -> float:
        """How old the news in `poll` may be: a machine that has died is silent for a while before it is lost."""
        return 0

    def oom_killed(self) -> bool:
        """Whether the system is known to have killed one for lack of memory."""

    def signal(self, number: int) -> None: ...

    def kill(self) -> None:
        """End them and whatever they started. Safe to repeat."""


class Launcher:
    """Its constructor and methods raise InputError when the job asks for more than there is."""

    has_spare_device: bool = False
    """Whether workers have a GPU that no rank uses."""

    def reserve_ranks(self) -> int:
        """Make room for the next attempt. Returns how many ranks it gets; 0 to be asked again later."""
        raise NotImplementedError

    def start_ranks(self, path: str, count: int) -> Group:
        raise NotImplementedError

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> Group:
        raise NotImplementedError

    def tend_waiting_worker(self) -> None:
        """Called again and again while a worker has not started."""

    def successor(self) -> Json | None:
        """Once a stop is pending: the handle of a queued job that will continue the run, if there is to be one."""
        return None

    def close(self) -> None:
        """End whatever it has started."""


class Supervision(Protocol):
    """`supervisor.claiming`, which lies above the launchers and is handed to them."""

    def open_journal(self, store: Store) -> Journal: ...

    def next_claim(self, request: Request, journal: Journal) -> tuple[Claimed, Resolved] | None: ...

    def supervise(self, request: Request, make_launcher: Callable[[Site], Launcher]) -> int: ...
