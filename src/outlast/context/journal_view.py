"""A rank's view of the journal."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState

T = TypeVar("T")


class JournalView:
    """Shared by a rank's threads. The state changes under them, so they see it only through a function."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._lock = journal, threading.Lock()

    def look(self, at: Callable[[RunState], T], refresh: bool = True) -> T:
        with self._lock:
            if refresh:
                self._journal.refresh()
            return at(self._journal.state)

    def wait_until(self, condition: Callable[[RunState], object]) -> None:
        pause = 0.003
        while not self.look(condition):
            time.sleep(pause)
            pause = min(pause * 1.3, 0.05 if self._journal.store.is_local else 1)
