"""`Assignment`: the task that a supervisor has given to this process."""

from collections.abc import Callable

from outlast.job.settings.job import Job
from outlast.runs.journal.messages import Progress, Task
from outlast.storage.store import Store


class Assignment:
    """A task, with the folder `path` of the run's `store` under which the process may write."""

    def __init__(self, store: Store, path: str, task: Task) -> None:
        self.store = store
        self.path = path
        self.task = task
        self.job = Job.model_validate(task.job)
        self.wind_down: Callable[[float], Progress | None] = lambda seconds: None
        """Called however the task ends. A rank's finishes its writes in so many seconds, and returns its progress."""
