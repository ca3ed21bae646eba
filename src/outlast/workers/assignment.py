"""`Assignment`: the task that a supervisor has given to this process."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from outlast.job.settings.job import Job
from outlast.runs.journal.messages import Progress, Task
from outlast.storage.store import Store

if TYPE_CHECKING:
    import torch


class Assignment:
    """A task, with the folder `path` of the run's `store` under which the process may write."""

    def __init__(self, store: Store, path: str, task: Task, rank_device: "torch.device | None" = None) -> None:
        self.store = store
        self.path = path
        self.task = task
        self.rank_device = rank_device
        """For a try that a rank does between its steps, that rank's device."""
        self.job = Job.model_validate(task.job)
        self.wind_down: Callable[[float], Progress | None] = lambda seconds: None
        """Called however the task ends. A rank's finishes its writes in so many seconds, and returns its progress."""
