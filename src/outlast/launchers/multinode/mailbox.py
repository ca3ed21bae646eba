"""Nodes that were all started together, by Slurm or a platform, and exchange orders and reports in the run folder.

The supervisor's process is node 0, and leads. Each process rewrites one file under a name of its own, so messages of
an earlier start are never mistaken for new ones. A heartbeat shows that its writer lives; clocks are never compared.
"""

import math
import re
import signal
import socket
import threading
import time
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from outlast.errors import InputError, StorageError
from outlast.launchers.interface import Request
from outlast.launchers.multinode.nodes import Agent, Node, Order, Report
from outlast.launchers.scheduler.handover import Outcome
from outlast.runs import layout
from outlast.runs.lease import LEASE_SECONDS, RENEW_SECONDS
from outlast.storage.records import Json, Message
from outlast.storage.store import Store
from outlast.system.clock import AwakeClock
from outlast.system.signals import StoppedError
from outlast.system.threads import in_background

START_SKEW_SECONDS = 60
"""Even a run that ends at once waits this long for a platform's processes, so that each exits with its status."""
_FAREWELL_SECONDS = 10
# Object stores charge for each request, and some take one write a second to an object.
_IDLE_PAUSE_SECONDS = 2.0
_REWRITE_SECONDS = 1.0
_FILE = r"(leader|node)-[0-9a-f]{16}\.json"


@dataclass(frozen=True)
class _NodeMessage(Message):
    """The leader's has the orders for each node, by its file's name, and the outcome. The others' have the rest."""

    orders: dict[str, dict[str, Order]] = field(default_factory=dict)
    outcome: Outcome | None = None
    index: int = 0
    count: int = 0
    leader: str | None = None
    warned: bool = False
    report: Report | None = None
    beat: float = 0


class _Mailbox:
    def __init__(self, store: Store, kind: str) -> None:
        self.name = f"{kind}-{uuid.uuid4().hex[:16]}.json"
        self._store, self._clock = store, AwakeClock(store, time.monotonic)
        self._pauses = (0.2, 0.2) if store.is_local else (0.4, _IDLE_PAUSE_SECONDS)
        self._pause = self._pauses[0]
        self._stale_seconds = store.stale_seconds()
        self._sent: tuple[_NodeMessage | None, float] = (None, -math.inf)
        self._beats: dict[str, tuple[float, float]] = {}
        self._messages: dict[str, _NodeMessage | None] = {}
        self.alive: set[str] = set()
        """The messages whose beat has been seen to change."""

    def wait(self, news: threading.Event) -> None:
        """Until there is news on this machine, or it is time to look for some. One piece of news brings the next."""
        has_come = news.wait(self._pause)
        news.clear()
        self._pause = self._pauses[0] if has_come else min(1.3 * self._pause, self._pauses[1])

    def send(self, message: _NodeMessage, anyway: bool = False) -> None:
        """Call it after every wait: what comes too soon after the last message is not kept."""
        last, sent_at = self._sent
        if message != last:
            self._pause = self._pauses[0]
        since = time.monotonic() - sent_at
        if (anyway or message != last or since > RENEW_SECONDS) and (self._store.is_local or since > _REWRITE_SECONDS):
            stamped = replace(message, beat=time.monotonic())
            self._store.write_json(f"{layout.NODES}/{self.name}", stamped, durable=False)
            self._sent = (message, time.monotonic())

    def names(self, kind: str = "") -> list[str]:
        messages = (name for name in self._store.names(layout.NODES) if re.fullmatch(_FILE, name))
        return [name for name in messages if name.startswith(kind) and name != self.name]

    def read(self, name: str) -> _NodeMessage | None:
        self._clock.tick()
        stamped = self._store.read_message(f"{layout.NODES}/{name}", _NodeMessage)
        beat, _ = self._beats.setdefault(name, (stamped.beat if stamped else 0, self._clock.seconds))
        if stamped and stamped.beat != beat:
            self._beats[name] = (stamped.beat, self._clock.seconds)
            self.alive.add(name)
        message = stamped and replace(stamped, beat=0)
        if message != self._messages.get(name):
            self._messages[name], self._pause = message, self._pauses[0]
        return message

    def age_seconds(self, name: str) -> float:
        return self._clock.seconds - self._beats[name][1]

    def is_silent(self, name: str) -> bool:
        """A message that looks absent may be there: a network file system remembers a miss."""
        return self.age_seconds(name) > LEASE_SECONDS + (0 if self._messages.get(name) else self._stale_seconds)

    def delete(self, name: str) -> None:
        self._store.delete(f"{layout.NODES}/{name}")


