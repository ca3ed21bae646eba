"""The clock by which silence is measured."""

import time

from outlast.runs.store import Store


class AwakeClock:
    """Counts only the time in which we were running and storage was answering: other silence is not a rank's fault."""

    def __init__(self, store: Store) -> None:
        self._store, self._errors, self._ticked = store, store.errors, time.monotonic()
        self.seconds = 0.0

    def tick(self) -> None:
        passed, self._ticked = time.monotonic() - self._ticked, time.monotonic()
        self.seconds += min(passed, 2) if self._errors == self._store.errors else 0
        self._errors = self._store.errors
