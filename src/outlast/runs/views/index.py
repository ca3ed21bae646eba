"""Finding the runs in a folder."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from outlast.errors import OutlastError
from outlast.runs import layout
from outlast.runs.journal.journal import read_entry
from outlast.runs.set_up import live_set_up
from outlast.storage.store import Store, open_store

_MAX_DEPTH = 3
_FRESH_SECONDS = 2


class RunsInFolder:
    """Finds the runs in a folder that is itself a run, or holds runs up to three levels down.

    Inside this class, a path in the folder ends with `/`, except the path of the folder itself, which is empty.
    """

    def __init__(self, store: Store, with_set_up: bool = False) -> None:
        """With `with_set_up`, a new run is found while it is being set up, before it has a journal."""
        self._store = store
        self._with_set_up = with_set_up
        self._lock = threading.Lock()
        self._runs: dict[str, str] = {}
        self._creation_times: dict[str, float] = {}
        self._fresh_until = 0.0

    def __call__(self) -> dict[str, str]:
        """Return each run's location by its path in the folder, newest first. A recent answer is used again."""
        with self._lock:
            began = time.monotonic()
            if began >= self._fresh_until:
                self._runs = self._search()
                # A large or distant folder is searched less often.
                self._fresh_until = began + max(_FRESH_SECONDS, 10 * (time.monotonic() - began))
            return self._runs

    def _search(self) -> dict[str, str]:
        folder_name = self._store.url.rpartition("/")[2]
        runs = {}
        for path in sorted(self._runs_under("", _MAX_DEPTH), key=self._creation_time, reverse=True):
            runs[path.removesuffix("/") or folder_name] = self._store.location(path).removesuffix("/")
        return runs

    def _runs_under(self, folder: str, depth: int) -> Iterator[str]:
        """Yield the runs at most `depth` levels under `folder`. Runs and hidden folders are not searched."""
        with suppress(OutlastError):  # The path is a file, or a folder that we may not read.
            names = self._store.names(folder.rstrip("/"))
            if self._is_run(folder, names):
                yield folder
            elif depth > 0:
                for name in names:
                    if not name.startswith("."):
                        yield from self._runs_under(f"{folder}{name}/", depth - 1)

    def _is_run(self, folder: str, names: list[str]) -> bool:
        """Return whether a folder that holds these names is a run to find."""
        if layout.JOURNAL in names and self._has_first_entry(folder):
            return True
        return self._with_set_up and "claims" in names and bool(live_set_up(self._store_at(folder)))

    def _has_first_entry(self, folder: str) -> bool:
        try:
            return self._store.exists(folder + layout.entry(1))
        except OutlastError:
            return False

    def _store_at(self, path: str) -> Store:
        return open_store(self._store.location(path), patience_seconds=0)

    def _creation_time(self, path: str) -> float:
        """Return the time of a run's first journal entry, or else of its set-up, or 0 if neither can be read."""
        if path not in self._creation_times:
            with suppress(OutlastError):
                run_store = self._store_at(path)
                if not run_store.exists(layout.entry(1)) and (notice := live_set_up(run_store)):
                    return notice.began
                self._creation_times[path] = read_entry(run_store, 1).time
        return self._creation_times.get(path, 0)
