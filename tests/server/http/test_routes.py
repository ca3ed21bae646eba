import hashlib
import http.client
import json
import re

import pytest
from support.service import Routes, small_job

import outlast
from outlast import InputError, OutlastError
from outlast.api.display.findings import finding_lines
from outlast.server.http.limits import RateLimit
from outlast.server.queue import accounts


def every_route(routes, run_id):
    """Each route of the OpenAPI description, with values that its owner could use."""
    values = {"run": run_id, "export": "model", "name": "config.json", "sha256": hashlib.sha256(b"{}").hexdigest()}
    values |= {"eval": "val", "step": 4, "other": run_id}
    for path, methods in routes.app.openapi()["paths"].items():
        for method, route in methods.items():
            parameters = route.get("parameters", ())
            wanted = [p["name"] for p in parameters if p["in"] == "query" and (p["required"] or p["name"] == "run")]
            options = {"params": {name: values[name] for name in wanted}, "json": {} if method != "get" else None}
            options["params"] |= {"dry_run": True} if any(p["name"] == "dry_run" for p in parameters) else {}
            yield method, path.format(**values), options, any(p["name"] == "run" for p in parameters)


def test_every_route_with_no_key_a_revoked_key_and_another_users_key(routes, finish, tmp_path):
    run = routes.user("ada").submit(small_job(tmp_path, name="private-name"))
    finish(run.id)
    bob = routes.user("bob")
    routes.user("root", admin=True), routes.user("gone", admin=True)
    accounts.revoke(routes.engine, "gone")
    listed = [route for route in every_route(routes, run.id) if route[1].startswith("/api/")]
    assert len(listed) > 12 and any("/dashboard/" in path for _, path, _, _ in listed)
    for method, path, options, names_a_run in listed:
        for name in (None, "gone"):
            assert routes.request(method, path, name, **options).status_code == 401, (path, name)
        theirs = routes.request(method, path, "bob", **options)
        assert "private-name" not in theirs.text
        if names_a_run:
            assert theirs.status_code == 404, path
            for name in ("ada", "root"):
                expected = 409 if path.endswith("requeue") else 200
                assert routes.request(method, path, name, **options).status_code == expected, (path, name)
        else:
            assert run.id not in theirs.text
    everything = {name: routes.request("GET", "/api/runs?all=true", name).json() for name in ("ada", "bob", "root")}
    assert [len(entries) for entries in everything.values()] == [1, 0, 1]
    (difference,) = [path for _, path, _, _ in listed if path.endswith("/difference")]
    own = bob.submit(small_job(tmp_path))
    assert routes.request("GET", difference, "bob", params={"run": own.id, "other": run.id}).status_code == 404


def test_only_an_owner_or_an_administrator_cancels(routes, tmp_path):
    run = routes.user("ada").submit(small_job(tmp_path))
    with pytest.raises(InputError, match="You have no run"):
        routes.user("bob").open(run.id).cancel()
    assert run.state == "queued"
    assert routes.user("root", admin=True).open(run.id).cancel()["state"] == run.state == "stopped"


def test_the_pages_that_need_no_key_hold_no_data_and_load_nothing(routes, tmp_path):
    run = routes.user("ada").submit(small_job(tmp_path))
    pages = {path: routes.request("GET", path, None) for path in ("/", "/docs", "/openapi.json")}
    assert all(page.status_code == 200 and run.id not in page.text for page in pages.values())
    for path in ("/", "/docs"):
        assert pages[path].headers["Content-Security-Policy"].startswith("default-src 'self';")
        assert not re.search(r"https?://", pages[path].text)


def test_an_ended_runs_status_has_the_verdicts_of_its_folder(routes, finish, tmp_path):
    evals = {"sums": {"type": "generate", "match": "label", "max_new_tokens": 2}}
    run = routes.user("ada").submit(small_job(tmp_path, evals=evals, exports={}))
    assert run.status()["verdicts"] == []
    finish(run.id)
    (verdict,) = outlast.status(run)["verdicts"]
    assert [verdict] == outlast.status(routes.rules.run_folder(run.id))["verdicts"]
    assert verdict["sentence"] in finding_lines(run.status())


