import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.service import Routes, small_job

from outlast import InputError
from outlast.server.queue import accounts, ledger


@pytest.fixture
def server(tmp_path, database):
    with closing(Routes(tmp_path / "lab", database)) as started:
        yield started


def at_once(function, count=50):
    """Each call's result, or its refusal."""
    barrier = threading.Barrier(count)

    def call(number):
        barrier.wait()
        try:
            return function(number)
        except InputError as error:
            return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(call, range(count)))


def test_fifty_submissions_at_once_never_overspend(server, tmp_path):
    ada, job = server.user("ada", "150min"), small_job(tmp_path, compute={"ranks": 2})
    results = at_once(lambda seed: ada.submit(job | {"seed": seed}))
    refused = [result for result in results if isinstance(result, InputError)]
    assert len(refused) == 43 and len(ada.queue()) == 7
    for error in refused:
        assert "reserve 20m00s (budget.time 10min x 2 ranks)" in str(error) and "balance is 10m00s" in str(error)
    assert (ada.account()["reserved_seconds"], ada.account()["balance_seconds"]) == (8400, 600)
    assert len(list(server.folder.glob("inputs/*"))) == 7


def test_fifty_identical_submissions_make_one_run_and_its_end_is_charged_once(server, tmp_path):
    ada, job = server.user("ada", "10min"), small_job(tmp_path)
    [run_id] = {run.id for run in at_once(lambda _: ada.submit(job))}
    assert ada.account()["reserved_seconds"] == 600
    row = ledger.find(server.engine, run_id)
    at_once(lambda _: ledger.settle(server.engine, row, "failed", "a \0 and a \ud800 from a file", 12.5), 10)
    assert ada.submit(job).id == run_id
    assert [(charge.reserved, charge.charged) for charge in server.charges()] == [(600_000, 12_500)]
    assert (ada.account()["reserved_seconds"], ada.account()["balance_seconds"]) == (0, 587.5)


def test_a_charge_counts_each_rank_and_is_never_more_than_was_reserved(routes, tmp_path):
    ada, job = routes.user("ada"), small_job(tmp_path, compute={"ranks": 3})
    for seed, (used, charged) in enumerate([(0, 0), (10, 30), (640, 1800)]):
        run = ada.submit(job | {"seed": seed})
        ledger.settle(routes.engine, ledger.find(routes.engine, run.id), "completed", "", used)
        assert run.status()["charged_seconds"] == charged
    assert ada.account()["balance_seconds"] == 100 * 3600 - 1830


def test_cancelling_a_waiting_run_refunds_it_and_it_cannot_start(routes, tmp_path):
    run = (ada := routes.user("ada", "10min")).submit(small_job(tmp_path))
    stale = ledger.find(routes.engine, run.id)
    assert run.cancel()["state"] == run.cancel()["state"] == run.state == "stopped"
    assert not ledger.start(routes.engine, stale, [0])
    assert ada.account()["balance_seconds"] == 600 and ada.queue() == [] and len(routes.charges()) == 1


def test_requeueing_reserves_only_the_rest_of_the_budget(routes, tmp_path):
    run = (ada := routes.user("ada", "30min")).submit(small_job(tmp_path))
    ledger.settle(routes.engine, ledger.find(routes.engine, run.id), "out_of_budget", "", 599)
    with pytest.raises(InputError, match="larger total"):
        run.requeue()
    with pytest.raises(InputError, match="balance is 20m01s"):
        run.requeue("31min")
    assert {entry["reserved_seconds"] for entry in at_once(lambda _: run.requeue("30min"), 8)} == {1201}
    assert run.status()["settings"]["budget"]["time"] == "30min"
    ledger.settle(routes.engine, ledger.find(routes.engine, run.id), "completed", "", 700)
    assert [charge.charged for charge in routes.charges()] == [599_000, 101_000]
    assert ada.account()["balance_seconds"] == 1100


def test_a_job_is_identical_wherever_its_files_lie_but_not_with_other_content_or_user(routes, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    ada, here, there = routes.user("ada"), small_job(tmp_path), small_job(tmp_path / "elsewhere")
    first = ada.submit(here).id
    assert ada.submit(there, ["seed=0", "budget.time=600s", "compute.ranks=1"]).id == first
    assert routes.user("bob").submit(here).id != first
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write('{"prompt": "a", "completion": "b"}\n')
    assert ada.submit(here).id != first


@pytest.mark.parametrize(
    ("override", "message"),
    [("budget.time=null", "needs a budget"), ("compute.ranks=5", "runs 4 at most"), ("budget.time=1e30h", "at most")],
)
def test_a_job_that_could_never_run_is_refused(routes, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        routes.user("ada").submit(small_job(tmp_path), [override])


def test_a_lowered_budget_keeps_reservations_and_refuses_more(routes, tmp_path):
    (ada := routes.user("ada")).submit(job := small_job(tmp_path))
    accounts.set_budget(routes.engine, "ada", "0")
    assert ada.account()["balance_seconds"] == -600 and ada.queue()[0]["state"] == "queued"
    with pytest.raises(InputError, match=r"balance is 0\.0s"):
        ada.submit(job, ["seed=1"])
    accounts.set_budget(routes.engine, "ada", "+20min")
    assert ada.submit(job, ["seed=1"]).state == "queued"
