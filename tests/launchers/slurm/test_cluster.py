import json
import os
import re
import shutil
import signal
import sys

import pytest
from support.runs import OUTLAST, outlast, status_when, wait_for
from support.slurm import PROGRAMS, slurm_cluster

from outlast.runs.views.reader import open_reader

pytestmark = pytest.mark.cluster
NOT_YET = "compute.sbatch=[--begin=now+1hour]"
_REQUEUE_AND_START = """
import sys, time
from outlast.launchers.slurm import commands as slurm
time.sleep(2 - time.time() % 1)
slurm.call("scontrol", "requeue", sys.argv[1])
while not (job := slurm.describe(sys.argv[1])).is_held_after_requeue:
    time.sleep(0.02)
slurm.start_early(job)
"""


@pytest.fixture(scope="module")
def cluster(require, tmp_path_factory):
    require(*PROGRAMS)
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as network:
        yield network


@pytest.fixture
def login(cluster):
    yield cluster.head
    cluster.head.run("scancel", "--me")
    wait_for(lambda: not queue(cluster.head))


@pytest.fixture
def submit(login, work):
    def start(*overrides):
        arguments = work.arguments("compute.launcher=slurm", *overrides)
        return login.start(*OUTLAST, *arguments, cwd=work.folder, **work.environment)

    return start


