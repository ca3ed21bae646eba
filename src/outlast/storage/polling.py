"""How often a run's processes read and write its folder.

A bucket charges for each request, so there the intervals are long enough for about three requests a second in all.
"""

import math
import time
from dataclasses import dataclass

from outlast.storage.store import Store


@dataclass(frozen=True)
class Intervals:
    """The seconds between two uses of the run folder, for each purpose."""

    receipts: float
    """The supervisor's longest pause between looks for receipts. It looks sooner after anything has happened."""
    requests: float
    """The supervisor looks for a stop request, and for another supervisor's claim."""
    progress: float
    """Rank 0 writes its progress, and the supervisor reads it."""
    metrics: float
    """Rank 0 stores its metrics. Saving a checkpoint stores them too."""
    followers: float
    """The terminal's view and the trackers read the run, and logs are stored."""


_ON_DISK = Intervals(receipts=0.2, requests=0.5, progress=0.5, metrics=0.5, followers=1)
_IN_A_BUCKET = Intervals(receipts=1.25, requests=4, progress=2.5, metrics=5, followers=5)


def intervals(store: Store) -> Intervals:
    """Return the polling intervals that suit the store: short on a disk, longer where every write is an upload."""
    return _ON_DISK if store.is_local and not store.uploads_late else _IN_A_BUCKET


class Every:
    """Lets a fast loop do something only once in so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._last_due = -math.inf

    def is_due(self) -> bool:
        """Return True on the first call, and after that whenever the interval has passed since the last True."""
        now = time.monotonic()
        if now - self._last_due < self._seconds:
            return False
        self._last_due = now
        return True
