import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fastapi import FastAPI, HTTPException
from fastapi.testclient import TestClient
from support.gated import gated_job
from support.runs import outlast

from outlast.server.dashboard.catalog import FolderCatalog
from outlast.server.dashboard.local import local_app
from outlast.server.dashboard.routes import dashboard_router
from outlast.storage.store import open_store

OF_A_RUN = (
    "status",
    "curves",
    "events",
    "logs",
    "answers",
    "metrics.csv",
    "rollouts",
    "results",
    "audit",
    "difference",
)


def client_of(visible):
    app = FastAPI()
    app.include_router(dashboard_router(lambda: FolderCatalog(visible())))
    return TestClient(app)


def local_client(folder):
    """One that has opened the address which the command prints."""
    app = local_app(str(folder))
    client = TestClient(app, base_url="http://localhost:1234")
    assert client.get("/", params={"token": app.state.token}).status_code == 200
    return client


def ask(client, route, **query):
    return client.get(f"/api/dashboard/{route}", params={"eval": "val", "step": 20, "other": query.get("run")} | query)


def test_every_route_with_data_needs_the_dependency():
    def nobody():
        raise HTTPException(401)

    client = client_of(nobody)
    paths = client.get("/openapi.json").json()["paths"]
    assert {path.rpartition("/")[2] for path in paths} == {"runs", "runs.csv", "scaling", *OF_A_RUN}
    assert {client.get(path, params={"run": "a"}).status_code for path in paths} == {401}
    assert "default-src 'self'" in client.get("/").headers["Content-Security-Policy"]


def test_a_run_that_was_read_for_one_caller_is_not_shown_to_another(tmp_path, run_job):
    runs = {"a": run_job(gated_job(tmp_path, 20)).path}
    client = client_of(lambda: runs)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda route: ask(client, route, run="a").status_code, OF_A_RUN * 3))
    assert answers == [200, 200, 200, 200, 404, 200, 200, 200, 200, 200] * 3, "its eval stores no rows"
    path = runs.pop("a")
    assert {ask(client, route, run=run).status_code for route in OF_A_RUN for run in ("a", path)} == {404}
    assert ask(client, "runs").json() == {"runs": [], "matching": 0, "total": 0}


def test_the_list_follows_runs_that_change_are_replaced_or_are_damaged(tmp_path, run_job):
    folder, job = tmp_path / "run", gated_job(tmp_path, 20, evals={})
    client = client_of(lambda: {"a": str(folder)})

    def row():
        return ask(client, "runs").json()["runs"][0]

    assert row()["state"] == "not_started" and ask(client, "status", run="a").status_code == 404
    run_job(job)
    assert (row()["state"], row()["score"]) == ("completed", None)
    run_job(gated_job(tmp_path, 20))
    assert (row()["score_metric"], row()["score"]) == ("val/loss", 2)
    assert len(ask(client, "curves", run="a").json()["series"]["loss"]["steps"]) == 20
    shutil.rmtree(folder)
    run_job(gated_job(tmp_path, 3, evals={}))
    assert row()["step"] == 3 and ask(client, "curves", run="a").json()["series"]["loss"]["steps"] == [1, 2, 3]

    (folder / "journal" / "00000002.json").write_text("{")
    client = client_of(lambda: {"a": str(folder)})
    assert row()["state"] == "unreadable"
    assert {ask(client, route, run="a").status_code for route in OF_A_RUN} == {409}


def test_a_folder_may_be_a_run_or_hold_runs_among_other_things(tmp_path, run_job):
    run = run_job(gated_job(tmp_path, 2, evals={}), dir=tmp_path / "runs" / "first")
    shutil.copytree(run.path, tmp_path / "runs" / "sweep" / "lr=1")
    (tmp_path / "runs" / "notes.txt").touch()
    (tmp_path / "runs" / "sweep" / "journal").touch()
    for folder, ids in ((tmp_path / "runs", ["first", "sweep/lr=1"]), (run.path, ["first"])):
        client = local_client(folder)
        assert [row["id"] for row in ask(client, "runs").json()["runs"]] == ids
        assert ask(client, "status", run=ids[-1]).json()["step"] == 2
        assert ask(client, "runs", limit=1).json()["total"] == len(ids)


def test_runs_on_s3_are_listed_and_drawn(tmp_path, run_job, s3):
    run_job(gated_job(tmp_path, 5000, evals={}, checkpoint={}), dir=(folder := tmp_path / "run"))
    bucket = open_store(f"{s3}/far")
    for file in filter(Path.is_file, folder.rglob("*")):
        bucket.write(file.relative_to(folder).as_posix(), file.read_bytes())
    client = local_client(s3)
    assert [(row["id"], row["step"]) for row in ask(client, "runs").json()["runs"]] == [("far", 5000)]
    assert ask(client, "curves", run="far").json()["series"]["loss"]["values"][-1] == 6000


@pytest.mark.parametrize(("host", "status"), [("127.0.0.1:80", 200), ("localhost", 200), ("other.test", 400)])
def test_only_loopbacks_names_are_answered(tmp_path, host, status):
    app = local_app(str(tmp_path))
    answer = TestClient(app).get("/api/dashboard/runs", params={"token": app.state.token}, headers={"Host": host})
    assert answer.status_code == status


def test_the_local_dashboard_answers_nothing_without_its_own_token(tmp_path):
    app = local_app(str(tmp_path))
    token, another = app.state.token, local_app(str(tmp_path)).state.token
    client = TestClient(app, base_url="http://localhost:1234")
    routes = [f"/api/dashboard/{route}" for route in ("runs", "runs.csv", "scaling", *OF_A_RUN)]
    for path in ("/", "/dashboard/app.js", "/absent", *routes):
        for wrong in ("", another, token[:-1]):
            headers = {"Authorization": f"Bearer {wrong}", "Cookie": f"outlast-token-1234={wrong}"}
            refused = client.get(path, params={"token": wrong}, headers=headers)
            assert refused.status_code == 403 and token not in f"{refused.text}{refused.headers}"
    assert client.get("/", params={"token": "é"}).status_code == 403
    assert client.get(routes[0], headers={"Authorization": f"Bearer {token}"}).status_code == 200
    assert ask(client, "runs").status_code == 403
    assert "HttpOnly" in client.get("/", params={"token": token}).headers["Set-Cookie"]
    assert ask(client, "runs").status_code == 200


def test_a_wrong_folder_or_a_taken_port_gets_a_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in ((["nowhere"], "no such folder"), (["--port", taken.getsockname()[1]], "in use")):
            done = outlast("dashboard", *arguments, cwd=tmp_path)
            assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
