"""How often a run's processes look at its folder. A bucket charges for each request: about three a second in all."""

import math
import time
from dataclasses import dataclass

from outlast.storage.store import Store


@dataclass(frozen=True)
class Intervals:
    """In seconds."""

    receipts: float
    """The supervisor's longest pause. It looks sooner after anything has happened."""
    requests: float
    """For a stop request, and for a rival's claim."""
    progress: float
    """Rank 0 writes it, and the supervisor reads it."""
    metrics: float
    """Rank 0 stores them. A save does too."""
    followers: float
    """The terminal's view, trackers, and logs being stored."""


def intervals(store: Store) -> Intervals:
    return Intervals(0.2, 0.5, 0.5, 0.5, 1) if store.is_local else Intervals(1.25, 4, 2.5, 5, 5)


class Every:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._last = seconds, -math.inf

    def is_due(self) -> bool:
        """True at first, and then once in each interval."""
        if due := time.monotonic() - self._last >= self._seconds:
            self._last = time.monotonic()
        return due
