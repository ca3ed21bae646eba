"""Nodes and their leader on a clock that the test moves."""

import json
import threading
from itertools import pairwise
from types import SimpleNamespace

import pytest

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.launchers.multinode import follower, mailbox
from outlast.storage.local_store import LocalStore
from outlast.storage.store import Store
from outlast.system.signals import Signals, StoppedError

LEADER = "nodes/leader-0123456789abcdef.json"


class World(LocalStore):
    """The store and the clock of one node. A leader admits it at `admits_at`, and ends the run at `ends_at`."""

    def __init__(self, root, monkeypatch):
        super().__init__(root)
        self.now, self.requests = 0.0, []
        self.admits_at, self.dies_at, self.ends_at = 5, 1000, 200
        self.remembers_seconds, self.looks_absent = 0, (0, 0)
        for module in (mailbox, follower):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        waiting = type("Event", (threading.Event,), {"wait": lambda _, seconds: self.pass_time(seconds)})
        monkeypatch.setattr(follower, "threading", SimpleNamespace(Event=waiting))

    def follow(self, url, **compute):
        job = read_job({"entrypoint": "loop:main", "compute": compute})
        spawner = SimpleNamespace(warm=lambda: None)
        request = SimpleNamespace(job=job, store=Store(url, self, 0), spawner=spawner, signals=Signals())
        return follower.follow_leader(request, 1, 2)

    def pass_time(self, seconds):
        self.now += seconds
        if self.admits_at <= self.now < self.dies_at:
            orders = {name: {} for name in super().names("nodes") if name.startswith("node")}
            message = {
                "orders": orders,
                "outcome": {"status": 0} if self.now > self.ends_at else None,
                "beat": self.now,
            }
            super().write(LEADER, json.dumps(message).encode(), False)

    def stale_seconds(self):
        return self.remembers_seconds

    def read(self, path, start=0, size=-1):
        self.requests.append(("read", self.now))
        if self.looks_absent[0] <= self.now < self.looks_absent[1]:
            raise FileNotFoundError(path)
        return super().read(path, start, size)

    def names(self, folder):
        self.requests.append(("list", self.now))
        return super().names(folder)

    def write(self, path, data, durable):
        self.requests.append(("write", self.now))
        super().write(path, data, durable)


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


def test_on_an_object_store_a_message_is_written_at_most_once_a_second_and_an_idle_node_seldom_asks(world):
    assert world.follow("gs://bucket/run").status == 0
    writes = [time for kind, time in world.requests if kind == "write"]
    assert all(1 <= later - earlier <= 5 for earlier, later in pairwise(writes))
    assert len([time for _, time in world.requests if 100 <= time < 200]) <= 80


@pytest.mark.parametrize("since", [0, 20], ids=["before it was written", "while it was replaced"])
def test_a_message_that_nfs_remembers_as_absent_loses_no_supervisor(world, since):
    world.remembers_seconds, world.looks_absent = 61, (since, since + 60)
    assert world.follow("/nfs/run", hang_timeout="5s").status == 0


def test_a_dead_supervisor_is_given_up_as_soon_on_nfs(world):
    world.remembers_seconds, world.dies_at = 61, 20
    with pytest.raises(StoppedError, match="supervisor went away"):
        world.follow("/nfs/run")
    assert world.now == pytest.approx(50, abs=1)


def test_a_supervisor_that_never_comes_is_not_waited_for_without_end(world):
    world.remembers_seconds, world.admits_at = 61, 1000
    with pytest.raises(InputError, match="has found no supervisor"):
        world.follow("/nfs/run", hang_timeout="5s")
