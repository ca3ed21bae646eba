import csv
import json
import os
import re
import shutil
import signal
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException
from playwright.sync_api import expect
from support.gated import gated_job, release
from support.models import tiny_model
from support.pages import chart, tab, tip_at
from support.runs import status_when, wait_for

from outlast.server.dashboard.catalog import FolderCatalog
from outlast.server.dashboard.local import local_app
from outlast.server.dashboard.routes import dashboard_router

HTML = '<img src=x onerror=alert(1)> & "q" #?'


def test_the_command_shows_a_live_run_through_a_fault_to_its_end(tmp_path, page, start_command, start_job):
    command = start_command("dashboard", "--port", 0)
    page.goto(wait_for(lambda: re.search(r"http://\S+", command.output.read_text()))[0])
    expect(page.locator("main")).to_contain_text("No runs yet")
    run = tmp_path / "runs" / "live"
    running = start_job(gated_job(tmp_path, 60, holds=[(1, 30), (2, 25)], name="live"), dir=run)
    page.get_by_role("link", name="live").click()
    expect(page.locator("h1 .pill")).to_have_text("running")
    expect(chart(page, "loss").locator(".latest")).to_have_text("1,030")
    expect(tip_at(page, "val/loss", 0.1)).to_have_text("val/loss2step 20")
    for metric in ("lr", "tokens/s"):
        expect(chart(page, metric).locator("canvas")).to_be_visible()

    os.kill(status_when(run, lambda status: status["checkpoints"])["attempts"][0]["pids"][0], signal.SIGKILL)
    expect(chart(page, "loss").locator(".latest")).to_have_text("2,025")
    expect(page.locator(".lane .fault")).to_have_attribute("title", re.compile("attempt 1 failed.*SIGKILL"))
    release(tmp_path, 2, 25)
    running.result()
    expect(page.locator("h1 .pill")).to_have_text("completed")
    expect(page.locator(".attempt")).to_have_text(["1failed", "2completed"])
    expect(page.locator(".lane .checkpoint.kept").last).to_have_attribute("title", re.compile("checkpoint 60"))
    expect(tip_at(page, "loss", 0.5)).to_contain_text("train2,030step 30")
    expect(tab(page, "Logs").locator(".line .source")).to_have_text(["attempt 1 rank 0", "attempt 2 rank 0"])
    page.get_by_placeholder("Filter lines").fill("Attempt 2")
    expect(page.locator(".line")).to_have_count(1)
    expect(tab(page, "Scores").locator("tbody tr")).to_have_text(["60completed6", "40completed4", "20completed2"])
    expect(tab(page, "Events").locator("tbody tr").first).to_contain_text("run completed")

    command.send_signal(signal.SIGINT)
    assert command.wait() == 0 and "Traceback" not in command.output.read_text()


def test_runs_are_sorted_filtered_compared_and_zoomed(tmp_path, page, serve, run_job):
    for name, steps in (("run-9", 3000), ("run-10", 5), ("other", 20)):
        run_job(gated_job(tmp_path, steps, name=name, evals={}, checkpoint={}), dir=tmp_path / "runs" / name)
    page.goto(serve(local_app(str(tmp_path / "runs"))))
    names = page.locator("a.name")
    expect(names).to_have_text(["other", "run-10", "run-9"])
    for heading, order in (
        ("Step", "run-10 other run-9"),
        ("Step", "run-9 other run-10"),
        ("Run", "other run-9 run-10"),
    ):
        page.locator("th").get_by_role("button", name=heading).click()
        expect(names).to_have_text(order.split())
    page.get_by_role("searchbox").fill("RUN-")
    expect(names).to_have_count(2)
    for name in ("run-9", "run-10"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare 2").click()
    expect(page.locator("tr:has(.setting)")).to_have_text(["params.steps30005"])
    expect(tip_at(page, "loss", 0.9)).to_contain_text("run-101,005step 5")

    box = chart(page, "loss").locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 50, steps=3)
    with page.expect_response(re.compile(r"curves\?run=run-9&start=1[45]")) as zoomed:
        page.mouse.up()
    steps = zoomed.value.json()["series"]["loss"]["steps"]
    assert steps == list(range(steps[0], steps[-1] + 1)), "a zoom shows every step"
    chart(page, "loss").get_by_role("button", name="log").click()
    page.get_by_role("button", name=re.compile("^Steps 1,")).click()
    expect(page.get_by_text("Drag on a chart")).to_be_visible()


