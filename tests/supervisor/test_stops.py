import os
import random
import signal
import time

import pytest
from support import toy
from support.runs import is_gone, outlast, status_when, wait_for

from outlast import open as open_run

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]


def stepping(path):
    status = status_when(path, lambda status: status["step"] > 0 and status["attempts"][-1]["pids"])
    time.sleep(random.Random(str(path)).random() / 10)
    return status["attempts"][-1]["pids"]


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_a_signal_to_everyone_twice_commits_one_step_and_exits_75(
    number, supervisor, run_job, tmp_path, assert_undisturbed
):
    process = supervisor(toy.job(100, pause=0.3, every="1h", compute={"ranks": 2}))
    pids = stepping(tmp_path / "run")
    for pid in [process.pid, *pids] * 2:
        os.kill(pid, number)
    assert process.wait(60) == 75
    run = open_run(tmp_path / "run")
    status = run.status()
    assert (status["state"], [attempt["outcome"] for attempt in status["attempts"]]) == ("stopped", ["stopped"])
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [list(run.metrics())[-1]["step"]]
    assert all(map(is_gone, pids))
    assert_undisturbed(run_job(toy.job(100, every="1h", compute={"ranks": 2})))


def test_a_signal_to_one_rank_saves_on_all_and_a_new_attempt_goes_on(run_job, mischief, assert_undisturbed):
    mischief({"do": "SIGTERM", "step": 4, "rank": 1})
    run = run_job(toy.job(100, every="1h", compute={"ranks": 2}))
    first, second = run.status()["attempts"]
    assert (first["outcome"], second["outcome"]) == ("preempted", "completed")
    assert second["resumes"] == first["step"] >= 4
    assert_undisturbed(run)


def test_five_preemptions_do_not_use_up_one_allowed_failure(run_job, mischief, assert_undisturbed):
    preemptions = [{"do": "SIGUSR1", "step": 2 * n, "attempts": [n]} for n in range(1, 6)]
    mischief(*preemptions, {"do": "raise", "step": 11, "attempts": [6]})
    run = run_job(toy.job(every="1h", compute={"max_failures": 1}))
    assert [attempt["outcome"] for attempt in run.status()["attempts"]] == ["preempted"] * 5 + ["failed", "completed"]
    assert_undisturbed(run)


def test_the_stop_command_saves_and_returns_once_the_run_has_stopped(supervisor, tmp_path):
    process = supervisor(toy.job(10_000, pause=0.02, every="1h"))
    stepping(tmp_path / "run")
    stopped = outlast("stop", tmp_path / "run")
    status = open_run(tmp_path / "run").status()
    assert stopped.stdout == f"job is stopped at step {status['checkpoints'][0]['step']}.\n"
    assert process.wait(60) == 75


def test_a_second_ctrl_c_exits_at_once_and_loses_only_uncommitted_steps(
    supervisor, run_job, tmp_path, mischief, assert_undisturbed
):
    mischief({"do": "sleep", "step": 5})
    process = supervisor(toy.job())
    pids = status_when(tmp_path / "run", lambda s: s["step"] == 4 and s["checkpoints"])["attempts"][0]["pids"]
    process.send_signal(signal.SIGINT)
    time.sleep(1)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 75
    wait_for(lambda: is_gone(pids[0]))
    run = run_job(toy.job())
    assert run.status()["attempts"][1]["resumes"] == 3
    assert_undisturbed(run)


@pytest.mark.parametrize("seconds", [4, pytest.param(40, marks=pytest.mark.long)])
def test_a_slow_save_commits_after_a_stop(seconds, supervisor, storage, tmp_path):
    storage.set({"who": "rank", "op": "write", "path": "model-0", "action": "slow", "seconds": seconds})
    process = supervisor(toy.job(10_000, pause=0.02, every="1h", compute={"hang_timeout": "2s"}))
    stepping(tmp_path / "run")
    process.terminate()
    assert process.wait(120) == 75
    assert len(open_run(tmp_path / "run").checkpoints()) == 1


def test_ranks_that_lose_their_supervisor_finish_the_save_in_flight_and_it_is_adopted(
    supervisor, storage, run_job, tmp_path, assert_undisturbed
):
    storage.set({"who": "rank", "op": "write", "path": "00000006/model", "action": "hold"})
    process = supervisor(toy.job(pause=0.01))
    wait_for(storage.was_hit)
    pid = open_run(tmp_path / "run").status()["attempts"][0]["pids"][0]
    process.kill()
    process.wait()
    assert open_run(tmp_path / "run").state == "interrupted"
    storage.set()
    wait_for(lambda: is_gone(pid))
    run = run_job(toy.job())
    assert [(a["outcome"], a["resumes"]) for a in run.status()["attempts"]] == [("lost", 0), ("completed", 6)]
    assert_undisturbed(run)
