"""The clock that measures how long a rank or a node has been silent."""

import time
from collections.abc import Callable
from typing import Protocol

# A failing storage call is repeated every 2 s, and the lease is written every 3 s, so an outage shows within 4 s.
_OUTAGE_LASTS_SECONDS = 4
# A longer gap between two ticks means that this process was suspended or blocked.
_LONGEST_TICK_SECONDS = 2


class CountsErrors(Protocol):
    """A store, as far as the clock needs one."""

    errors: int
    """The number of storage calls that have failed so far."""


class AwakeClock:
    """Counts only the `seconds` in which this process was running and storage was working.

    Silence at any other time is not the fault of the process being watched. A full disk counts as an outage too:
    all reads succeed there, but renewing the lease fails.
    """

    def __init__(self, store: CountsErrors, now: Callable[[], float] = time.monotonic) -> None:
        self._store = store
        self._now = now
        self._errors_seen = store.errors
        self._last_tick = now()
        self._outage_until = self._last_tick
        self.seconds = 0.0

    def tick(self) -> None:
        """Add the time since the last tick to `seconds`, unless storage has failed lately."""
        now = self._now()
        elapsed = now - self._last_tick
        self._last_tick = now
        if self._errors_seen != self._store.errors:
            self._errors_seen = self._store.errors
            self._outage_until = now + _OUTAGE_LASTS_SECONDS
        if now >= self._outage_until:
            self.seconds += min(elapsed, _LONGEST_TICK_SECONDS)
