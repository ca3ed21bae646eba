"""From an exception to an exit report, through its file, to the supervisor's decision."""

import signal

import pytest

from outlast.errors import DamagedError, InputError, MissingRankError, OutlastError, StorageError
from outlast.job.loader import read_job
from outlast.runs.journal.entries import Cause, CheckpointCommitted, CheckpointDamaged
from outlast.runs.journal.messages import LOST, ExitReport
from outlast.runs.journal.state import RunState
from outlast.storage.store import open_store
from outlast.supervisor import exits
from outlast.supervisor.policy import Observations, decide
from outlast.workers.exit_reports import exit_report_for


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (InputError("wrong", "train.lr"), Cause.INPUT),
        (StorageError("away"), Cause.ERROR),
        (OutlastError("diverged"), Cause.FATAL),
        (MemoryError(), Cause.OUT_OF_MEMORY),
        (RuntimeError("Connection reset by peer"), Cause.PEER),
        (MissingRankError("rank 1"), Cause.HUNG),
        (SystemExit(3), Cause.ERROR),
    ],
)
def test_an_exit_report_comes_back_from_its_file_with_its_cause(tmp_path, error, cause):
    store, ending = open_store(tmp_path), exit_report_for(error, "/run", str, quiet=True)
    store.write_json("ending.json", ending)
    read = store.read_message("ending.json", ExitReport)
    assert read == ending and read.cause is cause and read.key == getattr(error, "key", None)


@pytest.mark.parametrize(("folder", "is_set_aside"), [("/run", True), ("/another-run", False)])
def test_only_damage_to_its_own_files_sets_a_checkpoint_aside(folder, is_set_aside):
    job = read_job({"entrypoint": "loop:main"})
    state = RunState(job=job.model_dump(mode="json"), checkpoints=[commit := CheckpointCommitted(1, 10)])
    error = DamagedError(f"{folder}/{commit.path}/a has the wrong hash", f"{folder}/{commit.path}/a")
    entry = decide(state, job, Observations(tries={1: exit_report_for(error, "/run", str, quiet=True)}), 0)
    assert isinstance(entry, CheckpointDamaged) == is_set_aside


@pytest.mark.parametrize("first", [-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGABRT, 1, LOST, "said"])
def test_when_nccl_aborts_the_survivors_the_rank_that_died_first_is_named(first):
    own = (
        ExitReport(Cause.ERROR, "ValueError: its own", time=5.0) if first == "said" else exits.report_from_status(first)
    )
    echoes = {0: exits.report_from_status(-signal.SIGABRT), 1: ExitReport(Cause.PEER, "NCCL error", time=1.0)}
    assert exits.attempt_report(4, {3: own} | echoes, 9).rank == 3
    if first != -signal.SIGABRT:
        assert (
            exits.attempt_report(4, echoes, 0.1) is None and exits.attempt_report(4, echoes | {3: own}, 0.2).rank == 3
        )
