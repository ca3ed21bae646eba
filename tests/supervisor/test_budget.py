import pytest
from support import toy
from support.runs import is_gone, status_when, wait_for


def test_training_ends_inside_its_budget_is_evaluated_and_continues_with_more(run_job, mischief, assert_undisturbed):
    mischief({"do": "SIGKILL", "step": 8, "settled": True})
    job = toy.job(100, pause=0.1, evals={"own": toy.python_eval("own_step")}, budget={"time": "6s"})
    run = run_job(job)
    status = run.status()
    assert (status["state"], run.exit_status) == ("out_of_budget", 75)
    assert [attempt["outcome"] for attempt in status["attempts"]] == ["failed", "stopped"]
    assert status["step"] * 0.1 < status["used_seconds"] <= 6
    assert [(e["step"], e["metrics"]["step"]) for e in status["evals"]] == [(status["step"], status["step"])]
    assert any("budget.time is 6s" in warning for warning in status["warnings"])
    assert len(run_job(job).status()["attempts"]) == 2
    assert_undisturbed(run_job(job, "budget.time=1h", "compute.env.PAUSE=0", "checkpoint.every=1h"))


@pytest.mark.parametrize("hanging", ["rank", "rank|supervisor"])
def test_the_budget_ends_a_run_whatever_the_ranks_and_storage_are_doing(
    hanging, supervisor, storage, mischief, tmp_path
):
    # A frozen rank cannot even run its own watchdog.
    mischief({"do": "SIGSTOP", "step": 4, "settled": True})
    process = supervisor(toy.job(1000, pause=0.01, budget={"time": "3s"}))
    pid = status_when(tmp_path / "run", lambda status: status["checkpoints"])["attempts"][0]["pids"][0]
    storage.set({"who": hanging, "action": "hold"})
    assert process.wait(60) == 75
    wait_for(lambda: is_gone(pid))
    storage.set()
    if hanging == "rank":
        status = status_when(tmp_path / "run", bool)
        assert status["state"] == "out_of_budget" and status["used_seconds"] >= 3
