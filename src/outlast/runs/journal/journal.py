"""The journal: numbered entries, each written once with create-if-absent. That one write is also the fence."""

import json
import time
import uuid
from collections.abc import Callable
from typing import Any

from outlast.errors import DamagedError, InputError, OutlastError
from outlast.runs import layout
from outlast.runs.journal.entries import KINDS, Claimed, Entry
from outlast.runs.journal.state import RunState
from outlast.storage.envelope import decode, encode
from outlast.storage.records import Json, decoder
from outlast.storage.store import Store

SNAPSHOT_EVERY = 500
# Raise this when RunState's fields or its fold change: older snapshots are then passed over.
_SNAPSHOT_VERSION = 6


class FencedError(OutlastError):
    """Somebody else wrote the entry that we were about to write."""


class Journal:
    def __init__(self, store: Store, clock: Callable[[], float] = time.time) -> None:
        self.store, self.clock = store, clock
        self.state = RunState()

    @classmethod
    def open(cls, store: Store, clock: Callable[[], float] = time.time) -> "Journal":
        journal = cls(store, clock)
        numbers = _numbers(store.names(layout.JOURNAL))
        if len(numbers) >= SNAPSHOT_EVERY:
            journal.state = _latest_snapshot(store)
        journal.refresh()
        # A listing taken during appends may have holes, so only a read proves that an entry is missing.
        for number in set(range(1, max(numbers, default=0) + 1)).difference(numbers):
            read_entry(store, number)
        if journal.state.entries < max(numbers, default=0):
            read_entry(store, journal.state.entries + 1)
        return journal

    def refresh(self) -> bool:
        """Fold in what others have appended; says whether there was anything."""
        before = self.state.entries
        while found := _read(self.store, self.state.entries + 1):
            self.state.apply(*found)
        return self.state.entries > before

    def check_held(self) -> None:
        if _read(self.store, self.state.entries + 1):
            raise self._fenced()

    def check_not_claimed(self) -> None:
        """For another thread than the one that appends, whose entry may be stored and not yet folded."""
        if (found := _read(self.store, self.state.entries + 1)) and isinstance(found[0], Claimed):
            raise self._fenced()

    def append(self, entry: Entry) -> None:
        number, now = self.state.entries + 1, self.clock()
        body = {"number": number, "time": now, "token": uuid.uuid4().hex, "kind": type(entry).__name__}
        sealed = encode(body | {"fields": entry})
        if not self.store.create(layout.entry(number), sealed):
            raise self._fenced()
        # Fold what was stored, not what was meant, so that every reader has our state.
        self.state.apply(*_entry(json.loads(sealed)["body"]))
        if number % SNAPSHOT_EVERY == 0:
            self.store.write(layout.snapshot(number), encode({"version": _SNAPSHOT_VERSION, **vars(self.state)}))
            for name in self.store.names(layout.SNAPSHOTS)[:-2]:
                self.store.delete(f"{layout.SNAPSHOTS}/{name}")

    def _fenced(self) -> FencedError:
        return FencedError(f"{self.store.url}: another supervisor has taken the run over, so this one has left it.")


def read_entry(store: Store, number: int) -> tuple[Entry, float]:
    if found := _read(store, number) or (store.appears(layout.entry(number)) and _read(store, number)):
        return found
    raise _damaged(store, layout.entry(number), "is missing")


def _read(store: Store, number: int) -> tuple[Entry, float] | None:
    path = layout.entry(number)
    try:
        body = _unseal(store, path) or _unseal(store, path)
    except FileNotFoundError:
        return None
    if not body or body["number"] != number:
        raise _damaged(store, path, "has the wrong checksum")
    try:
        return _entry(body)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{store.location(path)} was written by a newer outlast. Upgrade to open the run.") from None


def _entry(body: Json) -> tuple[Entry, float]:
    return decoder(KINDS[body["kind"]])(body["fields"]), body["time"]


def _damaged(store: Store, path: str, problem: str) -> DamagedError:
    return DamagedError(
        f"{store.location(path)} {problem}. Nothing is written or deleted until that file is restored from a copy."
    )


def _unseal(store: Store, path: str) -> Any:
    return decode(store.read(path), store.location(path))


def _latest_snapshot(store: Store) -> RunState:
    for number in reversed(_numbers(store.names(layout.SNAPSHOTS))):
        try:
            saved = _unseal(store, layout.snapshot(number))
        except FileNotFoundError:
            continue
        if saved and saved.pop("version") == _SNAPSHOT_VERSION and _read(store, number):
            return decoder(RunState)(saved)
    return RunState()


def _numbers(names: list[str]) -> list[int]:
    return [int(name[:8]) for name in names if name[:8].isdigit() and name[8:] == ".json"]
