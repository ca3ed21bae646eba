"""Processes on other machines. Each machine has an `Agent`, which the supervisor knows as a `Node`.

Orders list everything that should be running on a node, and a report lists everything that is. So either may be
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
from outlast.launchers.interface import LaunchContext, TaskProcesses
from outlast.launchers.process.children import Children
from outlast.launchers.process.spawner import Spawner
from outlast.launchers.ranks import RankVariables, rank_variables
from outlast.runs.journal import messages
from outlast.storage.records import Json, Message
from outlast.storage.store import Store
from outlast.system.gpus import count_gpus
from outlast.system.threads import in_background


@dataclass(frozen=True)
class Order(Message):
    """One task that should be running on a node."""

    run_id: str
    path: str
    """The task's folder within the run."""
    role: str
    variables: list[tuple[int, dict[str, str]]]
    """Each rank that the node runs, with its environment variables."""
    signals: list[int] = field(default_factory=list)
    """Every signal that the task's processes should have been sent by now, in order."""


@dataclass(frozen=True)
class TaskReport(Message):
    """The state of one task's processes on a node."""

    pids: list[int]
    exits: list[tuple[int, int]]
    """The rank and exit status of each process that has ended."""
    oom: bool = False
    """Whether the system has killed one of the processes for lack of memory."""


@dataclass(frozen=True)
class Report(Message):
    """What a node is, and what is running on it. `tasks` has the same keys as the node's orders."""

    host: str
    gpus: int
    tasks: dict[str, TaskReport]
    place: Json | None = None
    """Under the platform launcher, the `Place` that the platform has given to the node."""


class Agent:
    """Carries out the supervisor's orders on this machine. It sets `wake` whenever its report would change."""

    def __init__(self, store: Store, job: Job, spawner: Spawner, wake: threading.Event) -> None:
        self._store = store
        self._job = job
        self._spawner = spawner
        self._wake = wake
        self._tasks: dict[str, Future[Children]] = {}
        self._signal_counts: dict[str, int] = {}
        """How many of its order's signals each task has been sent."""
        self._killed: list[Children] = []
        """Killed tasks whose output may not all have been stored yet."""

    def exchange(self, orders: dict[str, Order], place: Json | None = None) -> Report:
        """Start, signal and kill processes until this machine matches the orders, and return its report.

        This never waits for a process to start. A task that is still starting is left out of the report.
        """
        for key in self._tasks.keys() - orders.keys():
            self._signal_counts.pop(key, None)
            self._tasks.pop(key).add_done_callback(lambda started: self._kill(started.result()))
        task_reports = {}
        for key, order in orders.items():
            if key not in self._tasks:
                self._tasks[key] = in_background(partial(self._start, order))
                self._tasks[key].add_done_callback(lambda _: self._wake.set())
            if self._tasks[key].done():
                task_reports[key] = self._signal_and_report(key, order)
        return Report(socket.gethostname(), count_gpus(self._job.compute.env), task_reports, place)

    def close(self) -> None:
        """Kill every task, and wait for its output to be stored."""
        self.exchange({})
        for children in self._killed:
            children.wait_for_logs(seconds=1)

    def _start(self, order: Order) -> Children:
        variables = dict(order.variables)
        return Children(
            self._spawner, self._store, self._job, order.run_id, order.path, order.role, variables, self._wake.set
        )

    def _signal_and_report(self, key: str, order: Order) -> TaskReport:
        """Send a started task the signals of its order that it has not had yet, and return its state."""
        children = self._tasks[key].result()
        already_sent = self._signal_counts.get(key, 0)
        for number in order.signals[already_sent:]:
            children.signal(number)
        self._signal_counts[key] = len(order.signals)
        exits = list(children.poll().items())
        return TaskReport(children.pids, exits, oom=bool(exits) and children.oom_killed())

    def _kill(self, children: Children) -> None:
        children.kill()
        still_logging = [earlier for earlier in self._killed if not earlier.are_logs_stored()]
        self._killed = [*still_logging, children]


