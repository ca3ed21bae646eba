"""Nodes that were all started together, by Slurm or a platform, and exchange orders and reports in the run folder.

The supervisor's process is node 0, and leads. Each process writes one letter under a name of its own, so letters of an
earlier start are never mistaken for new ones. A letter's beat shows that its writer lives; clocks are never compared.
"""

import math
import re
import signal
import socket
import threading
import time
import uuid
from contextlib import closing, suppress

from outlast.errors import InputError, StorageError
from outlast.runs import layout
from outlast.runs.entries import Json
from outlast.runs.lease import LEASE_SECONDS, RENEW_SECONDS
from outlast.runs.store import Store
from outlast.supervisor.background import in_background
from outlast.supervisor.clock import AwakeClock
from outlast.supervisor.launchers.nodes import Agent, Node
from outlast.supervisor.request import Request
from outlast.supervisor.signals import StoppedError

START_SKEW_SECONDS = 60
"""Even a run that ends at once waits this long for a platform's processes, so that each exits with its status."""
_FAREWELL_SECONDS = 10
# Object stores charge for each request, and some take one write a second to an object.
_IDLE_PAUSE_SECONDS = 2.0
_REWRITE_SECONDS = 1.0
_LETTER = r"(leader|node)-[0-9a-f]{16}\.json"


class _Mailbox:
    def __init__(self, store: Store, kind: str) -> None:
        self.name = f"{kind}-{uuid.uuid4().hex[:16]}.json"
        self._store, self._clock = store, AwakeClock(store, time.monotonic)
        self._pauses = (0.2, 0.2) if store.is_local else (0.4, _IDLE_PAUSE_SECONDS)
        self._pause = self._pauses[0]
        self._stale_seconds = store._backend.stale_seconds()
        self._sent: tuple[Json, float] = ({}, -math.inf)
        self._beats: dict[str, tuple[float, float]] = {}
        self._letters: dict[str, Json] = {}
        self.alive: set[str] = set()
        """The letters whose beat has been seen to change."""

    def wait(self, news: threading.Event) -> None:
        """Until there is news on this machine, or it is time to look for some. One piece of news brings the next."""
        has_come = news.wait(self._pause)
        news.clear()
        self._pause = self._pauses[0] if has_come else min(1.3 * self._pause, self._pauses[1])

    def send(self, letter: Json, anyway: bool = False) -> None:
        """Call it after every wait: what comes too soon after the last letter is not kept."""
        last, sent_at = self._sent
        if letter != last:
            self._pause = self._pauses[0]
        since = time.monotonic() - sent_at
        if (anyway or letter != last or since > RENEW_SECONDS) and (self._store.is_local or since > _REWRITE_SECONDS):
            self._store.write_json(f"{layout.NODES}/{self.name}", letter | {"beat": time.monotonic()}, durable=False)
            self._sent = (letter, time.monotonic())

    def names(self, kind: str = "") -> list[str]:
        letters = (name for name in self._store.names(layout.NODES) if re.fullmatch(_LETTER, name))
        return [name for name in letters if name.startswith(kind) and name != self.name]

    def read(self, name: str) -> Json:
        """Empty if it is not there."""
        self._clock.tick()
        letter = self._store.read_json(f"{layout.NODES}/{name}") or {}
        beat, _ = self._beats.setdefault(name, (letter.get("beat", 0), self._clock.seconds))
        if (latest := letter.pop("beat", beat)) != beat:
            self._beats[name] = (latest, self._clock.seconds)
            self.alive.add(name)
        if letter != self._letters.get(name):
            self._letters[name], self._pause = letter, self._pauses[0]
        return letter

    def age_seconds(self, name: str) -> float:
        return self._clock.seconds - self._beats[name][1]

    def is_silent(self, name: str) -> bool:
        """A letter that looks absent may be there: a network file system remembers a miss."""
        return self.age_seconds(name) > LEASE_SECONDS + (0 if self._letters[name] else self._stale_seconds)

    def delete(self, name: str) -> None:
        self._store.delete(f"{layout.NODES}/{name}")


