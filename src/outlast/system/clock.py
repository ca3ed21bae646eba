"""The clock by which silence is measured."""

import time
from collections.abc import Callable

from outlast.storage.store import Store

# A call that keeps failing is repeated every 2 s, and the lease is written every 3 s.
_TROUBLE_LASTS_SECONDS = 4


class AwakeClock:
    """Counts only the time in which we were running and storage was answering: other silence is not a rank's fault.

    On a full disk all our reads succeed, and it is the renewal of the lease that fails.
    """

    def __init__(self, store: Store, now: Callable[[], float] = time.monotonic) -> None:
        self._store, self._errors, self._now = store, store.errors, now
        self._ticked = self._troubled_until = now()
        self.seconds = 0.0

    def tick(self) -> None:
        passed, self._ticked = self._now() - self._ticked, self._now()
        if self._errors != self._store.errors:
            self._errors, self._troubled_until = self._store.errors, self._ticked + _TROUBLE_LASTS_SECONDS
        self.seconds += min(passed, 2) if self._ticked >= self._troubled_until else 0
