"""What `outlast run` needs from a scheduler in order to submit a run's job, follow it and stop it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from outlast.errors import OutlastError
from outlast.job.settings.job import Job
from outlast.launchers.interface import RunRequest
from outlast.runs import layout
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.storage.records import Json
from outlast.storage.store import Store


class SchedulerError(OutlastError):
    """A request to the scheduler failed. The scheduler may only be busy, so a command that follows a job asks again."""


@dataclass(frozen=True)
class LiveJob:
    """A job that the scheduler has accepted, and that has not ended."""

    id: str
    is_waiting: bool = False
    """Whether none of the job has started yet."""
    is_held: bool = False
    """Whether the job may never start unless `Scheduler.release` is called."""
    waiting_reason: str = ""
    """Why some of the job has not started, in the scheduler's words."""
    failure: RunEnded | None = None
    """The entry with which to end the run, if waiting for this job cannot help."""


class Scheduler(ABC):
    """One run's dealings with one scheduler, from the user's machine. Making it contacts nothing.

    A new scheduler sets `noun` and implements the abstract methods. Attaching to a job that exists, following it,
    stopping it and `--dry-run` then work. Any method raises SchedulerError if the scheduler does not answer.
    """

    noun: str
    """What messages call one of the scheduler's jobs, such as `Slurm job`. In lower case it is stored in `handle`."""
    requests_folder = layout.REQUESTS
    """The folder within the run that holds each job's `Handover`."""

    def __init__(self, job: Job, store: Store) -> None:
        self.job = job
        self.store = store

    @classmethod
    def handle(cls, job_id: str) -> Json:
        """Return the value by which the journal names a job of this scheduler, such as `{"slurm job": "57"}`."""
        return {cls.noun.lower(): job_id}

    @classmethod
    def request_path(cls, job_id: str) -> str:
        """Return the path within the run of the `Handover` that a job reads when it starts."""
        return f"{cls.requests_folder}/{job_id}.json"

    @abstractmethod
    def preview(self) -> str:
        """Return what would be submitted, for `--dry-run`. This contacts nothing, and shows no secret."""

    def describe_copied_files(self) -> str:
        """Return a sentence, for `--dry-run`, that says which of the job's files would be copied."""
        return "No file would be copied."

    @contextmanager
    def preflight(self) -> Iterator[Job]:
        """Refuse a job that the cluster could never run, and yield the job with its paths as the cluster will see them.

        The usual checks of a job run inside the `with` block, before anything is submitted.
        """
        yield self.job

    @abstractmethod
    def submit(self, journal: Journal, request: RunRequest) -> str:
        """Submit a job that runs `handover.command(...)`, and return its id.

        Before the job can start, its `Handover` must be at `request_path` and `queued.record_queued` must have been
        called for it. So submit the job held, do those two things, and then release it.
        """

    @abstractmethod
    def live_jobs(self, run_id: str) -> list[LiveJob]:
        """Return the run's jobs that have not ended, leaving out the jobs of its evals."""

    @abstractmethod
    def describe(self, job_id: str) -> LiveJob | None:
        """Return the state of a job, or None once it has ended."""

    @abstractmethod
    def explain_end(self, journal: Journal, job_id: str) -> RunEnded:
        """Return the entry with which to end the run, for a job that has gone without ending the run itself."""

    @abstractmethod
    def cancel(self, job_id: str) -> None:
        """Ask the scheduler to end a job, whether it is waiting or running."""

    def release(self, job_id: str) -> None:  # noqa: B027
        """Let a job start that `is_held`."""

    def clean_up(self, run_id: str, job_id: str) -> None:  # noqa: B027
        """Remove whatever an ended job has left in the scheduler, such as the jobs of its evals."""
