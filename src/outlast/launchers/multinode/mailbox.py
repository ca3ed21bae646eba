"""Messages between a run's machines, as files in the run folder, which is all that they are sure to share.

Each process rewrites one file under a random name of its own, so messages from an earlier start are never mistaken for
new ones. A heartbeat in the file shows that its writer is alive. Different machines' clocks are never compared.
"""

import math
import re
import threading
import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from outlast.launchers.handover import Outcome
from outlast.launchers.multinode.nodes import Order, Report
from outlast.runs import layout
from outlast.runs.lease import LEASE_SECONDS, RENEW_SECONDS
from outlast.storage.records import Message
from outlast.storage.store import Store
from outlast.system.clock import AwakeClock

# Object stores charge for each request, and some allow only one write a second to an object.
_BUCKET_IDLE_PAUSE_SECONDS = 2.0
_BUCKET_REWRITE_SECONDS = 1.0
_FILE_NAME = r"(leader|node)-[0-9a-f]{16}\.json"


@dataclass(frozen=True)
class NodeMessage(Message):
    """The content of one process's file. The leader fills in `orders` and `outcome`, and a follower the rest."""

    orders: dict[str, dict[str, Order]] = field(default_factory=dict)
    """The orders for each follower that the leader has admitted, by the name of that follower's file."""
    outcome: Outcome | None = None
    """How the run ended, once it has."""
    index: int = 0
    """The follower's number among the `count` nodes of the job."""
    count: int = 0
    leader: str | None = None
    """The name of the file of the leader that has admitted the follower, if one has."""
    warned: bool = False
    """Whether the follower has had a stop signal."""
    report: Report | None = None
    beat: float = 0
    """The heartbeat: a number that changes with every write."""


class _Heartbeat(NamedTuple):
    value: float
    first_seen: float
    """When this value was first read, by the reader's own clock."""


class Mailbox:
    """One process's means to write its own message, and to read the others' and tell whether their writers live."""

    def __init__(self, store: Store, role: Literal["leader", "node"]) -> None:
        self.name = f"{role}-{uuid.uuid4().hex[:16]}.json"
        self._store = store
        self._clock = AwakeClock(store, time.monotonic)
        self._shortest_pause = 0.2 if store.is_local else 0.4
        self._longest_pause = 0.2 if store.is_local else _BUCKET_IDLE_PAUSE_SECONDS
        self._pause = self._shortest_pause
        self._stale_seconds = store.stale_seconds()
        self._last_sent: NodeMessage | None = None
        self._last_sent_at = -math.inf
        self._heartbeats: dict[str, _Heartbeat] = {}
        self._last_read: dict[str, NodeMessage | None] = {}
        self._seen_beating: set[str] = set()

    def wait(self, local_news: threading.Event) -> None:
        """Wait until something happens on this machine, or until it is time to read the others' messages again.

        The pause grows while nothing happens, and is short again after any news, since more is then likely.
        """
        has_news = local_news.wait(self._pause)
        local_news.clear()
        self._pause = self._shortest_pause if has_news else min(1.3 * self._pause, self._longest_pause)

    def send(self, message: NodeMessage, force_heartbeat: bool = False) -> None:
        """Write our message if it has changed, or if a heartbeat is due.

        In a bucket, a message that comes too soon after the last one is not written. So call this after every `wait`.
        """
        has_changed = message != self._last_sent
        if has_changed:
            self._pause = self._shortest_pause
        seconds_since_write = time.monotonic() - self._last_sent_at
        is_due = force_heartbeat or has_changed or seconds_since_write > RENEW_SECONDS
        is_allowed = self._store.is_local or seconds_since_write > _BUCKET_REWRITE_SECONDS
        if is_due and is_allowed:
            with_heartbeat = replace(message, beat=time.monotonic())
            self._store.write_json(f"{layout.NODES}/{self.name}", with_heartbeat, durable=False)
            self._last_sent = message
            self._last_sent_at = time.monotonic()

    def other_names(self, prefix: str = "") -> list[str]:
        """Return the names of the other processes' files, or of those that begin with `prefix`."""
        names = [name for name in self._store.names(layout.NODES) if re.fullmatch(_FILE_NAME, name)]
        return [name for name in names if name.startswith(prefix) and name != self.name]

    def read(self, name: str) -> NodeMessage | None:
        """Return another process's message without its heartbeat, or None if the file is absent. Note the heartbeat."""
        self._clock.tick()
        stored = self._store.read_message(f"{layout.NODES}/{name}", NodeMessage)
        if name not in self._heartbeats:
            self._heartbeats[name] = _Heartbeat(stored.beat if stored else 0, self._clock.seconds)
        elif stored and stored.beat != self._heartbeats[name].value:
            self._heartbeats[name] = _Heartbeat(stored.beat, self._clock.seconds)
            self._seen_beating.add(name)
        message = replace(stored, beat=0) if stored else None
        if message != self._last_read.get(name):
            self._last_read[name] = message
            self._pause = self._shortest_pause
        return message

    def has_beaten(self, name: str) -> bool:
        """Return whether a file's heartbeat has been seen to change, so it is not left from an earlier job."""
        return name in self._seen_beating

    def age_seconds(self, name: str) -> float:
        """Return for how long a file that has been read has had the same heartbeat."""
        return self._clock.seconds - self._heartbeats[name].first_seen

    def is_silent(self, name: str) -> bool:
        """Return whether a file's writer should be taken for dead, because its heartbeat has stood still too long.

        A file that looks absent is given longer, since a network file system remembers a miss for a while.
        """
        allowance = 0 if self._last_read.get(name) else self._stale_seconds
        return self.age_seconds(name) > LEASE_SECONDS + allowance

    def delete(self, name: str) -> None:
        self._store.delete(f"{layout.NODES}/{name}")
