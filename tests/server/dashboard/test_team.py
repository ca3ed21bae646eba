"""The pages of a team's server."""

import json
import re
import shutil
import signal
import zipfile
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect
from support.pages import sign_in, tab
from support.runs import OUTLAST, outlast, wait_for
from support.service import Server, loop_job, small_job

from outlast.server.queue import accounts, ledger


@pytest.fixture
def server(tmp_path):
    with closing(Server(tmp_path / "lab", None, "--slots", 1)) as started:
        yield started


@pytest.mark.long
def test_page_api_and_commands_agree_in_every_state(tmp_path, server, page, start_process):
    ada = server.user("ada", trusted=True)
    page.on("dialog", lambda dialog: dialog.accept())
    sign_in(page, server, "ada")

    def command(*arguments):
        done = outlast(*arguments, env=server.environment("ada"), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def agree(run, state, cause=""):
        """Leaves the run's own page open."""
        status = wait_for(
            lambda: (now := run.status())["state"] == state and cause in now["waiting"] + now["message"] and now
        )
        words, why = state.replace("_", " "), status["waiting"] or status["message"]
        [entry] = (each for each in json.loads(command("queue", "--all", "--json")) if each["run"] == run.id)
        assert {key: status[key] for key in entry} == entry
        printed = command("status", run.id)
        assert printed.startswith(f"{status['name']}: {words}") and why in printed and "the command" not in printed
        page.goto(f"{server.url}/#")
        row = page.locator("tr", has_text=run.id)
        expect(row.locator(".pill")).to_have_text(words)
        expect(row).to_contain_text(words + f"#{status['position']}" * bool(status["position"]) + why)
        expect(row.get_by_role("cell", name="ada", exact=True)).to_be_visible()
        page.goto(f"{server.url}/#run={run.id}")
        expect(page.locator("h1 .pill")).to_have_text(words)
        expect(page.locator(".notice:visible")).to_have_text([why] * bool(why) + re.findall("Note: (.*)", printed))
        return status

    first = ada.submit(loop_job(tmp_path, "first"))
    second = ada.submit(loop_job(tmp_path, "second"), ["budget.time=3s"])
    wait_for(lambda: first.status()["step"])
    agree(first, "running")
    following = start_process([*OUTLAST, "logs", "-f", first.id], server.environment("ada"))
    wait_for(lambda: re.search(r"\[progress\] first: running at step \d+; loss", following.output.read_text()))
    assert agree(second, "queued", "It is next, and needs 1 slot; no slot is free.")["position"] == 1

    page.get_by_role("button", name="Cancel").click()
    agree(second, "stopped", "Cancelled while it waited")
    page.get_by_role("button", name="Requeue").click()
    agree(second, "queued")

    first.cancel()
    stopped = agree(first, "stopped", "Cancelled")
    advice = page.locator(".notice").last.inner_text()
    assert following.wait() == 0 and "first: stopped" in following.output.read_text()
    expect(tab(page, "Events")).to_contain_text(f"outlast requeue {first.id}")
    agree(second, "out_of_budget", f"outlast requeue {second.id} --time")
    page.get_by_label("Total time").fill("1s")
    page.get_by_role("button", name="Requeue").click()
    expect(page.get_by_role("alert")).to_contain_text("Give a larger total")
    page.get_by_label("Total time").fill("5min")
    page.get_by_role("button", name="Requeue").click()
    wait_for(lambda: second.state == "running")

    command(*re.search(r"outlast (requeue \S+)", advice)[1].split())
    assert agree(first, "queued", "It is next")["step"] == stopped["step"] and len(ada.queue(all=True)) == 2
    (tmp_path / "gate").touch()
    assert agree(first, "completed")["step"] > stopped["step"]

    (tmp_path / "work/loop.py").write_text("raise ValueError('planted')")
    broken = ada.submit(tmp_path / "work/first.yaml")
    agree(broken, "failed", "planted")
    expect(tab(page, "Logs")).to_contain_text("planted")

    for kind in ("runs", "inputs", "processes"):  # by hand
        shutil.rmtree(server.folder / kind / first.id)
    agree(first, "removed", "It was completed, and its files have been deleted.")
    expect(page.locator(".tile:visible")).to_have_count(0)
    assert "Freed" in command("rm", broken.id, "--yes")
    agree(broken, "removed", "It was failed")
    balance = ada.account()["balance_seconds"]
    assert 99.9 * 3600 < balance < 100 * 3600
    expect(page.locator("#account")).to_have_text(re.compile(r"^ada(99h 59m|100h 00m) left$"))

    server.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#problem")).to_contain_text(
        "The server does not answer yet. This page is as it was at", timeout=30_000
    )
    expect(page.locator("main")).to_have_class("stale")
    server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#problem")).to_be_hidden()


def test_a_member_downloads_an_export_and_only_an_administrator_sees_the_team(tmp_path, routes, finish, page):
    ada, _ = routes.user("ada", "2h"), routes.user("root", admin=True)
    ended, holding = (ada.submit(small_job(tmp_path, name=name)) for name in ("<b>a b", "holding"))
    stored = Path(finish(ended.id)["exports"][0]["path"])
    ledger.start(routes.engine, ledger.find(routes.engine, holding.id), [2])
    routes.user("gone", "1h")
    accounts.revoke(routes.engine, "gone")

    sign_in(page, routes, "ada", f"#run={ended.id}&tab=Exports")
    with page.expect_download() as download:
        page.get_by_label("Download model").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {
            f.name: f.read_bytes() for f in stored.iterdir()
        }
    assert httpx.get(download.value.url, trust_env=False).status_code == 404, "a link works once"
    weights = stored / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[::-1])
    page.get_by_label("Download model").click()
    expect(page.get_by_role("alert")).to_contain_text("is damaged: model.safetensors has the wrong hash")
    expect(page.get_by_role("link", name="Team")).to_have_count(0)
    page.goto(f"{routes.url}/#team")
    expect(page.locator("main")).to_contain_text("Only an administrator")

    page.get_by_role("button", name="Forget key").click()
    sign_in(page, routes, "root")
    page.get_by_role("link", name="Team").click()
    slots, users = page.locator("section").first, page.locator("section").last
    expect(slots).to_have_text(f"1 of 4 slots heldSlotsOwnerRun2adaholding{holding.id}")
    expect(users.locator("tbody tr")).to_have_text(
        [re.compile(text) for text in ("^ada2h 00m.*10m 00s1h (49|50)m", "^gonerevoked", "^rootadmin")]
    )
    page.goto(f"{routes.url}/#compare={ended.id}&compare={holding.id}")
    expect(page.locator("main")).to_contain_text("Data and settings that differ")
    assert "data.train" not in page.locator(".setting").all_inner_texts(), "both uploaded the same file"
