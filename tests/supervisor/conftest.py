import json

import pytest
from support import faults, toy
from support.runs import untimed_metrics, write_job

from outlast import open as open_run
from outlast.job.loader import read_job
from outlast.storage.store import open_store
from outlast.supervisor.start import start


@pytest.fixture(scope="session")
def stored_run(spawner, tmp_path_factory):
    """Runs a job with only the given mischief, and returns its folder, for several tests to read or copy."""

    def run(job, *mischief):
        folder = tmp_path_factory.mktemp("stored") / "run"
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv(faults.VARIABLE, raising=False)
            patch.setenv("MISCHIEF", json.dumps(mischief))
            start(read_job(job), open_store(folder), spawner)
        return folder

    return run


@pytest.fixture(scope="session")
def finished(stored_run):
    return stored_run(toy.job())


@pytest.fixture(scope="session")
def failed_at_step_8(stored_run):
    """It has checkpoints at steps 3 and 6."""
    return stored_run(toy.job(compute={"max_failures": 0}), {"do": "raise", "step": 8, "settled": True})


@pytest.fixture(scope="session")
def undisturbed(stored_run):
    """The weights and metrics that the toy loop gives when nothing happens to it."""
    known = {}

    def result(steps, ranks=1):
        if (steps, ranks) not in known:
            run = open_run(stored_run(toy.job(steps, every="1h", compute={"ranks": ranks})))
            assert run.exit_status == 0
            known[steps, ranks] = toy.weights(run), untimed_metrics(run)
        return known[steps, ranks]

    return result


@pytest.fixture
def assert_undisturbed(undisturbed):
    def check(run):
        status = run.status()
        assert status["state"] == "completed", status["message"]
        assert (toy.weights(run), untimed_metrics(run)) == undisturbed(status["steps"], status["facts"]["ranks"])

    return check


@pytest.fixture
def mischief(monkeypatch):
    return lambda *deeds: monkeypatch.setenv("MISCHIEF", json.dumps(deeds))


@pytest.fixture
def storage(tmp_path, monkeypatch):
    board = faults.Switchboard(tmp_path / "faults.json")
    monkeypatch.setenv(faults.VARIABLE, str(board.path))
    yield board
    board.set()


@pytest.fixture
def supervisor(shared_template, undisturbed, start_command, tmp_path):
    """Starts `outlast run` on a job as a process of its own, into `tmp_path/run` by default."""
    undisturbed(12)  # so that the template is up

    def begin(job, *arguments, dir=tmp_path / "run", **environment):
        return start_command("run", write_job(tmp_path, job), "--dir", dir, *arguments, **environment)

    return begin