@pytest.fixture
def hangups():
    """If the tests run under nohup, commands would inherit its ignoring of SIGHUP. A handler is not inherited."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


def queue(login, *options, field="%i"):
    return login.run("squeue", "--noheader", f"--format={field}", *options).splitlines()


def assert_nothing_is_left(cluster):
    wait_for(lambda: not queue(cluster.head))
    wait_for(lambda: all([p.name() for p in node.processes()] == ["slurmd"] for node in cluster.hosts[1:]))


def test_a_run_on_two_nodes_outlasts_a_kill_its_submitter_a_requeue_and_a_warning(cluster, login, submit, work):
    settings = [
        "compute.nodes=2",
        "name=a 'b' $(touch pwned), c",
        "evals.total.compute={partition: evals, priority: 7}",
    ]
    first = submit(*settings)
    work.kill_a_rank(attempt=1)
    work.stepping(attempt=2)
    work.assert_secret_is_in_no_command_line()
    [job] = queue(login)
    assert "sesame" not in login.run("scontrol", "write", "batch_script", job, "-")

    first.kill()
    login.run("scontrol", "requeue", job)
    work.stepping(attempt=3)
    assert f"is in Slurm job {job}, under other settings" in work.ended(submit(*settings, "budget.time=1h"), 2)
    second = submit(*settings)
    wait_for(lambda: f"Following Slurm job {job}" in second.output.read_text())
    login.run("scancel", "--batch", "--signal=USR1", job)
    work.stepping(attempt=4)
    assert queue(login) == [job]
    work.switch("finish")

    work.ended(second, 0)
    work.assert_completed()
    status = work.status()
    assert work.outcomes() == ["failed", "preempted", "preempted", "completed"]
    attempts = status["attempts"]
    assert [a["resumes"] for a in attempts[2:]] == [a["step"] for a in attempts[1:3]], "no step was lost"
    assert [event["kind"] for event in open_reader(work.path).events()].count("RunEnded") == 1
    assert any(line.startswith("rank 1/2 local 0/1 node 1 on node2") for line in work.logs())
    [eval_job] = queue(login, "--states=all", "--partition=evals", field="%j nice %y")
    assert f"-total-step{status['step']}.{status['run_id']}." in eval_job and eval_job.endswith("nice 7")
    assert_nothing_is_left(cluster)


def test_a_job_that_was_requeued_within_this_second_is_started_early_and_runs(cluster, login):
    def is_sleeping():
        return any(process.name() == "sleep" for node in cluster.hosts[1:] for process in node.processes())

    job = login.run("sbatch", "--parsable", "--requeue", "--output=/dev/null", "--wrap=exec sleep 100").strip()
    wait_for(is_sleeping)
    login.run(sys.executable, "-P", "-c", _REQUEUE_AND_START, job)
    wait_for(lambda: queue(login, field="%T") != ["PENDING"], seconds=60)
    wait_for(lambda: is_sleeping() or not queue(login))
    assert queue(login, field="%T") == ["RUNNING"]


def test_a_run_saves_before_its_time_limit_and_continues(cluster, login, submit, work):
    command = submit("compute.nodes=2", "compute.ranks=3", "compute.time_limit=10min")
    work.stepping(attempt=1)
    [job] = queue(login)
    # Slurm itself sends the warning, at its next look at the clock.
    login.run("scontrol", "update", f"JobId={job}", "TimeLimit=3")
    status_when(work.path, lambda status: status["state"] == "queued")
    login.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    work.switch("finish")
    work.ended(command, 0)
    work.assert_completed()
    assert work.outcomes() == ["preempted", "completed"]
    assert any(line.startswith("rank 1/3 local 1/2 node 0 on node1") for line in work.logs())
    assert_nothing_is_left(cluster)


@pytest.mark.parametrize("partition", ["cheap", "cheapest", "main"], ids=["with a grace time", "cancelled", "requeued"])
def test_a_preemption_continues_the_run_and_scancel_stops_it(cluster, login, submit, work, partition):
    command = submit(f"compute.partition={partition}")
    work.stepping(attempt=1)
    login.run("sbatch", "--partition=urgent", "--nodes=2", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
    work.stepping(attempt=2)
    login.run("scancel", *queue(login, f"--partition={partition}"))
    work.ended(command, 75)
    status = work.status()
    assert (status["state"], work.outcomes()) == ("stopped", ["preempted", "stopped"])
    assert status["checkpoints"][-1]["step"] == status["attempts"][-1]["step"]
    assert_nothing_is_left(cluster)


@pytest.mark.long
def test_allocations_that_end_before_any_save_do_not_go_on_for_ever(login, submit, work):
    # As if each allocation ran out during its set-up.
    with (work.folder / "loop.py").open("a") as loop:
        loop.write("if job := os.environ.get('SLURM_JOB_ID'):\n    os.system(f'scancel -b -s USR1 {job}; sleep 60')\n")
    assert "3 allocations in a row ended before anything was saved" in work.ended(submit(), 2)


def test_a_job_that_another_command_is_still_submitting_is_followed(login, submit, work, tmp_path):
    # This sbatch answers only once the second command has seen the held job, and asked for it by its id.
    seen = tmp_path / "seen"
    (programs := tmp_path / "programs").mkdir()
    scripts = {
        "sbatch": f'{shutil.which("sbatch")} "$@" || exit\n'
        f'case "$*" in *--hold*) until [ -e {seen} ]; do sleep 0.1; done;; esac',
        "squeue": f'{shutil.which("squeue")} "$@" || exit\ncase "$*" in *--jobs*) touch {seen};; esac',
    }
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    work.environment["PATH"] = f"{programs}:{os.environ['PATH']}"

    first = submit(NOT_YET)
    [job] = wait_for(lambda: queue(login))
    second = submit(NOT_YET)
    wait_for(lambda: "Following" in second.output.read_text() or queue(login) != [job])
    assert f"Following Slurm job {job}" in second.output.read_text()
    assert (work.status()["state"], queue(login), first.poll()) == ("queued", [job], None)
    assert outlast("stop", work.path).returncode == 0
    work.ended(first, 75)
    work.ended(second, 75)


def test_a_queued_run_has_one_job_and_ends_with_it(hangups, login, submit, work):
    commands = [submit(NOT_YET), submit(NOT_YET)]
    wait_for(lambda: any("Following Slurm job" in command.output.read_text() for command in commands))
    assert (work.status()["state"], len(queue(login))) == ("queued", 1)
    commands[0].send_signal(signal.SIGHUP)
    assert "goes on" in work.ended(commands[0], 75)
    assert outlast("stop", work.path).returncode == 0
    work.ended(commands[1], 75)
    assert (work.status()["state"], queue(login)) == ("stopped", [])

    again = submit(NOT_YET)
    login.run("scancel", *wait_for(lambda: queue(login, field="%i %r") and queue(login, "--states=PD")))
    assert "was cancelled" in work.ended(again, 75)
    assert work.status()["state"] == "stopped"


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("compute.nodes=3", "--nodes=3.*node configuration is not available"),
        ("compute.gpus_per_node=8", "--gpus-per-node=8.*Invalid generic resource"),
        ("compute.partition=huge", "invalid partition specified: huge"),
        ("compute.time_limit=2h", "partition main allows 60min"),
        ("evals.total.compute.cpus=64", "evals.total.compute asks for.*--cpus-per-task=64"),
        ("entrypoint=loop.py:mian", "has no function named mian"),
    ],
)
def test_wrong_input_is_refused_before_anything_is_submitted(login, submit, work, override, cause):
    before = queue(login, "--states=all")
    assert re.search(cause, work.ended(submit(override), 2))
    assert set(queue(login, "--states=all")) <= set(before)
    assert not work.path.exists()


def test_a_node_that_does_not_see_the_run_folder_is_named(cluster, submit, work):
    work.path = cluster.unshared / "run"
    work.give_up_on_an_absent_file_at_once()
    assert re.search("node[12] does not see the run folder", work.ended(submit(), 2))


def test_a_further_node_that_does_not_see_the_run_folder_is_named(cluster, submit, work):
    work.path.mkdir()
    work.give_up_on_an_absent_file_at_once()
    cluster.hosts[2].run("mount", "-t", "tmpfs", "tmpfs", work.path)
    assert "node2 does not see the run folder" in work.ended(submit("compute.nodes=2"), 2)
    assert_nothing_is_left(cluster)


def test_a_request_that_the_last_release_queued_goes_on(cluster, login, work):
    arguments = work.arguments("compute.launcher=slurm", "compute.nodes=2", NOT_YET)
    process = login.start(sys.executable, "-m", "outlast", *arguments, cwd=work.folder, **work.environment)
    (job_id,) = wait_for(lambda: list(work.path.glob("slurm/*.json")) and queue(login))
    saved = json.loads((request := work.path / f"slurm/{job_id}.json").read_text())
    saved["job"]["data"]["rules"] = 3
    request.write_text(json.dumps(saved | {"parent": None}))
    work.switch("finish")
    login.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    work.ended(process, 0)
    work.assert_completed()
