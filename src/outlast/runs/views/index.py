"""Finding the runs in a folder."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from outlast.errors import OutlastError
from outlast.runs import layout
from outlast.runs.journal.journal import read_entry
from outlast.storage.store import Store, open_store

DEEPEST = 3
_FRESH_SECONDS = 2


class RunsInFolder:
    """A folder that is a run, or holds runs up to three levels down."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._runs: dict[str, str] = {}
        self._created: dict[str, float] = {}
        self._fresh_until = 0.0

    def __call__(self) -> dict[str, str]:
        """Their locations, by their paths in the folder, newest first."""
        with self._lock:
            if (began := time.monotonic()) >= self._fresh_until:
                found = sorted(self._below("", DEEPEST), key=self._when_created, reverse=True)
                own_name = self._store.url.rpartition("/")[2]
                self._runs = {path[:-1] or own_name: self._store.location(path)[:-1] for path in found}
                # A large or distant folder is searched less often.
                self._fresh_until = began + max(_FRESH_SECONDS, 10 * (time.monotonic() - began))
            return self._runs

    def _below(self, folder: str, depth: int) -> Iterator[str]:
        """Paths end with a `/`, but for the folder's own, which is empty."""
        with suppress(OutlastError):  # a file, or a folder that is closed to us
            names = self._store.names(folder.rstrip("/"))
            if layout.JOURNAL in names and self._is_run(folder):
                yield folder
                return
            for name in names if depth else ():
                if not name.startswith("."):
                    yield from self._below(f"{folder}{name}/", depth - 1)

    def _is_run(self, folder: str) -> bool:
        with suppress(FileNotFoundError, OutlastError):
            return self._store.size(folder + layout.entry(1)) >= 0
        return False

    def _when_created(self, path: str) -> float:
        if path not in self._created:
            with suppress(OutlastError):
                self._created[path] = read_entry(open_store(self._store.location(path), 0), 1)[1]
        return self._created.get(path, 0)
