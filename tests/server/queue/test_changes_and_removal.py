"""Changing and removing what a server holds."""

import json
from pathlib import Path

import pytest
from support.runs import outlast
from support.service import small_job

from outlast import InputError
from outlast.server.queue import accounts, ledger


def test_a_waiting_run_takes_a_new_total_and_keeps_its_place_and_a_started_one_refuses(tmp_path, routes):
    ada = routes.user("ada", "1h")
    first, _ = (ada.submit(small_job(tmp_path, seed=seed)) for seed in (0, 1))
    for _ in range(2):
        assert first.requeue("50min").items() >= {"reserved_seconds": 3000, "position": 1}.items()
    with pytest.raises(InputError, match="balance is 50m00s"):
        first.requeue("51min")
    assert ada.account()["balance_seconds"] == 0
    assert first.requeue("5min")["reserved_seconds"] == 300 and ada.account()["reserved_seconds"] == 900
    assert first.status()["settings"]["budget"]["time"] == "5min"
    ledger.start(routes.engine, ledger.find(routes.engine, first.id), [0])
    assert first.requeue("5min")["state"] == "running", "a repeated request"
    with pytest.raises(InputError, match="has started"):
        first.requeue("6min")


def test_a_new_key_keeps_the_roles_unless_told(routes):
    routes.user("root", admin=True, trusted=True)
    for flags, roles in (([], (True, True)), (["--no-admin"], (False, True))):
        accounts.revoke(routes.engine, "root")
        routes.keys["root"] = json.loads(
            outlast("user", "add", "root", "--dir", routes.folder, "--json", *flags).stdout
        )["key"]
        account = routes.request("GET", "/api/me", "root").json()
        assert (account["admin"], account["trusted"]) == roles


def test_gc_and_rm_free_a_servers_run_and_its_job_can_then_begin_again(tmp_path, routes, finish):
    ada, job = routes.user("ada"), small_job(tmp_path)
    routes.user("bob")
    run = ada.submit(job)

    def command(*arguments, user="ada", **options):
        return outlast(*arguments, run.id, env=routes.environment(user), cwd=tmp_path, **options)

    assert "is queued, so nothing was deleted" in command("rm", "--yes").stderr
    finish(run.id)
    before, charged = run.status(), ada.account()["charged_seconds"]
    assert command("gc", "--yes", user="bob").returncode == 2 and command("gc", input="n\n").returncode == 1
    assert run.status() == before
    named = routes.rules.run_folder(run.id) / "exports/model"
    named.rename(tmp_path / "moved")
    [kept] = routes.request("POST", f"/api/runs/{run.id}/gc?dry_run=true", "ada").json()["kept"]
    assert kept.startswith("checkpoint 4: no export holds its weights")
    (tmp_path / "moved").rename(named)
    assert "Freed" in command("gc", input="y\n").stdout
    after = run.status()
    assert not after["checkpoints"] and not Path(before["checkpoints"][0]["path"]).exists()
    assert (after["exports"], after["evals"], after["step"]) == (before["exports"], before["evals"], 4)

    user = ada.submit({"model": {"pretrained": run.id}, "exports": {"it": {}}, "budget": {"time": "1min"}})
    assert f"{user.id} uses {run.id} as a model" in command("rm", "--yes").stderr
    user.cancel()
    assert routes.request("DELETE", f"/api/runs/{user.id}", "ada").status_code == 200
    (named / "notes.txt").write_text("the administrator's")
    assert command("rm", "--yes").returncode == 0 and run.state == "removed"
    assert [
        file for kind in ("runs", "inputs", "uploads") for file in (routes.folder / kind).rglob("*") if file.is_file()
    ] == [named / "notes.txt"]
    assert ada.account()["charged_seconds"] == charged
    with pytest.raises(InputError, match="has been removed"):
        run.requeue()

    assert ada.submit(job).id == run.id and run.state == "queued"
    assert list(routes.folder.glob(f"runs/{run.id}-kept-*/exports/model/notes.txt"))
    again = finish(run.id)
    assert run.status()["run_id"] == again["run_id"] != before["run_id"]
    assert ada.account()["charged_seconds"] == pytest.approx(charged + again["used_seconds"], abs=0.002)
