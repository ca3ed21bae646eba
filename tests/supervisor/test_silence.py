"""Silence that is not a hang, and how often an idle run asks."""

import time
from collections import Counter
from types import SimpleNamespace

from support import toy
from support.runs import status_when

from outlast import open as open_run
from outlast.runs import lease
from outlast.runs.journal.journal import Journal
from outlast.storage.object_store import ObjectStore
from outlast.storage.store import open_store
from outlast.system.clock import AwakeClock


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


def test_a_full_disk_is_not_a_hang(supervisor, storage, tmp_path, assert_undisturbed):
    process = supervisor(toy.job(60, pause=0.03, compute={"hang_timeout": "2s"}))
    status_when(tmp_path / "run", lambda status: status["checkpoints"])
    storage.set({"action": "full", "op": "write|create", "path": "progress|metrics|checkpoints|lease"})
    time.sleep(10)
    storage.set()
    assert process.wait(120) == 0
    run = open_run(tmp_path / "run")
    assert len(run.status()["attempts"]) == 1 and "the disk is full" in process.output.read_text()
    assert_undisturbed(run)


def test_one_ranks_slow_save_is_not_a_hang(run_job, storage, assert_undisturbed):
    storage.set({"who": "rank-1", "op": "write", "path": "00000006/_generators", "action": "slow", "seconds": 9})
    run = run_job(toy.job(compute={"ranks": 2, "hang_timeout": "2s"}))
    assert storage.was_hit() and len(run.status()["attempts"]) == 1
    assert_undisturbed(run)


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
