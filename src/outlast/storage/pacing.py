"""Google Cloud Storage and Cloudflare R2 take one write a second to an object, and answer 429 to more."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_INTERVAL_SECONDS = 1.0


class Pacer:
    """While it `is_on`, a write waits until a second after the last one to the same path has ended."""

    def __init__(
        self, is_on: bool, clock: Callable[[], float] = time.monotonic, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self.is_on, self._clock, self._sleep = is_on, clock, sleep
        self._lock = threading.Lock()
        self._free_at: dict[str, float] = {}

    @contextmanager
    def turn(self, path: str) -> Iterator[None]:
        while seconds := self._take(path):
            self._sleep(min(seconds, _INTERVAL_SECONDS))
        try:
            yield
        finally:
            with self._lock:
                if self.is_on:
                    self._free_at[path] = self._clock() + _INTERVAL_SECONDS

    def _take(self, path: str) -> float:
        """How long to wait before asking again; 0 if the turn is ours."""
        with self._lock:
            now = self._clock()
            self._free_at = {other: at for other, at in self._free_at.items() if at > now}
            if path in self._free_at:
                return self._free_at[path] - now
            if self.is_on:
                self._free_at[path] = math.inf
            return 0