class Leader:
    """Keeps a `Node` for each of `count` places. The place of a lost node is open to a new process."""

    def __init__(self, request: Request, count: int, place: Json | None = None) -> None:
        self._signals, self._count, self._place = request.signals, count, place
        self._mailbox, self.home = _Mailbox(request.store, "leader"), Node()
        self._agent = Agent(request.store, request.job, request.spawner, self.home.changed)
        self._members: dict[int, tuple[str, Node]] = {}
        self._came: set[int] = {0}
        self._outcome: Outcome | None = None
        self._closed, self._news = threading.Event(), threading.Event()
        # Apart, so that signals and kills on this node never wait for storage.
        self._threads = [in_background(self._serve_home), in_background(self._correspond)]

    def nodes(self) -> dict[int, Node]:
        """Those that are there, by place."""
        for thread in self._threads:
            if thread.done():
                thread.result()
        nodes = {0: self.home} | {index: node for index, (_, node) in sorted(self._members.copy().items())}
        return {index: node for index, node in nodes.items() if node.report}

    def close(self, outcome: Outcome, wait_for_all_seconds: float = 0) -> None:
        """Tell every node how the run ended, also those that first come within that time."""
        self._outcome, began = outcome, time.monotonic()
        self._news.set()
        while (waited := time.monotonic() - began) < max(wait_for_all_seconds, _FAREWELL_SECONDS):
            expecting = len(self._came) < self._count and waited < wait_for_all_seconds and not self._signals.first
            if not self._members and not expecting:
                break
            time.sleep(0.05)
        self._closed.set()
        self._news.set()
        self.home.changed.set()
        for thread in self._threads:
            with suppress(TimeoutError):
                thread.exception(timeout=5)

    def _serve_home(self) -> None:
        with closing(self._agent):
            while not self._closed.is_set():
                self.home.changed.clear()
                report = self._agent.exchange(self.home.orders, self._place)
                if report != self.home.report:  # A rank that exits here may have lost a peer elsewhere.
                    self._news.set()
                self.home.hear(report)
                self.home.changed.wait(1)

    def _correspond(self) -> None:
        if self._count == 1:
            return
        while not self._closed.is_set():
            with suppress(StorageError):
                self._read_messages()
                orders = {name: node.orders for name, node in self._members.values()}
                self._mailbox.send(_NodeMessage(orders, self._outcome))
            self._mailbox.wait(self._news)
        self._mailbox.delete(self._mailbox.name)

    def _read_messages(self) -> None:
        mailbox = self._mailbox
        for index, (name, node) in list(self._members.items()):
            if (message := mailbox.read(name)) and message.report:
                node.hear(message.report, mailbox.age_seconds(name))
                # A node that is about to be taken away cannot be replaced, so the whole run stops.
                if message.warned:
                    self._signals.first = self._signals.first or signal.SIGTERM
            if mailbox.is_silent(name) or (self._outcome and not message):
                del self._members[index]
                node.lose()
        if len(self._members) + 1 == self._count:
            return
        for name in set(mailbox.names()) - {name for name, _ in self._members.values()}:
            message = mailbox.read(name)
            is_free = message and message.count == self._count and not message.leader
            if mailbox.is_silent(name):
                mailbox.delete(name)
            elif message and is_free and message.index not in self._members and name in mailbox.alive:
                self._members[message.index] = (name, Node(self._news))
                self._came.add(message.index)


def follow(request: Request, index: int, count: int, place: Json | None = None) -> Outcome:
    """Be node `index` until the leader says how the run ended, and return that outcome."""
    store, mailbox, wake = request.store, _Mailbox(request.store, "node"), threading.Event()
    agent = Agent(store, request.job, request.spawner, wake)
    patience = max(request.job.compute.hang_timeout.amount, LEASE_SECONDS + store.stale_seconds())
    leader: str | None = None
    orders: dict[str, Order] = {}
    began = time.monotonic()
    request.spawner.warm()
    try:
        while True:
            report, warned = agent.exchange(orders, place), bool(request.signals.first)
            mailbox.send(_NodeMessage({}, None, index, count, leader, warned, report), anyway=not leader)
            mailbox.wait(wake)
            for name in [leader] if leader else mailbox.names("leader"):
                if (answer := mailbox.read(name)) and mailbox.name in answer.orders:
                    if answer.outcome:
                        agent.close()
                        return answer.outcome
                    leader, orders = name, answer.orders[mailbox.name]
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