def test_a_remote_run_reads_as_its_folder_does_and_a_download_is_checked(routes, finish, tmp_path):
    from outlast.runs.views.reader import open_reader

    run = routes.user("ada").submit(small_job(tmp_path))
    waiting = run.status()
    assert (waiting["state"], list(run.metrics()), list(run.events()), run.logs()) == ("queued", [], [], [])
    status, local = finish(run.id), open_reader(routes.rules.run_folder(run.id))
    assert status.items() <= run.status().items() and waiting.keys() == run.status().keys()
    assert list(run.metrics()) == list(local.metrics()) and list(run.events()) == list(local.events())
    run.download("model", tmp_path / "copy")
    source = routes.rules.run_folder(run.id) / "exports/model"
    assert all((tmp_path / "copy" / file.name).read_bytes() == file.read_bytes() for file in source.iterdir())
    outside = routes.request("GET", f"/api/runs/{run.id}/exports/model/..%2Ftask.json", "ada")
    assert outside.status_code == 404
    (published,) = source.parent.glob("_tries/*/model/config.json")
    published.write_text("{}")
    with pytest.raises(OutlastError, match="wrong hash"):
        run.download("model", tmp_path / "damaged")
    assert not {"config.json", ".config.json.partial"} & {file.name for file in (tmp_path / "damaged").iterdir()}


def test_a_body_over_the_limit_is_refused_before_it_is_read(routes):
    routes.user("ada")
    for method, path in (("PUT", f"/api/files/{'0' * 64}"), ("POST", "/api/runs")):
        connection = http.client.HTTPConnection(routes.url.removeprefix("http://"), timeout=60)
        headers = {"Authorization": f"Bearer {routes.keys['ada']}", "Content-Length": "9000000000"}
        connection.request(method, path, headers=headers)
        assert connection.getresponse().status == 413
        connection.close()
    unstated = routes.request("PUT", f"/api/files/{'0' * 64}", "ada", content=iter([b"x" * 700_000] * 3))
    assert unstated.status_code == 413 and not list(routes.folder.glob("uploads/*/*"))


def test_an_upload_must_match_its_hash_is_its_users_own_and_unused_ones_make_room(routes):
    routes.user("ada"), routes.user("bob")
    assert routes.request("PUT", f"/api/files/{'0' * 64}", "ada", content=b"other").status_code == 422
    for letter in b"abc":
        sha256 = hashlib.sha256(content := bytes([letter]) * 900_000).hexdigest()
        assert routes.request("PUT", f"/api/files/{sha256}", "ada", content=content).status_code == 204
    assert len(list(routes.folder.glob("uploads/*/*"))) == 2
    job = {"model": {"pretrained": "lab/model"}, "data": {"train": "upload://a.txt"}, "budget": {"time": "1min"}}
    body = {"job": job, "files": {"a.txt": sha256}}
    assert routes.request("POST", "/api/runs", "bob", json=body).json()["missing"] == [sha256]
    assert routes.request("POST", "/api/runs", "ada", json=body).json()["new"]


@pytest.mark.parametrize(
    "job",
    [
        '{"name": "\\ud800"}',
        '{"params": {"a": NaN}}',
        '{"params": ' + '{"a":' * 60 + "1" + "}" * 61,
        "[" * 100_000,
        json.dumps({"evals": {"a": {"type": "generate", "match": {"regex": "a{99999999999999999999}"}}}}),
    ],
    ids=["surrogate", "nan", "deep", "deeper", "regex"],
)
def test_a_job_that_is_not_plain_data_is_refused(routes, job):
    routes.user("ada")
    whole = '{"model": {"pretrained": "lab/model"}, "budget": {"time": "1min"}, ' + job[1:]
    headers = {"Content-Type": "application/json"}
    assert routes.request("POST", "/api/runs", "ada", content=f'{{"job": {whole}}}', headers=headers).status_code in (
        400,
        422,
    )


def test_the_rate_limit_allows_a_burst_and_then_the_rate():
    from fastapi import HTTPException

    now = [0.0]
    limit = RateLimit(4, lambda: now[0])
    for seconds, allowed in ((0, 20), (1, 4), (100, 20)):
        now[0] += seconds
        for _ in range(allowed):
            limit.check("ada")
        with pytest.raises(HTTPException):
            limit.check("ada")


def test_a_user_over_the_rate_limit_slows_nobody_else_and_the_client_waits(tmp_path):
    routes = Routes(tmp_path, requests_per_second=1)
    ada, _ = routes.user("ada"), routes.user("bob")
    for name in ("ada", None):
        assert any(routes.request("GET", "/api/me", name).status_code == 429 for _ in range(200))
    assert routes.request("GET", "/api/me", "bob").status_code == 200
    assert ada.account()["name"] == "ada"
    routes.close()
