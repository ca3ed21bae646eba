import json

import pytest
from support import faults, toy
from support.runs import untimed_metrics, write_job

from outlast.job.loader import read_job
from outlast.runs.views.reader import Run
from outlast.storage.store import open_store
from outlast.supervisor.start import start


@pytest.fixture(scope="session")
def undisturbed(spawner, tmp_path_factory):
    """The weights and metrics that the toy loop gives when nothing happens to it."""
    known = {}

    def result(steps, ranks=1):
        if (steps, ranks) not in known:
            store = open_store(tmp_path_factory.mktemp("undisturbed") / "run")
            job = toy.job(steps, every="1h", compute={"ranks": ranks, "env": {"MISCHIEF": "[]"}})
            with pytest.MonkeyPatch.context() as patch:
                patch.delenv(faults.VARIABLE, raising=False)
                assert start(read_job(job), store, spawner) == 0
            known[steps, ranks] = toy.weights(Run(store)), untimed_metrics(Run(store))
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
    undisturbed(1)  # so that the template is up

    def begin(job, *arguments, dir=tmp_path / "run", **environment):
        return start_command("run", write_job(tmp_path, job), "--dir", dir, *arguments, **environment)

    return begin
