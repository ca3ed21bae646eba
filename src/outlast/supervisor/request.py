"""What `outlast run` was asked to do."""

from dataclasses import dataclass

from outlast.job.settings import Job
from outlast.runs.store import Store
from outlast.supervisor.launchers.spawning import Spawner
from outlast.supervisor.signals import Signals


@dataclass(frozen=True)
class Request:
    job: Job
    store: Store
    spawner: Spawner
    signals: Signals
    take_over: bool = False
    parent: str | None = None
    """`RUN[@STEP]`, to branch from."""
