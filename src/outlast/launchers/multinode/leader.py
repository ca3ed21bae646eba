"""The supervisor's side of a job whose machines were all started together, by a scheduler or a platform."""

import signal
import threading
import time
from contextlib import closing, suppress
from typing import NamedTuple

from outlast.errors import StorageError
from outlast.launchers.handover import Outcome
from outlast.launchers.interface import RunRequest
from outlast.launchers.multinode.mailbox import Mailbox, NodeMessage
from outlast.launchers.multinode.nodes import Agent, Node
from outlast.storage.records import Json
from outlast.system.threads import in_background

_FAREWELL_SECONDS = 10
"""How long the leader waits for its followers to read the outcome."""


class _Follower(NamedTuple):
    file_name: str
    node: Node


class Leader:
    """Node 0 of `count`. It keeps a `Node` for its own machine, and one for each follower that it has admitted.

    When a follower is lost, a new process with the same index can take its place.
    """

    def __init__(self, request: RunRequest, count: int, place: Json | None = None) -> None:
        self.own_node = Node()
        self._signals = request.signals
        self._count = count
        self._place = place
        self._mailbox = Mailbox(request.store, "leader")
        self._agent = Agent(request.store, request.job, request.spawner, self.own_node.orders_changed)
        self._followers: dict[int, _Follower] = {}
        self._ever_joined: set[int] = {0}
        self._outcome: Outcome | None = None
        self._closed = threading.Event()
        self._has_news = threading.Event()
        # These are separate threads, so that signals and kills on this machine never wait for storage.
        self._threads = [in_background(self._run_own_agent), in_background(self._exchange_messages)]

    def nodes(self) -> dict[int, Node]:
        """Return the nodes that have reported and are not lost, by index. Raise any error of the leader's threads."""
        for thread in self._threads:
            if thread.done():
                thread.result()
        nodes = {0: self.own_node}
        for index, follower in sorted(self._followers.copy().items()):
            nodes[index] = follower.node
        return {index: node for index, node in nodes.items() if node.report}

    def close(self, outcome: Outcome, wait_for_latecomers_seconds: float = 0) -> None:
        """Tell every follower how the run ended, wait for them to leave, and kill this machine's processes.

        Followers that have not joined yet are waited for too, for `wait_for_latecomers_seconds`.
        """
        self._outcome = outcome
        self._has_news.set()
        latecomers_deadline = time.monotonic() + wait_for_latecomers_seconds
        deadline = max(latecomers_deadline, time.monotonic() + _FAREWELL_SECONDS)
        while time.monotonic() < deadline and (self._followers or self._expects_latecomers(latecomers_deadline)):
            time.sleep(0.05)
        self._closed.set()
        self._has_news.set()
        self.own_node.orders_changed.set()
        for thread in self._threads:
            with suppress(TimeoutError):
                thread.exception(timeout=5)

    def _expects_latecomers(self, deadline: float) -> bool:
        return len(self._ever_joined) < self._count and time.monotonic() < deadline and not self._signals.first

    def _run_own_agent(self) -> None:
        """Pass orders and reports between `own_node` and this machine's agent, until the leader is closed."""
        node = self.own_node
        with closing(self._agent):
            while not self._closed.is_set():
                node.orders_changed.clear()
                report = self._agent.exchange(node.orders, self._place)
                if report != node.report:
                    # A rank that exits here may have lost a peer elsewhere, so the followers' files are read at once.
                    self._has_news.set()
                node.receive(report)
                node.orders_changed.wait(1)

    def _exchange_messages(self) -> None:
        """Read the followers' reports and write their orders, until the leader is closed."""
        if self._count == 1:
            return
        while not self._closed.is_set():
            with suppress(StorageError):
                self._read_followers()
                if len(self._followers) + 1 != self._count:
                    self._admit_newcomers()
                orders = {follower.file_name: follower.node.orders for follower in self._followers.values()}
                self._mailbox.send(NodeMessage(orders, self._outcome))
            self._mailbox.wait(self._has_news)
        self._mailbox.delete(self._mailbox.name)

    def _read_followers(self) -> None:
        """Take in each follower's report, and drop the followers that have gone silent or have left."""
        for index, (file_name, node) in list(self._followers.items()):
            message = self._mailbox.read(file_name)
            if message and message.report:
                node.receive(message.report, self._mailbox.age_seconds(file_name))
                # A node that is about to be taken away cannot be replaced, so the whole run stops.
                if message.warned and not self._signals.first:
                    self._signals.first = signal.SIGTERM
            has_left = self._outcome is not None and not message
            if has_left or self._mailbox.is_silent(file_name):
                del self._followers[index]
                node.mark_lost()

    def _admit_newcomers(self) -> None:
        """Admit each live process that has no leader and asks for a free index. Delete the files of dead processes."""
        admitted = {follower.file_name for follower in self._followers.values()}
        for file_name in set(self._mailbox.other_names()) - admitted:
            message = self._mailbox.read(file_name)
            if self._mailbox.is_silent(file_name):
                self._mailbox.delete(file_name)
                continue
            if not message or message.leader or message.count != self._count:
                continue
            if message.index not in self._followers and self._mailbox.has_beaten(file_name):
                self._followers[message.index] = _Follower(file_name, Node(self._has_news))
                self._ever_joined.add(message.index)
