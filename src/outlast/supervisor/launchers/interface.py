"""What the supervisor needs of a launcher."""

import threading
from dataclasses import dataclass
from typing import Protocol

from outlast.job.eval_settings import EvalCompute
from outlast.job.settings import Job
from outlast.runs.entries import Json
from outlast.runs.store import Store
from outlast.supervisor.launchers.spawning import Spawner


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
        """The exit statuses so far, by rank: negative for a signal, or `tasks.LOST`."""

    def silent_seconds(self) -> float:
        """How old the news in `poll` may be: a machine that has died is silent for a while before it is lost."""

    def oom_killed(self) -> bool:
        """Whether the system is known to have killed one for lack of memory."""

    def signal(self, number: int) -> None: ...

    def kill(self) -> None:
        """End them and whatever they started. Safe to repeat."""


class Launcher(Protocol):
    """Its constructor and methods raise InputError when the job asks for more than there is."""

    @property
    def has_spare_device(self) -> bool:
        """Whether workers have a GPU that no rank uses."""

    def ranks(self) -> int:
        """How many the next attempt gets; 0 to be asked again later."""

    def start_ranks(self, path: str, count: int) -> Group: ...

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> Group: ...

    def successor(self) -> Json | None:
        """Once a stop is pending: the handle of a queued job that will continue the run, if there is to be one."""

    def close(self) -> None: ...
