"""Which silences are hangs, and how often an idle run asks.

Each scenario must outlast the supervisor's limit on silence, which is nearly all waiting. So they run side by side,
each under a real `outlast run`, and the tests look at the runs afterwards.
"""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import faults, toy
from support.runs import OUTLAST, status_when, write_job
from support.template import lending, python_path_with

from outlast import open as open_run
from outlast.runs import lease
from outlast.runs.journal.journal import Journal
from outlast.storage.object_store import ObjectStore
from outlast.storage.store import open_store
from outlast.system.clock import AwakeClock

HANG_TIMEOUT = {"hang_timeout": "2s"}


class Scenario:
    """One `outlast run`, with a folder and storage faults of its own."""

    def __init__(self, folder, python_path):
        self.path = folder / "run"
        self.output = folder / "output.txt"
        self.storage = faults.Switchboard(folder / "faults.json")
        self.process = None
        self._environment = os.environ | {"PYTHONPATH": python_path, faults.VARIABLE: str(self.storage.path)}

    def start(self, job, *mischief):
        command = [*OUTLAST, "run", write_job(self.path.parent, job), "--dir", self.path]
        environment = self._environment | {"MISCHIEF": json.dumps(mischief)}
        with self.output.open("w") as output:
            self.process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    def wait_for_checkpoint(self):
        return status_when(self.path, lambda status: status["checkpoints"])

    def play(self, script):
        try:
            script(self)
            assert self.process.wait(120) == 0, self.output.read_text()
        finally:
            self.storage.set()
            self.process.kill()
            self.process.wait()
        return self


def storage_outage(scenario):
    scenario.start(toy.job(100, pause=0.03, compute=HANG_TIMEOUT))
    scenario.wait_for_checkpoint()
    scenario.storage.set({"action": "error"})
    time.sleep(9)
    assert scenario.storage.was_hit()
    scenario.storage.set()


def full_disk(scenario):
    scenario.start(toy.job(100, pause=0.03, compute=HANG_TIMEOUT))
    scenario.wait_for_checkpoint()
    scenario.storage.set({"action": "full", "op": "write|create", "path": "progress|metrics|checkpoints|lease"})
    time.sleep(10)
    scenario.storage.set()


def pause_of_every_process(scenario):
    scenario.start(toy.job(100, pause=0.03, compute=HANG_TIMEOUT))
    pids = [scenario.process.pid, *scenario.wait_for_checkpoint()["attempts"][0]["pids"]]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(8)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


def slow_save_of_one_rank(scenario):
    slow = {"who": "rank-1", "op": "write", "path": "00000006/_generators", "action": "slow", "seconds": 9}
    scenario.storage.set(slow)
    scenario.start(toy.job(compute={"ranks": 2, **HANG_TIMEOUT}))
    scenario.process.wait(120)
    assert scenario.storage.was_hit()


def slow_start(scenario):
    scenario.start(toy.job(compute=HANG_TIMEOUT), {"do": "sleep", "step": 0, "seconds": 4})


def frozen_rank(scenario):
    scenario.start(toy.job(compute=HANG_TIMEOUT), {"do": "SIGSTOP", "step": 5, "settled": True})


NO_HANGS = [storage_outage, full_disk, pause_of_every_process, slow_save_of_one_rank, slow_start]


@pytest.fixture(scope="module")
def played(spawner, undisturbed, tmp_path_factory):
    """Returns a script's finished `Scenario`, or raises what went wrong in it."""
    undisturbed(12)  # so that the template is up
    scripts = [*NO_HANGS, frozen_rank]
    with lending(spawner) as lender, ThreadPoolExecutor(len(scripts)) as pool:
        futures = {}
        for script in scripts:
            scenario = Scenario(tmp_path_factory.mktemp(script.__name__), python_path_with(lender))
            futures[script] = pool.submit(scenario.play, script)
    return lambda script: futures[script].result()


def outcomes(run):
    return [attempt["outcome"] for attempt in run.status()["attempts"]]


@pytest.mark.parametrize("script", NO_HANGS)
def test_silence_that_is_no_hang_restarts_nothing(script, played, assert_undisturbed):
    run = open_run(played(script).path)
    assert outcomes(run) == ["completed"]
    assert_undisturbed(run)


def test_a_full_disk_is_named(played):
    assert "the disk is full" in played(full_disk).output.read_text()


def test_a_rank_too_stuck_for_its_own_watchdog_is_restarted(played, assert_undisturbed):
    run = open_run(played(frozen_rank).path)
    assert outcomes(run) == ["hung", "completed"]
    assert_undisturbed(run)


def test_the_clock_stands_still_between_the_retries_of_a_failing_write():
    store, now = SimpleNamespace(errors=0), [0.0]
    clock = AwakeClock(store, lambda: now[0])

    def let_pass(seconds, failing):
        for tick in range(seconds * 4):
            now[0] += 0.25
            store.errors += failing and tick % 12 == 0
            clock.tick()

    let_pass(5, failing=False)
    let_pass(600, failing=True)
    assert clock.seconds == 5
    let_pass(60, failing=False)
    assert clock.seconds > 60


def test_an_idle_supervisor_asks_a_bucket_about_twice_a_second(start_job, s3, monkeypatch):
    calls = Counter()

    def counted(name, real):
        return lambda *arguments: calls.update([name]) or real(*arguments)

    future = start_job(toy.job(10_000, pause=0.1, every="1h"), dir=s3)
    status_when(s3, lambda status: status["used_seconds"] > 4)
    for name in ("read", "size", "names"):
        monkeypatch.setattr(ObjectStore, name, counted(name, getattr(ObjectStore, name)))
    began = time.monotonic()
    time.sleep(8)
    rate = calls.total() / (time.monotonic() - began)
    lease.ask_to_stop(open_store(s3), Journal.open(open_store(s3)).state)
    assert future.result(60).state == "stopped"
    assert 0 < rate < 2.5, calls