class Node:
    """The supervisor's view of one machine: the orders for it, and its last report.

    Whatever carries the messages sends `orders` when `orders_changed` is set, and calls `receive` or `mark_lost`.
    """

    def __init__(self, orders_changed: threading.Event | None = None) -> None:
        self.orders: dict[str, Order] = {}
        self.orders_changed = orders_changed or threading.Event()
        self.report: Report | None = None
        self.last_heard = time.monotonic()
        self.is_lost = False
        self.wake_supervisor = threading.Event()
        """Set on any news. It is replaced with the supervisor's own event once the node has work."""
        self._lock = threading.Lock()

    def receive(self, report: Report, age_seconds: float = 0) -> None:
        """Record the node's latest report, which was last known to be current `age_seconds` ago."""
        if report != self.report:
            self.report = report
            self.wake_supervisor.set()
        self.last_heard = time.monotonic() - age_seconds

    def mark_lost(self) -> None:
        """Give the node up for dead, with every process that was running on it."""
        self.is_lost = True
        self.wake_supervisor.set()

    def start(self, key: str, order: Order) -> None:
        """Add a task to the node's orders."""
        with self._lock:
            self._replace_orders(self.orders | {key: order})

    def signal(self, key: str, number: int) -> None:
        """Add a signal to the order of a task, if the node still has that task."""
        with self._lock:
            if order := self.orders.get(key):
                signalled = replace(order, signals=[*order.signals, int(number)])
                self._replace_orders(self.orders | {key: signalled})

    def kill(self, key: str) -> None:
        """Remove a task from the node's orders, which makes the node's agent kill it."""
        with self._lock:
            self._replace_orders({other: order for other, order in self.orders.items() if other != key})

    def _replace_orders(self, orders: dict[str, Order]) -> None:
        """Put a new dict in place of the orders. The old one is never changed, so other threads read without a lock."""
        self.orders = orders
        self.orders_changed.set()


class NodeGroup(TaskProcesses):
    """One task's processes, on any number of nodes. Making the group orders the nodes to start them."""

    def __init__(self, site: LaunchContext, path: str, role: str, placement: Mapping[Node, RankVariables]) -> None:
        self._run_url = site.store.url
        self._role = role
        self._key = f"{path}/{role}"
        self._placement = placement
        self._is_killed = False
        for node, variables in placement.items():
            node.wake_supervisor = site.wake
            node.start(self._key, Order(site.run_id, path, role, list(variables.items())))

    @property
    def pids(self) -> list[int]:
        pids_by_node = [self._report_from(node).pids for node in self._placement]
        if not all(pids_by_node):
            return []
        return [pid for pids in pids_by_node for pid in pids]

    def poll(self) -> dict[int, int]:
        """Return the exit statuses by rank. Raise InputError if a rank has found no run folder on its machine."""
        statuses: dict[int, int] = {}
        for node, ranks in self._placement.items():
            if node.is_lost:
                statuses |= dict.fromkeys(ranks, messages.LOST)
            elif self._is_killed:
                statuses |= dict.fromkeys(ranks, -signal.SIGKILL)
            reported = dict(self._report_from(node).exits)
            statuses |= reported
            if self._role == "rank" and messages.NO_RUN_FOLDER in reported.values() and node.report:
                raise InputError(no_run_folder_message(node.report.host, self._run_url))
        return statuses

    def silent_seconds(self) -> float:
        return max((time.monotonic() - node.last_heard for node in self._placement if not node.is_lost), default=0)

    def oom_killed(self) -> bool:
        return any(self._report_from(node).oom for node in self._placement)

    def signal(self, number: int) -> None:
        for node in self._placement:
            node.signal(self._key, number)

    def kill(self) -> None:
        self._is_killed = True
        for node in self._placement:
            node.kill(self._key)

    def _report_from(self, node: Node) -> TaskReport:
        """Return what a node last said of this task. That is an empty report until the task has started there."""
        tasks = node.report.tasks if node.report else {}
        return tasks.get(self._key, TaskReport(pids=[], exits=[]))


def place_ranks(nodes: Sequence[Node], rank_counts: Sequence[int]) -> dict[Node, RankVariables]:
    """Number the ranks through the nodes in order, giving each node its count, and return their variables by node."""
    world_size = sum(rank_counts)
    placement = {}
    first_rank = 0
    for node_rank, (node, count) in enumerate(zip(nodes, rank_counts, strict=True)):
        placement[node] = rank_variables(first_rank, count, world_size, node_rank)
        first_rank += count
    return placement


def no_run_folder_message(host: str, run_url: str) -> str:
    return f"{host} does not see the run folder {run_url}. Put the run on a shared file system, or at an s3:// URL."
