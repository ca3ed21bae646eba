"""Keeping a job's trackers fed while its supervisor runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from outlast.job.settings import Job


@contextmanager
def trackers_following(job: Job, run: str) -> Iterator[None]:
    yield