class Leader:
    """Keeps a `Node` for each of `count` places. The place of a lost node is open to a new process."""

    def __init__(self, request: Request, count: int, about: Json) -> None:
        self._signals, self._count, self._about = request.signals, count, about
        self._mailbox, self._home = _Mailbox(request.store, "leader"), Node()
        self._agent = Agent(request.store, request.job, request.spawner, self._home.changed)
        self._seats: dict[int, tuple[str, Node]] = {}
        self._came: set[int] = {0}
        self._outcome: Json | None = None
        self._closed, self._news = threading.Event(), threading.Event()
        # Apart, so that signals and kills on this node never wait for storage.
        self._threads = [in_background(self._serve_home), in_background(self._correspond)]

    @property
    def home(self) -> Node:
        return self._home

    def nodes(self) -> dict[int, Node]:
        """Those that are there, by place."""
        for thread in self._threads:
            if thread.done():
                thread.result()
        nodes = {0: self._home} | {index: node for index, (_, node) in sorted(self._seats.copy().items())}
        return {index: node for index, node in nodes.items() if node.report}

    def close(self, outcome: Json, wait_for_all_seconds: float = 0) -> None:
        """Tell every node how the run ended, also those that first come within that time."""
        self._outcome, began = outcome, time.monotonic()
        self._news.set()
        while (waited := time.monotonic() - began) < max(wait_for_all_seconds, _FAREWELL_SECONDS):
            expecting = len(self._came) < self._count and waited < wait_for_all_seconds and not self._signals.first
            if not self._seats and not expecting:
                break
            time.sleep(0.05)
        self._closed.set()
        self._news.set()
        self._home.changed.set()
        for thread in self._threads:
            with suppress(TimeoutError):
                thread.exception(timeout=5)

    def _serve_home(self) -> None:
        with closing(self._agent):
            while not self._closed.is_set():
                self._home.changed.clear()
                report = self._agent.exchange(self._home.orders) | self._about
                if report != self._home.report:  # A rank that exits here may have lost a peer elsewhere.
                    self._news.set()
                self._home.hear(report)
                self._home.changed.wait(1)

    def _correspond(self) -> None:
        if self._count == 1:
            return
        while not self._closed.is_set():
            with suppress(StorageError):
                self._read_letters()
                orders = {name: node.orders for name, node in self._seats.values()}
                self._mailbox.send({"orders": orders, "outcome": self._outcome})
            self._mailbox.wait(self._news)
        self._mailbox.delete(self._mailbox.name)

    def _read_letters(self) -> None:
        mailbox = self._mailbox
        for index, (name, node) in list(self._seats.items()):
            if letter := mailbox.read(name):
                node.hear(letter["report"], mailbox.age_seconds(name))
                # A node that is about to be taken away cannot be replaced, so the whole run stops.
                if letter["warned"]:
                    self._signals.first = self._signals.first or signal.SIGTERM
            if mailbox.is_silent(name) or (self._outcome and not letter):
                del self._seats[index]
                node.lose()
        if len(self._seats) + 1 == self._count:
            return
        for name in set(mailbox.names()) - {name for name, _ in self._seats.values()}:
            letter = mailbox.read(name)
            is_free = letter.get("count") == self._count and not letter["leader"] and letter["index"] not in self._seats
            if mailbox.is_silent(name):
                mailbox.delete(name)
            elif is_free and name in mailbox.alive:
                self._seats[letter["index"]] = (name, Node(self._news))
                self._came.add(letter["index"])


def follow(request: Request, index: int, count: int, about: Json) -> Json:
    """Be node `index` until the leader says how the run ended, and return that outcome."""
    store, mailbox, wake = request.store, _Mailbox(request.store, "node"), threading.Event()
    agent = Agent(store, request.job, request.spawner, wake)
    patience = max(request.job.compute.hang_timeout.amount, LEASE_SECONDS + store._backend.stale_seconds())
    leader: str | None = None
    orders: Json = {}
    began = time.monotonic()
    request.spawner.warm()
    try:
        while True:
            letter = {"index": index, "count": count, "leader": leader, "warned": bool(request.signals.first)}
            mailbox.send(letter | {"report": agent.exchange(orders) | about}, anyway=not leader)
            mailbox.wait(wake)
            for name in [leader] if leader else mailbox.names("leader"):
                if mailbox.name in (answer := mailbox.read(name)).get("orders", ()):
                    if answer["outcome"]:
                        agent.close()
                        return dict(answer["outcome"])
                    leader, orders = name, answer["orders"][mailbox.name]
            # No kill here: when we exit, our ranks finish a save in flight, which the next supervisor can commit.
            if leader and mailbox.is_silent(leader):
                raise StoppedError("The run's supervisor went away. Repeat the command to continue.")
            if request.signals.at_once or (request.signals.first and not leader):
                raise StoppedError("Stopped. Repeat the command to continue.")
            if not leader and time.monotonic() - began > patience:
                raise InputError(
                    f"{socket.gethostname()} has found no supervisor in {store.url}. Either it has not started, "
                    "or this machine does not see its run folder. Use a shared file system or an s3:// URL."
                )
    finally:
        mailbox.delete(mailbox.name)