def test_html_stays_text_and_so_do_spreadsheet_cells(tmp_path, page, serve, run_job):
    name, more = f"={HTML}", {HTML: 1, "=1+1": "@SUM(A1)", "lines": "a\r=2", "change": -1.5}
    job = gated_job(tmp_path, 20, name=name, params={"say": f"</div><script>alert(2)</script>{HTML}", "more": more})
    job["evals"]["named"] = {"type": "command", "argv": ["echo", json.dumps({HTML: 1})]}
    run_job(job, dir=tmp_path / "runs" / name)
    page.goto(serve(local_app(str(tmp_path / "runs"))))

    def downloaded():
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        with download.value.path().open(newline="") as file:
            return list(csv.DictReader(file))

    assert [(row["name"], row["step"]) for row in downloaded()] == [(f"'{name}", "20")]
    page.get_by_role("link", name=name).click()
    expect(page.locator("h1")).to_contain_text(name)
    for each in ("Curves", "Scores", "Logs", "Events", "Settings"):
        expect(tab(page, each)).to_contain_text(HTML)
        assert page.locator("main img, main script").count() == 0
    rows = downloaded()
    assert [row["val/loss"] for row in rows] == [""] * 19 + ["2.0"]
    assert (rows[0]["'=1+1"], rows[0]["lines"], rows[0]["change"]) == ("'@SUM(A1)", "a\r=2", "-1.5")


def test_behind_keys_the_page_asks_for_one_and_shows_answers_and_exports(tmp_path, page, serve, run_job):
    rows = [{"prompt": f"{HTML} {number}", "completion": "yes"} for number in range(55)]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tiny_model(tmp_path / "model")
    job = {
        "model": {"pretrained": str(tmp_path / "model")},
        "data": {"train": str(data), "validation": 0},
        "train": {"duration": "2steps", "batch_size": 2},
        "evals": {"asks": {"type": "generate", "data": str(data), "max_new_tokens": 1}},
    }
    run = run_job(job)

    def visible(authorization: Annotated[str, Header()] = ""):
        if authorization != "Bearer right":
            raise HTTPException(401)
        return FolderCatalog({"17": run.path, "18": str(tmp_path / "not-yet")})

    app = FastAPI()
    app.include_router(dashboard_router(visible))
    page.goto(serve(app) + "#run=17&tab=Answers")
    for key, result in (("wrong", "That key was refused"), ("right", f"{HTML} 49")):
        page.get_by_label("Key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(result)
    page.get_by_role("button", name="Next").click()
    expect(page.locator("tbody tr")).to_have_count(5)
    assert page.locator("main img").count() == 0
    expect(tab(page, "Exports")).to_contain_text(run.status()["exports"][0]["path"])
    page.get_by_role("link", name="Runs").click()
    expect(page.locator(".pill")).to_have_text(["completed", "not started"])
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("Key")).to_be_visible()


def test_a_sweeps_law_is_drawn_with_its_forecast(tmp_path, page, serve, run_job, monkeypatch):
    """The runs are real to the list, and their losses follow a known law."""
    first = run_job(gated_job(tmp_path, 1, name="lab", evals={}), dir=tmp_path / "runs/lab-0")
    for number in range(1, 8):
        shutil.copytree(first.path, tmp_path / f"runs/lab-{number}")
    page.goto(serve(local_app(str(tmp_path / "runs"))))
    page.get_by_role("button", name="Scaling").click()
    expect(page.locator("main")).to_contain_text("There are 0, and five constants need 8")
    expect(page.locator("main")).to_contain_text("lab-7 is left out")
    grid = [(size, flops / 6 / size, flops) for flops in (1e15, 4e15, 16e15) for size in (1e6, 4e6, 16e6, 64e6)]
    rows = [(size, tokens, flops, 2 + 400 / size**0.4 + 900 / tokens**0.4) for size, tokens, flops in grid]
    monkeypatch.setattr("outlast.scaling.sources.points_in_folders", lambda *_: rows)
    page.get_by_placeholder("Forecast").fill("1e17")
    page.keyboard.press("Enter")
    expect(page.locator(".law circle")).to_have_count(2 * len(rows) + 1)
    expect(page.locator("section").first).to_contain_text("The best run for 1.00e+17 flops")
    expect(page.locator("tr", has_text="alpha").first).to_contain_text("0.4")
