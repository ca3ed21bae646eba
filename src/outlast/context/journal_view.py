"""A rank's read-only view of the journal."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState

T = TypeVar("T")


class JournalView:
    """Lets a rank's threads share one journal. Any thread may update the state, so each reads it under a lock."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lock = threading.Lock()

    def query(self, function: Callable[[RunState], T], refresh: bool = True) -> T:
        """Return `function` of the run's state, after reading any new entries unless `refresh` is False."""
        with self._lock:
            if refresh:
                self._journal.refresh()
            return function(self._journal.state)

    def wait_until(self, condition: Callable[[RunState], object]) -> None:
        """Poll the journal, ever more slowly, until `condition` is true of the run's state."""
        pause = 0.003
        longest_pause = 0.05 if self._journal.store.is_local else 1
        while not self.query(condition):
            time.sleep(pause)
            pause = min(pause * 1.3, longest_pause)
