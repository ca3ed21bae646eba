"""Processes on other machines. Each node has an `Agent`, which the supervisor knows as a `Node`.

Orders say everything that should be running on a node, and a report says everything that is. So either may be
repeated or skipped, and whatever carries them (the run folder, or a Ray actor) needs no care.
"""

import signal
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Group, Site
from outlast.launchers.process.children import Children, rank_variables
from outlast.launchers.process.spawner import Spawner
from outlast.runs.journal import messages
from outlast.storage.records import Json, Message
from outlast.storage.store import Store
from outlast.system.gpus import gpu_count
from outlast.system.threads import in_background

Variables = dict[int, dict[str, str]]
"""For each rank on a node, what is added to its environment."""


@dataclass(frozen=True)
class Order(Message):
    run_id: str
    path: str
    role: str
    variables: list[tuple[int, dict[str, str]]]
    signals: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class TaskReport(Message):
    pids: list[int]
    exits: list[tuple[int, int]]
    oom: bool = False


@dataclass(frozen=True)
class Report(Message):
    host: str
    gpus: int
    tasks: dict[str, TaskReport]
    place: Json | None = None
    """What a platform has told the node."""


class Agent:
    def __init__(self, store: Store, job: Job, spawner: Spawner, wake: threading.Event) -> None:
        self._store, self._job, self._spawner, self._wake = store, job, spawner, wake
        self._tasks: dict[str, Future[Children]] = {}
        self._signals_sent: dict[str, int] = {}
        self._killed: list[Children] = []

    def exchange(self, orders: dict[str, Order], place: Json | None = None) -> Report:
        """Bring this node in line with the orders, and report. It never waits for a process to start."""
        for key in self._tasks.keys() - orders.keys():
            self._signals_sent.pop(key, None)
            self._tasks.pop(key).add_done_callback(lambda started: self._kill(started.result()))
        running = {}
        for key, order in orders.items():
            if key not in self._tasks:
                self._tasks[key] = in_background(partial(self._start, order))
                self._tasks[key].add_done_callback(lambda _: self._wake.set())
            if self._tasks[key].done():
                children = self._tasks[key].result()
                for number in order.signals[self._signals_sent.get(key, 0) :]:
                    children.signal(number)
                self._signals_sent[key] = len(order.signals)
                exits = list(children.poll().items())
                running[key] = TaskReport(children.pids, exits, bool(exits) and children.oom_killed())
        return Report(socket.gethostname(), gpu_count(self._job.compute), running, place)

    def close(self) -> None:
        self.exchange({})
        for children in self._killed:
            children.is_logged(wait_seconds=1)

    def _start(self, order: Order) -> Children:
        site = Site(self._store, order.run_id, self._job, self._spawner, self._wake)
        return Children(site, order.path, order.role, dict(order.variables))

    def _kill(self, children: Children) -> None:
        children.kill()
        self._killed = [*(earlier for earlier in self._killed if not earlier.is_logged()), children]


class Node:
    """Whatever carries the messages takes `orders` when `changed` is set, and calls `hear` or `lose`."""

    def __init__(self, changed: threading.Event | None = None) -> None:
        self.orders: dict[str, Order] = {}
        self.report: Report | None = None
        self.heard_at = time.monotonic()
        self.is_lost = False
        self.changed = changed or threading.Event()
        self.wake = threading.Event()
        """The supervisor's, once the node has work."""
        self._lock = threading.Lock()

    def hear(self, report: Report, age_seconds: float = 0) -> None:
        if report != self.report:
            self.report = report
            self.wake.set()
        self.heard_at = time.monotonic() - age_seconds

    def lose(self) -> None:
        self.is_lost = True
        self.wake.set()

    def start(self, key: str, order: Order) -> None:
        with self._lock:
            self._send(self.orders | {key: order})

    def signal(self, key: str, number: int) -> None:
        with self._lock:
            if order := self.orders.get(key):
                self._send(self.orders | {key: replace(order, signals=[*order.signals, int(number)])})

    def kill(self, key: str) -> None:
        with self._lock:
            self._send({other: order for other, order in self.orders.items() if other != key})

    def _send(self, orders: dict[str, Order]) -> None:
        self.orders = orders
        self.changed.set()


class NodeGroup(Group):
    """A task's processes, over any number of nodes."""

    def __init__(self, site: Site, path: str, role: str, places: Mapping[Node, Variables]) -> None:
        self._url, self._role, self._key, self._places = site.store.url, role, f"{path}/{role}", places
        self._is_killed = False
        for node, variables in places.items():
            node.wake = site.wake
            node.start(self._key, Order(site.run_id, path, role, list(variables.items())))

    @property
    def pids(self) -> list[int]:
        parts = [self._part(node).pids for node in self._places]
        return [pid for part in parts for pid in part] if all(parts) else []

    def poll(self) -> dict[int, int]:
        exits: dict[int, int] = {}
        for node, variables in self._places.items():
            if node.is_lost or self._is_killed:
                exits |= dict.fromkeys(variables, messages.LOST if node.is_lost else -signal.SIGKILL)
            exits |= (own := dict(self._part(node).exits))
            if self._role == "rank" and messages.NO_RUN_FOLDER in own.values() and node.report:
                raise InputError(unseen(node.report.host, self._url))
        return exits

    def silent_seconds(self) -> float:
        return max((time.monotonic() - node.heard_at for node in self._places if not node.is_lost), default=0)

    def oom_killed(self) -> bool:
        return any(self._part(node).oom for node in self._places)

    def signal(self, number: int) -> None:
        for node in self._places:
            node.signal(self._key, number)

    def kill(self) -> None:
        self._is_killed = True
        for node in self._places:
            node.kill(self._key)

    def _part(self, node: Node) -> TaskReport:
        return (node.report and node.report.tasks.get(self._key)) or TaskReport([], [])


def place_ranks(nodes: Sequence[Node], counts: Sequence[int]) -> dict[Node, Variables]:
    return {
        node: rank_variables(sum(counts[:index]), count, sum(counts), node_rank=index)
        for index, (node, count) in enumerate(zip(nodes, counts, strict=True))
    }


def spread(ranks: int, nodes: int) -> list[int]:
    """As evenly as can be, the fuller nodes first."""
    return [ranks // nodes + (index < ranks % nodes) for index in range(nodes)]


def unseen(host: str, url: str) -> str:
    return f"{host} does not see the run folder {url}. Put the run on a shared file system, or at an s3:// URL."
