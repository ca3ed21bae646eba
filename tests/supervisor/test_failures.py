import psutil
import pytest
from support import toy
from support.runs import is_gone, status_when, wait_for, write_job


def outcomes(run):
    return [attempt["outcome"] for attempt in run.status()["attempts"]]


def test_a_run_killed_twice_continues_bit_for_bit_on_three_ranks(run_job, mischief, assert_undisturbed):
    mischief({"do": "SIGKILL", "step": 5, "rank": 2}, {"do": "SIGKILL", "step": 11, "rank": 0, "attempts": [2]})
    run = run_job(toy.job(compute={"ranks": 3}))
    assert outcomes(run) == ["failed", "failed", "completed"]
    assert_undisturbed(run)


@pytest.mark.parametrize(("deed", "words"), [("raise", "ValueError: planted"), ("SIGKILL", "killed")])
def test_the_rank_that_fails_is_named_before_those_waiting_for_it(deed, words, run_job, mischief):
    mischief({"do": deed, "step": 2, "rank": 1})
    status = run_job(toy.job(compute={"ranks": 2, "max_failures": 0})).status()
    assert status["state"] == "failed" and status["message"].startswith(f"rank 1: {words}")
    assert all(map(is_gone, status["attempts"][0]["pids"]))


def test_a_crash_that_repeats_stops_at_the_limit_with_its_first_error_first(run_job, mischief, assert_undisturbed):
    mischief({"do": "raise", "step": 5, "attempts": [1, 2, 3]})
    run = run_job(toy.job(compute={"max_failures": 2}))
    assert (outcomes(run), run.exit_status) == (["failed"] * 3, 1)
    assert run.status()["message"].startswith("rank 0: ValueError: planted in attempt 1")
    assert_undisturbed(run_job(toy.job(compute={"max_failures": 2})))


def test_a_refused_allocation_is_known_as_out_of_memory(run_job, mischief):
    mischief({"do": "exhaust", "step": 2})
    assert [attempt["cause"] for attempt in run_job(toy.job()).status()["attempts"]] == ["out_of_memory", "completed"]


def test_a_stuck_training_thread_is_restarted_with_every_ranks_stack_in_the_log(run_job, mischief, assert_undisturbed):
    mischief({"do": "sleep", "step": 5, "rank": 1})
    run = run_job(toy.job(compute={"ranks": 2, "hang_timeout": "3s"}))
    assert outcomes(run) == ["hung", "completed"]
    logs = {rank: "".join(x["text"] for x in run.logs() if x["source"] == f"attempt 1 rank {rank}") for rank in (0, 1)}
    assert "stuck_here" in logs[1] and "all_reduce" in logs[0]
    assert_undisturbed(run)


def test_a_secret_is_in_no_file_and_no_command_line_after_a_crash(supervisor, mischief, tmp_path):
    mischief({"do": "SIGSTOP", "step": 2}, {"do": "raise", "step": 3})
    job = toy.job(compute={"max_failures": 0, "secrets": ["PLANTED_TOKEN"]})
    process = supervisor(job, PLANTED_TOKEN="hf_swordfish123")
    pid = status_when(tmp_path / "run", lambda s: s["attempts"] and s["attempts"][0]["pids"])["attempts"][0]["pids"][0]
    rank = psutil.Process(pid)
    wait_for(lambda: rank.status() == psutil.STATUS_STOPPED)
    assert "swordfish" not in " ".join(rank.cmdline())
    rank.resume()
    assert process.wait(60) == 1
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"planted in attempt 1 ***" in stored and b"swordfish" not in stored


def test_a_dead_template_is_replaced(start_command, tmp_path):
    process = start_command("run", write_job(tmp_path, toy.job(60, pause=0.05)), "--dir", "run")
    status_when(tmp_path / "run", lambda status: status["checkpoints"])
    family = psutil.Process(process.pid).children(recursive=True)
    psutil.Process(process.pid).children()[0].kill()
    assert process.wait(120) == 0
    wait_for(lambda: all(is_gone(member.pid) for member in family))
