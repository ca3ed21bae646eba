import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from support.models import tiny_model
from support.runs import is_gone, kill_together, status_when, wait_for, write_job

from outlast.runs.views.reader import open_reader
from outlast.system.ports import free_ports

PLATFORM = "compute.launcher=platform"


@pytest.fixture
def start_rank(start_command, work):
    """With nothing but a rank, a size and an address."""

    def start(rank, *overrides):
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        return start_command(*work.arguments(PLATFORM, *overrides), **place, **work.environment)

    return start


@pytest.fixture
def torchrun(start_process, work):
    def start():
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
        options = ["--nproc-per-node=2", "--shutdown-timeout=1", *meeting]
        argv = [Path(sys.executable).with_name("torchrun"), *options, "-m", "outlast"]
        return start_process([*argv, *work.arguments(PLATFORM)], work.environment, signal.SIGTERM)

    return start


def test_the_job_finishes_under_the_local_launcher_through_a_killed_rank(start_job, work, monkeypatch):
    monkeypatch.setenv("PASSPHRASE", work.environment["PASSPHRASE"])
    running = start_job(work.folder / "job.yaml", "compute.ranks=2", dir=work.path)
    work.kill_a_rank(attempt=1)
    work.stepping(attempt=2)
    work.switch("finish")
    running.result()
    work.assert_completed()


def test_every_process_runs_one_rank_and_only_the_first_speaks(start_rank, work):
    second, first = start_rank(1), start_rank(0)
    work.kill_a_rank(attempt=1)
    work.stepping(attempt=2)
    work.switch("finish")
    assert "completed" in work.ended(first, 0)
    assert work.ended(second, 0) == ""
    work.assert_completed()
    assert work.outcomes() == ["failed", "completed"]
    assert any(line.startswith("rank 1/2 local 1/2 node 0") for line in work.logs())
    assert not list((work.path / "nodes").iterdir())


def test_wrong_input_ends_every_process_with_its_cause(start_rank, work):
    for process in [start_rank(rank, f"entrypoint={work.folder}/loop.py:mian") for rank in (0, 1)]:
        assert "has no function named mian" in work.ended(process, 2)


def test_the_platform_must_have_started_us_as_the_job_says(start_command, start_rank, work):
    commands = {
        "needs RANK": start_command(*work.arguments(PLATFORM), **work.environment),
        "the platform's WORLD_SIZE is 2": start_rank(0, "compute.ranks=1"),
    }
    for cause, command in commands.items():
        assert cause in work.ended(command, 2)


@pytest.mark.slow
def test_a_rank_that_does_not_see_the_run_folder_is_named(start_rank, work):
    work.shorten_the_lease()
    work.set_constants("outlast.launchers.multinode.leader", _FAREWELL_SECONDS=1)
    work.set_constants("outlast.launchers.torchrun.launcher", START_SKEW_SECONDS=1)
    first = start_rank(0, "compute.hang_timeout=5s")
    work.path = work.folder / "elsewhere"
    second = start_rank(1, "compute.hang_timeout=5s")
    assert "No word from rank 1" in work.ended(first, 2)
    assert f"{socket.gethostname()} has found no supervisor" in work.ended(second, 2)


@pytest.mark.slow
def test_a_signal_to_any_process_saves_and_stops_them_all(start_rank, work):
    first, second = start_rank(0), start_rank(1)
    work.stepping(attempt=1)
    second.terminate()
    work.ended(first, 75)
    work.ended(second, 75)
    status = work.status()
    assert (status["state"], status["checkpoints"][-1]["step"]) == ("stopped", status["attempts"][0]["step"])


@pytest.mark.slow
def test_a_process_that_dies_can_be_replaced_and_none_outlives_the_supervisor(start_rank, work):
    work.shorten_the_lease()
    first, second = start_rank(0), start_rank(1)
    work.stepping(attempt=1)
    psutil.Process(second.pid).children()[0].kill()
    work.ended(second, 1)
    replacement = start_rank(1)
    status = status_when(work.path, lambda status: len(status["attempts"]) > 1 and status["attempts"][-1]["pids"])
    os.kill(status["supervisor_pid"], signal.SIGKILL)
    work.ended(first, 1)
    assert "supervisor went away" in work.ended(replacement, 75)
    wait_for(lambda: all(map(is_gone, status["attempts"][-1]["pids"])))


@pytest.mark.slow
def test_a_peer_is_not_blamed_for_a_machine_that_is_not_yet_known_to_be_dead(start_rank, work):
    work.shorten_the_lease()
    start_rank(0)
    second = start_rank(1)
    rank = work.stepping(attempt=1)["attempts"][0]["pids"][1]
    processes = psutil.Process(second.pid).children(recursive=True)
    assert rank in [process.pid for process in processes]
    kill_together(processes)
    status_when(work.path, lambda status: status["attempts"][0]["outcome"] != "running")
    assert work.outcomes() == ["lost"]

    replacement = start_rank(1)
    work.stepping(attempt=2)
    work.switch("finish")
    work.ended(replacement, 0)
    work.assert_completed()


@pytest.mark.slow
def test_a_stop_does_not_wait_for_a_dead_machine_to_be_given_up(start_rank, work):
    work.set_constants("outlast.launchers.multinode.leader", _FAREWELL_SECONDS=1)
    first, second = start_rank(0), start_rank(1)
    work.stepping(attempt=1)
    kill_together(psutil.Process(second.pid).children(recursive=True))
    first.terminate()
    work.ended(first, 75)
    assert [attempt["cause"] for attempt in work.status()["attempts"]] == ["peer"]


@pytest.mark.slow
def test_a_model_is_trained_on_s3_and_scored_and_exported_once(s3, start_rank, work):
    rows = [json.dumps({"prompt": f"{number} + 1", "completion": str(number + 1)}) for number in range(12)]
    (work.folder / "rows.jsonl").write_text("\n".join(rows))
    data = {"train": "rows.jsonl", "validation": 0.25}
    job = {"model": {"pretrained": tiny_model(work.folder / "model")}, "data": data, "train": {"duration": "4steps"}}
    write_job(work.folder, job | {"evals": {"val": {"baseline": False}}, "drift": False})
    work.path = s3
    for process in [start_rank(0), start_rank(1)]:
        work.ended(process, 0)
    tries = [event["fields"]["work"] for event in open_reader(s3).events() if event["kind"] == "TryStarted"]
    assert [(each["kind"], each["step"]) for each in tries] == [("eval", 4), ("export", 4)]
    assert work.status()["attempts"][0]["ranks"] == 2


@pytest.mark.slow
def test_a_save_outlasts_torchrun(torchrun, work):
    first = torchrun()
    work.kill_a_rank(attempt=1)
    supervisor = work.stepping(attempt=2)["supervisor_pid"]
    work.switch("hold saves")
    first.terminate()
    assert "forcefully exiting" in work.ended(first, 1)
    assert not work.status()["checkpoints"]

    # A platform may start again at once, while the save is still going on.
    second = torchrun()
    wait_for(lambda: f"Waiting for process {supervisor}" in second.output.read_text())
    (work.folder / "hold saves").unlink()
    status = work.stepping(attempt=3)
    assert status["attempts"][2]["resumes"] == status["attempts"][1]["step"] > 0
    work.switch("finish")
    assert work.ended(second, 0).count("Last checkpoint") == 1
    work.assert_completed()
    assert work.outcomes() == ["failed", "stopped", "completed"]
    assert is_gone(supervisor)
