"""The process that feeds one tracker from a run folder: `python -m outlast.trackers RUN NAME`."""

import os
import sys
import threading
import time
from contextlib import suppress
from pkgutil import resolve_name
from typing import NoReturn

import psutil

from outlast.errors import OutlastError
from outlast.job.settings.trackers import Trackers
from outlast.runs import lease
from outlast.runs.journal.entries import Holder
from outlast.runs.journal.journal import Journal
from outlast.storage.polling import intervals
from outlast.storage.store import Store, open_to_read
from outlast.system.secrets import masker
from outlast.trackers import TRACKERS, Tracker, files

POLL_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 10.0
LINGER_SECONDS = 600.0
"""How long it may outlive a supervisor that ended in good order."""


def feed(run: str, name: str) -> NoReturn:
    # Libraries and their children print too; only our own lines are for the supervisor.
    report, lifeline = os.dup(1), os.dup(0)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    store, finishing, wake = open_to_read(run), threading.Event(), threading.Event()
    threading.Thread(target=_watch_lifeline, args=(lifeline, finishing, wake), daemon=True).start()
    tracker: Tracker | None = None
    journal, claimed, pause, mask = None, False, POLL_SECONDS, masker(os.environ)
    while True:
        wake.clear()
        last = finishing.is_set()
        try:
            journal = journal or Journal.open(store)
            journal.refresh()
            settings = Trackers.model_validate(journal.state.job["trackers"])
            mask, claimed = masker(os.environ, settings.secrets), claimed or _claim(store, name)
            tracker = tracker or resolve_name(TRACKERS[name].tracker)(store, journal.state, getattr(settings, name))
            tracker.send(journal.state)
            if last:
                tracker.close(journal.state)
                store.write_json(files.caught_up(name), journal.state.entries, durable=False)
                sys.exit(0)
            pause = intervals(store).followers
        except Exception as error:
            tracker, pause = None, min(2 * pause, LONGEST_PAUSE_SECONDS)
            problem = " ".join(mask(str(error) or type(error).__name__).split())[:500]
            with suppress(BrokenPipeError):
                os.write(report, problem.encode(errors="replace") + b"\n")
        wake.wait(pause)


def _watch_lifeline(lifeline: int, finishing: threading.Event, wake: threading.Event) -> None:
    if os.read(lifeline, 1):
        finishing.set()
        wake.set()
        time.sleep(LINGER_SECONDS)
    os._exit(1)


def _claim(store: Store, name: str) -> bool:
    """Take over from the process of an earlier supervisor, which may still be trying."""
    earlier, ours = store.read_json(files.owner(name)), lease.this_process()
    store.write_json(files.owner(name), ours, durable=False)
    threading.Thread(target=_exit_when_replaced, args=(store, name, ours), daemon=True).start()
    if earlier and earlier != ours and lease.is_here(earlier):
        with suppress(psutil.Error):
            psutil.Process(earlier["pid"]).wait(2 * intervals(store).followers)
    return True


def _exit_when_replaced(store: Store, name: str, ours: Holder) -> None:
    """Or when the run is deleted."""
    while True:
        time.sleep(intervals(store).followers)
        with suppress(OutlastError):
            if store.read_json(files.owner(name)) != ours:
                os._exit(1)


if __name__ == "__main__":
    feed(*sys.argv[1:])
