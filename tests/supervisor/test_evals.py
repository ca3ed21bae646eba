import os
import signal
import sys

import psutil
from support import toy
from support.runs import status_when, wait_for


def results(run, name):
    return [(e["step"], e["state"], e["metrics"]) for e in run.status()["evals"] if e["name"] == name]


def test_pending_evals_survive_a_kill_and_score_their_own_step(
    supervisor, run_job, tmp_path, monkeypatch, assert_undisturbed
):
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    job = toy.job(evals={"own": toy.python_eval("own_step", every="2steps")}, checkpoint={"keep_last": 1})
    process = supervisor(job, "compute.eval_backlog=3")
    status = status_when(tmp_path / "run", lambda status: status["step"] == 8 and len(status["evals"]) >= 3)
    assert [(e["step"], e["metrics"]) for e in status["evals"]] == [(2, {}), (4, {}), (6, {})]
    process.kill()
    process.wait()
    (tmp_path / "gate").touch()
    run = run_job(job)
    assert results(run, "own") == [(step, "completed", {"step": step}) for step in range(2, 13, 2)]
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [12]
    assert_undisturbed(run)


def test_evals_that_raise_or_sleep_fail_after_bounded_tries_and_training_is_unaffected(run_job, assert_undisturbed):
    run = run_job(toy.job(evals={"a": toy.python_eval("raises"), "b": toy.python_eval("sleeps", timeout="1s")}))
    first, second = run.status()["evals"]
    assert "the eval is broken" in first["message"] and "timeout" in second["message"]
    assert first["state"] == second["state"] == "failed"
    assert sum(event["kind"] == "TryStarted" for event in run.events()) == 4
    assert_undisturbed(run)


def test_a_failure_of_the_eval_that_best_names_fails_the_run(run_job):
    run = run_job(toy.job(evals={"a": toy.python_eval("raises")}, best={"metric": "a/score", "mode": "min"}))
    assert (run.state, run.exit_status) == ("failed", 1) and "the eval is broken" in run.status()["message"]


def test_killing_a_worker_uses_up_no_try(start_job, spawner, tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    future = start_job(toy.job(evals={"own": toy.python_eval("own_step")}))
    status_when(tmp_path / "run", lambda status: status["attempts"] and status["attempts"][0]["outcome"] == "completed")
    killed = set()
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        children = psutil.Process(spawner._template.pid).children
        pid = wait_for(lambda children=children: {child.pid for child in children()} - killed).pop()
        wait_for(lambda pid=pid: psutil.Process(pid).num_threads() > 1)
        killed.add(pid)
        os.kill(pid, number)
    (tmp_path / "gate").touch()
    assert results(future.result(60), "own") == [(12, "completed", {"step": 12})]


def test_an_interval_in_tokens_fires_at_the_first_step_past_it_and_at_the_last(run_job):
    run = run_job(toy.job(10, evals={"own": toy.python_eval("own_step", every="25tokens")}))  # 7 tokens a step
    assert [step for step, _, _ in results(run, "own")] == [4, 8, 10]


def test_a_late_result_keeps_its_step_and_replayed_steps_have_one_value(
    start_job, tmp_path, monkeypatch, mischief, assert_undisturbed
):
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    mischief({"do": "raise", "step": 50})
    evals = {"own": toy.python_eval("own_step", every="10steps")}
    future = start_job(toy.job(100, every="1h", evals=evals))
    status_when(tmp_path / "run", lambda status: len(status["attempts"]) == 2 and status["step"] == 50)
    (tmp_path / "gate").touch()
    run = future.result(60)
    assert results(run, "own") == [(n, "completed", {"step": n}) for n in range(10, 101, 10)]
    assert_undisturbed(run)


def test_the_best_and_the_latest_are_kept_and_nan_is_never_best(run_job):
    scores = toy.python_eval("listed", every="1steps", params={"scores": [3, 1, "nan", 2, None]})
    run = run_job(
        toy.job(5, evals={"e": scores}, best={"metric": "e/score", "mode": "min"}, checkpoint={"keep_last": 1})
    )
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [2, 5]
    assert run.checkpoint().metrics["e/score"] == 1


def test_patience_ends_training_and_ignores_what_came_after(run_job):
    scores = toy.python_eval("listed", every="1steps", params={"scores": [3, 2, 4, 5] + [0] * 96})
    run = run_job(
        toy.job(100, pause=0.05, evals={"e": scores}, best={"metric": "e/score", "mode": "min", "patience": 2})
    )
    status = run.status()
    assert (status["state"], status["best"]["step"]) == ("completed", 2) and 4 <= status["step"] < 100


def test_best_may_name_a_reported_metric(run_job):
    run = run_job(toy.job(every="1steps", best={"metric": "loss", "mode": "max"}))
    assert run.checkpoint().step == max(run.metrics(), key=lambda row: row["loss"])["step"]


def test_an_added_command_eval_is_all_that_a_repeat_does(run_job):
    job = toy.job(evals={"own": toy.python_eval("own_step")})
    before = len(list(run_job(job).events()))
    program = "import json, os, sys; print('noise'); print(json.dumps({'files': len(os.listdir(sys.argv[1]))}))"
    job["evals"]["tool"] = {"type": "command", "argv": [sys.executable, "-c", program, "{checkpoint}"]}
    run = run_job(job)
    assert [event["kind"] for event in run.events()][before:] == ["Claimed", "TryStarted", "TryEnded", "RunEnded"]
    assert results(run, "tool") == [(12, "completed", {"files": 5})]
