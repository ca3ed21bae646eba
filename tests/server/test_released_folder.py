"""A server's folder as release 0.1.0 left it, with a finished run, one cancelled half-way, and a queued job.

lab.json holds the users' example keys, what that server answered, and each job's steps when it was left to finish.
Never edit the fixture: a change that breaks it breaks teams' servers.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from support.service import Routes, Server

from outlast import Client, InputError
from outlast.runs.maintenance.verify import verify
from outlast.server.queue import accounts
from outlast.storage.store import open_store

FIXTURE = Path(__file__).parents[1] / "fixtures/release-0.1.0"


@pytest.fixture
def lab(tmp_path):
    return shutil.copytree(FIXTURE / "lab", tmp_path / "lab", symlinks=True)


@pytest.fixture
def released():
    answers = json.loads((FIXTURE / "lab.json").read_text())
    return answers | {"ids": {entry["name"]: entry["run"] for entry in answers["history"]}}


def clients(server, released):
    return [Client(server.url, released["keys"][name], patience=120) for name in ("member", "admin", "former")]


def assert_holds(found, recorded):
    """A later release may add fields."""
    assert [{key: now[key] for key in then} for now, then in zip(found, recorded, strict=True)] == recorded


def assert_took_steps(run, recorded):
    rows = list(run.metrics())
    assert [row["tokens"] for row in rows] == recorded["tokens"]
    assert [row["loss"] for row in rows] == pytest.approx(recorded["losses"], abs=0.01)


def test_a_released_folder_opens_with_its_users_keys_balances_and_history(lab, released, tmp_path):
    with closing(Routes(lab)) as server:
        member, admin, former = clients(server, released)
        assert_holds([accounts.account_of(user) for user in accounts.all_users(server.engine)], released["accounts"])
        assert_holds([admin.account(), member.account()], [a for a in released["accounts"] if not a["revoked"]])
        with pytest.raises(InputError, match="revoked"):
            former.account()
        assert_holds(admin.queue(all=True), released["history"])
        assert [entry["name"] for entry in member.queue(all=True)] == ["half", "finished"]
        assert sorted(charge.charged for charge in server.charges()) == [345, 6988]

        finished = member.open(released["ids"]["finished"])
        assert_took_steps(finished, released["finished"])
        assert finished.logs() and list(finished.events())[-1]["kind"] == "RunEnded"
        finished.download("model", tmp_path / "model")
        exported = lab / "runs" / finished.id / "exports/model/model.safetensors"
        assert (tmp_path / "model/model.safetensors").read_bytes() == exported.read_bytes()
        assert [verify(open_store(folder)) for folder in (lab / "runs").iterdir()] == [[], []]


def test_a_released_folders_stopped_run_and_queued_job_reach_their_end(lab, released, shared_template):
    with closing(Server(lab, None, "--slots", "2")) as server:
        member, admin, _ = clients(server, released)
        half, queued = member.open(released["ids"]["half"]), admin.open(released["ids"]["queued"])
        half.requeue()
        ended = {"half": half.wait(600), "queued": queued.wait(600)}
        for name, run in (("half", half), ("queued", queued)):
            assert ended[name]["state"] == "completed", ended[name]["message"]
            assert ended[name]["charged_seconds"] == pytest.approx(ended[name]["used_seconds"], abs=0.002)
            assert_took_steps(run, released[name])
        assert [attempt["resumes"] for attempt in ended["half"]["attempts"]] == [0, 10]
        assert [export["name"] for export in ended["queued"]["exports"]] == ["model"]
        # What was charged before is charged once, and the old reservation is refunded.
        assert len(server.charges()) == 4
        assert member.account()["balance_seconds"] == pytest.approx(3600 - 0.345 - ended["half"]["charged_seconds"])
        assert admin.account()["balance_seconds"] == pytest.approx(7200 - ended["queued"]["charged_seconds"])
