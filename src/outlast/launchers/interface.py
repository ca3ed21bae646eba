"""What the supervisor and a launcher need of each other.

The supervisor decides what runs, and when. A `Launcher` only starts the processes, and `TaskProcesses` reports on
them.
"""

import threading
from abc import ABC, abstractmethod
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
class RunRequest:
    """What `outlast run` was asked to do, and the means that this process has to do it."""

    job: Job
    store: Store
    spawner: Spawner
    signals: Signals
    take_over: bool = False
    """Whether to claim the run even if another supervisor seems to have it."""
    parent: str | None = None
    """The checkpoint to branch from, as `RUN[@STEP]`."""


@dataclass(frozen=True)
class LaunchContext:
    """What the supervisor gives to a launcher's constructor, when it is about to claim the run."""

    store: Store
    run_id: str
    job: Job
    spawner: Spawner
    wake: threading.Event
    """A launcher sets this when a process has exited, to make the supervisor look at once."""


class TaskProcesses(Protocol):
    """The processes of one task: all the ranks of an attempt, or one worker, which counts as rank 0.

    `signal` and `kill` may be called from any thread, and must never wait for storage.
    """

    @property
    def pids(self) -> list[int]:
        """The processes' ids. The list is empty until all have started, and no timeout runs until then."""

    def poll(self) -> dict[int, int]:
        """Return the exit status of each process that has ended, by rank: negative for a signal, or `messages.LOST`."""

    def silent_seconds(self) -> float:
        """Return how old the answer of `poll` may be. A dead machine is silent for a while before it counts as lost."""

    def oom_killed(self) -> bool:
        """Return whether the system is known to have killed one of the processes for lack of memory."""

    def signal(self, number: int) -> None:
        """Send a signal to each of the processes."""

    def kill(self) -> None:
        """End the processes, and whatever they have started. This is safe to repeat."""


class Launcher(ABC):
    """Starts a run's ranks and workers for its supervisor.

    A new launcher implements the three abstract methods, and usually `close`. It can return `Children` for processes
    on this machine, and a `NodeGroup` for processes on others. Its constructor and methods raise InputError when the
    job asks for more than there is.
    """

    has_spare_device: bool = False
    """Whether workers have a GPU that no rank uses."""

    @abstractmethod
    def reserve_ranks(self) -> int:
        """Make room for the next attempt, and return how many ranks it gets. Return 0 to be asked again later."""

    @abstractmethod
    def start_ranks(self, path: str, count: int) -> TaskProcesses:
        """Start the `count` ranks that were reserved. `path` is the attempt's folder within the run."""

    @abstractmethod
    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> TaskProcesses:
        """Start one worker, such as an eval or an export. `path` is its task's folder within the run.

        `label` is a name to show in a cluster's listings. `compute` is set if the worker needs resources of its own.
        """

    def retry_waiting_worker(self) -> None:  # noqa: B027
        """Do whatever helps a worker that has not started yet. The supervisor calls this repeatedly while one waits."""

    def successor(self) -> Json | None:
        """Return the handle of a queued job that will continue the run, or None. Asked once a stop is pending."""
        return None

    def close(self) -> None:  # noqa: B027
        """End every process that this launcher has started."""


class Supervision(Protocol):
    """The supervisor, as a launcher may use it. The module `supervisor.claim` implements this, and is passed down."""

    def open_journal(self, store: Store) -> Journal:
        """Return the journal of the run in `store`, which is empty for a new run."""

    def next_claim(self, request: RunRequest, journal: Journal) -> tuple[Claimed, Resolved] | None:
        """Check the job, and return the entry that would claim the run, or None if nothing is left to do."""

    def supervise(self, request: RunRequest, make_launcher: Callable[[LaunchContext], Launcher]) -> int:
        """Claim the run and supervise it in this process until it ends or stops. Return the exit status."""
