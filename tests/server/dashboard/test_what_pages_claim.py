"""A page says only what is so: while a request is under way, when one fails, and when a run is missing or not ready."""

import csv
import re
import shutil

import pytest
from playwright.sync_api import expect
from support.pages import refreshed, sign_in, tab
from support.runs import wait_for
from support.service import small_job
from support.written_runs import WrittenRun

import outlast
from outlast.server.dashboard.local import local_app
from outlast.server.queue import ledger, processes

HELD_OUT = {"val": {"type": "loss", "data": "held.jsonl"}}
# Its import is a part of set-up, so set-up waits for the file `go`, and fails if that file says so.
SLOW_LOOP = """
import time
from pathlib import Path

gate = Path(__file__).with_name("go")
while not gate.exists():
    time.sleep(0.02)
assert gate.read_text() != "fail"

def main(ctx):
    ctx.report(1, {"loss": 1}, checkpoint={"step": 1})
    raise ValueError("planted")
"""


def hold_next(page, pattern):
    """Hold back the page's next request for a matching address, and return it."""
    held = []
    page.route(re.compile(pattern), lambda route: held.append(route), times=1)
    wait_for(lambda: page.wait_for_timeout(20) or held)
    return held[0]


def downloaded_csv(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    with download.value.path().open(newline="") as file:
        return list(csv.DictReader(file))


def test_rollouts_are_of_the_step_and_the_prompt_that_they_stand_under(tmp_path, page, serve):
    prompts = ("First?", [{"role": "user", "content": "Second?"}])
    rollouts = [(step, [{"input": prompt, "answer": f"at {step}"}]) for step in (500, 1000, 1500) for prompt in prompts]
    WrittenRun(tmp_path / "a").attempt(1500, "failed", rollouts=rollouts).attempt(1500, "failed").end("failed")
    page.goto(serve(local_app(str(tmp_path))) + "#run=a")
    answers, field = tab(page, "Rollouts").locator(".answer"), page.get_by_label("Step")
    expect(answers).to_have_text(["at 1500"] * 2)
    expect(page.get_by_role("tabpanel").locator(".notice")).to_contain_text(["First?", '"content":"Second?"'])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()

    in_flight = hold_next(page, "/rollouts")
    field.fill("500")
    field.press("Enter")
    in_flight.continue_()
    expect(answers).to_have_text(["at 500"] * 2)
    field.fill("750")
    field.press("Enter")
    expect(field).to_have_value("500")
    page.get_by_role("button", name="Next").click()
    expect(answers).to_have_text(["at 1000"] * 2)
    expect(field).to_have_value("1000")


def test_compare_says_when_scores_are_of_other_rows_and_shows_the_runs_that_exist(tmp_path, page, serve):
    for name, key in (("a", "1" * 16), ("b", "2" * 16), ("c", "2" * 16 + "-2")):
        run = WrittenRun(tmp_path / name, keys={"eval/val": key}, evals=HELD_OUT)
        run.attempt(5).score("val", 5, {"loss": 2}).end()
    url = serve(local_app(str(tmp_path)))
    page.goto(f"{url}#compare=a&compare=gone&compare=b")
    expect(page.locator(".notice")).to_contain_text(["gone is left out. There is no such run.", "of the eval val"])
    expect(page.locator("tr:has(.setting)")).to_have_text(["what evals.val scoreshash 11111111hash 22222222"])
    page.goto(f"{url}#compare=b&compare=c")
    expect(page.locator("main")).to_contain_text("None but the name")
    expect(page.locator(".notice")).to_have_count(0)


def test_a_run_in_set_up_says_so_and_a_refused_one_leaves_nothing(tmp_path, page, serve, start_job):
    (tmp_path / "loop.py").write_text(SLOW_LOOP)
    job = {"name": "slow", "entrypoint": f"{tmp_path}/loop.py:main", "compute": {"max_failures": 0}}
    run, gate = tmp_path / "runs/slow", tmp_path / "go"
    url = serve(local_app(str(tmp_path)))

    def open_gate(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").rename(gate)

    running = start_job(job, dir=run)
    page.goto(url)
    expect(page.locator(".pill")).to_have_text("setting up")
    page.get_by_role("link", name="slow").click()
    expect(page.locator(".notice:visible")).to_have_text("Its data and model are being set up.")
    with pytest.raises(outlast.InputError, match="being set up"):
        outlast.status(run)
    open_gate("fail")
    assert running.exception() and not run.parent.exists()

    open_gate("")
    assert start_job(job, dir=run).result().state == "failed"
    assert [row["state"] for row in outlast.ls(tmp_path)] == ["failed"]
    gate.unlink()
    running = start_job(job, dir=run)
    expect(page.locator("h1 .pill")).to_have_text("setting up")
    expect(page.locator("main > div > div > .notice")).to_have_text(["Its data and model are being set up."])
    assert [row["state"] for row in outlast.ls(tmp_path)] == ["setting_up"]
    open_gate("fail")
    assert running.exception()
    expect(page.locator("h1 .pill")).to_have_text("failed")


def test_the_list_searches_all_runs_labels_its_scores_and_fits_the_window(tmp_path, page, serve):
    long_name = "support-tickets-" + "x" * 50
    model = {"pretrained": "lab/Meta-Llama-3.1-70B-Instruct-abliterated-v2"}
    failed = WrittenRun(tmp_path / "old/failed", model=model).score("val", 0, {"loss": 7})
    failed.attempt(9, "failed", saves=False).end("failed", "rank 0 ran out of memory while it was saving its weights")
    trained = WrittenRun(tmp_path / "old" / long_name).attempt(1_000_000)
    trained.score("val", 1_000_000, {"a_long_name_of_a_task/accuracy_normalized": 0.25}).end()
    WrittenRun(tmp_path / "old/untrained", data={}, evals=HELD_OUT).score("val", 0, {"loss": 3})
    WrittenRun(tmp_path / "new-0").end()
    for number in range(1, 200):
        shutil.copytree(tmp_path / "new-0", tmp_path / f"new-{number}")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(serve(local_app(str(tmp_path))))
    expect(page.locator(".more")).to_contain_text("203 runs, of which 200 are shown")
    page.get_by_label("Compare new-7", exact=True).check()
    page.get_by_role("searchbox").fill("OLD")
    page.locator("th").get_by_role("button", name="Score").click()
    scores = ["0.2500val/a_long_name_of_a_task/accuracy_normalizedstep 1,000,000", "3val/loss", "–"]
    expect(page.locator("td:nth-child(6)")).to_have_text(scores)
    expect(page.get_by_role("button", name="Compare 1")).to_be_visible()
    assert [row["name"] for row in downloaded_csv(page)] == [long_name, "untrained", "failed"]
    assert cut_off(page) == []


def cut_off(page):
    """Return the text of whatever in the list is wider or taller than the room that it has."""
    return page.locator(".scrolls, .scrolls .name, .scrolls small").evaluate_all(
        """all => all.filter((each) => each.scrollWidth > each.clientWidth || each.scrollHeight > each.clientHeight + 1)
                     .map((each) => each.textContent)"""
    )


def test_a_teams_requests_end_in_their_result_or_in_a_message(tmp_path, routes, page):
    ada = routes.user("ada-lovelace", "2h")
    run = ada.submit(small_job(tmp_path, name="waits-for-its-turn-" + "x" * 40))
    # It has run before, so that its page has tiles.
    job = processes.runnable_job(routes.rules, run.id, ledger.job_of(routes.engine, run.id))
    WrittenRun(routes.rules.run_folder(run.id), **job).attempt(2, "failed").end("failed")
    page.on("dialog", lambda dialog: dialog.accept())
    page.set_viewport_size({"width": 1280, "height": 800})
    sign_in(page, routes, "ada-lovelace")
    assert [(row["user"], row["position"]) for row in downloaded_csv(page)] == [("ada-lovelace", "1")]
    assert cut_off(page) == []

    page.locator("a.name").click()
    alert, field = page.get_by_role("alert"), page.get_by_label("Total time")
    field.fill("20min")
    field.press("Enter")
    expect(page.locator(".tile", has_text="Training time")).to_contain_text("budget 20min")
    expect(page.locator(".title")).to_contain_text("budget 20min · 20m 00s reserved")
    expect(field).to_have_value("")

    page.evaluate(
        "() => { const set = setTimeout; setTimeout = (act, ms) => set(act, act.name === 'dismiss' ? 900 : ms) }"
    )
    field.fill("3h")
    field.press("Enter")
    expect(alert).to_contain_text("was refused. The job would reserve")
    expect(alert).to_be_hidden()

    page.route("**/api/**", lambda route: route.abort("connectionrefused"))
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#problem")).to_contain_text("does not answer")
    page.unroute("**/api/**")
    expect(page.locator("#problem")).to_be_hidden()
    page.wait_for_timeout(1000)
    refreshed(page)
    expect(alert).to_contain_text(f"The request to cancel {run.id} was not sent")
    assert run.state == "queued"
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("h1 .pill")).to_have_text("stopped")
    expect(alert).to_be_hidden()
