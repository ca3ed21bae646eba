"""Writing and reading the journal: numbered entries, each written once with create-if-absent.

That write is also the fence. Once another supervisor has claimed the run, the old supervisor finds the number of its
next entry taken, and can record nothing more.

A cloud drive may have lost any of the last entries, or kept one from before a recovery. There the journal ends at the
first entry that is missing, damaged, or not written after the entry before it.
"""

import json
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from outlast.errors import DamagedError, InputError, OutlastError
from outlast.runs import layout
from outlast.runs.journal.entries import ENTRY_CLASSES, Claimed, Entry
from outlast.runs.journal.state import RunState
from outlast.storage import envelope
from outlast.storage.records import Json, decoder
from outlast.storage.store import Store

SNAPSHOT_EVERY = 500
"""The state is saved after this many entries, so that opening a long run need not read them all."""
# Raise this when RunState's fields or its fold change: older snapshots are then ignored.
_SNAPSHOT_VERSION = 6
_SNAPSHOTS_KEPT = 2


class FencedError(OutlastError):
    """Another process has written the journal entry that this one was about to write."""


class TimedEntry(NamedTuple):
    """A journal entry, and the Unix time at which it was written."""

    entry: Entry
    time: float


class Journal:
    """A run's journal, and in `state` the fold of the entries that this object has read or written so far."""

    def __init__(self, store: Store, clock: Callable[[], float] = time.time) -> None:
        self.store = store
        self.clock = clock
        self.state = RunState()

    @classmethod
    def open(cls, store: Store, clock: Callable[[], float] = time.time) -> Self:
        """Read a run's journal to its end. Raises DamagedError if an entry is missing or has the wrong checksum."""
        journal = cls(store, clock)
        listed = _file_numbers(store.names(layout.JOURNAL))
        last_listed = max(listed, default=0)
        if len(listed) >= SNAPSHOT_EVERY:
            journal.state = _latest_snapshot(store)
        journal.refresh()
        if store.uploads_late:
            return journal
        # A listing taken during appends may have holes, so only a read proves that an entry is missing.
        for number in set(range(1, last_listed + 1)).difference(listed):
            read_entry(store, number)
        if journal.state.entries < last_listed:
            read_entry(store, journal.state.entries + 1)
        return journal

    def refresh(self) -> bool:
        """Apply to `state` the entries that others have appended, and return whether there were any."""
        entries_before = self.state.entries
        while found := self._read_next():
            self.state.apply(found.entry, found.time)
        return self.state.entries > entries_before

    def check_held(self) -> None:
        """Raise FencedError if another process has appended an entry."""
        if self._read_next():
            raise self._fenced_error()

    def check_not_claimed(self) -> None:
        """Raise FencedError if another supervisor has claimed the run.

        This is for a thread other than the one that appends. That thread's own entry may be stored and not yet applied
        to `state`, and `check_held` would take it for a rival's.
        """
        found = self._read_next()
        if found and isinstance(found.entry, Claimed):
            raise self._fenced_error()

    def append(self, entry: Entry) -> None:
        """Write the next entry and apply it to `state`. Raises FencedError if another process has taken its number."""
        number = self.state.entries + 1
        body = {
            "number": number,
            "time": self.clock(),
            "after": self.state.updated,
            "token": uuid.uuid4().hex,  # `Store.create` needs bytes that no rival could have written.
            "kind": type(entry).__name__,
            "fields": entry,
        }
        data = envelope.encode(body)
        if not self.store.create(layout.entry(number), data):
            raise self._fenced_error()
        # Apply the entry as it was stored, not as it was given, so that every reader arrives at the same state.
        stored = _parse_entry(json.loads(data)["body"])
        self.state.apply(stored.entry, stored.time)
        if number % SNAPSHOT_EVERY == 0:
            self._write_snapshot()

    def _write_snapshot(self) -> None:
        """Save the current state, and delete all but the newest snapshots."""
        data = envelope.encode({"version": _SNAPSHOT_VERSION, **vars(self.state)})
        self.store.write(layout.snapshot(self.state.entries), data)
        for name in self.store.names(layout.SNAPSHOTS)[:-_SNAPSHOTS_KEPT]:
            self.store.delete(f"{layout.SNAPSHOTS}/{name}")

    def _read_next(self) -> TimedEntry | None:
        number = self.state.entries + 1
        if not self.store.uploads_late:
            return _read_if_present(self.store, number)
        try:
            return _read_if_present(self.store, number, after=self.state.updated)
        except DamagedError:
            return None

    def _fenced_error(self) -> FencedError:
        return FencedError(f"{self.store.url}: another supervisor has taken the run over, so this one has left it.")


def read_entry(store: Store, number: int) -> TimedEntry:
    """Return a journal entry that must exist. Raises DamagedError if it is missing or has the wrong checksum."""
    found = _read_if_present(store, number)
    if not found and store.appears(layout.entry(number)):
        found = _read_if_present(store, number)
    if not found:
        raise _damaged_error(store, layout.entry(number), "is missing")
    return found


def _read_if_present(store: Store, number: int, after: float | None = None) -> TimedEntry | None:
    """Return a journal entry, or None if it has not been written. Raises DamagedError if it has the wrong checksum.

    With `after`, the time of the entry before, an entry that was written after some other entry counts as damaged.
    """
    path = layout.entry(number)
    try:
        # One bad read may be the network's fault, so a damaged entry is read a second time.
        body = _read_body(store, path) or _read_body(store, path)
    except FileNotFoundError:
        return None
    if not body or body["number"] != number:
        raise _damaged_error(store, path, "has the wrong checksum")
    if after is not None and body.get("after", after) != after:
        raise _damaged_error(store, path, "does not follow from the entry before it")
    try:
        return _parse_entry(body)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{store.location(path)} was written by a newer outlast. Upgrade to open the run.") from None


def _parse_entry(body: Json) -> TimedEntry:
    decode = decoder(ENTRY_CLASSES[body["kind"]])
    return TimedEntry(decode(body["fields"]), body["time"])


def _damaged_error(store: Store, path: str, problem: str) -> DamagedError:
    return DamagedError(
        f"{store.location(path)} {problem}. Nothing is written or deleted until that file is restored from a copy."
    )


def _read_body(store: Store, path: str) -> Any:
    """Return the body of a checksummed file, or None if the file is damaged."""
    return envelope.decode(store.read(path), store.location(path))


def _latest_snapshot(store: Store) -> RunState:
    """Return the state in the newest usable snapshot, or an empty state if there is no such snapshot.

    A snapshot is usable if it is intact, has today's version, and the journal has the entry that it was taken after.
    """
    for number in reversed(_file_numbers(store.names(layout.SNAPSHOTS))):
        try:
            saved = _read_body(store, layout.snapshot(number))
        except FileNotFoundError:
            continue
        if saved and saved.pop("version") == _SNAPSHOT_VERSION and _read_if_present(store, number):
            return decoder(RunState)(saved)
    return RunState()


def _file_numbers(names: list[str]) -> list[int]:
    """Return the numbers of the names that look like `00000042.json`, and ignore other names."""
    return [int(name[:8]) for name in names if name[:8].isdigit() and name[8:] == ".json"]
