"""The replies of Slurm 22.05.8, 24.11.5 and 26.05.5 as they were recorded, and others in the form of squeue(1)."""

import math
import signal
import threading
from types import SimpleNamespace

import pytest

from outlast.launchers.slurm import commands as slurm_commands
from outlast.launchers.slurm import replies
from outlast.launchers.slurm.batch_job import Continuation, continuation_after_signal
from outlast.launchers.slurm.launcher import SlurmEvalJob
from outlast.runs.journal import messages
from outlast.storage.store import open_store

OLD = """\
12|CANCELLED|None|0|N/A|15|node1|cancelled|
7|COMPLETED|None|0|N/A|0|node1|ok|
5|FAILED|NonZeroExitCode|0|N/A|22528|node1|exit88|
6|FAILED|JobLaunchFailure|0|N/A|9|node1|kill9|
9|PENDING|BeginTime|0|N/A|0|n/a|later|
11|PENDING|BeginTime|1|N/A|0|n/a|requeued|
13|PENDING|job requeued in held state|1|N/A|0|n/a|rh|
"""
NEW = """\
12|CANCELLED|None|0|N/A|0:15|node1|cancelled|
7|COMPLETED|None|0|N/A|0:0|node1|ok|
5|FAILED|NonZeroExitCode|0|N/A|88:0|node1|exit88|
6|FAILED|RaisedSignal:9(Killed)|0|N/A|0:9|node1|kill9|
9|PENDING|BeginTime|0|N/A|0:0|n/a|later|
11|PENDING|BeginTime|1|N/A|0:0|n/a|requeued|
13|PENDING|job requeued in held state|1|N/A|0:0|n/a|rh|
"""


@pytest.fixture
def squeue_says(monkeypatch):
    def say(row):
        monkeypatch.setattr(slurm_commands, "call", lambda *argv, script="": {"sbatch": "5\n", "squeue": row}[argv[0]])

    return say


@pytest.mark.parametrize("listing", [OLD, NEW], ids=["22.05", "24.11 and 26.05"])
def test_the_same_jobs_read_the_same_in_every_release(listing):
    jobs = replies.jobs(listing)
    assert {job.name: job.status for job in jobs if job.has_ended} == {
        "cancelled": -signal.SIGTERM,
        "ok": 0,
        "exit88": 88,
        "kill9": -signal.SIGKILL,
    }
    assert [job.id for job in jobs if job.is_waiting] == ["9", "11", "13"]
    assert [job.id for job in jobs if job.is_held_after_requeue] == ["11"]


def test_other_lines_and_other_users_names_hide_no_job():
    listing = "CLUSTER: big\n3|RUNNING|None|0|N/A|0:0|n1|two\nlines|a|b|c|d|e|f|g|\n"
    listing += "4|PENDING|Nodes with a|b are DOWN, or reserved|2|2026-01-02T03:04:05|0:0|n/a|mine|\n"
    [job] = replies.jobs(listing)
    assert (job.id, job.restarts, job.is_preempted, job.name) == ("4", 2, True, "mine")


@pytest.mark.parametrize(
    ("state", "exit_code", "status", "is_out_of_memory"),
    [
        ("COMPLETED", "0:0", 0, False),
        ("FAILED", "1:0", 1, False),
        ("FAILED", "0:0", 1, False),
        ("FAILED", "0:9", -signal.SIGKILL, False),
        ("FAILED", "9", -signal.SIGKILL, False),
        ("OUT_OF_MEMORY", "0:125", -signal.SIGKILL, True),
        ("FAILED", "4021", messages.NO_RUN_FOLDER, False),
        ("FAILED", "0:53", messages.NO_RUN_FOLDER, False),
        ("TIMEOUT", "0:15", messages.HUNG, False),
        ("NODE_FAIL", "0:0", messages.LOST, False),
    ],
)
def test_an_evals_job_ends_as_slurm_says_whether_or_not_its_output_shows_yet(
    squeue_says, tmp_path, state, exit_code, status, is_out_of_memory
):
    squeue_says(f"5|{state}|None|0|N/A|{exit_code}|node1|eval|\n")
    job = SlurmEvalJob(SimpleNamespace(store=open_store(tmp_path), wake=threading.Event()), "eval", [], [])
    job.thread.result()
    assert (job.poll(), job.oom_killed()) == ({0: status}, is_out_of_memory)


@pytest.mark.parametrize(
    ("row", "number", "continuation"),
    [
        ("RUNNING|None|0|N/A", signal.SIGUSR1, Continuation.REQUEUE),
        ("SIGNALING|None|0|N/A", signal.SIGUSR1, Continuation.REQUEUE),
        ("COMPLETING|None|1|N/A", signal.SIGTERM, Continuation.ALREADY_REQUEUED),
        ("COMPLETING|TimeLimit|0|N/A", signal.SIGTERM, Continuation.RESUBMIT),
        ("COMPLETING|None|0|2026-01-02T03:04:05", signal.SIGTERM, Continuation.RESUBMIT),
        ("COMPLETING|None|0|N/A", signal.SIGTERM, None),
    ],
)
def test_only_a_signal_that_somebody_meant_as_a_stop_ends_the_run(squeue_says, row, number, continuation):
    squeue_says(f"5|{row}|0:0|node1|run|\n")
    assert continuation_after_signal("5", SimpleNamespace(first=number)) == continuation


@pytest.mark.parametrize("answer", ["57\n", "57;big\n", "--> Checking your account... OK\n57\n"])
def test_the_id_of_a_submitted_job_is_found(answer):
    assert replies.submitted_id(answer) == "57"


@pytest.mark.parametrize(
    "answer",
    [
        "sbatch: Job 1 to start at 2026-12-26T21:18:41 using 1 processors on nodes node1 in partition main\n",
        "sbatch: Job 1 to start at 2026-12-26T21:18:41 a using 1 processors on nodes node1 in partition main\n",
        "sbatch: Job 1 to start at 2026-12-26T21:18:41 using 1 processors on nodes node1 in partition main\nWelcome\n",
    ],
)
def test_the_partition_that_slurm_would_choose_is_found(answer):
    assert replies.chosen_partition(answer) == "main"


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [("30:00\n", 1800), ("1:00:00\n", 3600), ("2-12:00:00\n", 216000), ("infinite\n", math.inf), ("", math.inf)],
)
def test_a_partitions_time_limit_is_read(answer, seconds):
    assert replies.time_limit_seconds(answer) == seconds
